"""The types of podio collections, as an output must know them."""

from dataclasses import dataclass, field, replace

from daqmill.data.links import UNSET_INDEX
from daqmill.formats.root.classes import NUMBERS, Class, Member, Type, number_type, type_name

OBJECT_ID = Class(
    "podio::ObjectID",
    1,
    (Member("index", "int", default=UNSET_INDEX), Member("collectionID", "unsigned int")),
)
LINK_DATA = Class("podio::LinkData", 1, (Member("weight", "float", default=1),))


@dataclass(frozen=True)
class CollectionType:
    """A type of collection, and the classes that store it."""

    name: str  # such as "edm4hep::ClusterCollection"
    schema_version: int
    data: Type  # the type of its stored items; OBJECT_ID for a subset collection
    lists: dict[str, Type] = field(default_factory=dict)  # by relation and by vector member
    # The types of collection that each relation may lead into, where that is known. The links of a
    # subset collection have the name "".
    targets: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_subset(self) -> bool:
        return type_name(self.data) == OBJECT_ID.name

    @property
    def item(self) -> str:
        """The type of its objects, such as "edm4hep::Cluster"."""
        return self.name.removesuffix("Collection")

    def as_subset(self) -> "CollectionType":
        return replace(self, data=OBJECT_ID, lists={}, targets={"": [self.name]})

    def has_range(self, member: str) -> bool:
        """Whether each object has a list of this member, and not one value."""
        members = self.data.members if isinstance(self.data, Class) else ()
        return any(each.name == f"{member}_begin" for each in members)


@dataclass(frozen=True)
class Collection:
    """One collection of a podio file."""

    id: int
    type: CollectionType


def user_data(number: str) -> CollectionType:
    """Return the type of a collection of plain numbers."""
    dtype = NUMBERS[number][1]
    name = number if dtype.kind == "f" else f"{dtype.name}_t"
    return CollectionType(f"podio::UserDataCollection<{name}>", 1, number_type(dtype) or number)


def link_collection(start: str, end: str) -> CollectionType:
    """Return the type of podio's weighted links between the objects of two types."""
    lists: dict[str, Type] = {"from": OBJECT_ID, "to": OBJECT_ID}
    return CollectionType(f"podio::LinkCollection<{start},{end}>", 1, LINK_DATA, lists)
