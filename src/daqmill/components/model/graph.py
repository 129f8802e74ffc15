"""What a configuration compiles into: levels, and nodes that read and make their collections."""

from dataclasses import dataclass, field
from typing import Any

from daqmill.components.model.code import Code
from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest

TIMESLICE = "timeslice"
RUN = "run"
# Inputs that every level has.
SPECIAL = ("keys", "missing", "random")
# Collections for internal use have a slash in their name, which no user's can.
IDENTITY = "/identity"
UNTIL = "/until"


def link(parent: str) -> str:
    """The collection in which a joining unfolder leaves the key of each child's parent."""
    return f"{parent}/joined"


@dataclass(frozen=True)
class Input:
    # "own", "siblings", "parent", "children" or "resource"; or "parents", for what the timeslices
    # hold within the reach of an event
    relation: str
    level: str
    name: str  # a collection, a resource or one of SPECIAL
    source: int | None = None  # only the items of this source


@dataclass(eq=False)
class Node:
    """A step in the work on a slice: a component, a condition, a histogram or a decision."""

    kind: str
    name: str
    where: str  # its key in the configuration
    level: str  # whose events it is called on
    section: Any = None
    code: Code | None = None
    child: str = ""  # the level that it unfolds into, or folds
    reach: int = 0
    inputs: dict[str, Input] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)  # from the code's names to the level's
    needs: list["Node"] = field(default_factory=list)
    # Set when it is scheduled:
    sees_rejected: bool = False
    margin: int = 0  # how far beyond the slice later nodes need its results
    frees: tuple[str, ...] = ()  # levels whose rejected events nothing needs after it
    after_decision: bool = False  # its level's triggers have all run before it
    builds_events: bool = False  # an unfolder on the way from the sources to the events
    serves_plots: tuple[str, ...] = ()  # the histograms that need it, if a run's data do not

    @property
    def moves_hits(self) -> bool:
        """Whether it can give a timeslice the hits of another."""
        sees_others = any(wanted.relation == "siblings" for wanted in self.inputs.values())
        return self.kind == "factory" and self.level == TIMESLICE and sees_others

    @property
    def shares_hits(self) -> bool:
        """Whether only its children in other timeslices can tell which hits it leaves out."""
        exhaustive = self.code and self.code.declared.exhaustive
        return self.kind == "unfolder" and self.reach > 0 and not exhaustive


@dataclass
class Level:
    name: str
    maker: Node | None = None  # None for the level that the ATP builds
    ancestors: tuple[str, ...] = ()  # by unfolding, the nearest first
    raw: list[str] = field(default_factory=list)  # the collections that it starts with
    makers: dict[str, Node | None] = field(default_factory=dict)  # by collection
    decision: Node | None = None  # combines its triggers

    @property
    def intervals(self) -> bool:
        """Whether its rows are intervals of keys, which may span slices."""
        return self.maker is not None and self.maker.kind == "condition"

    @property
    def counted(self) -> bool:
        """Whether each row belongs to one slice."""
        section = self.maker.section if self.maker and self.intervals else None
        return not self.intervals or bool(section and section.every is None)


@dataclass
class Graph:
    config: Config
    levels: dict[str, Level]
    nodes: list[Node]
    resources: dict[str, Code]
    written: dict[str, list[str]]  # by output: its collections
    idle: list[Node]  # those of levels that this input does not have

    def level(self, name: str, key: str) -> Level:
        """The level that `key`, in the configuration, names."""
        if name not in self.levels:
            fix = suggest(name, self.levels)
            if name == "event":
                fix = 'make events in an [unfolders.*] table, or set level = "timeslice"'
            raise ConfigError(f"{key}: there is no level {name!r}; {fix}")
        return self.levels[name]

    def split(self, quantity: str) -> tuple[str, list[str]]:
        """A histogram's "timeslice.totals.events" as an input, and the fields within it."""
        path = quantity.split(".")
        at = 2 if path[0] in self.levels else 1
        return ".".join(path[:at]), path[at:]

    def maker(self, wanted: Input) -> Node | None:
        level = self.levels.get(wanted.level)
        return level.makers.get(wanted.name, level.maker) if level else None
