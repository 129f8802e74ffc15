"""What the raw outputs share that take the framing of their fragments apart."""

from dataclasses import dataclass

import numpy as np

from daqmill.batch import Table
from daqmill.fragments import Fragments, offsets_of
from daqmill.kernel import I64, U32, Bool, Out, kernel
from daqmill.rows import FRAGMENT, FragmentRows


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
    if len(found) == 1:
        offsets, rows = found[0].offsets, found[0].rows
    else:
        offsets = sum((each.offsets for each in found), np.zeros(len(table) + 1, np.int64))
        rows = np.concatenate(
            [np.empty(0, FRAGMENT), *(each.rows for each in found)], dtype=FRAGMENT
        )
    at = offsets_of(rows["size"])
    words, first = np.empty(at[-1] + spare, np.uint32), 0
    for each in found:
        each.gather(words, at[first:], framed=True)
        first += len(each.rows)
    if len(found) > 1:
        events = [np.repeat(np.arange(len(table)), np.diff(each.offsets)) for each in found]
        order = np.lexsort((rows["source"], np.concatenate(events)))
        rows, at = rows.take(order), at[order]
    return Framed(offsets, rows, at, words)


@kernel
def copy_words(source: U32, start: int, stop: int, target: Out[U32], at: int) -> int:
    """For kernels: `target[at:]` gets `source[start:stop]`. Returns where the copy ends."""
    for i in range(stop - start):
        target[np.uint64(at + i)] = source[np.uint64(start + i)]
    return at + stop - start
