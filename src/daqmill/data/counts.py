"""The counts of a slice or of a whole run: by source, level, component, trigger and so on.

Each slice counts only its own rows and events, so the counts of a run are the sum over its slices.
The fields have the names that they have in summary.json.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import add
from typing import Any

import numpy as np


@dataclass
class SourceCounts:
    """What became of the rows of one source."""

    built: int = 0  # rows that are in an event or a timeslice
    unclaimed: int = 0  # rows that no event took
    set_aside: int = 0
    without_key: int = 0  # rows that were set aside because their key is unknown or was reset
    unlisted: int | None = None  # hits that were set aside because the channel table lacks them
    missing: int = 0  # events that lack this source
    kinds: dict[str, int] = field(default_factory=dict)  # its readouts that are not physics
    unnumbered: int | None = None  # of a leader: rows whose trigger number is not believed
    without_trigger: int | None = None  # of a follower: rows whose number the leader lacks
    repeated: int | None = None  # of a follower: triggers for which it gave several readouts


@dataclass
class LevelCounts:
    """What became of the events of one level."""

    # The slice's own events, as opposed to its neighbours. Their entries are 0 to `built - 1`.
    built: int = 0
    accepted: int = 0
    rejected: int = 0
    failed: int = 0
    incomplete: int | None = None  # events that lack a source; None for a level of conditions
    unclaimed: int | None = None  # hits that are in no event; None unless an unfolder makes it
    kinds: dict[str, int] = field(default_factory=dict)  # events that are not physics
    flags: dict[str, int] = field(default_factory=dict)


@dataclass
class ComponentCounts:
    """The events on which one component worked or failed, and the time that it took."""

    events: int = 0
    failed: int = 0
    seconds: float = 0.0


@dataclass
class TriggerCounts:
    """The events on which one trigger fired, before and after its prescale."""

    fired: int = 0
    prescaled: int = 0


@dataclass
class VetoCounts:
    """The time that the intervals of one veto cover, and the faults of their source."""

    dead_picoseconds: int = 0
    dead_since: int | None = None  # the key at which the first interval begins
    dead_until: int | None = None  # the key at which the last one ends
    first_hit: int | None = None  # the time of the first hit of any source
    last_hit: int | None = None
    faulty_rows: int = 0
    first_end: int | None = None  # the key of the source's first row, if that ends an interval


# With several vetoes, the time that any of them covers is counted under this name.
ALL_VETOES = "all vetoes"
# Of these counts, the total is not the sum.
_EXTREMES: dict[str, Any] = {
    "dead_since": min,
    "dead_until": max,
    "first_hit": min,
    "last_hit": max,
}


@dataclass
class HistogramCounts:
    """The events that one histogram could not count, by the reason."""

    skipped: dict[str, int] = field(default_factory=dict)


@dataclass
class ConditionCounts:
    """The signs that a condition does not cover the data."""

    unreadable: int = 0  # slices for which the log could not be read
    half_written: int = 0  # slices for which its last line was not yet whole
    early: int = 0  # events before its first reading
    late: int = 0  # events long after its last reading
    # By live channel and cause, the events or timeslices for which it had no value.
    lacking: dict[str, int] = field(default_factory=dict)


_GROUPS = {
    "sources": SourceCounts,
    "levels": LevelCounts,
    "components": ComponentCounts,
    "triggers": TriggerCounts,
    "vetoes": VetoCounts,
    "histograms": HistogramCounts,
    "conditions": ConditionCounts,
}


@dataclass
class Counts:
    """All counts of a slice or a run. `a + b` is a new value that shares nothing with either.

    The methods `source`, `level` and so on return the counts of one name, which start at zero.
    """

    sources: dict[str, SourceCounts] = field(default_factory=dict)
    levels: dict[str, LevelCounts] = field(default_factory=dict)
    components: dict[str, ComponentCounts] = field(default_factory=dict)
    triggers: dict[str, TriggerCounts] = field(default_factory=dict)
    histograms: dict[str, HistogramCounts] = field(default_factory=dict)
    conditions: dict[str, ConditionCounts] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)  # rows and events that were set aside
    retries: int = 0
    vetoes: dict[str, VetoCounts] = field(default_factory=dict)

    def source(self, name: str) -> SourceCounts:
        return self.sources.setdefault(name, SourceCounts())

    def level(self, name: str) -> LevelCounts:
        return self.levels.setdefault(name, LevelCounts())

    def component(self, name: str) -> ComponentCounts:
        return self.components.setdefault(name, ComponentCounts())

    def trigger(self, name: str) -> TriggerCounts:
        return self.triggers.setdefault(name, TriggerCounts())

    def veto(self, name: str) -> VetoCounts:
        return self.vetoes.setdefault(name, VetoCounts())

    def histogram(self, name: str) -> HistogramCounts:
        return self.histograms.setdefault(name, HistogramCounts())

    def condition(self, name: str) -> ConditionCounts:
        return self.conditions.setdefault(name, ConditionCounts())

    def built(self, level: str) -> int:
        """The number of events of a level, which is 0 if the level is not counted."""
        return self.levels[level].built if level in self.levels else 0

    def built_by_level(self) -> dict[str, int]:
        return {name: level.built for name, level in self.levels.items()}

    def __add__(self, other: "Counts") -> "Counts":
        return Counts.from_dict(_sum(self.to_dict(), other.to_dict()))

    def copy(self) -> "Counts":
        return Counts.from_dict(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """The counts as summary.json has them: without empty groups and without None."""
        plain: dict[str, Any] = _plain(self)
        return plain

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Counts":
        groups: dict[str, Any] = {
            group: {name: of_one(**values) for name, values in plain.get(group, {}).items()}
            for group, of_one in _GROUPS.items()
        }
        return cls(**groups, causes=dict(plain.get("causes", {})), retries=plain.get("retries", 0))

    @classmethod
    def from_paths(cls, paths: Mapping[str, float]) -> "Counts":
        """Read the counts in a journal of version 1, which has keys like "levels/event/built"."""
        plain: dict[str, Any] = {}
        for path, count in paths.items():
            *branches, leaf = path.split("/")
            node = plain
            for branch in branches:
                node = node.setdefault(branch, {})
            node[leaf] = count
        return cls.from_dict(plain)


# The types that a message with counts can hold.
RECORDS = (Counts, *_GROUPS.values())


def increase(counts: dict[str, int], name: str, by: int) -> None:
    """Add to one entry of a field such as `flags` or `causes`."""
    counts[name] = counts.get(name, 0) + by


def _plain(counts: Any) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, value in (counts if isinstance(counts, dict) else vars(counts)).items():
        if isinstance(value, int) or type(value) is float:
            plain[name] = value
        elif isinstance(value, np.generic):
            plain[name] = value.item()
        elif value:
            plain[name] = _plain(value)
    return plain


def _sum(left: dict[str, Any], right: dict[str, Any]) -> dict[str, Any]:
    total = left | right
    for name in left.keys() & right.keys():
        a, b = left[name], right[name]
        total[name] = _sum(a, b) if isinstance(a, dict) else _EXTREMES.get(name, add)(a, b)
    return total
