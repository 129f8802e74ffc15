"""The hits of several sources as one collection."""

from collections.abc import Sequence
from typing import Any

import awkward as ak
import numpy as np

from daqmill.building.order import BlockMerger
from daqmill.building.records import records_of
from daqmill.data import arrays
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64
from daqmill.data.number_lists import joined_records
from daqmill.rows import Rows


def merged_hits(blocks: Sequence[tuple[int, Rows]], key_name: str | None) -> tuple[I64, Any]:
    """The keys in order, and a record layout to match. Each block comes with its source's index."""
    given, types = blocks, [rows.data.dtype for _, rows in blocks]
    blocks = [block for block in blocks if len(block[1])] or blocks[:1]
    merger = BlockMerger([rows.key for _, rows in blocks])
    key = merger.keys()
    sources = [np.broadcast_to(np.int16(source), len(rows)) for source, rows in blocks]
    columns = {key_name: key} if key_name else {}
    columns["source"] = merger.column(sources, np.int16)
    common = {n: np.result_type(*{dtype[n].base for dtype in types}) for n in types[0].names or ()}
    columns |= merger.fields([rows.data for _, rows in blocks], common)
    nested = None
    if blocks[0][1].nested is not None:
        nested = joined_records([rows.nested for _, rows in given], merger.order())
    tables = {s: rows.channel_columns for s, rows in given if rows.channel_columns is not None}
    if tables:
        index = merger.column([np.asarray(rows.channel_index) for _, rows in blocks], np.int64)
        if len(tables) > 1:
            firsts = np.zeros(max(tables) + 1, np.int64)
            firsts[list(tables)] = offsets_of([len(table) for table in tables.values()])[:-1]
            index += firsts[columns["source"]]
        columns |= _looked_up(joined_records(list(tables.values())), index)
    return key, records_of(columns, nested)


def _looked_up(table: ak.Array, index: I64) -> dict[str, Any]:
    """The columns of a channel table, with an entry for each hit."""
    columns = {name: table.layout.content(name) for name in table.fields}
    return {
        name: column.data.take(index) if column.is_numpy else arrays.take(column, index)
        for name, column in columns.items()
    }


def in_lists(records: Any, offsets: I64) -> ak.Array:
    return ak.Array(ak.contents.ListOffsetArray(ak.index.Index64(offsets), records))
