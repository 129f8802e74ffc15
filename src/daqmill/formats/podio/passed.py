"""What an output takes over from the podio files that its run reads."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import awkward as ak
import pyarrow as pa

from daqmill.data import arrays
from daqmill.errors import ConfigError
from daqmill.formats.podio.file import Category, PodioFile, reading, shared_file
from daqmill.formats.podio.metadata import Models, read_models, read_types
from daqmill.formats.podio.names import PARAMETERS, has_old_layout
from daqmill.formats.podio.source import PodioSource
from daqmill.formats.podio.types import (
    LINK_DATA,
    Collection,
    CollectionType,
    link_collection,
    user_data,
)
from daqmill.formats.root.classes import Class
from daqmill.outputs.columns import collection_to_arrow

# These categories describe a whole file, so they are copied from the first one.
_OF_THE_FILE = ("metadata", "meta", "configuration_metadata")
_RUNS = "runs"  # Its frames are copied from every file.


@dataclass(frozen=True)
class Frames:
    """All frames of a small category."""

    collections: dict[str, Collection]
    columns: dict[str, pa.Array]
    entries: int


@dataclass(frozen=True)
class Input:
    """The types and the data models of a run's first podio file. It is empty for other sources."""

    ids: dict[str, int] = field(default_factory=dict)
    types: dict[str, CollectionType] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # why a collection has no type
    models: Models = field(default_factory=Models)


def describe(source: PodioSource) -> Input:
    path = source.input_files()[0]
    with reading(path):
        frames = shared_file(path, source.category).frames
        return replace(_stored_types(frames), models=read_models(frames.metadata))


def other_categories(source: PodioSource) -> dict[str, Frames]:
    """Return the frames that describe the files and the runs, by category."""
    first, *rest = source.input_files()
    file = shared_file(first, source.category)
    if file.frames.metadata is None:
        return {}
    names = [name for name in (*_OF_THE_FILE, _RUNS) if name in file.categories - {source.category}]
    return {name: _frames([first, *rest] if name == _RUNS else [first], name) for name in names}


def _frames(paths: Iterable[Path], category: str) -> Frames:
    pieces, stored, entries = [], None, 0
    for path in paths:
        with closing(PodioFile(path, category)) as file, reading(path):
            if stored is None:
                stored = _stored_types(file.frames)
                names = [*stored.types, *(n for n in PARAMETERS if n in file.frames.collections)]
            pieces.append(file.read(names, 0, file.frames.entries))
            entries += file.frames.entries
    assert stored is not None
    for name, why in stored.refusals.items():
        raise ConfigError(f"{category}/{name} cannot be passed through: {why}")
    joined = {name: ak.Array(arrays.joined([piece[name] for piece in pieces])) for name in names}
    collections = {name: Collection(stored.ids[name], kind) for name, kind in stored.types.items()}
    return Frames(collections, {n: collection_to_arrow(c) for n, c in joined.items()}, entries)


def _stored_types(frames: Category) -> Input:
    # A collection whose file names no C++ class for it is written like any other without a type.
    stored = frames.collections.items()
    names = [
        n for n, each in stored if n not in PARAMETERS and frames.branches.item_name(each.items)
    ]
    if has_old_layout(frames.branches):
        why = "it has the layout of a podio before 0.17; make a new collection from it in a factory"
        return Input(frames.ids, refusals=dict.fromkeys(names, why))
    found, listed = Input(frames.ids), read_types(frames.metadata, frames.name)

    def target(branch: str) -> CollectionType:
        """Return the type of the collections that the links of a branch lead into."""
        ids = frames.values(branch, "collectionID")
        kinds = {kind.name: kind for name, kind in found.types.items() if frames.ids[name] in ids}
        if len(kinds) != 1:
            raise TypeError("without metadata its type is unknown; name it in `types` or `subsets`")
        return kinds.popitem()[1]

    def kind_of(name: str) -> CollectionType:
        stored, stated = frames.collections[name], listed.get(frames.ids[name])
        data = frames.branches.item_type(stored.items)
        lists = {member: frames.branches.item_type(each) for member, each in stored.lists.items()}
        if not isinstance(data, Class):
            return user_data(data)
        if stated:
            return CollectionType(*stated, data, lists)
        if stored.is_subset:
            return target(stored.items).as_subset()
        if data.name == LINK_DATA.name:
            return link_collection(*(target(stored.lists[end]).item for end in ("from", "to")))
        # podio gives each class the version of its data model's schema.
        return CollectionType(
            f"{data.name.removesuffix('Data')}Collection", data.version, data, lists
        )

    def needs_others(name: str) -> bool:
        stored = frames.collections[name]
        return stored.is_subset or frames.branches.item_name(stored.items) == LINK_DATA.name

    for name in sorted(names, key=needs_others):
        try:
            found.types[name] = kind_of(name)
        except TypeError as error:
            found.refusals[name] = str(error)
    return found
