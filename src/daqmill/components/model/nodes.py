"""The nodes of a run's graph. Each is one step in the work on a slice, and has a type of its own.

A node says what the planner must know about it. The classes in `execution` do its work.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import ClassVar

from daqmill.components.model.code import Code
from daqmill.config import components as sections

# The names of the levels that daqmill itself provides.
TIMESLICE = "timeslice"
RUN = "run"
# Every level has these inputs besides its collections.
BUILT_IN_INPUTS = ("keys", "missing", "random")


class Relation(Enum):
    """Whose data an input holds, as seen from the event that a component is called on."""

    OWN = auto()
    SIBLINGS = auto()  # the events of the same level within reach, and the event itself
    PARENT = auto()
    TIMESLICES_IN_REACH = auto()
    CHILDREN = auto()
    RESOURCE = auto()


@dataclass(frozen=True)
class Input:
    """What one argument of a component, or one axis of a histogram, gets."""

    relation: Relation
    level: str  # empty for a resource
    name: str  # a collection, a resource or one of BUILT_IN_INPUTS
    source: int | None = None  # if set, only the items of the source with this index


@dataclass(eq=False, kw_only=True)
class Node:
    """One step in the work on a slice."""

    label: ClassVar[str]  # what `daqmill check` calls this type of node
    # If this is false, the node waits for the triggers unless something needs it for all events.
    always_sees_rejected: ClassVar[bool] = True

    name: str
    where: str  # the key of its table in the configuration, for messages
    level: str  # the level whose events it is called on
    reach: int = 0  # how far it sees beyond each event, in keys
    inputs: dict[str, Input] = field(default_factory=dict)  # by argument
    needs: list["Node"] = field(default_factory=list)  # the nodes that must run before it

    # The scheduler sets the following fields.
    sees_rejected: bool = False
    margin: int = 0  # how far beyond the slice later nodes need its results, in keys
    drops_rejected_of: tuple[str, ...] = ()  # levels whose rejected events no later node needs
    after_decision: bool = False  # whether all triggers of its level have run before it
    only_for_histograms: tuple[str, ...] = ()  # those that need it, if the run's data do not

    @property
    def title(self) -> str:
        return f"{self.label} {self.name} ({self.level})"

    @property
    def pool(self) -> str | None:
        """The workers that run it. None means that it is light enough to run in any of them."""
        return None

    @property
    def select(self) -> sections.Select | None:
        """The events that it is given, if its table can choose them."""
        return None

    @property
    def moves_hits(self) -> bool:
        """Whether it can give a timeslice the hits of another."""
        return False

    @property
    def resources(self) -> dict[str, str]:
        """The names of the resources that it takes, by argument."""
        inputs = self.inputs.items()
        return {key: each.name for key, each in inputs if each.relation is Relation.RESOURCE}


@dataclass(eq=False, kw_only=True)
class ConditionNode(Node):
    """The step that adds a level of intervals to a slice."""

    label = "condition"
    section: sections.Condition | None  # None for the level `run`, which has no table


@dataclass(eq=False, kw_only=True)
class DecisionNode(Node):
    """The step that accepts or rejects the events of a level, after all its triggers have run."""

    label = "decision"
    vetoes: list[str] = field(default_factory=list)  # the triggers that every event must pass


@dataclass(eq=False, kw_only=True)
class HistogramNode(Node):
    """The step that counts a slice into the bins of one histogram."""

    label = "histogram"
    always_sees_rejected = False
    section: sections.Histogram

    @property
    def select(self) -> sections.Select:
        return self.section.select


@dataclass(eq=False, kw_only=True)
class ComponentNode(Node):
    """A step that calls a function or class, which is the user's or a built-in."""

    level_key: ClassVar[str] = "level"  # the key of its table that sets `level`

    section: sections.Component
    code: Code
    # The names of its collections, by the names that the code gives them.
    outputs: dict[str, str] = field(default_factory=dict)

    @property
    def pool(self) -> str:
        return "mapper"

    @property
    def output_level(self) -> str:
        """The level that gets its collections."""
        return self.level

    @property
    def shares_hits(self) -> bool:
        """Whether only its children in other timeslices can tell which hits it leaves out."""
        return False


@dataclass(eq=False, kw_only=True)
class FactoryNode(ComponentNode):
    """A component that makes collections of each event."""

    label = "factory"
    always_sees_rejected = False
    section: sections.Factory

    @property
    def pool(self) -> str:
        return self.section.pool or "mapper"

    @property
    def moves_hits(self) -> bool:
        sees_siblings = any(each.relation is Relation.SIBLINGS for each in self.inputs.values())
        return self.level == TIMESLICE and sees_siblings


@dataclass(eq=False, kw_only=True)
class TriggerNode(ComponentNode):
    """A component that fires on some events."""

    label = "trigger"
    section: sections.Trigger


@dataclass(eq=False, kw_only=True)
class UnfolderNode(ComponentNode):
    """A component that splits the events of `level` into those of a new level."""

    label = "unfolder"
    level_key = "parent"
    section: sections.Unfolder
    # The scheduler sets this if the unfolder lies on the way from the sources to the events.
    builds_events: bool = False

    @property
    def child(self) -> str:
        return self.section.child

    @property
    def title(self) -> str:
        return f"{self.label} {self.name} ({self.level} to {self.child})"

    @property
    def pool(self) -> str:
        return "unfolder"

    @property
    def output_level(self) -> str:
        return self.child

    @property
    def shares_hits(self) -> bool:
        return self.reach > 0 and not self.code.declared.exhaustive


@dataclass(eq=False, kw_only=True)
class JoinNode(ComponentNode):
    """An unfolder whose parent is a condition. It chooses a parent for each event of `level`."""

    label = "join"
    level_key = "child"
    always_sees_rejected = False
    section: sections.Unfolder

    @property
    def condition(self) -> str:
        return self.section.parent

    @property
    def title(self) -> str:
        return f"{self.label} {self.name} ({self.condition} to {self.level})"

    @property
    def pool(self) -> str:
        return "unfolder"


@dataclass(eq=False, kw_only=True)
class FolderNode(ComponentNode):
    """A component that makes collections of each event of `level` from its children."""

    label = "folder"
    level_key = "parent"
    section: sections.Folder

    @property
    def child(self) -> str:
        return self.section.child

    @property
    def title(self) -> str:
        return f"{self.label} {self.name} ({self.child} to {self.level})"

    @property
    def pool(self) -> str:
        return "folder"

    @property
    def select(self) -> sections.Select:
        """The children that it is given."""
        return self.section.select


@dataclass(eq=False, kw_only=True)
class ProcessorNode(ComponentNode):
    """The method `parallel` of a processor. The tap calls its other methods."""

    label = "processor"
    always_sees_rejected = False
    section: sections.Processor

    @property
    def select(self) -> sections.Select:
        return self.section.select
