"""The graph of a run: its levels, and the nodes that read and make their collections."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from daqmill.components.model.code import Code
from daqmill.components.model.nodes import ComponentNode, ConditionNode, DecisionNode, Input, Node
from daqmill.config.schema import Config
from daqmill.errors import ConfigError, suggest

N = TypeVar("N", bound=Node)

# Collections for internal use have a slash in their name, which no user's collection can have.
IDENTITY = "/identity"  # a hash that tells each event from the others of its level
EVENT_KEY = "/event_key"  # in a run with changes, the key of the event that a subevent is part of
UNTIL = "/until"  # the key at which each interval of a condition ends


def join_column(condition: str) -> str:
    """The internal collection in which a join leaves the key of each event's parent."""
    return f"{condition}/joined"


def of_type(node_type: type[N], nodes: Iterable[Node]) -> list[N]:
    return [node for node in nodes if isinstance(node, node_type)]


@dataclass
class Level:
    """A kind of event, such as timeslice, event or subevent, and where its collections are made."""

    name: str
    maker: Node | None = None  # an unfolder or a condition; None for the level that the ATP builds
    ancestors: tuple[str, ...] = ()  # the levels that it is unfolded from, the nearest first
    raw: list[str] = field(default_factory=list)  # the collections that it starts with
    makers: dict[str, Node | None] = field(default_factory=dict)  # by collection; None for sources
    decision: DecisionNode | None = None  # None if it has no triggers

    @property
    def is_condition(self) -> bool:
        """Whether its rows are intervals of keys, which may span slices."""
        return isinstance(self.maker, ConditionNode)

    @property
    def is_counted(self) -> bool:
        """Whether each row belongs to one slice. That of `run` and those of a grid do not."""
        if not isinstance(self.maker, ConditionNode):
            return True
        return self.maker.section is not None and self.maker.section.every is None


@dataclass
class Graph:
    """All levels and nodes of a configuration, whether or not a run needs them."""

    config: Config
    levels: dict[str, Level] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    resources: dict[str, Code] = field(default_factory=dict)
    written: dict[str, list[str]] = field(default_factory=dict)  # the collections, by output
    # The components of levels that this input does not have, such as timeslices in a replay.
    idle: list[ComponentNode] = field(default_factory=list)

    @property
    def components(self) -> list[ComponentNode]:
        return of_type(ComponentNode, self.nodes)

    def level(self, name: str, key: str) -> Level:
        """The level that the configuration names at `key`. Raises ConfigError."""
        if name not in self.levels:
            fix = suggest(name, self.levels)
            if name == "event":
                fix = 'make events in an [unfolders.*] table, or set level = "timeslice"'
            raise ConfigError(f"{key}: there is no level {name!r}; {fix}")
        return self.levels[name]

    def split_quantity(self, quantity: str) -> tuple[str, list[str]]:
        """Split a histogram's "timeslice.totals.events" into an input and the fields within it."""
        path = quantity.split(".")
        at = 2 if path[0] in self.levels else 1
        return ".".join(path[:at]), path[at:]

    def maker(self, wanted: Input) -> Node | None:
        """The node that makes an input. None means that it is a resource, or that the ATP does."""
        level = self.levels.get(wanted.level)
        return level.makers.get(wanted.name, level.maker) if level else None
