"""Levels whose rows are intervals of keys: the run, a grid, readings, or slow events."""

from dataclasses import replace
from typing import TYPE_CHECKING

import awkward as ak
import numpy as np

from daqmill.components.conditions.readings import records_of
from daqmill.components.execution.guard import ComponentError, Guard
from daqmill.components.execution.inputs import shifted
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.model.code import bind
from daqmill.components.model.declare import factory
from daqmill.components.model.graph import UNTIL, Graph
from daqmill.components.model.nodes import (
    TIMESLICE,
    ComponentNode,
    ConditionNode,
    FactoryNode,
)
from daqmill.config.clocks import run_origin
from daqmill.config.components import Condition, Factory
from daqmill.config.schema import Config
from daqmill.data import arrays
from daqmill.data.batch import Table
from daqmill.data.counts import increase
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64
from daqmill.errors import ConfigError, RunError
from daqmill.rows import END, START, Kind
from daqmill.units import picoseconds

if TYPE_CHECKING:
    from daqmill.components.conditions.log import ConditionsLog, LogFile

# The warning for each field of a condition's counts that is not zero.
WARNINGS = {
    "early": "the run begins before the log's first reading; check `origin` and its time zone",
    "late": "the run goes on long after the log's last reading; check `origin` and its time zone",
    "half_written": "the log's last line looked half written, so it was not used until it ended",
    "unreadable": "the log became unreadable, so later events have no reading; "
    "`daqmill check` says why",
}


def key_distance(value: int | str, config: Config, key: str) -> int:
    """Read a distance between keys: a time, or an integer when building by number."""
    try:
        if value != 0 and config.build.by == "time":
            value = picoseconds(value)
        if isinstance(value, str):
            raise ValueError(f"{value!r} must be an integer when building by number")
        if not 0 <= value < END:
            raise ValueError("it must not be negative, nor longer than a run can be")
    except ValueError as error:
        raise ConfigError(f"{key}: {error}") from None
    return value


def collection_names(node: ConditionNode, config: Config, built: list[str]) -> list[str]:
    """Check a condition, and name the collections of its level."""
    section = node.section
    if section is None:
        return []
    for name, value in ("every", section.every), ("max_age", section.max_age):
        if value is not None and not key_distance(value, config, f"{node.where}.{name}"):
            raise ConfigError(f"{node.where}.{name}: must be above 0")
    if section.kind and config.build.level == TIMESLICE:
        raise ConfigError(f"{node.where}.kind: hits have no kinds; give a log's `url` instead")
    if section.url:
        return list(_log_file(section, node.where, config).read().columns.column_names)
    return list(built) if section.kind else list(section.channels)


def _log_file(section: Condition, where: str, config: Config) -> "LogFile":
    from daqmill.components.conditions.log import LogFile

    live = any(source.live for source in config.sources.values())
    return LogFile(section, config.build.by, run_origin(config), where, live)


@factory(native=True, fallible=False)
def _reading(**columns: ak.Array) -> dict[str, ak.Array]:
    """An event's reading, with None for an empty cell.

    A column has no type until it has a value, since a log may grow.
    """
    found = {name: ak.nan_to_none(values) for name, values in columns.items()}
    for name, values in found.items():
        if ak.all(ak.is_none(values)):
            found[name] = arrays.optional(np.full(len(values), -1), ak.contents.EmptyArray())
    return {name: ak.Array(values) for name, values in found.items()}


def reading_factories(graph: Graph, components: list[ComponentNode]) -> list[FactoryNode]:
    """Factories that give each event its reading of each condition, unless their name is taken."""
    config, nodes = graph.config, []
    level = "event" if "event" in graph.levels else config.build.level
    taken = {name for n in components for name in (n.name, *n.outputs.values())}
    for name, condition in config.conditions.items():
        if (condition.url or condition.channels) and name not in taken:
            where = f"conditions.{name}"
            inputs = {column: f"{name}.{column}" for column in graph.levels[name].raw}
            section = Factory(use=f"{__name__}:_reading", level=level, inputs=inputs)
            code = bind(_reading, "factory", {}, config.directory, where)
            nodes.append(
                FactoryNode(name=name, where=where, level=level, section=section, code=code)
            )
    return nodes


class ConditionStep:
    """Adds to each slice the intervals that its events can lie in. `reach` is that of the plan."""

    def __init__(self, node: ConditionNode, config: Config, reach: int) -> None:
        self._node, self._config, self._reach = node, config, reach
        section = node.section
        self._every = key_distance((section and section.every) or 0, config, node.where)
        self._max_age = key_distance((section and section.max_age) or 0, config, node.where)
        self._log = _GrowingLog(section, node.where, config) if section and section.url else None
        # The keys that one event of the built level covers.
        self._span = config.build.timeslice if config.build.level == TIMESLICE else 1

    def __call__(self, state: SliceState, guard: Guard) -> None:
        name, batch = self._node.name, state.batch
        if self._log:
            table, until = self._rows_of_log(state, self._log)
        elif self._node.section and self._node.section.channels:
            table, until = self._live_readings(state, list(self._node.section.channels))
        else:
            table, until = self._intervals(state)
        # An event that is exactly `max_age` old is still within the interval.
        for length in (self._every, self._max_age and self._max_age + 1):
            until = np.minimum(until, shifted(table.key, length)) if length else until
        before, through = np.searchsorted(table.key, [batch.start, batch.end])
        entry = np.arange(len(table)) - before
        state.set_table(name, replace(table, entry=entry, index=entry))
        state.add_collections(name, {UNTIL: until})
        if state.graph.levels[name].is_counted:
            state.counts.level(name).built += int(through - before)

    def _intervals(self, state: SliceState) -> tuple[Table, I64]:
        """The intervals of the run, a grid or a kind of event, and the key at which each ends."""
        section, built = self._node.section, state.tables[self._config.build.level]
        sources = len(self._config.sources)
        if section is None:
            table = Table.of(np.array([START]), sources)
        elif section.kind:
            table = built.where(built.kind == Kind[section.kind.upper().replace(" ", "_")])
        else:
            moved = sum(node.reach + self._span for node in state.graph.nodes if node.moves_hits)
            earliest = shifted(built.key, -moved) // self._every
            latest = shifted(built.key, self._span - 1 + moved) // self._every
            cells = np.unique(earliest[:, None] + np.arange((latest - earliest).max(initial=0) + 1))
            table = Table.of(cells * self._every, sources)
        return table, np.append(table.key[1:], END)[: len(table)]

    def _live_readings(self, state: SliceState, channels: list[str]) -> tuple[Table, I64]:
        """The readings that the slice carries. When one ends is not known, so each ends at END."""
        records, level = records_of(state.batch, self._node.name), self._config.build.level
        key = np.array([record["key"] for record in records], np.int64)
        columns = {
            name: ak.Array(np.array([each["values"].get(name, np.nan) for each in records], float))
            for name in channels
        }
        # A timeslice counts as lacking a value if any part of it does.
        own = state.tables[level].key[state.own_rows(level)]
        first = np.searchsorted(key, own, "right") - 1
        stop = np.searchsorted(key, shifted(own, self._span))
        for name, cause in {each for record in records for each in record["lacking"].items()}:
            before = offsets_of([record["lacking"].get(name) == cause for record in records])
            if name in channels and (count := np.count_nonzero(before[stop] > before[first])):
                lacking = state.counts.condition(self._node.name).lacking
                increase(lacking, f"{name} ({cause})", int(count))
        table = Table.of(key, len(self._config.sources), collections=columns)
        return table, np.full(len(key), END)

    def _rows_of_log(self, state: SliceState, file: "_GrowingLog") -> tuple[Table, I64]:
        """The readings that the slice needs, and the key up to which each holds."""
        log, batch, level = file.current(), state.batch, self._config.build.level
        low, high = max(batch.start - self._reach, START), min(batch.end + self._reach, END)
        first = max(int(np.searchsorted(log.key, low)) - 1, 0)
        rows = slice(first, int(np.searchsorted(log.key, high)))
        table = Table.of(log.key[rows], len(self._config.sources), collections=log.readings(rows))

        counts = state.counts.condition(self._node.name)
        own = state.tables[level].key[state.own_rows(level)]
        first_key = log.key[0] if len(log.key) else END
        counts.unreadable += file.unreadable
        counts.half_written += log.half_written
        counts.early += int(np.count_nonzero(shifted(own, self._span) <= first_key))
        counts.late += int(np.count_nonzero(own > file.overdue))
        # If newer readings are unknown, the last known one must not stand in for them.
        return table, np.append(log.key[1:], log.key[-1:] + 1 if file.unreadable else END)[rows]


class _GrowingLog:
    """A log that may grow during the run. Nothing waits for it, and its faults stop nothing."""

    def __init__(self, section: Condition, where: str, config: Config) -> None:
        assert section.url
        self._path, self._file = section.url, _log_file(section, where, config)
        self._log: ConditionsLog | None = None
        self._size_bytes = -1
        self.unreadable = False
        self.overdue = END  # the key after which events count as late

    def current(self) -> "ConditionsLog":
        """The last state of the log that could be read. Raises RunError if there is none."""
        try:
            if (size := self._path.stat().st_size) != self._size_bytes:
                self._size_bytes = size
                self._log = self._file.read(growing=self._log is not None)
                self.overdue, self.unreadable = _overdue(self._log.key), False
        except (ConfigError, OSError) as error:
            if self._log is None:
                # The message of a ConfigError names the condition already.
                named = isinstance(error, ConfigError)
                raise (ComponentError if named else RunError)(str(error)) from None
            self._size_bytes = self._size_bytes if self._path.exists() else -1
            self.unreadable = True
        assert self._log
        return self._log


def _overdue(keys: I64) -> int:
    """The key at which a log has been silent for twice as long as ever before."""
    if len(keys) < 2:
        return END
    return min(int(keys[-1]) + 2 * int(np.diff(keys).view(np.uint64).max()), END)
