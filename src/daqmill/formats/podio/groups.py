"""The row groups of a podio file, which are those of a TTree with podio's branches."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from io import SEEK_END
from typing import BinaryIO

import awkward as ak
import numpy as np
import pyarrow as pa
import uproot
from pydantic import TypeAdapter

from daqmill.data.kernel import I64
from daqmill.data.links import collection_id
from daqmill.data.metadata import TableMetadata
from daqmill.formats.podio import metadata
from daqmill.formats.podio.conversion import as_lists, to_type
from daqmill.formats.podio.file import Category
from daqmill.formats.podio.names import (
    METADATA,
    PARAMETER_TYPES,
    PARAMETERS,
    SUBSET_SUFFIX,
    list_branch,
)
from daqmill.formats.podio.passed import Frames
from daqmill.formats.podio.types import Collection, CollectionType, user_data
from daqmill.formats.root import records, tree
from daqmill.formats.root.branches import Branch, read_tree, table_to_branches
from daqmill.formats.root.classes import NUMBERS, STRING, Class, number_type
from daqmill.formats.root.elements import split_lists, vector_branches
from daqmill.formats.root.output import (
    TreeGroups,
    read_steps,
    schema_from_text,
    schema_to_text,
    tree_of_groups,
    with_columns,
)
from daqmill.outputs.columns import (
    STANDARD_COLUMNS,
    as_one_array,
    collection_to_arrow,
    records_to_arrow,
)
from daqmill.outputs.groups import RowGroup

EVENTS = "events"
_TYPES_KEY = b"podio"  # A table's schema has the types of its podio collections under this key.
_SCHEMA_NAME = "daqmill_podio_schema"  # the string in a file from which daqmill restores the table
_COLLECTIONS = TypeAdapter(dict[str, Collection])


def types_as_metadata(collections: Mapping[str, Collection]) -> dict[bytes, bytes]:
    """Return what a table's schema must hold, so that its columns can be written as podio's."""
    return {_TYPES_KEY: _COLLECTIONS.dump_json(dict(collections))}


@lru_cache
def _parse_types(text: bytes) -> dict[str, Collection]:
    return _COLLECTIONS.validate_json(text)


def _typed(schema: pa.Schema) -> dict[str, Collection]:
    return _parse_types(schema.metadata[_TYPES_KEY])


def parameter_type(name: str) -> pa.DataType:
    """Return the type of a column with the keys or the values of the frames' parameters."""
    kind = PARAMETER_TYPES.get(name.removesuffix("Values"), STRING)
    item = pa.large_string() if kind == STRING else pa.from_numpy_dtype(NUMBERS[kind][1])
    for _ in range(1 + name.endswith("Values")):
        item = pa.large_list(pa.field("item", item, nullable=False))
    return item


class PodioGroups(TreeGroups):
    """The row groups of the category `events`. The footer holds all other categories."""

    def __init__(
        self,
        compression: str = "none",
        models: metadata.Models | None = None,
        categories: Mapping[str, Frames] | None = None,
    ) -> None:
        super().__init__(compression)
        self._models, self._categories = models or metadata.Models(), categories or {}

    def tree_name(self, schema: pa.Schema) -> str:
        return EVENTS

    def branches(self, table: pa.Table) -> list[Branch]:
        return _event_branches(table)[0]

    def header_and_footer(
        self, schema: pa.Schema, groups: Sequence[RowGroup], end: int
    ) -> tuple[bytes, bytes]:
        branches, collections = _event_branches(schema.empty_table())
        objects = [tree_of_groups(EVENTS, branches, groups)]
        listed = {EVENTS: collections} | {n: f.collections for n, f in self._categories.items()}
        small = {name: (f.entries, _small_category(f)) for name, f in self._categories.items()}
        small[METADATA] = 1, list(metadata.metadata_branches(listed, self._models))
        baskets = b""
        for name, (entries, branches) in small.items():
            data, index = tree.baskets_of(name, branches, self.compression)
            group = RowGroup(entries, data, index.tobytes(), end + len(baskets))
            objects.append(tree_of_groups(name, branches, [group] if entries else []))
            baskets += b"".join(self.place(group, end + len(baskets)))
        objects.append(tree.string_object(_SCHEMA_NAME, schema_to_text(schema)))
        kinds = (each.type for category in listed.values() for each in category.values())
        stored = (item for kind in kinds for item in (kind.data, *kind.lists.values()))
        classes = [*(item for item in stored if isinstance(item, Class)), *metadata.CLASSES]
        header, footer = records.header_and_footer(
            objects, end + len(baskets), self.compression, classes
        )
        return header, baskets + footer

    @classmethod
    def read(cls, file: BinaryIO, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        file_bytes = file.seek(0, SEEK_END)
        with uproot.open(file, array_cache=None) as root:
            schema, frames = schema_from_text(root[_SCHEMA_NAME]), Category(root, EVENTS)
            yield schema.empty_table()
            typed, schema = _typed(schema), with_columns(schema, columns)
            names = [name for name in schema.names if name in typed or name in PARAMETERS]
            others = pa.schema(field for field in schema if field.name not in names)
            about = TableMetadata.of(schema, "a podio file")
            for start, stop in read_steps(frames.entries, file_bytes):
                table = read_tree(root[EVENTS], about, others, start, stop)
                found = dict(zip(table.column_names, table.columns, strict=True))
                for name, layout in frames.read(names, start, stop).items():
                    column = collection_to_arrow(ak.Array(layout))
                    found[name] = (
                        to_type(name, column, typed[name].type)[0] if name in typed else column
                    )
                yield pa.table([found[each.name].cast(each.type) for each in schema], schema)


def _event_branches(table: pa.Table) -> tuple[list[Branch], dict[str, Collection]]:
    """Return all branches of the events, and the podio collections that they hold.

    A column without a podio type has the branches that it has in any TTree. Each of them is a
    collection of plain numbers, apart from the counters and those of the standard columns.
    """
    about, collections = TableMetadata.of(table.schema, "a podio file"), dict(_typed(table.schema))
    names = [n for n in table.column_names if n in collections or n in PARAMETERS]
    branches = _frame_branches(collections, {n: as_one_array(table[n]) for n in names}, len(table))
    standard = [name for name in table.column_names if name in STANDARD_COLUMNS]
    branches += table_to_branches(table.select(standard), about)
    plain = table_to_branches(table.drop_columns(standard + names), about)
    counters = {branch.counter for branch in plain}
    for branch in plain:
        if branch.name in counters:
            branches.append(branch)
            continue
        # podio has no collection of booleans.
        values = branch.values.view(np.uint8) if branch.values.dtype == bool else branch.values
        kind = user_data(str(number_type(values.dtype)))
        offsets = np.arange(len(table) + 1) if branch.offsets is None else branch.offsets
        branches += vector_branches(branch.name, kind.data, offsets, pa.array(values))
        collections[branch.name] = Collection(collection_id(branch.name), kind)
    seen = set[str]()
    for branch in branches:
        if branch.name in seen:
            raise TypeError(f"two branches would be called {branch.name!r}; rename one")
        seen.add(branch.name)
    return branches, collections


def _small_category(frames: Frames) -> list[Branch]:
    typed = frames.collections
    columns = {
        name: to_type(name, column, typed[name].type)[0] if name in typed else column
        for name, column in frames.columns.items()
    }
    return _frame_branches(typed, columns, frames.entries)


def _frame_branches(
    collections: Mapping[str, Collection], columns: Mapping[str, pa.Array], entries: int
) -> list[Branch]:
    """Return the branches of columns that have their podio types, and those of the parameters."""
    branches = []
    for name, collection in collections.items():
        branches += _collection_branches(name, collection.type, *split_lists(columns[name]))
    for name in PARAMETERS:
        kind = parameter_type(name)
        offsets, items = np.zeros(entries + 1, np.int64), pa.array([], kind.value_type)
        if name in columns:
            offsets, items = as_lists(columns[name].cast(kind))
        item = PARAMETER_TYPES.get(name.removesuffix("Values"), STRING)
        branches += vector_branches(name, item, offsets, items)
    return branches


def _collection_branches(
    name: str, kind: CollectionType, offsets: I64, items: pa.Array
) -> list[Branch]:
    if not kind.lists:
        return vector_branches(name + SUBSET_SUFFIX * kind.is_subset, kind.data, offsets, items)
    members, branches = {field.name: items.field(field.name) for field in items.type}, []
    for member, item in kind.lists.items():
        values, bounds = members.pop(member), offsets
        if kind.has_range(member):  # An object names its stretch of the event's values.
            ranges, values = split_lists(values)
            bounds = ranges[offsets]
            first = np.repeat(bounds[:-1], np.diff(offsets))
            for edge, at in ("begin", ranges[:-1]), ("end", ranges[1:]):
                members[f"{member}_{edge}"] = pa.array((at - first).astype(np.uint32))
        branches += vector_branches(list_branch(name, member), item, bounds, values)
    return vector_branches(name, kind.data, offsets, records_to_arrow(members)) + branches
