"""The top level of a configuration, and the checks that span several of its tables."""

import json
from collections.abc import Mapping
from datetime import datetime
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from daqmill import plugins
from daqmill.config.alarms import AlarmSettings
from daqmill.config.components import Components
from daqmill.config.hooks import Hook
from daqmill.config.modules import Module
from daqmill.data.metadata import TableMetadata
from daqmill.disk.linux import usable_cores
from daqmill.errors import suggest
from daqmill.outputs.sink import Output
from daqmill.section import AnyCase, ConfigPath, Name, Section, fold_case, value_of
from daqmill.sources.clocks import START_OF_RUN
from daqmill.sources.ready import ReadySource
from daqmill.sources.source import Source
from daqmill.units import MAX_TIME_PICOSECONDS, SECOND, Duration, Size

# Each source and each replica may be a process, so a larger number is most likely a mistake.
MAX_SOURCES = 1024
MAX_REPLICAS = 1024

# Each source costs two messages a slice, so the default slice grows with the number of sources:
# first in a few large steps, and then in proportion, up to what a worker can comfortably hold.
_SLICE_STEP_BYTES, _SLICE_STEPS = 16 * 10**6, 4
_SLICE_BYTES_PER_SOURCE, _MAX_SLICE_BYTES = 2 * 10**6, 256 * 10**6
# By default the SEBs share a budget that suits a laptop. Each can hold its part of several slices.
_ALL_BUFFERS_BYTES = 800 * 10**6
# The largest suits the Helm chart's limit on memory, since a pod sees all the cores of its node.
_MIN_BUFFER_BYTES, _MAX_BUFFER_BYTES = 32 * 10**6, 500 * 10**6
# Each slice costs about 10 ms of Python. So on few cores it is larger, up to these sizes for one
# source and for several, while the buffers still hold a slice for each core and one more.
_LARGE_SLICE_BYTES = 64 * 10**6, 128 * 10**6
# With this many slices in a buffer, one can be read and one built while one is written.
_SLICES_PER_BUFFER = 3
# Nothing is built until the window in which rows are sorted is full, so by default it is no larger.
_MAX_SORT_WINDOW_BYTES = 128 * 10**6


def too_many_sources(count: int) -> str:
    return (
        f"there are {count:,} sources, and the limit is {MAX_SOURCES:,}; "
        "read files that follow each other as one source, with a glob"
    )


def earliest_origin(sources: Mapping[str, Source]) -> datetime | None:
    """The instant that key 0 stands for, if any source gives a date as its `origin`."""
    origins = (source.origin_date for source in sources.values())
    return min(filter(None, origins), default=None)


def _by_format(group: str) -> BeforeValidator:
    """Validate a source or an output with the class that its `format` names."""

    def validate(table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict):
            raise ValueError("must be a table")
        name = value_of(table, "format")
        if name is None:
            choices = ", ".join(sorted(plugins.installed(group).names))
            raise ValueError(f"'format' is missing; choose from {choices}")
        name = fold_case(str(name))
        try:
            section = plugins.load(group, name)
        except ValueError as error:
            if group == "sources" and name in plugins.installed("outputs").names:
                hint = 'an MBS server with format = "lmd", and a run\'s tables with format = "run"'
                raise ValueError(f"format {name!r} is for outputs; read {hint}") from None
            raise ValueError(f"format {error}") from None
        # `build` is validated earlier. If it is wrong, its fault is the one that is reported.
        by = info.data["build"].by if "build" in info.data else "time"
        if value_of(table, "follows") is not None and group == "sources":
            if by != "time":
                raise ValueError('`follows` applies only with build.by = "time"; remove it')
            by = "number"
        context = (info.context or {}) | {"by": by}
        return section.model_validate(table, context=context)

    return BeforeValidator(validate)


class Build(Section):
    """This table says how the rows of the sources are built into events."""

    by: Annotated[Literal["time", "number"], AnyCase]
    """With `"time"`, hits are merged into timeslices. With `"number"`, fragments are grouped by
    their trigger number."""
    timeslice: Duration = SECOND // 100
    """The length of a timeslice, when building by time. Timeslices lie on a grid that starts at
    time 0. A timeslice exists only if a source or a factory puts a hit into it."""
    slice_size: Size | None = None
    """The most data in one slice, which is the unit of work. The events do not depend on it. The
    default is 32 MB for one source and 48 MB for two. For more sources it is 64 MB, or 2 MB for
    each if that is more, up to 256 MB. With fewer than 12 cores it may be larger: on two cores it
    is 64 MB for one source, and at least 128 MB for several. A slice also ends when one source has
    given it a share of its `buffer` (a sixth to a quarter, but at least 16 MB), so raise both."""

    @property
    def grid(self) -> int:
        """Slices are cut at multiples of this key."""
        return self.timeslice if self.by == "time" else 1

    @property
    def level(self) -> str:
        """The level that the ATP builds."""
        return "timeslice" if self.by == "time" else "event"


class Config(Components):
    """A whole configuration, validated and resolved into plain values. It never changes."""

    output: ConfigPath = Field(Path("out"), validate_default=True)
    """The directory in which each run gets a directory of its own."""
    partition: Name = "main"
    """A name that keeps this event builder's messages apart from those of others on the same
    broker."""
    transport: Annotated[Literal["auto", "tcp", "rdma", "broker"], AnyCase] = "auto"
    """How the data [travel between processes](../operating/running.md#transports)."""
    run_number: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """The [run number](../writing/components.md#the-run-number) that components get. By default, it
    is the number that the data state, or else the number of the run's directory."""
    build: Build
    sources: dict[Name, Annotated[SerializeAsAny[Source], _by_format("sources")]] = Field(
        min_length=1
    )
    modules: dict[Name, Module] = {}
    outputs: dict[Name, Annotated[SerializeAsAny[Output], _by_format("outputs")]] = {}
    hooks: dict[Name, Hook] = {}
    alarms: AlarmSettings | None = None
    replicas: dict[Name, Annotated[int, Field(ge=1, le=MAX_REPLICAS)]] = {}
    """How many workers to start of `atp`, `unfolder`, `mapper`, `folder` or a named pool.
    Without a broker, the first four have one for each core by default. With a broker, `mapper` has
    one for each core, up to 4. Every other default is 1. With `tap` above 1, that many taps write
    files side by side, and their number cannot change during a run."""

    _directory: Path = PrivateAttr()
    _given: dict[str, Any] = PrivateAttr()
    _started: float = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._directory, self._given = context["directory"], context["given"]
        self._started = context["started"]

    @field_validator("sources", mode="before")
    @classmethod
    def _not_too_many(cls, tables: Any) -> Any:
        if isinstance(tables, dict) and len(tables) > MAX_SOURCES:
            raise ValueError(too_many_sources(len(tables)))
        return tables

    @field_validator("sources")
    @classmethod
    def _count_from_one_origin(cls, sources: dict[str, Source]) -> dict[str, Source]:
        if (origin := earliest_origin(sources)) is None:
            return sources
        return {name: source.with_run_origin(origin) for name, source in sources.items()}

    @model_validator(mode="after")
    def _origins_are_within_reach(self) -> Self:
        for name, source in self.sources.items():
            if source.zero and abs(source.total_offset) > MAX_TIME_PICOSECONDS:
                raise ValueError(
                    f"sources.{name}: origin lies more than 100 days after that of another source"
                )
        return self

    @model_validator(mode="after")
    def _roles_need_numbers(self) -> Self:
        for name, source in self.sources.items():
            if source.role != "required" and source.by_time:
                raise ValueError(f"sources.{name}.role: roles apply only when building by number")
        return self

    @model_validator(mode="after")
    def _followers_have_one_leader(self) -> Self:
        timed = [name for name, source in self.sources.items() if source.by_time]
        for name in self.followers:
            source, key = self.sources[name], f"sources.{name}"
            if source.follows not in timed:
                fix = suggest(str(source.follows), timed)
                raise ValueError(
                    f"{key}.follows: {source.follows!r} is no source with times; {fix}"
                )
            if source.follows != self.leader:
                raise ValueError(f"{key}.follows: all followers must follow {self.leader}")
            if source.role == "level1":
                raise ValueError(f"{key}.role: its leader defines the triggers, so remove this")
        return self

    @model_validator(mode="after")
    def _whole_events_come_alone(self) -> Self:
        for name, source in self.sources.items():
            if isinstance(source, ReadySource) and len(self.sources) > 1:
                raise ValueError(f"sources.{name}: gives whole events, so it must be the only one")
            if source.numbers_rows_itself and len(self.sources) > 1:
                raise ValueError(
                    f"sources.{name}: its keys only count its events; to build it with other "
                    "sources, set `numbered_by`"
                )
        return self

    @model_validator(mode="after")
    def _sources_of_a_format_agree(self) -> Self:
        firsts: dict[str, str] = {}
        for name, source in self.sources.items() if self.build.by == "number" else ():
            first = firsts.setdefault(source.format, name)
            for key in source.agreed:
                if getattr(source, key) != getattr(self.sources[first], key):
                    raise ValueError(
                        f"sources.{name}.{key} differs from that of {first}, so their fragments "
                        f"would not meet; give all {source.format} sources the same `{key}`"
                    )
        return self

    @property
    def directory(self) -> Path:
        """The directory that relative paths start from."""
        return self._directory

    @property
    def given(self) -> dict[str, Any]:
        """The tables as the user wrote them, with includes and settings applied. They serve only to
        derive another configuration from this one."""
        return self._given

    @property
    def started(self) -> float:
        """The Unix time of the start of the run for which this was resolved."""
        return self._started

    @property
    def counts_from_start(self) -> bool:
        """Whether a clock starts with the run, so that this must be resolved anew for each run."""
        return any(source.origin == START_OF_RUN for source in self.sources.values())

    @property
    def identity(self) -> dict[str, Any]:
        """What must stay the same for all processes of a run, and when the run is resumed.

        It has the user's own spelling of keys and values, because that is what the ledgers of
        earlier runs hold.
        """
        tables = json.loads(json.dumps(self._given, default=str))
        free = ("replicas", "transport", "hooks", "alarms")
        tables = {k: v for k, v in tables.items() if fold_case(k) not in free}
        return tables | ({"replicas": {"tap": len(self.writers)}} if self.writers else {})

    @property
    def uses(self) -> set[str]:
        """The `use` of every table that names code."""
        groups = [group for _, group in self if isinstance(group, dict)]
        named = (getattr(table, "use", None) for group in groups for table in group.values())
        return {use for use in named if isinstance(use, str)}

    @property
    def gives_whole_events(self) -> bool:
        """Whether the source's rows are whole events already, so that nothing is built."""
        return isinstance(next(iter(self.sources.values())), ReadySource)

    @property
    def recording(self) -> TableMetadata | None:
        """What an earlier run says of its events, if this run replays them."""
        return next(iter(self.sources.values())).recording

    @cached_property
    def widest_wrap_keys(self) -> Fraction:
        """The longest range of the run's keys after which any source's counter wraps."""
        return max(source.wrap_keys for source in self.sources.values() if not source.follows)

    @cached_property
    def followers(self) -> list[str]:
        """The sources that have only trigger numbers, in a run that is built by time."""
        return [name for name, source in self.sources.items() if source.follows]

    @property
    def leader(self) -> str | None:
        """The source that gives the followers their times."""
        return self.sources[self.followers[0]].follows if self.followers else None

    @property
    def writers(self) -> list[str]:
        """The names of the taps that write the outputs, if there are several."""
        count = self.replicas.get("tap", 1)
        return [str(number) for number in range(count)] if count > 1 else []

    @property
    def slice_size(self) -> int:
        """The most bytes in one slice."""
        count = len(self.sources)
        for_few = _SLICE_STEP_BYTES * min(count + 1, _SLICE_STEPS)
        for_many = min(_SLICE_BYTES_PER_SOURCE * count, _MAX_SLICE_BYTES)
        fitting = _ALL_BUFFERS_BYTES // 2 // (usable_cores() + 1)  # The sort windows take half.
        for_cores = min(fitting, _LARGE_SLICE_BYTES[count > 1])
        return self.build.slice_size or max(for_few, for_many, for_cores)

    def slice_share(self, source: str) -> int:
        """The most bytes of one source in a slice, so that its buffer holds several slices."""
        room = self.buffer(source) - self.sort_window(source)
        return max(room // _SLICES_PER_BUFFER, _SLICE_STEP_BYTES)

    def buffer(self, source: str) -> int:
        """The bytes that the SEB of `source` may hold."""
        share = max(_ALL_BUFFERS_BYTES // len(self.sources), _MIN_BUFFER_BYTES)
        return self.sources[source].buffer or min(share, _MAX_BUFFER_BYTES)

    def sort_window(self, source: str) -> int:
        """The bytes within which rows are sorted. The rest of the buffer holds whole slices."""
        half = self.buffer(source) // 2
        return half if self.sources[source].buffer else min(half, _MAX_SORT_WINDOW_BYTES)
