"""One schema for slices whose types differ, as the results of a factory may."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from daqmill.errors import RunError

_NEVER_SEEN = {b"daqmill": b"never seen"}


def _is_null(typed: pa.Field | pa.Array) -> bool:
    return bool(typed.type == pa.null())


def field_of(name: str, array: pa.Array) -> pa.Field:
    """It is optional only if a value is absent."""
    return _marked(pa.field(name, array.type, array.null_count > 0 or _is_null(array)), array)


def _marked(field: pa.Field, array: pa.Array) -> pa.Field:
    """Arrow has one type for the items of empty lists and for None, so mark the former."""
    kind = field.type
    if _is_null(field):
        return field if len(array) else field.with_metadata(_NEVER_SEEN)
    if pa.types.is_large_list(kind):
        return field.with_type(pa.large_list(_marked(kind.value_field, array.values)))
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(_marked(f, array.field(i)) for i, f in enumerate(kind)))
    return field


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    )


def _merged_fields(
    ours: Iterable[pa.Field], theirs: Iterable[pa.Field], path: str
) -> list[pa.Field]:
    absent = pa.field("", pa.null())
    left, right = ({field.name: field for field in fields} for fields in (ours, theirs))
    return [
        _merged(left.get(name, absent), right.get(name, absent), path + name).with_name(name)
        for name in left | right
    ]


def _optional(field: pa.Field) -> pa.Field:
    """Where a record is absent, so are its fields."""
    kind = field.type
    return pa.field(
        field.name, pa.struct(map(_optional, kind)) if pa.types.is_struct(kind) else kind
    )


def _merged(ours: pa.Field, theirs: pa.Field, path: str) -> pa.Field:
    """A field that holds the values of both."""
    left, right = ours.type, theirs.type
    for one, other in (ours, theirs), (theirs, ours):
        if one.metadata == _NEVER_SEEN:
            return other
    if _is_null(ours) or _is_null(theirs):
        return _optional(theirs if _is_null(ours) else ours)
    if is_list(left) and is_list(right):
        item = _merged(left.value_field, right.value_field, path)
        kind = left if left == right and pa.types.is_fixed_size_list(left) else pa.large_list(item)
    elif pa.types.is_struct(left) and pa.types.is_struct(right):
        kind = pa.struct(_merged_fields(left, right, f"{path}."))
    elif left == right or all(map(pa.types.is_dictionary, (left, right))):  # Parquet may widen one
        kind = left
    elif is_number(left) and is_number(right):
        kind = pa.from_numpy_dtype(
            np.result_type(*(np.asarray(pa.array([], k)) for k in (left, right)))
        )
    else:
        raise RunError(
            f"collection {path!r} is {left} for some events and {right} for others; "
            "make its factory return one type"
        )
    return pa.field(ours.name, kind, ours.nullable or theirs.nullable)


def unified(ours: pa.Schema | None, theirs: pa.Schema) -> pa.Schema:
    """A schema for the rows of both. Raises RunError if there is none."""
    if ours is None or ours.equals(theirs, check_metadata=True):
        return theirs
    return pa.schema(_merged_fields(ours, theirs, ""), ours.metadata)


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """`table` with a schema that `unified` made from its own."""
    if table.schema == schema:
        return table
    columns = [
        table[field.name].cast(field.type, safe=False)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema)


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """One table of all. The types of empty ones count only if all are empty."""
    tables = [table for table in tables if len(table)] or tables[:1]
    schema = None
    for table in tables:
        schema = unified(schema, table.schema)
    return pa.concat_tables(conformed(table, schema) for table in tables)
