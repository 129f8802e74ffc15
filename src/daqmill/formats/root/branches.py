"""Nested Arrow columns as the branches of a TTree, which has only numbers and arrays of them.

The fields of a record are `NAME_FIELD`. All numbers of an event at one depth form one array, with
the counter `nNAME`; deeper lists have their lengths in `NAME_count`. Text is a list of bytes.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64
from daqmill.outputs.schemas import is_list, is_number

_BYTES = pa.large_list(pa.field("item", pa.uint8(), nullable=False))
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class Branch(NamedTuple):
    name: str
    values: Any
    counter: str | None = None
    offsets: I64 | None = None  # of each event in `values`, if there is a counter


def _item(name: str, field: pa.Field) -> pa.Field:
    """The field of a list's items. A list directly within a list needs a name of its own."""
    return field.with_name(f"{name}_item" if is_list(field.type) or field.type in _TEXTS else name)


def branches(field: pa.Field, array: pa.Array, within: Branch | None = None) -> Iterator[Branch]:
    """Raises TypeError for a type that has no such form."""
    name, kind = field.name, field.type
    here = within or Branch(name, None)
    if field.nullable or kind == pa.null():
        mark = f"{name}_item" if within and within.counter == f"n{name}" else name
        yield here._replace(name=f"{mark}_valid", values=np.asarray(array.is_valid()))
    if kind in _TEXTS:
        text = array.cast(pa.large_binary())
        items = pa.array(np.frombuffer(text.buffers()[2] or b"", np.uint8))
        array = pa.Array.from_buffers(
            _BYTES, len(text), text.buffers()[:2], -1, text.offset, [items]
        )
        kind = _BYTES
    if is_number(kind):
        filled = array.fill_null(pa.scalar(0).cast(kind)) if array.null_count else array
        yield here._replace(name=name, values=np.asarray(filled))
    elif pa.types.is_struct(kind) and kind.num_fields:
        for inner, values in zip(kind, array.flatten(), strict=True):
            yield from branches(inner.with_name(f"{name}_{inner.name}"), values, within)
    elif is_list(kind):
        import pyarrow.compute as pc

        counts = np.asarray(pc.list_value_length(array).fill_null(0))
        offsets = offsets_of(counts)
        if within:
            yield within._replace(name=f"{name}_count", values=counts.astype(np.int32))
            offsets = offsets[within.offsets]
        inside = Branch(name, None, f"n{name}", offsets)
        yield from branches(_item(name, kind.value_field), array.flatten(), inside)
    elif kind != pa.null():
        raise TypeError(f"{name!r} has the type {kind}")


def column(field: pa.Field, values: Mapping[str, Any], size: int, counter: str = "") -> pa.Array:
    """The inverse of `branches`: `size` items, from the flat `values` of each branch."""
    name, kind = field.name, field.type
    if kind == pa.null():
        return pa.nulls(size)
    mark = f"{name}_item" if counter == f"n{name}" else name
    absent = ~values[f"{mark}_valid"] if field.nullable else None
    if is_number(kind):
        return pa.array(values[name], kind, mask=absent)
    mask = None if absent is None else pa.array(absent)
    if pa.types.is_struct(kind):
        inner = [column(f.with_name(f"{name}_{f.name}"), values, size, counter) for f in kind]
        return pa.StructArray.from_arrays(inner, fields=list(kind), mask=mask)
    offsets = offsets_of(values[f"{name}_count" if counter else f"n{name}"])
    item = (_BYTES if kind in _TEXTS else kind).value_field
    items = column(_item(name, item), values, offsets[-1], f"n{name}")
    lists = pa.LargeListArray.from_arrays(offsets, items, pa.large_list(item), mask=mask)
    if kind in _TEXTS:
        buffers = [*lists.buffers()[:2], items.buffers()[1]]
        lists = pa.Array.from_buffers(pa.large_binary(), size, buffers)
    return lists.cast(kind)
