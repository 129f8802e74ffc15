"""The writing and reading of a table as an RNTuple, which uproot does."""

import re
from collections.abc import Iterable
from typing import Any

import awkward as ak
import pyarrow as pa

from daqmill.outputs.columns import KIND_LABELS, kinds_to_arrow
from daqmill.outputs.schemas import is_list, is_number


def _storable(field: pa.Field, within: str = "") -> pa.Field:
    """Return the field as it is stored, or raise TypeError if it cannot be.

    An RNTuple has no dictionaries, and no type for what is always absent.
    """
    # uproot writes any name, and ROOT then opens nothing of the RNTuple.
    if not re.fullmatch(r"[^\0- ./\\\x7f]+", field.name):
        raise TypeError(
            f"{within + field.name!r}: an RNTuple's names are not empty, and have no space, dot "
            "or slash; rename it"
        )
    kind = field.type
    if kind == pa.null():
        kind = pa.float64()
    elif pa.types.is_dictionary(kind):
        kind = kind.value_type
    elif pa.types.is_struct(kind):
        kind = pa.struct(_storable(inner, f"{within}{field.name}.") for inner in kind)
    elif is_list(kind):
        item = _storable(kind.value_field.with_name(field.name), within)
        kind = pa.large_list(item.with_name(kind.value_field.name))
    elif kind == pa.float16() or not (is_number(kind) or kind in (pa.string(), pa.large_string())):
        raise TypeError(f"{within + field.name!r} has the type {kind}")
    return pa.field(field.name, kind, field.nullable)


def write_rntuple(file: Any, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    storable = pa.schema(map(_storable, schema))

    def records(table: pa.Table) -> ak.Array:
        return ak.from_arrow(table.cast(storable).combine_chunks(), generate_bitmasks=True)

    events = file.mkrntuple(name, records(schema.empty_table()).layout.form)
    for table in tables:
        events.extend(records(table))


def read_rntuple(events: Any, schema: pa.Schema, start: int, stop: int) -> pa.Table:
    records = events.arrays(schema.names, entry_start=start, entry_stop=stop)

    def read(field: pa.Field) -> pa.Array:
        array = ak.to_arrow(ak.to_packed(records[field.name]), extensionarray=False)
        return array.cast(_storable(field).type) if field.name != "kind" else _labels(array)

    return pa.table([read(field) for field in schema], schema.names, metadata=schema.metadata)


def _labels(kinds: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    return kinds_to_arrow(pc.index_in(kinds, pa.array(KIND_LABELS, kinds.type)))
