"""The tables that configure components, histograms, conditions and stages."""

from collections.abc import Mapping
from datetime import datetime
from fractions import Fraction
from math import isfinite, prod
from typing import Annotated, Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    model_validator,
)

from daqmill.config.settings import as_text
from daqmill.errors import suggest
from daqmill.rows import END, START
from daqmill.section import AnyCase, ConfigPath, Listed, Name, Section
from daqmill.units import SECOND, Duration, Tick, TimeZone

# Each trigger has one bit in an event's 64-bit mask.
MAX_TRIGGERS = 64
# A matrix of 8192 x 8192 fits. The counts then take 560 MB, and an object of ROOT holds 1 GB.
MAX_BINS = 70_000_000
# A table makes at most this many histograms. Writing each costs about a millisecond.
MAX_MEMBERS = 10_000
# Each corner of a polygon costs about a nanosecond for each point that is tested.
MAX_CORNERS = 1000
# This is far longer than sound code takes for one event, and short enough to find a hang within a
# minute.
TIMEOUT_PICOSECONDS = 10 * SECOND
# A slice may stand still for so many times the `timeout` of the components that have it. That
# bounds what has no timeout of its own: compiling, resources, a processor's `end`, and writing.
_STALL_TIMEOUTS = 60
# Compiling takes many seconds on a busy host, however short a `timeout` is.
LEAST_STALL_SECONDS = 60
# Every slice carries the values of all live channels, so a condition has at most this many.
MAX_CHANNELS = 256
# The name of a process variable must fit into one datagram of a search.
_MAX_CHANNEL_CHARACTERS = 500

Channels: TypeAlias = Annotated[
    dict[Name, Annotated[str, Field(min_length=1, max_length=_MAX_CHANNEL_CHARACTERS)]],
    Field(min_length=1, max_length=MAX_CHANNELS),
]
Select: TypeAlias = str | tuple[str, ...]
# A range of keys is a time, or an integer when building by number. It is converted when the
# components are planned, because a replay takes its kind of key from the recorded run.
Keys: TypeAlias = int | str
# This becomes part of the name of a histogram, in which ROOT gives other characters a meaning.
Label: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,48}$")]
Names: TypeAlias = Annotated[tuple[Name, ...], Listed]


def stall_seconds(timeout: int) -> float:
    """For how long a slice may make no progress in components with this `timeout`."""
    return max(_STALL_TIMEOUTS * timeout / SECOND, LEAST_STALL_SECONDS)


def _refuse_callable(use: Any) -> Any:
    if callable(use):
        raise ValueError('give its name, as "file.py:name" or, in a notebook, "__main__:name"')
    return use


class Resource(Section):
    """A resource is one object for all events, which each worker makes once. Any key that is not
    listed here is a parameter of its code."""

    model_config = ConfigDict(extra="allow")

    use: Annotated[str, BeforeValidator(_refuse_callable)]
    """The code to run: the name of a built-in, `"file.py:name"` or `"package.module:name"`."""


class Component(Resource):
    """Factories, triggers, unfolders, folders and processors are components. Any key that is not
    listed here is a parameter of the component's code."""

    inputs: Annotated[dict[str, str] | tuple[str, ...], Listed] = ()
    """The input that each argument of the code gets, by name or in order. By default, an argument
    gets the input of the same name."""
    reach: Keys | None = None
    """How far the component sees beyond each event or timeslice. It is a time, or an integer when
    building by number."""
    timeout: Duration = TIMEOUT_PICOSECONDS
    """How long the component may take for one event."""


class Factory(Component):
    """A factory makes a collection, which has the name of the factory's table."""

    level: Name = "event"
    """The level whose events the factory is called on."""
    outputs: Names | None = None
    """Other names for the collections that the factory makes."""
    pool: Name | None = None
    """The name of a separate pool of mappers for this factory, which is started and scaled apart
    from the others."""


class Trigger(Component):
    """A trigger selects events. An event is accepted if any trigger of its level fires, and no
    `veto` rejects it."""

    level: Name = "event"
    """The level whose events the trigger decides on."""
    prescale: Annotated[int, Field(ge=1, lt=2**63)] = 1
    """The trigger keeps one in this many of the events that it fires on."""


class Unfolder(Component):
    """An unfolder splits each parent, such as a timeslice, into children, such as events."""

    parent: Name = "timeslice"
    """The level that the unfolder splits, or the condition that it joins."""
    child: Name = "event"
    """The level that the unfolder makes."""


class Folder(Component):
    """A folder makes a collection for each parent from that parent's children."""

    parent: Name | None = None
    """The level that gets the result. By default, it is the level that `child` was unfolded
    from."""
    child: Name = "event"
    """The level that the folder reads."""
    outputs: Names | None = None
    """Other names for the collections that the folder makes."""
    select: Select = "accepted"
    """The children that the folder sees: `"accepted"`, `"all"`, or names of triggers."""


class Processor(Component):
    """A processor sees the events in order, and keeps a state between them."""

    level: Name = "event"
    """The level whose events the processor sees."""
    select: Select = "accepted"
    """The events that the processor sees: `"accepted"`, `"all"`, or names of triggers."""


def _as_list_of_ranges(given: Any) -> Any:
    """A single `[low, high]` may stand for a list of one range."""
    is_list = isinstance(given, list | tuple)
    return [given] if is_list and not any(isinstance(x, list | tuple) for x in given) else given


class Gate(Section):
    """A [gate](../writing/histograms.md#gates) is a range of one quantity, or a polygon on two.
    Histograms and the trigger `gate` select with it."""

    x: str
    """The first quantity, written as an input and its field, such as `"hits.energy"`."""
    y: str | None = None
    """The second quantity of a polygon."""
    range: tuple[float, float] | None = None
    """The limits `[low, high]` of `x`. The lower one is inside, and the upper one is not."""
    polygon: (
        Annotated[
            tuple[tuple[FiniteFloat, FiniteFloat], ...], Field(min_length=3, max_length=MAX_CORNERS)
        ]
        | None
    ) = None
    """The corners `[x, y]` of a polygon, in order. The last is joined to the first."""

    def quantities(self, name: str) -> dict[str, str]:
        """The quantities of the gate with this name, by their full key in the configuration."""
        given = {"x": self.x, "y": self.y}.items()
        return {f"gates.{name}.{key}": text for key, text in given if text is not None}

    @model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        if not (self.range is None) == (self.polygon is not None) == (self.y is not None):
            raise ValueError("give `x` and `range`, or `x`, `y` and `polygon`")
        if self.range and not self.range[0] < self.range[1]:
            raise ValueError("`range` must be [low, high], with low below high")
        return self


class Histogram(Section):
    """A [histogram](../writing/histograms.md) is shown live, and is saved in the run's
    `histograms.root`."""

    x: str
    """The quantity on the first axis, written as an input and its field, such as
    `"hits.energy"`."""
    y: str | None = None
    """The quantity on the second axis, if there is one."""
    bins: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Listed] = (100,)
    """The number of bins, given once or once for each axis. A table may have 70 million bins in
    all, or half as many with `weight`."""
    range: Annotated[tuple[tuple[float, float], ...], BeforeValidator(_as_list_of_ranges)]
    """The edges `[low, high]`, given once or once for each axis."""
    level: Name = "event"
    """The level whose events fill the histogram."""
    select: Select = "accepted"
    """The events that fill the histogram: `"accepted"`, `"all"`, or names of triggers."""
    each: str | None = None
    """A quantity, such as `"hits.detector"`. The table makes a histogram `NAME_VALUE` for each of
    its `values`."""
    values: (
        Annotated[int, Field(ge=1, le=MAX_MEMBERS)]
        | Annotated[
            tuple[int, ...] | tuple[Label, ...], Field(min_length=1, max_length=MAX_MEMBERS)
        ]
        | None
    ) = None
    """The values of `each`, as a list of integers or of words. A single number N stands for 0 to
    N - 1. By default, they are those of the channel tables' column with that name."""
    weight: str | None = None
    """The quantity that each entry adds to its bin. By default, each adds 1."""
    gate: Names = ()
    """The gates that an entry must pass."""
    coincident: Name | None = None
    """A gate that another item of the event must pass, as for a gated gamma-ray spectrum."""
    symmetric: bool = False
    """Whether each pair is counted as (x, y) and as (y, x). Without `y`, the pairs are those of
    any two items of `x`."""

    @property
    def pairs_items(self) -> bool:
        """Whether its entries are the pairs of different items of `x`."""
        return self.symmetric and self.y in (None, self.x)

    @property
    def quantities(self) -> dict[str, str]:
        """Its own quantities, by their key."""
        y = None if self.pairs_items else self.y
        given = {"x": self.x, "y": y, "weight": self.weight, "each": self.each}
        return {key: text for key, text in given.items() if text is not None}

    @property
    def gate_names(self) -> tuple[str, ...]:
        return (*self.gate, self.coincident) if self.coincident else self.gate

    def all_quantities(self, gates: Mapping[str, Gate]) -> dict[str, str]:
        """Its own quantities, and those of its gates."""
        of_gates = (gates[name].quantities(name).items() for name in self.gate_names)
        return self.quantities | {key: text for pairs in of_gates for key, text in pairs}

    @property
    def listed_values(self) -> list[Any]:
        values = self.values
        return [*range(values)] if isinstance(values, int) else sorted(set(values or ()))

    @property
    def words(self) -> list[str]:
        """The values of `each`, if they are text."""
        return [value for value in self.listed_values if isinstance(value, str)]

    @property
    def member_count(self) -> int:
        """The number of histograms that the table makes."""
        return len(self.listed_values) or 1

    def names(self, table: str) -> list[str]:
        """The names of the histograms that it makes, if it is the table with this name."""
        return [f"{table}_{value}" for value in self.listed_values] or [table]

    @property
    def axes(self) -> list[tuple[str, int, float, float]]:
        """The quantity, number of bins, low edge and high edge of each axis."""
        y = self.x if self.pairs_items else self.y
        quantities = [self.x] if y is None else [self.x, y]
        return [
            (quantity, self.bins[-axis], *self.range[-axis])
            for axis, quantity in enumerate(quantities)
        ]

    @model_validator(mode="after")
    def _axes_are_usable(self) -> Self:
        if not {len(self.bins), len(self.range)} <= {
            1,
            len(self.axes) if self.bins and self.range else 1,
        }:
            raise ValueError("give `bins` and `range` once, or once for each of x and y")
        if not all(low < high and isfinite(high - low) for low, high in self.range):
            raise ValueError("`range` must be [low, high], with low below high")
        if self.symmetric and self.axes[0][1:] != self.axes[1][1:]:
            raise ValueError("a symmetric matrix needs the same `bins` and `range` on both axes")
        if (self.each is None) != (self.values is None):
            raise ValueError(
                "`each` needs `values`, unless it names a column of a channel table, and `values` "
                'needs `each`; write `each = "hits.channel"` and `values = 16` for channels 0 to 15'
            )
        limit = MAX_BINS // 2 if self.weight else MAX_BINS
        if prod(bins + 2 for _, bins, _, _ in self.axes) * self.member_count > limit:
            raise ValueError(f"has more than the limit of {limit:,} bins")
        return self


def _mqtt_url(text: str) -> str:
    url = urlsplit(text)
    if url.password is not None:
        raise ValueError("the run would store the password; put it in DAQMILL_MQTT_PASSWORD")
    if url.scheme not in ("mqtt", "mqtts") or not url.hostname or url.port == 0:
        raise ValueError('write it like "mqtt://localhost:1883"')
    return text


class Condition(Section):
    """A condition divides the run into intervals, each of which lasts until the next one begins.
    Give exactly one of `url`, `epics`, `mqtt`, `kind` and `every`."""

    url: ConfigPath | None = None
    """A CSV log that has one row for each interval."""
    epics: Channels | None = None
    """The EPICS process variables to follow, each under the name that components use for it."""
    mqtt: Channels | None = None
    """The MQTT topics to follow, each under the name that components use for it. `"TOPIC#FIELD"`
    takes one field of a JSON object."""
    broker: Annotated[str, AfterValidator(_mqtt_url)] | None = None
    """The MQTT broker, as `"mqtt://USER@HOST:PORT"` or with `mqtts://`. The user and the port are
    optional, and the password is in the variable `DAQMILL_MQTT_PASSWORD`."""
    timeout: Duration | None = None
    """A live channel that has had no update for this long has no value. It is required with
    `mqtt`."""
    recorded: ConfigPath | None = None
    """The directory of an earlier run. Its stored readings are used, in place of live ones."""
    kind: (
        Annotated[Literal["begin of run", "spill on", "scaler", "slow control", "other"], AnyCase]
        | None
    ) = None
    """Each event of this kind in the data begins an interval."""
    every: Keys | None = None
    """The length of intervals on a fixed grid, as for subruns. It is a time, or an integer when
    building by number."""
    max_age: Keys | None = None
    """The longest that an interval lasts. It is a time, or an integer when building by number."""
    column: str | None = None
    """The column of the log that holds the keys. By default, it is the one whose name suggests a
    time or a date, or the column `number`."""
    tick: Tick = Fraction(SECOND)
    """The unit of the log's times, if they are numbers and their heading gives no unit."""
    origin: datetime | None = None
    """What the log's clock showed at key 0. By default, it is the run's origin, which the sources
    give."""
    timezone: TimeZone | None = None
    """The zone of the log's dates, as a name such as `"Europe/Berlin"` or an offset such as
    `"+01:00"`. By default, the dates have the offset of the origin."""
    date_format: str | None = None
    """The format of the log's dates, as Python's `strptime` takes it. It is needed only if the
    dates are ambiguous."""
    decimal: Literal[".", ","] | None = None
    """The log's decimal mark. It is needed only if the numbers are ambiguous."""

    @model_validator(mode="after")
    def _intervals_come_from_one_key(self) -> Self:
        given = (self.url, self.epics, self.mqtt, self.kind, self.every)
        if sum(each is not None for each in given) != 1:
            raise ValueError("give one of `url`, `epics`, `mqtt`, `kind` and `every`")
        return self

    @model_validator(mode="after")
    def _live_keys_fit(self) -> Self:
        if not self.channels and (self.timeout or self.recorded):
            raise ValueError("`timeout` and `recorded` apply only with `epics` or `mqtt`")
        if self.channels and self.max_age is not None:
            raise ValueError("`max_age` does not apply to live channels; give them a `timeout`")
        if bool(self.mqtt) != bool(self.broker):
            raise ValueError("`mqtt` and `broker` must be given together")
        if self.mqtt and not self.timeout:
            raise ValueError(
                "`timeout` is missing; MQTT does not tell when a publisher has died, so say how "
                'long a value holds, such as "30 s"'
            )
        for name, text in self.channels.items():
            topic = text.partition("#")[0]
            if self.mqtt and (not topic or "+" in topic or text.endswith("#")):
                raise ValueError(f"mqtt.{name} must be one topic, without the wildcards + and #")
        return self

    @property
    def channels(self) -> dict[str, str]:
        """The process variable or topic of each live channel, by its name."""
        return self.epics or self.mqtt or {}


def _settings_as_text(given: Any) -> Any:
    return as_text(given) if isinstance(given, str | dict) else given


class ListedStage(Section):
    """Each of these tables is one stage. Together they replace the stages that daqmill would plan
    by itself."""

    pool: Name
    """The workers that run the stage: `"atp"`, `"unfolder"`, `"mapper"`, `"folder"`, or the name of
    a pool of mappers."""
    run: Names
    """The components of the stage. List each one after those that it needs."""


class ListedChange(Section):
    """Each of these tables changes parameters of components from one key of the run on."""

    key: Annotated[int, Field(ge=START, le=END)] | str
    """The first key with the new values. It is a time, or an integer as the column `key` has it."""
    settings: Annotated[tuple[str, ...], BeforeValidator(_settings_as_text)]
    """The new values, as `["triggers.strong.threshold=80"]` or as a table."""


class Components(Section):
    """The part of a configuration that says what is done with the built events."""

    factories: dict[Name, Factory] = {}
    triggers: dict[Name, Trigger] = Field({}, max_length=MAX_TRIGGERS)
    unfolders: dict[Name, Unfolder] = {}
    folders: dict[Name, Folder] = {}
    processors: dict[Name, Processor] = {}
    histograms: dict[Name, Histogram] = {}
    gates: dict[Name, Gate] = {}
    conditions: dict[Name, Condition] = {}
    resources: dict[Name, Resource] = {}
    stages: tuple[ListedStage, ...] | None = None
    changes: tuple[ListedChange, ...] | ConfigPath | None = None
    """The [changes of parameters](../writing/conditions.md#change-a-parameter-during-a-run) in the
    course of the run, as `[[changes]]` tables or as the directory of the run that had them."""

    @model_validator(mode="after")
    def _histograms_fit_together(self) -> Self:
        tables: dict[str, str] = {}
        for table, section in self.histograms.items():
            for name in section.names(table):
                if (other := tables.setdefault(name, table)) != table:
                    raise ValueError(
                        f"histograms.{other} and histograms.{table} both make {name!r}; rename one"
                    )
            for name in section.gate_names:
                if name not in self.gates:
                    fix = suggest(name, self.gates)
                    raise ValueError(f"histograms.{table}: there is no gate {name!r}; {fix}")
        return self
