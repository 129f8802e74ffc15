"""The conversions of a table of events to plain Arrow columns, and of those to Awkward."""

from collections.abc import Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np
import pyarrow as pa

from daqmill.data.arrays import for_users
from daqmill.data.batch import Collection, Flag, Table
from daqmill.data.fragments import Fragments, offsets_of
from daqmill.data.kernel import U8
from daqmill.data.metadata import TableMetadata
from daqmill.data.number_lists import packed
from daqmill.errors import RunError
from daqmill.outputs.schemas import field_of
from daqmill.rows import Kind

# No collection may have the name of one of these columns.
STANDARD_COLUMNS = ("entry", "index", "key", "kind", "missing", "flags", "triggers", "tag")
# In a verbatim replay, the fields of this collection take the place of the columns of their names.
AS_RECORDED = "as-recorded"
KIND_LABELS = [kind.label for kind in Kind]
FLAG_LABELS = [str(flag.name).lower() for flag in Flag]


def kinds_to_arrow(kinds: Any) -> pa.Array:
    """Return the column `kind`. Its indices are int32, because Awkward reads no narrower ones."""
    return pa.DictionaryArray.from_arrays(np.asarray(kinds, np.int32), KIND_LABELS)


def lists_to_arrow(offsets: Any, items: pa.Array) -> pa.Array:
    lists = pa.large_list(pa.field("item", items.type, nullable=False))
    return pa.LargeListArray.from_arrays(offsets, items, lists)


def bits_to_names(bits: U8, names: Sequence[str]) -> pa.Array:
    """Return the names of the bits that are set in each row. `bits` has a row for each event."""
    width = 8 * bits.shape[1]
    offsets, places = np.zeros(len(bits) + 1, np.int64), np.empty(0, np.int64)
    if bits.any():
        offsets = offsets_of(np.bitwise_count(bits).sum(axis=1))
        places = np.flatnonzero(np.unpackbits(bits.ravel(), bitorder="little").view(bool)) % width
    return lists_to_arrow(offsets, pa.array(names, pa.string()).take(places))


def names_to_bits(lists: pa.Array | pa.ChunkedArray, names: Sequence[str]) -> U8:
    """Return the bits from which `bits_to_names` made `lists`."""
    import pyarrow.compute as pc

    width_bytes = (len(names) + 7) // 8
    chosen = np.zeros((len(lists), 8 * width_bytes), np.bool_)
    if len(listed := pc.list_flatten(lists)):
        places = pc.index_in(listed, pa.array(names, pa.string()))
        chosen[pc.list_parent_indices(lists).to_numpy(), places.to_numpy()] = True
    # Packing along an axis would be many times slower.
    return np.packbits(chosen, bitorder="little").reshape(len(lists), width_bytes)


def collection_to_arrow(collection: Collection) -> pa.Array:
    if not isinstance(collection, Fragments):
        if _is_plain(collection.layout):
            return _plain_to_arrow(collection.layout, 0, len(collection))
        return ak.to_arrow(packed(collection), extensionarray=False)
    at = offsets_of(collection.payload_sizes())
    words = np.empty(at[-1], np.uint32)
    collection.gather(words, at, framed=False)
    columns = {name: pa.array(collection.rows[name].copy()) for name in ("source", "id", "status")}
    columns["words"] = lists_to_arrow(at, pa.array(words))
    return lists_to_arrow(collection.offsets, records_to_arrow(columns))


def records_to_arrow(columns: dict[str, pa.Array]) -> pa.Array:
    fields = [pa.field(name, column.type, nullable=False) for name, column in columns.items()]
    return pa.StructArray.from_arrays(list(columns.values()), fields=fields)


def _is_plain(layout: Any) -> bool:
    """Return whether `layout` has only numbers, records and packed lists.

    Those are converted here, because Awkward's own conversion has a high cost for each call.
    """
    if layout.parameters:
        return False
    if isinstance(layout, ak.contents.ListOffsetArray):
        return isinstance(layout.offsets, ak.index.Index64) and _is_plain(layout.content)
    if layout.is_record:
        return bool(layout.fields) and not layout.is_tuple and all(map(_is_plain, layout.contents))
    return bool(layout.is_numpy and layout.data.ndim == 1 and layout.dtype.kind in "biuf")


def _plain_to_arrow(layout: Any, start: int, stop: int) -> pa.Array:
    if layout.is_numpy:
        return pa.array(np.ascontiguousarray(layout.data[start:stop]))
    if layout.is_record:
        fields = zip(layout.fields, layout.contents, strict=True)
        return records_to_arrow({name: _plain_to_arrow(each, start, stop) for name, each in fields})
    offsets = layout.offsets.data[start : stop + 1]
    items = _plain_to_arrow(layout.content, offsets[0], offsets[-1])
    return lists_to_arrow(offsets - offsets[0] if offsets[0] else offsets, items)


def _standard_columns(table: Table, sources: Sequence[str]) -> dict[str, pa.Array]:
    return {
        "entry": pa.array(table.entry),
        "index": pa.array(table.index),
        "key": pa.array(table.key),
        "kind": kinds_to_arrow(table.kind),
        "missing": bits_to_names(table.missing, sources),
        "flags": bits_to_names(table.flags[:, None], FLAG_LABELS),
    }


def no_events() -> pa.Table:
    """Return a table with the columns that every table has, and no rows."""
    return pa.table(_standard_columns(Table.of(np.empty(0, np.int64), 0), []))


def to_arrow(table: Table, metadata: TableMetadata) -> pa.RecordBatch:
    """Return the columns that are stored, with `metadata` in their schema."""
    columns = _standard_columns(table, list(metadata.sources))
    if metadata.triggers:
        fired = np.ascontiguousarray(table.fired, "<u8").view(np.uint8).reshape(-1, 8)
        columns["triggers"] = bits_to_names(
            fired[:, : (len(metadata.triggers) + 7) // 8], metadata.triggers
        )
    if metadata.by == "number":
        columns["tag"] = pa.array(table.tag)
    columns |= {level: pa.array(entries) for level, entries in table.parents.items()}
    collections = dict(table.collections)
    if (recorded := collections.pop(AS_RECORDED, None)) is not None:
        records = collection_to_arrow(recorded)
        columns |= {each.name: records.field(each.name) for each in records.type}
        if metadata.triggers:
            columns["triggers"] = columns["triggers"].cast(
                bits_to_names(table.flags[:0, None], []).type
            )
    for name, collection in collections.items():
        if name in columns:
            raise RunError(f"{name!r} names both a collection and another column; rename it")
        try:
            columns[name] = collection_to_arrow(collection)
        except (pa.ArrowException, NotImplementedError) as error:
            raise RunError(f"collection {name!r} cannot be written: {error}") from None
    schema = pa.schema(map(field_of, columns, columns.values()), {"daqmill": metadata.json()})
    return pa.record_batch(list(columns.values()), schema)


def as_one_array(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array. Unlike `combine_chunks`, this does not copy a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_awkward(column: pa.ChunkedArray) -> ak.Array:
    """Return a column with its stored types. It is optional only where values are missing."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)

    def required(layout: Any, continuation: Any, **_: Any) -> Any:
        layout = continuation()
        return layout.project() if layout.is_option and layout.mask_as_bool(True).all() else layout

    return ak.transform(required, ak.from_arrow(column.combine_chunks()), allow_records=True)


def to_events(table: pa.Table) -> ak.Array:
    """Return one record for each event, with the types that user code sees."""
    columns: Mapping[str, Any] = {name: to_awkward(table[name]) for name in table.column_names}
    return ak.Array(for_users(ak.zip(columns, depth_limit=1).layout, widen=True))
