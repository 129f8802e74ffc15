"""What the raw outputs share that take the framing of their fragments apart."""

from dataclasses import dataclass, replace

import numpy as np

from daqmill.data.batch import Table
from daqmill.data.fragments import Fragments, offsets_of
from daqmill.data.kernel import I64, U32, Bool, Out, kernel
from daqmill.rows import FragmentRows


@dataclass(frozen=True)
class Framed:
    """Event `i` has `rows[offsets[i]:offsets[i + 1]]`, by source. Row `j` is at `words[at[j]:]`."""

    offsets: I64
    rows: FragmentRows
    at: I64
    words: U32


def framed(table: Table, spare: int = 0, bare: Bool | None = None) -> Framed:
    """The fragments of all collections in one array, which ends with `spare` unused words.

    `bare` says of which sources the readouts without any fragment are to have a row too.
    """
    found = [each for each in table.collections.values() if isinstance(each, Fragments)]
    if bare is not None:
        found += [f.bare.where(bare[f.bare.rows["source"]]) for f in found if f.bare is not None]
    fragments = Fragments.joined(found, len(table))
    if len(found) > 1:
        events = np.repeat(np.arange(len(table)), np.diff(fragments.offsets))
        rows = fragments.rows.take(np.lexsort((fragments.rows["source"], events)))
        fragments = replace(fragments, rows=rows)
    at = offsets_of(fragments.rows["size"])
    words = np.empty(at[-1] + spare, np.uint32)
    fragments.gather(words, at, framed=True)
    return Framed(fragments.offsets, fragments.rows, at, words)


@kernel
def copy_words(source: U32, start: int, stop: int, target: Out[U32], at: int) -> int:
    """For kernels: `target[at:]` gets `source[start:stop]`. Returns where the copy ends."""
    for i in range(stop - start):
        target[np.uint64(at + i)] = source[np.uint64(start + i)]
    return at + stop - start
