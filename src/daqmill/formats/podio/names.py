"""The rules by which podio names the branches of its collections, today and before version 0.17."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from daqmill.formats.podio.branches import Branches

METADATA = "podio_metadata"
EVENT_HEADER = "EventHeader"
SUBSET_SUFFIX = "_objIdx"
# The frame's parameters have a branch of keys and one of values for each of these C++ types.
PARAMETER_TYPES = {"GPInt": "int", "GPFloat": "float", "GPDouble": "double", "GPString": "string"}
PARAMETERS = [kind + part for kind in PARAMETER_TYPES for part in ("Keys", "Values")]

# The older layout numbers its relations, and only those to many objects show their names in the
# data. These are the names of the others in the EDM4hep of that time, by the end of the class name.
_OLD_SINGLE_RELATIONS = {
    "::ReconstructedParticleData": ["startVertex", "particleIDUsed"],
    "::VertexData": ["associatedParticle"],
    "::SimTrackerHitData": ["MCParticle"],
    "::CaloHitContributionData": ["particle"],
    "::RecDqdxData": ["track"],
    "::RecoParticleVertexAssociationData": ["rec", "vertex"],
    "AssociationData": ["rec", "sim"],
}


@dataclass(frozen=True)
class StoredCollection:
    """The branches that hold one collection."""

    items: str  # the branch of its objects or, for a subset collection, of its links
    lists: dict[str, str] = field(default_factory=dict)  # by relation and by vector member
    is_subset: bool = False


def list_branch(collection: str, member: str) -> str:
    """Return the name of the branch that holds a relation or a vector member."""
    return f"_{collection}_{member}"


def has_old_layout(branches: Branches) -> bool:
    return any("#" in name for name in branches.names)


def stored_collections(branches: Branches, listed: Collection[str]) -> dict[str, StoredCollection]:
    """Return the collections that the metadata have `listed`, or without those all that show."""
    names = [name for name in branches.names if name not in PARAMETERS]
    found = _old_layout(branches, names) if has_old_layout(branches) else _layout(names, listed)
    found = {name: found[name] for name in sorted(found) if name in listed or not listed}
    return found | {name: StoredCollection(name) for name in PARAMETERS if name in branches.names}


def _layout(names: list[str], listed: Collection[str]) -> dict[str, StoredCollection]:
    found = {}
    for name in names:
        if name.endswith(SUBSET_SUFFIX) and name not in listed:
            found[name.removesuffix(SUBSET_SUFFIX)] = StoredCollection(name, is_subset=True)
        elif name in listed or not name.startswith("_"):
            found[name] = StoredCollection(name)
    for name in names:
        # The names of collections and of members may both have "_". The longest collection wins.
        ends = (end for end in range(len(name) - 1, 1, -1) if name[end] == "_" == name[0])
        if end := next((end for end in ends if name[1:end] in found), 0):
            found[name[1:end]].lists[name[end + 1 :]] = name
    return found


def _old_layout(branches: Branches, names: list[str]) -> dict[str, StoredCollection]:
    """Relations are `NAME#0` and so on, and vector members are `NAME_0` and so on."""

    def numbered(prefix: str) -> list[str]:
        return list(takewhile(present.__contains__, (f"{prefix}{n}" for n in count())))

    present, found = set(names), {}
    for name in dict.fromkeys(name.partition("#")[0] for name in names):
        members, relations = branches.members(name) if name in present else [], numbered(f"{name}#")
        if relations and not members:
            found[name] = StoredCollection(relations[0], is_subset=True)
            continue
        # The objects have their ranges in this order: vector members, then relations to many.
        ranges = [member.removesuffix("_begin") for member in members if member.endswith("_begin")]
        lists = dict(zip(ranges, numbered(f"{name}_"), strict=False))
        many, item = ranges[len(lists) :], branches.item_name(name)
        singles = next((v for end, v in _OLD_SINGLE_RELATIONS.items() if item.endswith(end)), [])
        if not item.startswith("edm4hep::") or len(many + singles) != len(relations):
            singles = [f"relation{number}" for number in range(len(many), len(relations))]
        found[name] = StoredCollection(
            name, lists | dict(zip(many + singles, relations, strict=False))
        )
    taken = {branch for each in found.values() for branch in each.lists.values()}
    return {name: each for name, each in found.items() if name not in taken}
