"""Nested Arrow columns as the branches of a TTree, which has only numbers and arrays of them.

The fields of a record are `NAME_FIELD`. All numbers of an event at one depth form one array, with
the counter `nNAME`; deeper lists have their lengths in `NAME_count`. Text is a list of bytes.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import pyarrow as pa

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64
from daqmill.data.metadata import TableMetadata
from daqmill.outputs.columns import (
    FLAG_LABELS,
    as_one_array,
    bits_to_names,
    kinds_to_arrow,
    names_to_bits,
)
from daqmill.outputs.schemas import is_list, is_number

_BYTES = pa.large_list(pa.field("item", pa.uint8(), nullable=False))
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class Element(NamedTuple):
    """What a TBranchElement says of the C++ object, or the member of one, that it holds."""

    title: str
    class_name: str
    checksum: int
    version: int
    role: int = 0  # fType
    place: int = -1  # among the members of its class, or negative for a whole object
    type_code: int = -1  # fStreamerType
    parent_class: str = ""  # for a member, the class of the whole object
    item_class: str = ""  # for a vector that is split into the members of its items
    members: int = 0  # This many of the branches after it hold its members.
    offset: int = 0  # where the member's class lies in the whole object, in bytes of memory
    length: int = 1  # that of a member which is an array
    holds_numbers: bool = False


class Branch(NamedTuple):
    """The values of one branch, for all events end to end."""

    name: str
    values: Any
    counter: str | None = None
    offsets: I64 | None = None  # where each event starts in `values`, unless it has just one
    element: Element | None = None  # None for a branch of plain numbers


def _item(name: str, field: pa.Field) -> pa.Field:
    """Return the field of a list's items. A list directly in a list needs a name of its own."""
    return field.with_name(f"{name}_item" if is_list(field.type) or field.type in _TEXTS else name)


def _field_branches(
    field: pa.Field, array: pa.Array, within: Branch | None = None
) -> Iterator[Branch]:
    """Yield the branches of one field, or raise TypeError. `within` is the list that it is in."""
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
    if is_number(kind) and kind != pa.float16():
        filled = array.fill_null(pa.scalar(0).cast(kind)) if array.null_count else array
        yield here._replace(name=name, values=np.asarray(filled))
    elif pa.types.is_struct(kind) and kind.num_fields:
        for inner, values in zip(kind, array.flatten(), strict=True):
            yield from _field_branches(inner.with_name(f"{name}_{inner.name}"), values, within)
    elif is_list(kind):
        import pyarrow.compute as pc

        counts = np.asarray(pc.list_value_length(array).fill_null(0))
        offsets = offsets_of(counts)
        if within:
            yield within._replace(name=f"{name}_count", values=counts.astype(np.int32))
            offsets = offsets[within.offsets]
        inside = Branch(name, None, f"n{name}", offsets)
        yield from _field_branches(_item(name, kind.value_field), array.flatten(), inside)
    elif kind != pa.null():
        raise TypeError(f"{name!r} has the type {kind}")


def _read_column(
    field: pa.Field, values: Mapping[str, Any], size: int, counter: str = ""
) -> pa.Array:
    """Return `size` items of one field, from the flat `values` of its branches."""
    name, kind = field.name, field.type
    if kind == pa.null():
        return pa.nulls(size)
    mark = f"{name}_item" if counter == f"n{name}" else name
    absent = values[f"{mark}_valid"] == 0 if field.nullable else None
    if is_number(kind):
        return pa.array(values[name], mask=absent).cast(kind)
    mask = None if absent is None else pa.array(absent)
    if pa.types.is_struct(kind):
        inner = [_read_column(f.with_name(f"{name}_{f.name}"), values, size, counter) for f in kind]
        return pa.StructArray.from_arrays(inner, fields=list(kind), mask=mask)
    offsets = offsets_of(values[f"{name}_count" if counter else f"n{name}"])
    item = (_BYTES if kind in _TEXTS else kind).value_field
    items = _read_column(_item(name, item), values, offsets[-1], f"n{name}")
    lists = pa.LargeListArray.from_arrays(offsets, items, pa.large_list(item), mask=mask)
    if kind in _TEXTS:
        buffers = [*lists.buffers()[:2], items.buffers()[1]]
        lists = pa.Array.from_buffers(pa.large_binary(), size, buffers)
    return lists.cast(kind)


def _column_branches(table: pa.Table, metadata: TableMetadata) -> Iterator[Branch]:
    """Yield the branches of all columns. The standard columns of names become numbers."""
    for field in table.schema:
        name, array = field.name, as_one_array(table[field.name])
        if name == "kind":
            yield Branch(name, np.asarray(array.indices).astype(np.uint8))
        elif name == "flags":
            yield Branch(name, names_to_bits(array, FLAG_LABELS)[:, 0])
        elif name == "triggers":
            fired = np.unpackbits(
                names_to_bits(array, metadata.triggers), axis=1, bitorder="little"
            )
            for number, trigger in enumerate(metadata.triggers):
                yield Branch(f"triggers_{trigger}", fired[:, number].astype(np.bool_))
        elif name == "missing":
            import pyarrow.compute as pc

            places = np.asarray(pc.index_in(array.flatten(), pa.array(list(metadata.sources))))
            yield Branch(name, places, "nmissing", offsets_of(array.value_lengths()))
        else:
            yield from _field_branches(field, array)


def table_to_branches(table: pa.Table, metadata: TableMetadata) -> list[Branch]:
    """Return all branches of a table, with each counter before the first array that it counts.

    This raises TypeError if a TTree cannot hold the table.
    """
    found, counters = [], set()
    for branch in _column_branches(table, metadata):
        if branch.counter and branch.offsets is not None and branch.counter not in counters:
            counters.add(branch.counter)
            found.append(Branch(branch.counter, np.diff(branch.offsets).astype(np.int32)))
        found.append(branch)
    names = Counter(branch.name for branch in found)
    if twice := [name for name, count in names.items() if count > 1]:
        raise TypeError(f"two branches would be called {twice[0]!r}; rename one")
    if sized := [name for name in names if re.search(r"\[\d+\]", name)]:
        raise TypeError(f"the branch {sized[0]!r} would be read as an array; rename it")
    return found


def read_tree(
    tree: Any, metadata: TableMetadata, schema: pa.Schema, start: int, stop: int
) -> pa.Table:
    """Return some entries of an uproot TTree as the table that `table_to_branches` was given."""

    class Values(dict[str, Any]):
        """The flat values of each branch, which are read when they are asked for."""

        def __missing__(self, name: str) -> Any:
            return ak.ravel(tree[name].array(entry_start=start, entry_stop=stop)).to_numpy()

    values = Values()

    def read(field: pa.Field) -> pa.Array:
        if field.name == "kind":
            return kinds_to_arrow(values["kind"])
        if field.name == "flags":
            return bits_to_names(values["flags"][:, None], FLAG_LABELS)
        if field.name == "triggers":
            fired = np.stack([values[f"triggers_{name}"] for name in metadata.triggers], axis=1)
            return bits_to_names(np.packbits(fired, axis=1, bitorder="little"), metadata.triggers)
        if field.name == "missing":
            names = pa.array(list(metadata.sources)).take(values["missing"])
            return pa.LargeListArray.from_arrays(offsets_of(values["nmissing"]), names, field.type)
        return _read_column(field, values, stop - start)

    return pa.table([read(field) for field in schema], schema)
