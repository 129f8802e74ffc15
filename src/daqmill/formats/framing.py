"""The fragments of built events, gathered with their framing, for the raw outputs that rewrite
it."""

from dataclasses import dataclass, replace

import numpy as np

from daqmill.data.batch import Table
from daqmill.data.fragments import Fragments, offsets_of
from daqmill.data.kernel import I64, U32, Bool, Out, kernel
from daqmill.rows import FragmentRows


@dataclass(frozen=True)
class Framed:
    """The fragments of a table's events, with all their words in one array.

    Event `i` has `rows[offsets[i]:offsets[i + 1]]`, in the order of their sources. The words of row
    `j` begin at `words[at[j]]`.
    """

    offsets: I64
    rows: FragmentRows
    at: I64
    words: U32


def framed(table: Table, spare: int = 0, bare: Bool | None = None) -> Framed:
    """Gather the fragments of all collections. The words are followed by `spare` unused ones.

    For the sources that `bare` marks, a readout without any fragment also gets a row.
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
    """Copy `source[start:stop]` to `target[at:]` within a kernel. Returns where the copy ends."""
    for i in range(stop - start):
        target[np.uint64(at + i)] = source[np.uint64(start + i)]
    return at + stop - start
