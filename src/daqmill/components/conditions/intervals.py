"""Levels whose rows are intervals of keys: the run, a grid, a log, or slow events in the data."""

from dataclasses import replace
from typing import TYPE_CHECKING

import awkward as ak
import numpy as np

from daqmill.components.execution.inputs import shifted
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.model.code import bind
from daqmill.components.model.declare import factory
from daqmill.components.model.graph import TIMESLICE, UNTIL, Graph, Node
from daqmill.config.clocks import run_origin
from daqmill.config.components import Factory
from daqmill.config.schema import Config
from daqmill.data import arrays
from daqmill.data.batch import Table
from daqmill.data.kernel import I64
from daqmill.errors import ConfigError, RunError
from daqmill.rows import END, START, Kind
from daqmill.units import picoseconds

if TYPE_CHECKING:
    from daqmill.components.conditions.log import ConditionsLog, LogFile

# By what the summary counts of a log: its warning.
WARNINGS = {
    "early": "the run begins before the log's first reading; check `origin` and its time zone",
    "late": "the run goes on long after the log's last reading; check `origin` and its time zone",
    "half_written": "the log's last line looked half written, so it was not used until it ended",
    "unreadable": "the log became unreadable, so later events have no reading; "
    "`daqmill check` says why",
}


def keys(value: int | str, config: Config, key: str) -> int:
    """A distance between keys: a time, or an integer when building by number."""
    try:
        if value != 0 and config.build.by == "time":
            value = picoseconds(value)
        if isinstance(value, str):
            raise ValueError(f"{value!r} must be an integer when building by number")
        if not 0 <= value < END:
            raise ValueError("must not be negative, nor longer than a run can be")
    except ValueError as error:
        raise ConfigError(f"{key}: {error}") from None
    return value


def collections(node: Node, config: Config, built: list[str]) -> list[str]:
    """Check a condition, and name the collections of its level."""
    section = node.section
    if section is None:
        return []
    for name in ("every", "max_age"):
        if (value := getattr(section, name)) is not None and not keys(
            value, config, f"{node.where}.{name}"
        ):
            raise ConfigError(f"{node.where}.{name}: must be above 0")
    if section.kind and config.build.level == TIMESLICE:
        raise ConfigError(f"{node.where}.kind: hits have no kinds; give a log's `url` instead")
    if section.url:
        return list(_log_file(node, config).read().columns.column_names)
    return list(built) if section.kind else []


def _log_file(node: Node, config: Config) -> "LogFile":
    from daqmill.components.conditions.log import LogFile

    live = any(source.live for source in config.sources.values())
    return LogFile(node.section, config.build.by, run_origin(config), node.where, live)


@factory(native=True, fallible=False)
def _reading(**columns: ak.Array) -> dict[str, ak.Array]:
    """None for an empty cell. A column has no type until it has a value, since a log may grow."""
    found = {name: ak.nan_to_none(values) for name, values in columns.items()}
    for name, values in found.items():
        if ak.all(ak.is_none(values)):
            found[name] = arrays.optional(np.full(len(values), -1), ak.contents.EmptyArray())
    return {name: ak.Array(values) for name, values in found.items()}


def readings(graph: Graph, components: list[Node]) -> list[Node]:
    """Factories that give each event its row of each log, unless a component has that name."""
    config, nodes = graph.config, []
    level = "event" if "event" in graph.levels else config.build.level
    taken = {name for n in components for name in (n.name, *n.outputs.values())}
    for name, condition in config.conditions.items():
        if condition.url and name not in taken:
            where = f"conditions.{name}"
            inputs = {column: f"{name}.{column}" for column in graph.levels[name].raw}
            section = Factory(use=f"{__name__}:_reading", level=level, inputs=inputs)
            code = bind(_reading, "factory", {}, config.directory, where)
            nodes.append(Node("factory", name, where, level, section, code))
    return nodes


class Intervals:
    """Adds to each slice the intervals that its events can lie in."""

    def __init__(self, node: Node, config: Config, reach: int) -> None:
        self._node, self._config, self._reach = node, config, reach
        self._file = _log_file(node, config) if node.section and node.section.url else None
        self._log: ConditionsLog | None = None
        self._overdue = END
        self._size, self._unreadable = -1, False

    def _keys(self, name: str) -> int:
        return keys(getattr(self._node.section, name, None) or 0, self._config, name)

    def add(self, work: SliceState) -> None:
        section, name, batch = self._node.section, self._node.name, work.batch
        built, sources = work.tables[self._config.build.level], len(self._config.sources)
        span = self._config.build.timeslice if self._config.build.level == TIMESLICE else 1
        if section is None:
            table = Table.of(np.array([START]), sources)
        elif every := self._keys("every"):
            moved = sum(node.reach + span for node in work.graph.nodes if node.moves_hits)
            earliest = shifted(built.key, -moved) // every
            latest = shifted(built.key, span - 1 + moved) // every
            cells = np.unique(earliest[:, None] + np.arange((latest - earliest).max(initial=0) + 1))
            table = Table.of(cells * every, sources)
        elif section.kind:
            table = built.where(built.kind == Kind[section.kind.upper().replace(" ", "_")])
        else:
            log = self._current_log()
            low, high = max(batch.start - self._reach, START), min(batch.end + self._reach, END)
            first = max(int(np.searchsorted(log.key, low)) - 1, 0)
            rows = slice(first, int(np.searchsorted(log.key, high)))
            table = Table.of(log.key[rows], sources, collections=log.readings(rows))
        until = np.append(table.key[1:], END)[: len(table)]
        if section and section.url:
            # With newer readings unknown, the last known one must not stand in for them.
            until = np.append(log.key[1:], log.key[-1:] + 1 if self._unreadable else END)[rows]
            work.counts.condition(name).unreadable += int(self._unreadable)
            work.counts.condition(name).half_written += int(log.half_written)
            own = built.key[work.own(self._config.build.level)]
            first = log.key[0] if len(log.key) else END
            work.counts.condition(name).early += int(np.count_nonzero(shifted(own, span) <= first))
            work.counts.condition(name).late += int(np.count_nonzero(own > self._overdue))
        # An event that is exactly `max_age` old is still within the interval.
        for length in (self._keys("every"), (age := self._keys("max_age")) and age + 1):
            until = np.minimum(until, shifted(table.key, length)) if length else until
        before, through = np.searchsorted(table.key, [batch.start, batch.end])
        entry = np.arange(len(table)) - before
        work.put(name, replace(table, entry=entry, index=entry))
        work.add(name, {UNTIL: until})
        if work.graph.levels[name].counted:
            work.counts.level(name).built += int(through - before)

    def _current_log(self) -> "ConditionsLog":
        """A log may grow during the run. Nothing waits for it, and its faults stop nothing."""
        section, known = self._node.section, self._log is not None
        assert self._file
        try:
            if (size := section.url.stat().st_size) != self._size:
                self._size = size
                self._log = self._file.read(growing=known)
                self._overdue, self._unreadable = _overdue(self._log.key), False
        except (ConfigError, OSError) as error:
            if not known:
                raise RunError(str(error)) from None
            self._size, self._unreadable = self._size if section.url.exists() else -1, True
        assert self._log
        return self._log


def _overdue(keys: I64) -> int:
    """When a log has been silent for twice as long as ever before."""
    if len(keys) < 2:
        return END
    return min(int(keys[-1]) + 2 * int(np.diff(keys).view(np.uint64).max()), END)
