"""A slice on its way from the ATP to the tap: one table per level, and what travels with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntFlag
from typing import Any, TypeAlias

import awkward as ak
import numpy as np

from daqmill.data.counts import Counts
from daqmill.data.fragments import Fragments
from daqmill.data.kernel import I64, U8, U32, U64, Bool
from daqmill.rows import PHYSICS

Collection: TypeAlias = ak.Array | Fragments

# The rows of a live source past the end of a run are set aside with this cause. They are no fault.
AFTER_END = "after_end"
# Hits whose channel is not in their source's channel table are set aside with this cause.
UNLISTED_CHANNEL = "unlisted_channel"


class Flag(IntFlag):
    """A sign that an event may be wrong."""

    REPEATED = 1  # a source gave this trigger number more than once
    MISMATCH = 2  # the sources disagree on the trigger type or tag
    CUT = 4  # a timeslice edge with no quiet gap within reach cut it


@dataclass(frozen=True)
class Table:
    """The events of one level, in key order. Every column has a row for each event."""

    key: I64
    entry: I64  # from 0 at the slice's first own event; the tap makes it absolute
    index: I64  # within the parent; at the top level, equal to `entry`
    kind: U8
    flags: U8
    tag: U32
    missing: U8  # events x bytes: bit `s % 8` of byte `s // 8` says that source `s` is missing
    fired: U64  # bit `t` says that the configuration's trigger `t` fired, after its prescale
    accepted: Bool
    parents: Mapping[str, I64]  # by level: the parent's `entry`, in the same numbering
    collections: Mapping[str, Collection]

    @classmethod
    def of(cls, key: I64, sources: int, **columns: Any) -> "Table":
        """Whole, accepted physics events without parents, unless `columns` say otherwise."""
        count = len(key)
        entry = columns["entry"] if "entry" in columns else np.arange(count)
        defaults: dict[str, Any] = {
            "entry": entry,
            "index": entry,
            "kind": np.full(count, PHYSICS, np.uint8),
            "flags": np.zeros(count, np.uint8),
            "tag": np.zeros(count, np.uint32),
            "missing": np.zeros((count, (sources + 7) // 8), np.uint8),
            "fired": np.zeros(count, np.uint64),
            "accepted": np.ones(count, np.bool_),
            "parents": {},
            "collections": {},
        }
        return cls(key, **(defaults | columns))

    def __len__(self) -> int:
        return len(self.key)

    def __getitem__(self, events: slice | I64) -> "Table":
        def pick(column: Any) -> Any:
            if isinstance(column, Mapping):
                return {name: inner[events] for name, inner in column.items()}
            return column[events]

        return Table(*(pick(getattr(self, column.name)) for column in fields(self)))

    def where(self, keep: Bool) -> "Table":
        return self if keep.all() else self[np.flatnonzero(keep)]


@dataclass(frozen=True)
class Aside:
    """Data that could not become, or stay, part of an event, and why."""

    # "late", "wild", "reset", "unknown_key", "no_trigger", "damaged", "failed",
    # UNLISTED_CHANNEL or AFTER_END
    cause: str
    origin: str  # the name of the source, or of the component that failed
    detail: str  # for people: the file and byte offset, or the traceback
    data: ak.Array  # one record for each row or event, or with the damaged bytes as `raw`
    error: str = ""  # if a component failed: its error in one line, for the summary


@dataclass(frozen=True)
class TriggerFault:
    """Triggers for which a follower gave no readout, or more than one."""

    source: int  # the index of the follower
    flag: int  # the Flag that their events get, or 0 if they lack the follower
    time: I64
    number: I64


@dataclass(frozen=True)
class Batch:
    """All that is known of the slice of keys from `start` up to `end`.

    Until the last stage, tables may also hold neighbours whose keys lie outside that range.
    The tap adds up `counts` over all slices.
    """

    run: int | None  # the number of the data's run; None unless they state just one
    start: int
    end: int
    tables: Mapping[str, Table]
    counts: Counts = field(default_factory=Counts)
    # By histogram, the (cell, count) pairs of the slice, or (cell, weight) for each entry.
    histogram_entries: Mapping[str, I64] = field(default_factory=dict)
    asides: tuple[Aside, ...] = ()
    # When building by time: the index of a source, and the start and stop of keys that lack it.
    absent: tuple[tuple[int, int, int], ...] = ()
    changes: str = ""  # the changes of parameters in the run so far, as JSON
    trigger_faults: tuple[TriggerFault, ...] = ()
    readings: str = ""  # those of live conditions within reach, each as a line of JSON
    last: bool = False  # whether the run ends with this slice; it is set only for the outputs
    # For each veto that has not run yet, the start and then the stop of each of its intervals.
    veto_intervals: Mapping[str, I64] = field(default_factory=dict)

    def missing_at(self, key: I64, until: I64, sources: int) -> U8:
        """The column `missing` for events that last from `key` up to `until`, both sorted."""
        missing = np.zeros((len(key), (sources + 7) // 8), np.uint8)
        for source, since, stop in self.absent:
            affected = slice(until.searchsorted(since, "right"), key.searchsorted(stop))
            missing[affected, source // 8] |= 1 << source % 8
        return missing

    def renumbered(self, built: Mapping[str, int]) -> "Batch":
        """The batch with absolute entries, given how many events of each level came before it."""

        def shifted(level: str, table: Table) -> Table:
            entry = table.entry + built.get(level, 0)
            parents = {name: rows + built.get(name, 0) for name, rows in table.parents.items()}
            index = table.index if parents else entry
            return replace(table, entry=entry, index=index, parents=parents)

        return replace(self, tables={name: shifted(name, t) for name, t in self.tables.items()})
