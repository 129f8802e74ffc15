"""The tables that wire components."""

from datetime import datetime
from fractions import Fraction
from math import isfinite, prod
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from daqmill.section import AnyCase, ConfigPath, Listed, Name, Section
from daqmill.units import SECOND, Duration, Tick, TimeZone

MAX_TRIGGERS = 64
MAX_BINS = 20_000_000
# Far longer than sound code takes for one event, and short enough to find a hang in a minute.
TIMEOUT_PICOSECONDS = 10 * SECOND

Select: TypeAlias = str | tuple[str, ...]
# A time, or an integer when building by number.
Keys: TypeAlias = int | str
Names: TypeAlias = Annotated[tuple[Name, ...], Listed]


def _named(use: Any) -> Any:
    if callable(use):
        raise ValueError('name it, as "file.py:name" or, in a notebook, "__main__:name"')
    return use


class Resource(Section):
    """One object for all events, made once in each worker. Any other key is a parameter."""

    model_config = ConfigDict(extra="allow")

    use: Annotated[str, BeforeValidator(_named)]
    """A built-in, `"file.py:name"` or `"package.module:name"`."""


class Component(Resource):
    """Factories, triggers, unfolders, folders and processors. Any other key is a parameter."""

    inputs: Annotated[dict[str, str] | tuple[str, ...], Listed] = ()
    """What each argument gets, by name or in order. By default, what is named like it."""
    reach: Keys | None = None
    """How far it sees beyond each event or timeslice: a time, or an integer by number."""
    timeout: Duration = TIMEOUT_PICOSECONDS
    """How long one event may take."""


class Factory(Component):
    """Makes a collection, which is named like the table."""

    level: Name = "event"
    """The level whose events it is called on."""
    outputs: Names | None = None
    """Other names for the collections that it makes."""
    pool: Name | None = None
    """A pool of mappers of its own, which is started and scaled apart."""


class Trigger(Component):
    """An event is accepted if any trigger of its level fires."""

    level: Name = "event"
    """The level whose events it decides on."""
    prescale: Annotated[int, Field(ge=1, lt=2**63)] = 1
    """Keep one in this many of the events that it fires on."""


class Unfolder(Component):
    """Splits parents into children."""

    parent: Name = "timeslice"
    """The level that it splits, or the condition that it joins."""
    child: Name = "event"
    """The level that it makes."""


class Folder(Component):
    """Makes a collection of each parent from its children."""

    parent: Name | None = None
    """The level that gets the result. By default, the one that `child` was unfolded from."""
    child: Name = "event"
    """The level that it reads."""
    outputs: Names | None = None
    """Other names for the collections that it makes."""
    select: Select = "accepted"
    """The children that it sees: `"accepted"`, `"all"` or trigger names."""


class Processor(Component):
    """Sees events in order, and keeps a state."""

    level: Name = "event"
    """The level whose events it sees."""
    select: Select = "accepted"
    """The events that it sees: `"accepted"`, `"all"` or trigger names."""


def _ranges(given: Any) -> Any:
    return [given] if isinstance(given, list | tuple) and _flat(given) else given


def _flat(items: Any) -> bool:
    return not any(isinstance(item, list | tuple) for item in items)


class Histogram(Section):
    """Shown live, and saved in the run's `histograms.root`."""

    x: str
    """An input and its field, such as `"hits.energy"`."""
    y: str | None = None
    """The same, for a second axis."""
    bins: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Listed] = (100,)
    """One number, or one for each axis; 20 million bins at most in all."""
    range: Annotated[tuple[tuple[float, float], ...], BeforeValidator(_ranges)]
    """`[low, high]`, or one such pair for each axis."""
    level: Name = "event"
    """The level whose events fill it."""
    select: Select = "accepted"
    """The events that fill it: `"accepted"`, `"all"` or trigger names."""

    @property
    def axes(self) -> list[tuple[str, int, float, float]]:
        """The quantity, number of bins, low edge and high edge of each axis."""
        quantities = [self.x] if self.y is None else [self.x, self.y]
        return [
            (quantity, self.bins[-axis], *self.range[-axis])
            for axis, quantity in enumerate(quantities)
        ]

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not {len(self.bins), len(self.range)} <= {1, 1 if self.y is None else 2}:
            raise ValueError("give `bins` and `range` once, or once for each of x and y")
        if not all(low < high and isfinite(high - low) for low, high in self.range):
            raise ValueError("`range` must be [low, high], with low below high")
        if prod(bins for _, bins, _, _ in self.axes) > MAX_BINS:
            raise ValueError(f"has more than the limit of {MAX_BINS:,} bins")
        return self


class Condition(Section):
    """A level of intervals, each up to the key of the next. Give `url`, `kind` or `every`."""

    url: ConfigPath | None = None
    """A CSV log, with a row for each interval."""
    kind: (
        Annotated[Literal["begin of run", "spill on", "scaler", "slow control", "other"], AnyCase]
        | None
    ) = None
    """Each event of this kind in the data begins an interval."""
    every: Keys | None = None
    """A fixed grid, as for subruns: a time, or an integer by number."""
    max_age: Keys | None = None
    """How long an interval lasts at most: a time, or an integer by number."""
    column: str | None = None
    """The log's column of keys. By default, the one named like a time or date, or `number`."""
    tick: Tick = Fraction(SECOND)
    """The unit of a log's times, where they are numbers, unless its heading gives one."""
    origin: datetime | None = None
    """What the log's clock showed at key 0. By default, the run's origin, from the sources."""
    timezone: TimeZone | None = None
    """The zone of a log's dates: a name such as `"Europe/Berlin"`, or an offset such as
    `"+01:00"`. By default, the offset of the origin."""
    date_format: str | None = None
    """How dates are spelt, for `strptime`; needed only where they are ambiguous."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark; needed only where it is ambiguous."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if [self.url, self.kind, self.every].count(None) != 2:
            raise ValueError("give one of `url`, `kind` and `every`")
        return self


class ListedStage(Section):
    """An explicit list of stages, in place of the automatic one."""

    pool: Name
    """`"atp"`, `"unfolder"`, `"mapper"`, `"folder"` or a pool of mappers."""
    run: Names
    """Components, each after those that it needs."""


class Components(Section):
    factories: dict[Name, Factory] = {}
    triggers: dict[Name, Trigger] = Field({}, max_length=MAX_TRIGGERS)
    unfolders: dict[Name, Unfolder] = {}
    folders: dict[Name, Folder] = {}
    processors: dict[Name, Processor] = {}
    histograms: dict[Name, Histogram] = {}
    conditions: dict[Name, Condition] = {}
    resources: dict[Name, Resource] = {}
    stages: tuple[ListedStage, ...] | None = None
