"""Where a slice lacks a source, as the tap needs it to list that source's outages.

A piece of silence has its first and last key and their Unix times, the `events` in it, and whether
it lies at the start or end of the slice. The tap joins the pieces of consecutive slices.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from daqmill.building import silences
from daqmill.building.silences import STEADY_HITS, Range, Rates
from daqmill.data.batch import Table
from daqmill.data.kernel import I64, Bool
from daqmill.rows import PHYSICS
from daqmill.sources.outages import absent_ranges
from daqmill.units import SECOND


def by_time(
    reports: Mapping[int, dict[str, Any]], start: int, end: int, may_be_silent: Collection[int]
) -> list[tuple[int, int, int]]:
    """Add the pieces to the `reports`. Returns each source with a range in which events lack it.

    Sources are known by their index in the configuration. Followers are not among them.
    """
    unix, absent = _clock(list(reports.values()), 1 / SECOND), list[tuple[int, int, int]]()
    given = {index: report.pop("rates", None) for index, report in reports.items()}
    rates = {index: Rates(*each[:-1]) for index, each in given.items() if each}
    witnesses = silences.witnesses(list(rates.values()), start, end)
    for index, report in reports.items():
        ranges = known = absent_ranges(report.get("outages", ()))
        excused = report.pop("excused", ())  # the keys at which devices were starting or stopping
        if rates and index not in may_be_silent:
            own, watermark = rates[index], given[index][-1]
            others = [each for each in witnesses if each is not own]
            silent = silences.without(silences.silences(own, others, watermark), excused)
            late = list[Range]()
            if not own.total or start <= own.settled_at:
                if report.get("after_end"):  # only the last slice of a run has that entry
                    own = silences.within_run(own, end)
                late = silences.without(silences.late_start(own, others, watermark), excused)
                pieces = silences.without(late, known)
                report["late_start"] = [_piece(a, b, STEADY_HITS, unix) for a, b in pieces]
                if report.get("timed_out_at_start"):
                    late += silences.while_rate_is_unknown(own, watermark)
            report["silent"] = [
                _piece(max(a, start), min(b, end), STEADY_HITS, unix, a < start, b >= end)
                for a, b in silences.without(silent, known)
                if a < end and b > start
            ]
            ranges = [*known, *silent, *late]
        absent += [(index, since, until) for since, until in silences.joined(ranges)]
    return absent


def by_number(reports: Sequence[dict[str, Any]], table: Table, own: slice) -> None:
    """Add the pieces to the `reports`: the rows of physics events that lack a source."""
    unix, missing, physics = _clock(reports, 0), table.missing[own], table.kind[own] == PHYSICS
    if not physics.any():
        return
    for report in reports:
        report["silent"] = []
    if not missing.any():
        return
    key, missing = table.key[own][physics], missing[physics]
    lacking = np.unpackbits(np.bitwise_or.reduce(missing), bitorder="little")
    for source in np.flatnonzero(lacking).tolist():
        absent = missing[:, source // 8] >> source % 8 & 1 != 0
        reports[source]["silent"] = _pieces_of_events(reports[source], key, absent, unix)


def of_follower(report: dict[str, Any], numbers: I64, absent: Bool) -> None:
    """Add the pieces to a follower's `report`, given which of the slice's triggers lack it."""
    unix = _clock([report], 0)
    if len(numbers):
        pieces = _pieces_of_events(report, numbers, absent.copy(), unix) if absent.any() else []
        report["silent"] = pieces


def _pieces_of_events(
    report: Mapping[str, Any], key: I64, absent: Bool, unix: Callable[[int], float | None]
) -> list[Mapping[str, Any]]:
    """The rows of events that lack a source, outside its known outages. `absent` is changed."""
    for since, until in absent_ranges(report.get("outages", ())):
        absent[slice(*key.searchsorted((since, until)))] = False
    edges = np.flatnonzero(np.diff(absent, prepend=False, append=False)).reshape(-1, 2)
    telling = (np.diff(edges)[:, 0] >= STEADY_HITS) | np.isin(edges, (0, len(key))).any(axis=1)
    return [
        _piece(int(key[a]), int(key[b - 1]) + 1, b - a, unix, a == 0, b == len(key))
        for a, b in edges[telling].tolist()
    ]


def _piece(
    since: int,
    until: int,
    events: int,
    unix: Callable[[int], float | None],
    at_start: bool = False,
    at_end: bool = False,
) -> Mapping[str, Any]:
    keys = {"first": since, "last": until - 1, "began": unix(since), "ended": unix(until)}
    return keys | {"events": events, "at_start": at_start, "at_end": at_end}


def _clock(
    reports: Sequence[dict[str, Any]], seconds_a_key: float
) -> Callable[[int], float | None]:
    """The Unix time of a key in the slice, going by when the live sources' rows came."""
    arrivals = [found for report in reports if (found := report.pop("arrival", None))]
    zero = min((at - key * seconds_a_key for key, at in arrivals), default=None)
    return lambda key: None if zero is None else zero + key * seconds_a_key
