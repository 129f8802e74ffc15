"""The branches of one category of a podio file, which is a TTree or an RNTuple."""

from bisect import bisect, bisect_left
from collections.abc import Iterable
from typing import Any

import awkward as ak
import numpy as np
import uproot

from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64
from daqmill.formats.root.classes import Class, Member, Type, number_type, stored_class

# ROOT puts a byte count, a version and a length before the items of a vector.
_VECTOR_HEADER_BYTES = 10


def item_name(vector: str) -> str:
    """Return the type of a vector's items, or "" for a type that is no vector."""
    return vector.partition("vector<")[2].removesuffix(">").strip()


class TreeBranches:
    """The vectors of a TTree. A vector of objects has a branch for each member."""

    def __init__(self, tree: Any) -> None:
        self._tree, self._whole = tree, {branch.name: branch for branch in tree.branches}
        self._members: dict[str, dict[str, Any]] = {}
        self._types: dict[str, Type] = {}
        self._without_entries: dict[tuple[str, ...], tuple[I64, Layout]] = {}
        for whole in tree.branches:
            for branch in whole.branches or [whole]:
                name, _, path = branch.name.partition("[")[0].partition(".")
                if path and (branch is whole or self.item_name(name)):
                    self._members.setdefault(name, {})[path] = branch
        vectors = (name for name in self._whole if name in self._members or self.item_name(name))
        self.names = list(dict.fromkeys([*vectors, *self._members]))

    def item_name(self, name: str) -> str:
        branch = self._whole.get(name)
        return (
            item_name(branch.member("fClassName", none_if_missing=True) or "")
            if branch is not None
            else ""
        )

    def members(self, name: str) -> list[str]:
        return list(self._members.get(name, ()))

    def item_type(self, name: str) -> Type:
        """Raises TypeError unless the items are numbers or plain objects."""
        if (item := self.item_name(name)) not in self._types:
            self._types[item] = number_type(item) or stored_class(self._tree, item)
        return self._types[item]

    def cluster(self, entry: int) -> range:
        """Return the entries that are stored together with `entry`."""
        entries, length = self._tree.num_entries, self._tree.member("fAutoFlush")
        if length <= 0:
            return range(entries)
        return range(entry - entry % length, min(entry - entry % length + length, entries))

    def read(self, name: str, start: int, stop: int, member: str = "") -> tuple[I64, Layout]:
        """Return the offsets and the items of a vector, or one `member` of those."""
        if start < stop or not (item := self.item_name(name)):
            return self._read(name, start, stop, member)
        # uproot is slow to find a branch's type, and hundreds of vectors have the same few.
        if (kind := (item, member, *self.members(name))) not in self._without_entries:
            self._without_entries[kind] = self._read(name, start, stop, member)
        return self._without_entries[kind]

    def _read(self, name: str, start: int, stop: int, member: str) -> tuple[I64, Layout]:
        if name not in self._members:
            return _read_lists(self._whole[name], start, stop)
        if member:
            return _read_lists(self._members[name][member], start, stop)
        lists = {path: _read_lists(b, start, stop) for path, b in self._members[name].items()}
        offsets, *others = (offsets for offsets, _ in lists.values())
        if not all(np.array_equal(offsets, other) for other in others):
            raise ValueError(f"the members of {name} differ in length")
        return offsets, _nested_records((p.split("."), items) for p, (_, items) in lists.items())


class RNTupleBranches:
    """The vectors of an RNTuple."""

    def __init__(self, rntuple: Any) -> None:
        self._rntuple, self._fields = rntuple, {field.name: field for field in rntuple.fields}
        self.names = [name for name in self._fields if self.item_name(name) or self.members(name)]

    def item_name(self, name: str) -> str:
        return item_name(self._fields[name].typename)

    def members(self, name: str) -> list[str]:
        return [field.name for field in self._fields[name].fields]

    def item_type(self, name: str) -> Type:
        """Raises TypeError unless the items are numbers or plain objects."""
        records, field = self._rntuple.field_records, self._fields[name]
        children = (r for n, r in enumerate(records) if r.parent_field_id == field.field_id != n)
        return _field_type(next(children), field.fields)

    def cluster(self, entry: int) -> range:
        """Return the entries that are stored together with `entry`."""
        starts = [cluster.num_first_entry for cluster in self._rntuple.cluster_summaries] or [0]
        return range(*[*starts, self._rntuple.num_entries][bisect(starts, entry) - 1 :][:2])

    def read(self, name: str, start: int, stop: int, member: str = "") -> tuple[I64, Layout]:
        """Return the offsets and the items of a vector, or one `member` of those."""
        lists = self._fields[name].array(entry_start=start, entry_stop=stop).layout
        return arrays.flat(lists[member] if member else lists)


def _field_type(record: Any, fields: Iterable[Any]) -> Type:
    if number := number_type(record.type_name):
        return number
    members = []
    for field in fields:
        if length := field.record.repetition:
            number = number_type(field.typename.removeprefix("std::array<").partition(",")[0])
        kind = number if length else _field_type(field.record, field.fields)
        if kind is None:
            raise TypeError(f"{field.name} is an array of something other than numbers")
        members.append(Member(field.name, kind, length))
    if not (record.type_name and members):
        raise TypeError("the file does not name a plain C++ class for it")
    # A class that declares no version has the largest number here, and version 1 in a TTree.
    version = record.type_version if record.type_version < 2**15 else 1
    return Class(record.type_name, version or 1, tuple(members))


def _read_lists(branch: Any, start: int, stop: int) -> tuple[I64, Layout]:
    """Return the offsets and the items of some entries of a TTree's branch."""
    kind = branch.interpretation
    if isinstance(kind, uproot.AsJagged) and isinstance(kind.content, uproot.AsDtype):
        return _read_numbers(branch, kind.content.from_dtype, kind.header_bytes, start, stop)
    # uproot reads nested vectors slowly, in Python, until it meets one that is not empty. So
    # entries that are all empty are recognised first, from their sizes.
    if isinstance(kind, uproot.AsObjects):
        offsets, _ = _read_numbers(branch, np.dtype("u1"), _VECTOR_HEADER_BYTES, start, stop)
        if not offsets[-1]:
            return offsets, kind.awkward_form(branch.file).content.length_zero_array()
    return arrays.flat(branch.array(entry_start=start, entry_stop=stop).layout)


def _read_numbers(
    branch: Any, dtype: np.dtype[Any], header_bytes: int, start: int, stop: int
) -> tuple[I64, Layout]:
    """Read lists of numbers from their baskets, which costs far less for each call than `array`."""
    firsts, pieces, sizes = branch.entry_offsets, [np.empty(0, np.uint8)], [np.empty(0, np.int64)]
    for number in range(bisect(firsts, start) - 1, bisect_left(firsts, stop) * (start < stop)):
        basket, first = branch.basket(number), firsts[number]
        bounds = basket.byte_offsets[max(start - first, 0) : stop - first + 1]
        pieces.append(basket.data[bounds[0] : bounds[-1]])
        sizes.append(np.diff(bounds))
    data, bounds = np.concatenate(pieces), offsets_of(np.concatenate(sizes))
    if header_bytes:
        data = np.delete(data, (bounds[:-1, None] + np.arange(header_bytes)).ravel())
    offsets, rest = np.divmod(bounds - header_bytes * np.arange(len(bounds)), dtype.itemsize)
    if len(offsets) != stop - start + 1 or rest.any() or (np.diff(offsets) < 0).any():
        raise ValueError(f"the baskets of {branch.name} do not hold their entries")
    numbers = data.view(dtype.base).astype(dtype.base.newbyteorder("="))
    return offsets, ak.contents.NumpyArray(numbers.reshape(-1, *dtype.shape)).to_RegularArray()


def _nested_records(members: Iterable[tuple[list[str], Layout]]) -> Layout:
    """Return nested records, from their members, each with its path."""
    groups: dict[str, list[tuple[list[str], Layout]]] = {}
    for path, values in members:
        if not path:
            return values
        groups.setdefault(path[0], []).append((path[1:], values))
    return arrays.records(**{name: _nested_records(group) for name, group in groups.items()})


Branches = TreeBranches | RNTupleBranches
