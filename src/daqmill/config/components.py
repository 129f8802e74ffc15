"""The tables that wire components."""

from datetime import datetime
from fractions import Fraction
from math import isfinite, prod
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from daqmill.config.section import AnyCase, ConfigPath, Name, Section
from daqmill.config.units import SECOND, Duration, Tick

MAX_TRIGGERS = 64
MAX_BINS = 20_000_000

Select: TypeAlias = str | tuple[str, ...]
# A time, or an integer when building by number.
Keys: TypeAlias = int | str


class Resource(Section):
    """Keys that are not named here are the parameters of what `use` names."""

    model_config = ConfigDict(extra="allow")

    use: str
    """A built-in, "file.py:name" or "package.module:name"."""


class Component(Resource):
    inputs: dict[str, str] | tuple[str, ...] = ()
    """What each argument gets, by name or in order; by default what is named like it."""
    reach: Keys | None = None
    """How far it sees beyond each event or timeslice."""
    timeout: Duration = 10 * SECOND
    """How long one event may take."""


class Factory(Component):
    level: Name = "event"
    outputs: tuple[Name, ...] | None = None
    """Other names for the collections that it makes."""
    pool: Name | None = None
    """The pool of mappers that runs it."""


class Trigger(Component):
    level: Name = "event"
    prescale: Annotated[int, Field(ge=1, lt=2**63)] = 1
    """Keep one in this many of the events that it fires on."""


class Unfolder(Component):
    parent: Name = "timeslice"
    child: Name = "event"


class Folder(Component):
    parent: Name | None = None
    """By default, the level that `child` was unfolded from."""
    child: Name = "event"
    outputs: tuple[Name, ...] | None = None
    select: Select = "accepted"
    """The children that it sees: "accepted", "all" or trigger names."""


class Processor(Component):
    level: Name = "event"
    select: Select = "accepted"


def _ranges(given: Any) -> Any:
    return [given] if isinstance(given, list | tuple) and _flat(given) else given


def _flat(items: Any) -> bool:
    return not any(isinstance(item, list | tuple) for item in items)


class Histogram(Section):
    x: str
    """A collection or source, and its field: "hits.energy"."""
    y: str | None = None
    bins: Annotated[
        tuple[Annotated[int, Field(ge=1)], ...],
        BeforeValidator(lambda bins: bins if isinstance(bins, list | tuple) else [bins]),
    ] = (100,)
    """A number, or one for each axis."""
    range: Annotated[tuple[tuple[float, float], ...], BeforeValidator(_ranges)]
    """[low, high], or one such pair for each axis."""
    level: Name = "event"
    select: Select = "accepted"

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
    """A level of intervals: each lasts from its key to that of the next."""

    url: ConfigPath | None = None
    """A CSV log, with a row for each interval."""
    kind: (
        Annotated[Literal["begin of run", "spill on", "scaler", "slow control", "other"], AnyCase]
        | None
    ) = None
    """Or: the events of this kind in the data."""
    every: Keys | None = None
    """Or: a fixed grid, as for subruns."""
    max_age: Keys | None = None
    """How long an interval lasts at most."""
    column: str | None = None
    """The log's column of keys; "time" or "number" by default, as the build mode."""
    tick: Tick = Fraction(SECOND)
    """The unit of a log's times, where they are numbers."""
    origin: datetime | None = None
    """The date and time of key 0, where a log's times are dates."""
    date_format: str | None = None
    """How dates are spelt, for `strptime`; needed only where they are ambiguous."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark; needed only where it is ambiguous."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if [self.url, self.kind, self.every].count(None) != 2:
            raise ValueError("give one of `url`, `kind` and `every`")
        return self


class Stop(Section):
    """An entry of an explicit stage list."""

    pool: Name
    """"atp", "unfolder", "mapper", "folder" or a pool of mappers."""
    run: tuple[Name, ...]
    """Components, in order."""


class Components(Section):
    factories: dict[Name, Factory] = {}
    triggers: dict[Name, Trigger] = Field({}, max_length=MAX_TRIGGERS)
    unfolders: dict[Name, Unfolder] = {}
    folders: dict[Name, Folder] = {}
    processors: dict[Name, Processor] = {}
    histograms: dict[Name, Histogram] = {}
    conditions: dict[Name, Condition] = {}
    resources: dict[Name, Resource] = {}
    stages: tuple[Stop, ...] | None = None
    """Where each component runs, in place of the automatic choice."""
