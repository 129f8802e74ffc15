"""The merging of the tables that several taps wrote into the order that one tap would give.

Each slice went whole to one tap, so every tap's rows are in order, and merging copies nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush

import numpy as np
import pyarrow as pa

from daqmill.data.kernel import I64
from daqmill.rows import Kind

_Ordered = tuple[pa.Table, I64]  # some rows, and for each a number to sort it by


def by_entry(streams: Sequence[Iterable[pa.Table]]) -> Iterator[pa.Table]:
    """Merge the tables of a table format, which has the column `entry`."""
    if len(streams) == 1:
        return iter(streams[0])
    return _merged([((t, t["entry"].to_numpy()) for t in stream) for stream in streams])


def by_key(streams: Sequence[Iterable[pa.Table]], bits: int) -> Iterator[pa.Table]:
    """Merge the tables of a raw format, whose keys wrap at `bits`.

    Each file may mark the begin and the end of the run with events of its own. Only the first
    begin and the last end are kept.
    """
    marks: dict[Kind, list[pa.Table]] = {Kind.BEGIN_OF_RUN: [], Kind.END_OF_RUN: []}
    wrap, firsts = 2**bits, list[int]()

    def ordered(stream: Iterable[pa.Table]) -> Iterator[_Ordered]:
        last = None
        for table in stream:
            table = _without_marks(table, marks)
            key = table["key"].to_numpy()
            if len(key):
                if last is None:
                    firsts.append(int(key[0]))
                    last = firsts[0] + (firsts[-1] - firsts[0] + wrap // 2) % wrap - wrap // 2
                key = last + np.cumsum(np.diff(key, prepend=last) % wrap)
                last = key[-1]
            yield table, key

    def mark(kind: Kind, pick: int) -> list[pa.Table]:
        return sorted(marks[kind], key=lambda table: table["key"][0].as_py())[pick:][:1]

    begun = False
    for table in _merged([ordered(stream) for stream in streams]):
        if len(table) and not begun:
            begun = True
            yield from mark(Kind.BEGIN_OF_RUN, 0)
        yield table
    yield from () if begun else mark(Kind.BEGIN_OF_RUN, 0)
    yield from mark(Kind.END_OF_RUN, -1)


def _without_marks(table: pa.Table, marks: dict[Kind, list[pa.Table]]) -> pa.Table:
    """Move the begin and end events that have no fragments from `table` to `marks`."""
    if not len(table):
        return table
    kinds = np.asarray(table["kind"].combine_chunks().indices)
    rows = np.flatnonzero(np.isin(kinds, list(marks))).tolist()
    bare = [row for row in rows if not len(table["fragments"][row])]
    for row in bare:
        marks[Kind(kinds[row])].append(table.take([row]))
    between = zip([-1, *bare], [*bare, len(table)], strict=True)
    return pa.concat_tables(table[before + 1 : after] for before, after in between)


def _merged(streams: Sequence[Iterator[_Ordered]]) -> Iterator[pa.Table]:
    """Yield the rows in order. Empty tables are passed on, since only they may tell the types."""
    heads: list[tuple[int, int, pa.Table, I64]] = []

    def advance(tap: int) -> Iterator[pa.Table]:
        for table, order in streams[tap]:
            if len(table):
                heappush(heads, (order[0], tap, table, order))
                return
            yield table

    for tap in range(len(streams)):
        yield from advance(tap)
    while heads:
        _, tap, table, order = heappop(heads)
        count = int(order.searchsorted(heads[0][0], "right")) if heads else len(order)
        yield table[:count]
        if count < len(order):
            heappush(heads, (order[count], tap, table[count:], order[count:]))
        else:
            yield from advance(tap)
