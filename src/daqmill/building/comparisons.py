"""Pairs the rows of one source with those of another, so that the tap can see if they stay in step.

Each function adds an entry to a source's report. The tap takes it out again.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from daqmill.building.order import merge, places_in
from daqmill.data.kernel import I64
from daqmill.rows import Rows

# The offset in time is sampled at so many places in a slice, with so many hits at each. That is a
# small part of a large slice, and a few points of the track that the tap keeps.
_SAMPLE_PLACES, _SAMPLE_HITS = 4, 256
# So many sources are sampled in one slice. With more they take turns, which bounds the cost.
_SAMPLED_SOURCES = 4


def first_rows(blocks: Sequence[Rows], field: str, keys: tuple[int, int]) -> tuple[I64, I64]:
    """The distinct keys in a range, and the `field` of the first row with each."""
    own = [rows[slice(*rows.key.searchsorted(keys))] for rows in blocks]
    key, order = merge([rows.key for rows in own])
    value = np.concatenate([rows.data[field] for rows in own], dtype=np.int64, casting="unsafe")
    value = value if order is None else value[order]
    new = _changes(key)
    return (np.ascontiguousarray(key), value) if new.all() else (key[new], value[new])


def pair_times(
    report: dict[str, Any], own: tuple[I64, I64], other: tuple[I64, I64], name: str, bits: int
) -> None:
    """Add the time stamps of two sources, for each trigger number that both have.

    `own` and `other` are numbers and times. `name` and `bits` are those of the other's clock.
    """
    places = places_in(own[0], other[0])
    both = slice(None) if places.min(initial=0) >= 0 else places >= 0
    columns = own[0][both], own[1][both], other[1][places[both]]
    report["paired_times"] = name, (report["field_bits"], bits), columns


def by_number(
    blocks: Mapping[str, Sequence[Rows]], reports: Mapping[str, Any], keys: tuple[int, int]
) -> None:
    """Compare each source that has a field `time` with the first that has one."""
    timed = [name for name, report in reports.items() if "field_bits" in report]
    if len(timed) > 1:
        first, bits = first_rows(blocks[timed[0]], "time", keys), reports[timed[0]]["field_bits"]
        for name in timed[1:]:
            pair_times(reports[name], first_rows(blocks[name], "time", keys), first, timed[0], bits)


def by_time(
    blocks: Mapping[str, Sequence[Rows]],
    reports: Mapping[str, Any],
    keys: tuple[int, int],
    leader: str | None,
) -> None:
    """Compare the trigger numbers of sources that have them, and the times of all with the first's.

    `reports` has no followers.
    """
    numbered = [name for name, report in reports.items() if "field_bits" in report]
    if len(numbered) > 1:
        reference = leader or numbered[0]
        theirs = first_rows(blocks[reference], "number", keys)
        for name in (name for name in numbered if name != reference):
            bits = min(reports[each]["field_bits"] for each in (name, reference))
            if runs := _number_runs(first_rows(blocks[name], "number", keys), theirs, bits):
                reports[name]["paired_numbers"] = reference, runs
    first, *others = reports
    if len(others) > _SAMPLED_SOURCES:
        turn = np.random.default_rng(keys[0] % 2**64).permutation(len(others))
        others = [others[index] for index in turn[:_SAMPLED_SOURCES]]
    for name in others:
        own, reference_times = (max(blocks[each], key=len).key for each in (name, first))
        # The row that a veto's source recalls lies before the slice, and would seem to drift.
        if all(len(times) and times[-1] >= keys[0] for times in (own, reference_times)):
            reports[name]["paired_hits"] = first, *_nearest_hits(own, reference_times)


def _number_runs(own: tuple[I64, I64], other: tuple[I64, I64], bits: int) -> tuple[I64, ...]:
    """Runs of triggers whose numbers are equally far from those that `other` has at their times.

    Each run has the other's number at its start, that difference, and its length.
    """
    new = _changes(own[1])
    time, number = own[0][new], own[1][new]
    if not (len(time) and len(other[0])):
        return ()
    theirs, spare_bits = other[1][_nearest(other[0], time)], 64 - bits
    apart = (number - theirs) << spare_bits >> spare_bits
    starts = np.flatnonzero(_changes(apart))
    return theirs[starts], apart[starts], np.diff(starts, append=len(apart))


def _nearest_hits(own: I64, other: I64) -> tuple[I64, I64, int]:
    """A sample of the hits of two sources that are each the nearest to the other.

    Returns their times and differences, and the mean time between the hits of the busier source.
    """
    few, many = (own, other) if len(own) <= len(other) else (other, own)
    picked = np.arange(min(len(few), _SAMPLE_PLACES * _SAMPLE_HITS))
    picked += picked // _SAMPLE_HITS * ((len(few) - len(picked)) // (_SAMPLE_PLACES - 1))
    time = np.unique(few[picked])
    partner = many[_nearest(many, time)]
    mutual = _nearest(time, partner) == np.arange(len(time))
    apart = (time - partner if few is own else partner - time)[mutual]
    span = max(int(own[-1]), int(other[-1])) - min(int(own[0]), int(other[0]))
    return time[mutual], apart, span // len(many)


def _nearest(times: I64, wanted: I64) -> I64:
    """For each of `wanted`, the place of the nearest of the sorted `times`."""
    after = np.minimum(times.searchsorted(wanted), len(times) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(wanted - times[before] <= times[after] - wanted, before, after)


def _changes(values: I64) -> Any:
    """Which values differ from the one before. The first does."""
    new = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=new[1:])
    return new
