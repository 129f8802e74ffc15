"""The rules that give one schema to slices whose types differ, as a factory's results may."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from daqmill.errors import RunError

# This metadata marks a field whose type is unknown, because the slice had no value of it.
_NEVER_SEEN = {b"daqmill": b"never seen"}
# This metadata marks a column of lists which a slice leaves out if all of them would be empty.
EMPTY_IF_ABSENT = {b"daqmill": b"empty if absent"}


def _is_null(typed: pa.Field | pa.Array) -> bool:
    return bool(typed.type == pa.null())


def field_of(name: str, array: pa.Array) -> pa.Field:
    """Return the field for `array`. It is optional only if a value is absent."""
    return _mark_unseen_types(
        pa.field(name, array.type, array.null_count > 0 or _is_null(array)), array
    )


def _mark_unseen_types(field: pa.Field, array: pa.Array) -> pa.Field:
    """Mark the items of lists that are all empty. Arrow gives them the same type as None."""
    kind = field.type
    if _is_null(field):
        return field if len(array) else field.with_metadata(_NEVER_SEEN)
    if pa.types.is_large_list(kind):
        return field.with_type(pa.large_list(_mark_unseen_types(kind.value_field, array.values)))
    if pa.types.is_struct(kind):
        return field.with_type(
            pa.struct(_mark_unseen_types(f, array.field(i)) for i, f in enumerate(kind))
        )
    return field


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    )


def _merge_fields(
    ours: Iterable[pa.Field], theirs: Iterable[pa.Field], path: str
) -> list[pa.Field]:
    absent = pa.field("", pa.null())
    left, right = ({field.name: field for field in fields} for fields in (ours, theirs))
    return [
        _merge_field(left.get(name, absent), right.get(name, absent), path + name).with_name(name)
        for name in left | right
    ]


def _as_optional(field: pa.Field) -> pa.Field:
    """Make a field optional, and also the fields of a record, which are absent where it is."""
    kind = field.type
    return pa.field(
        field.name, pa.struct(map(_as_optional, kind)) if pa.types.is_struct(kind) else kind
    )


def _merge_field(ours: pa.Field, theirs: pa.Field, path: str) -> pa.Field:
    """Return a field that can hold the values of both. `path` names it in errors."""
    left, right = ours.type, theirs.type
    for one, other in (ours, theirs), (theirs, ours):
        if one.metadata == _NEVER_SEEN or (_is_null(one) and other.metadata == EMPTY_IF_ABSENT):
            return other
    if _is_null(ours) or _is_null(theirs):
        return _as_optional(theirs if _is_null(ours) else ours)
    if is_list(left) and is_list(right):
        item = _merge_field(left.value_field, right.value_field, path)
        kind = left if left == right and pa.types.is_fixed_size_list(left) else pa.large_list(item)
    elif pa.types.is_struct(left) and pa.types.is_struct(right):
        kind = pa.struct(_merge_fields(left, right, f"{path}."))
    elif left == right or all(map(pa.types.is_dictionary, (left, right))):
        kind = left  # Parquet may have widened the indices of one dictionary.
    elif is_number(left) and is_number(right):
        kind = pa.from_numpy_dtype(
            np.result_type(*(np.asarray(pa.array([], k)) for k in (left, right)))
        )
    else:
        raise RunError(
            f"collection {path!r} is {left} for some events and {right} for others; "
            "make its factory return one type"
        )
    metadata = ours.metadata if ours.metadata == EMPTY_IF_ABSENT else None
    return pa.field(ours.name, kind, ours.nullable or theirs.nullable, metadata)


def unify_schemas(ours: pa.Schema | None, theirs: pa.Schema) -> pa.Schema:
    """Return a schema that can hold the rows of both, or raise RunError if there is none."""
    if ours is None or ours.equals(theirs, check_metadata=True):
        return theirs
    return pa.schema(_merge_fields(ours, theirs, ""), ours.metadata)


def _absent_column(field: pa.Field, rows: int) -> pa.Array:
    if field.metadata == EMPTY_IF_ABSENT:
        return pa.repeat(pa.scalar([], field.type), rows)
    return pa.nulls(rows, field.type)


def cast_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` with `schema`, which `unify_schemas` made from the table's own."""
    if table.schema == schema:
        return table
    columns = [
        table[field.name].cast(field.type, safe=False)
        if field.name in table.column_names
        else _absent_column(field, len(table))
        for field in schema
    ]
    return pa.table(columns, schema)


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    """Return all rows in one table. The types of empty tables count only if all are empty."""
    tables = [table for table in tables if len(table)] or tables[:1]
    schema = None
    for table in tables:
        schema = unify_schemas(schema, table.schema)
    return pa.concat_tables(cast_to_schema(table, schema) for table in tables)
