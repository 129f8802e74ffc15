"""The tree `podio_metadata`, which names the collections, their types and the data models."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import uproot

from daqmill.formats.podio.types import Collection
from daqmill.formats.root.branches import Branch
from daqmill.formats.root.classes import STRING, Class, Member, type_name
from daqmill.formats.root.elements import object_branches, vector_branches

# This is the first release of podio that lists collections as daqmill does. podio chooses how to
# read a file by the version that the file states.
_PODIO_VERSION = (1, 3, 0)
_VERSION_PARTS = ("major", "minor", "patch")
_VERSION = Class(
    "podio::version::Version", 1, tuple(Member(name, "unsigned short") for name in _VERSION_PARTS)
)
_COLLECTION_INFO = Class(
    "podio::root_utils::CollectionWriteInfo",
    1,
    (
        Member("collectionID", "unsigned int"),
        Member("dataType", STRING),
        Member("isSubset", "bool"),
        Member("schemaVersion", "unsigned int"),
        Member("name", STRING),
        Member("storageType", STRING),
    ),
)
_DEFINITION = Class("tuple<string,string>", 1, (Member("_1", STRING), Member("_0", STRING)))
CLASSES = (_VERSION, _COLLECTION_INFO, _DEFINITION)
_DEFINITIONS, _INFO_SUFFIX, _VERSION_SUFFIX = (
    "EDMDefinitions",
    "___CollectionTypeInfo",
    "___Version",
)
_MEMBER_HEADER_BYTES = 6  # A byte count and a version come before the strings of a member.


@dataclass(frozen=True)
class Models:
    """The data models that a file names."""

    definitions: dict[str, str] = field(default_factory=dict)  # as JSON, by name
    versions: dict[str, tuple[int, ...]] = field(default_factory=dict)


def metadata_branches(
    categories: Mapping[str, Mapping[str, Collection]], models: Models
) -> Iterator[Branch]:
    """Yield the branches of the tree, which has one entry."""
    for category, collections in categories.items():
        types = [each.type for each in collections.values()]
        yield from _one_vector(
            category + _INFO_SUFFIX,
            _COLLECTION_INFO,
            pa.array([each.id for each in collections.values()], pa.uint32()),
            _texts(each.name for each in types),
            pa.array([each.is_subset for each in types], pa.bool_()),
            pa.array([each.schema_version for each in types], pa.uint32()),
            _texts(collections),
            _texts(f"std::vector<{type_name(each.data)}>" for each in types),
        )
    yield from object_branches("PodioBuildVersion", _VERSION, _PODIO_VERSION)
    texts = models.definitions
    yield from _one_vector(_DEFINITIONS, _DEFINITION, _texts(texts.values()), _texts(texts))
    for name, version in models.versions.items():
        yield from object_branches(name + _VERSION_SUFFIX, _VERSION, version)


def _texts(texts: Any) -> pa.Array:
    return pa.array(list(texts), pa.string())


def _one_vector(name: str, kind: Class, *members: pa.Array) -> list[Branch]:
    items = pa.StructArray.from_arrays(members, [member.name for member in kind.members])
    return vector_branches(name, kind, np.array([0, len(items)]), items)


def read_models(metadata: Any) -> Models:
    """Return the data models that a file's metadata name."""
    if metadata is None or _DEFINITIONS not in (names := metadata.keys(recursive=False)):
        return Models()
    is_tree = isinstance(metadata, uproot.TTree)
    parts = (_values(metadata[f"{_DEFINITIONS}.{'_' * is_tree}{n}"]) for n in (0, 1))
    models = Models(dict(zip(*parts, strict=True)))
    for name in models.definitions:
        if name + _VERSION_SUFFIX in names:
            (version,) = metadata[name + _VERSION_SUFFIX].array().to_list()
            models.versions[name] = tuple(version.values() if is_tree else version)
    return models


def read_types(metadata: Any, category: str) -> dict[int, tuple[str, int]]:
    """Return the name of the type and the schema version that each `collectionID` has."""
    name = category + _INFO_SUFFIX
    if metadata is None or name not in metadata.keys(recursive=False):
        return {}
    # Before podio 1.3, each collection had a tuple instead of a class.
    for members in ("collectionID", "dataType", "schemaVersion"), ("_0", "_1", "_3"):
        if set(members) <= {key.rpartition(".")[2] for key in metadata[name].keys()}:  # noqa: SIM118
            ids, *rest = (_values(metadata[f"{name}.{member}"]) for member in members)
            return dict(zip(ids, zip(*rest, strict=True), strict=True))
    return {}


def _values(branch: Any) -> list[Any]:
    """Return the one entry of a member. uproot cannot always tell that a tuple has strings."""
    if isinstance(branch, uproot.TBranch) and branch.member("fStreamerType") > 100:
        strings = uproot.containers.AsArray(True, False, uproot.containers.AsString(False), ())
        return list(branch.array(uproot.AsObjects(strings, branch), library="np")[0])
    return list(branch.array()[0].to_list())
