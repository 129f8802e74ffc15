"""The conversion of a collection's fields into the members of a podio type."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64
from daqmill.errors import RunError
from daqmill.formats.podio.types import OBJECT_ID, CollectionType
from daqmill.formats.root.classes import NUMBERS, Class, Member, Type, type_name
from daqmill.formats.root.elements import split_lists
from daqmill.outputs.columns import lists_to_arrow, records_to_arrow
from daqmill.outputs.schemas import is_list, is_number
from daqmill.units import SECOND

NANOSECOND = SECOND // 10**9  # EDM4hep has its times in this unit.


def as_lists(column: pa.Array) -> tuple[I64, pa.Array]:
    """Return the offsets and the items of a column. One value for each event is a list of one."""
    if is_list(column.type):
        return split_lists(column)
    return offsets_of(np.asarray(column.is_valid())), column.drop_null()


def member_paths(kind: CollectionType) -> list[str]:
    """Return the names of all members, such as "position" and "position.x"."""

    def paths(prefix: str, members: list[Member]) -> Iterator[str]:
        for member in members:
            yield prefix + member.name
            if isinstance(member.type, Class):
                yield from paths(f"{prefix}{member.name}.", list(member.type.members))

    return [*paths("", _plain_members(kind)), *kind.lists]


def _plain_members(kind: CollectionType) -> list[Member]:
    ranges = {f"{name}_{edge}" for name in kind.lists for edge in ("begin", "end")}
    members = kind.data.members if isinstance(kind.data, Class) else ()
    return [member for member in members if member.name not in ranges]


def to_type(
    name: str,
    column: pa.Array,
    kind: CollectionType,
    renames: Mapping[str, str] | None = None,
    event_times: I64 | None = None,
) -> tuple[pa.Array, dict[str, pa.Array]]:
    """Return a column with just the members of `kind`, and the fields that it has no member for.

    `renames` names the field that fills a member. With `event_times`, an integer `time` is in
    picoseconds. Raises RunError if a member cannot hold its values.
    """
    offsets, items = as_lists(column)
    fields = _Fields(name, items, renames or {})
    if not isinstance(kind.data, Class) or kind.is_subset:
        fields.require_all(kind.data)
        return lists_to_arrow(offsets, fields.take(Member("", kind.data), "", "")), {}
    if fields.left.keys() == {""} and len(items):
        raise RunError(f"{name} has no fields, so it cannot be a collection of {kind.item}")
    members = {}
    for member in _plain_members(kind):
        field = fields.source_of(member.name, member.name)
        if event_times is not None and field == "time" and _is_floating(member.type):
            fields.count_time_from(np.repeat(event_times, np.diff(offsets)))
        members[member.name] = fields.take(member, member.name, field)
    for each, item in kind.lists.items():
        member, field = Member(each, item), fields.source_of(each, each)
        take = fields.take_lists if kind.has_range(each) else fields.take
        members[each] = take(member, each, field)
    left = {path: lists_to_arrow(offsets, values) for path, values in fields.left.items() if path}
    return lists_to_arrow(offsets, records_to_arrow(members)), left


def _is_floating(kind: Type) -> bool:
    return isinstance(kind, str) and NUMBERS[kind][1].kind == "f"


def _leaves(path: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if pa.types.is_struct(values.type):
        for field, inner in zip(values.type, values.flatten(), strict=True):
            yield from _leaves(_within(path, field.name), inner)
    else:
        yield path, values


def _within(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class _Fields:
    """The fields of some items, by their paths. Those that no member has taken are `left`."""

    def __init__(self, name: str, items: pa.Array, renames: Mapping[str, str]) -> None:
        self._name, self._size, self._renames = name, len(items), renames
        self._values = dict(_leaves("", items))
        self.left, self._kept = dict(self._values), set[str]()
        for member, field in renames.items() if len(items) else ():
            if not self._has(field):
                raise RunError(f"{name} has no field {field!r} to fill its member {member!r}")

    def _has(self, field: str) -> bool:
        return any(path == field or path.startswith(f"{field}.") for path in self._values)

    def source_of(self, member: str, default: str) -> str:
        return self._renames.get(member, default)

    def require_all(self, kind: Type) -> None:
        """Refuse items that have a field which `kind` lacks."""
        known = [m.name for m in kind.members] if isinstance(kind, Class) else [""]
        for path in self._values if self._size else ():
            if path.partition(".")[0] not in known:
                has = f"the field {path!r}" if path else "plain values"
                raise RunError(f"{self._name} has {has}, but must hold {_described(kind)}")

    def count_time_from(self, event_times: I64) -> None:
        """Make an integer `time` the nanoseconds since its event. The exact times stay `left`."""
        if (time := self._values.get("time")) is not None and pa.types.is_integer(time.type):
            since = (np.asarray(time) - event_times) / NANOSECOND
            self._values["time"] = pa.array(since)
            self._kept.add("time")

    def take(self, member: Member, path: str, field: str) -> pa.Array:
        """Return the values of the member at `path`, which `field` holds unless it is absent."""
        values = self._values.get(field)
        if (
            values is not None
            and values.null_count == len(values)
            and not _is_floating(member.type)
        ):
            values = None if isinstance(member.type, Class) or not len(values) else values
        if field not in self._kept:
            self.left.pop(field, None)
        if not isinstance(member.type, Class):
            return _numbers(_within(self._name, path).rstrip("."), member, values, self._size)
        if values is not None:
            raise RunError(f"{_within(self._name, path)} must hold {_described(member.type)}")
        if member.type.name == OBJECT_ID.name:
            self._unset_absent_links(field)
            member = replace(member, type=OBJECT_ID)
        columns = {}
        for inner in member.type.members:  # type: ignore[union-attr]
            inner_path = _within(path, inner.name)
            inner_field = self.source_of(inner_path, _within(field, inner.name))
            columns[inner.name] = self.take(inner, inner_path, inner_field)
        return records_to_arrow(columns)

    def _unset_absent_links(self, field: str) -> None:
        for member in OBJECT_ID.members:
            values = self._values.get(path := _within(field, member.name))
            if values is not None and values.null_count:
                self._values[path] = values.cast(pa.int64()).fill_null(int(member.default))

    def take_lists(self, member: Member, path: str, field: str) -> pa.Array:
        """Return a relation to many objects, or a vector member."""
        name, lists = f"{self._name}.{path}", self._values.get(field, pa.nulls(self._size))
        if field not in self._values and self._has(field):
            raise RunError(f"{name} must hold a list for each item")
        self.left.pop(field, None)
        offsets, items = as_lists(lists)
        inner = _Fields(name, items, {})
        inner.require_all(member.type)
        return lists_to_arrow(offsets, inner.take(member, "", ""))


def _described(kind: Type) -> str:
    if type_name(kind) == OBJECT_ID.name:
        return "links, which its factory declares with `links`"
    return f"the members of {kind.name}" if isinstance(kind, Class) else "numbers"


def _numbers(name: str, member: Member, values: pa.Array | None, size: int) -> pa.Array:
    """Return numbers with the type of `member`. Only a floating type may round them."""
    dtype, count = NUMBERS[type_name(member.type)][1], size * (member.length or 1)
    if values is not None and member.length and size:
        offsets, values = as_lists(values)
        if (np.diff(offsets) != member.length).any():
            raise RunError(f"{name} must hold {member.length} numbers for each item")
    numbers: Any = np.full(count, member.default, dtype)
    if values is not None and size:
        if not (is_number(values.type) or values.type == pa.null()):
            raise RunError(f"{name} must hold one number for each item, not {values.type}")
        if values.null_count and dtype.kind != "f":
            raise RunError(f"{name} cannot hold None; replace that with ak.fill_none")
        given = np.asarray(values.cast(pa.float64(), safe=False) if values.null_count else values)
        with np.errstate(all="ignore"):
            numbers = given.astype(dtype, copy=False)
        # Components get unsigned numbers as int64, so a cellID's top bit comes back as a sign.
        same_bits = dtype == given.dtype or (dtype.name, given.dtype.name) == ("uint64", "int64")
        if not (dtype.kind == "f" or same_bits) and (changed := numbers != given).any():
            raise RunError(f"{name} is a C++ {member.type}, and cannot hold {given[changed][0]}")
    if not member.length:
        return pa.array(numbers)
    item = pa.field("item", pa.from_numpy_dtype(dtype), nullable=False)
    return pa.FixedSizeListArray.from_arrays(pa.array(numbers), type=pa.list_(item, member.length))
