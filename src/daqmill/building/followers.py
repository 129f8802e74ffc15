"""Gives the rows of followers the times of their triggers, in a run that is built by time.

A follower has only trigger numbers. Its leader has one row for each trigger, with number and time.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from daqmill.building import absences, comparisons
from daqmill.building.hits import merged_hits
from daqmill.building.order import merge, places_in
from daqmill.building.records import as_records
from daqmill.config.schema import Config
from daqmill.data import arrays
from daqmill.data.batch import Aside, Flag, Table, TriggerFault
from daqmill.data.counts import Counts
from daqmill.data.fragments import Fragments, offsets_of
from daqmill.data.kernel import I64, U8, Bool, Out, kernel
from daqmill.rows import EMPTY, FOLLOWS, FRAGMENT, PHYSICS, TRIGGER_KEY, Rows

NO_TRIGGER = "no_trigger"
# A follower's own field `time` gets this name, since `time` is that of its trigger.
OWN_TIME = "own_time"


@kernel
def _count_readouts(places: I64, readouts: Out[U8]) -> None:
    """Count how often each place occurs, up to twice."""
    for place in places:
        readouts[np.uint64(place)] = 1 + (readouts[np.uint64(place)] > 0)


class FollowedTriggers:
    """The leader's triggers in one slice and within reach of it, and the rows that follow them."""

    def __init__(
        self,
        config: Config,
        blocks: Mapping[str, Sequence[Rows]],
        reports: Mapping[str, dict[str, Any]],
        counts: Counts,
        keys: tuple[int, int],
    ) -> None:
        """This completes the `reports` and `counts` of the leader and its followers."""
        assert config.leader
        self._config, self._reports, self._counts = config, reports, counts
        self._indices = {name: index for index, name in enumerate(config.sources)}
        leader, report = config.leader, reports[config.leader]
        time, rows = merged_hits([(self._indices[leader], each) for each in blocks[leader]], "time")
        self._all_times, self._all_numbers = time, report.pop("numbers")
        self._numbered: Bool = self._all_numbers >= 0
        valid = slice(None) if self._numbered.all() else self._numbered
        self._time, self._number = (
            np.ascontiguousarray(a[valid]) for a in (time, self._all_numbers)
        )
        self._own = slice(*self._time.searchsorted(keys))
        self._own_rows = slice(*time.searchsorted(keys))
        own = self._number[self._own]
        counts.source(leader).unnumbered = len(time[self._own_rows]) - len(own)
        if len(own):
            report["first_trigger"], report["last_trigger"] = int(own[0]), int(own[-1])
        self.asides: list[Aside] = []
        self.faults: list[TriggerFault] = []
        self.lacking: dict[str, int] = {}  # by follower: how many of the slice's triggers lack it
        # By collection: the times of its items, and the items.
        items = _records(_columns(rows) | {TRIGGER_KEY: self._all_numbers})
        self.collections = {config.sources[leader].collection_name: (time, items)}
        matched: dict[str, list[tuple[int, Rows]]] = defaultdict(list)
        for name in config.followers:
            found = self._match(name, blocks[name])
            matched[config.sources[name].collection_name] += [
                (self._indices[name], r) for r in found
            ]
        self.collections |= {name: self._timed(found) for name, found in matched.items()}

    def _match(self, name: str, blocks: Sequence[Rows]) -> list[Rows]:
        """Those of a follower's rows that have a trigger. The others are counted."""
        source, report, counts = self._config.sources[name], self._reports[name], self._counts
        numbers, count = report.pop("own_numbers"), counts.source(name)
        count.unclaimed = count.without_trigger = report.pop("dropped")
        if "field_bits" in report:
            own, triggers = (
                comparisons.first_rows(blocks, "time", numbers),
                (self._number, self._time),
            )
            comparisons.pair_times(report, own, triggers, str(source.follows), 64)
        readouts, found = np.zeros(len(self._number), np.uint8), []
        for rows in blocks:
            places = places_in(np.ascontiguousarray(rows.key), self._number)
            if rows.triggered and (rows.data["kind"] != PHYSICS).any():
                places[~np.isin(rows.data["kind"], source.counted)] = -1
            if places.min(initial=0) < 0:
                self._leave_out(name, rows[np.flatnonzero(places < 0)], numbers)
                rows, places = rows[np.flatnonzero(places >= 0)], places[places >= 0]
            first, stop = rows.key.searchsorted(numbers).tolist()
            if first < stop:
                count.built += stop - first
                report["first"] = min(report.get("first", numbers[1]), int(rows.key[first]))
                report["last"] = max(report.get("last", numbers[0]), int(rows.key[stop - 1]))
            if rows.triggered and (mark := rows.data["mark"]).any():
                places, rows = places[mark & FOLLOWS == 0], rows[np.flatnonzero(mark & EMPTY == 0)]
            _count_readouts(places, readouts)
            found.append(rows)
        if source.triggered:
            repeated = np.flatnonzero(readouts > 1)
            count.repeated = int(np.ptp(repeated.searchsorted((self._own.start, self._own.stop))))
            self._add_fault(name, Flag.REPEATED, self._time[repeated], self._number[repeated])
        if source.role != "optional":
            self._note_absence(name, readouts == 0)
        return found

    def _leave_out(self, name: str, rows: Rows, numbers: tuple[int, int]) -> None:
        """Rows that are not physics, such as the begin of a run, need no trigger."""
        rows, count = rows[slice(*rows.key.searchsorted(numbers))], self._counts.source(name)
        if rows.triggered:
            physics = np.flatnonzero(rows.data["kind"] == PHYSICS)
            count.unclaimed += len(rows) - len(physics)
            rows = rows[physics]
        if len(rows):
            count.without_trigger = (count.without_trigger or 0) + len(rows)
            detail = f"{self._config.leader} has no trigger with its number"
            self.asides.append(Aside(NO_TRIGGER, name, detail, as_records(rows)))

    def _note_absence(self, name: str, absent: Bool) -> None:
        lacking = ~self._numbered
        if absent.any():
            lacking[self._numbered] = absent
        self.lacking[name] = int(np.count_nonzero(lacking[self._own_rows]))
        if lacking.any():
            self._add_fault(name, Flag(0), self._all_times[lacking], self._all_numbers[lacking])
        absences.of_follower(self._reports[name], self._number[self._own], absent[self._own])

    def _add_fault(self, name: str, flag: Flag, time: I64, number: I64) -> None:
        if len(time):
            self.faults.append(TriggerFault(self._indices[name], int(flag), time, number))

    def _timed(self, blocks: Sequence[tuple[int, Rows]]) -> tuple[I64, Any]:
        """The rows of one collection in the order of their triggers, with the times of those."""
        merged = _merged_fragments if blocks[0][1].triggered else merged_hits
        number, items = merged(blocks, None)
        time = self._time.take(places_in(np.ascontiguousarray(number), self._number))
        own = {OWN_TIME if name == "time" else name: each for name, each in _columns(items).items()}
        return time, _records({"time": time} | own | {TRIGGER_KEY: number})


def _merged_fragments(blocks: Sequence[tuple[int, Rows]], _: None) -> tuple[I64, Any]:
    """What `merged_hits` gives for hits."""
    number, order = merge([rows.key for _, rows in blocks])
    # NumPy would copy the records field by field.
    plain = [np.ascontiguousarray(rows.data).view(np.uint8) for _, rows in blocks]
    data, ends = np.concatenate(plain).view(FRAGMENT), offsets_of([len(r) for _, r in blocks])
    for block, (source, _rows) in enumerate(blocks):
        part = data[ends[block] : ends[block + 1]]
        part["source"], part["block"] = source, block
    if order is not None:
        data = data.take(order)
    words = tuple(rows.words for _, rows in blocks)
    return number, Fragments(np.array([0, len(data)]), data, words).to_awkward().layout.content


def _columns(records: Any) -> dict[str, Any]:
    return dict(zip(records.fields, records.contents, strict=True))


def _records(columns: Mapping[str, Any]) -> Any:
    contents = [ak.to_layout(column) for column in columns.values()]
    return ak.contents.RecordArray(contents, list(columns))


def with_faults(table: Table, faults: Sequence[TriggerFault], config: Config) -> Table:
    """Name a follower as missing in, or flag, each event that holds one of these triggers.

    Events that were not given the leader's rows go by their own key.
    """
    assert config.leader
    held = table.collections.get(config.sources[config.leader].collection_name)
    layout = held.layout if isinstance(held, ak.Array) else None
    has_rows = layout is not None and arrays.is_timed(layout) and TRIGGER_KEY in layout.fields
    missing, flags = table.missing.copy(), table.flags.copy()
    for fault in faults:
        if has_rows:
            starts, stops, items = arrays.spans(layout)
            before = offsets_of(np.isin(arrays.column(items, TRIGGER_KEY), fault.number))
            affected = before[stops] > before[starts]
        else:
            affected = np.isin(table.key, fault.time)
        if fault.flag:
            flags[affected] |= fault.flag
        else:
            missing[affected, fault.source // 8] |= 1 << fault.source % 8
    return replace(table, missing=missing, flags=flags)
