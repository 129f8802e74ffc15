"""Which silences are outages, when building by time. Files and live sources have the same rule.

A silence is an outage while another source keeps a tenth of its usual rate, for so long that both
should have given many hits. Otherwise there is no beam, or the source is just slow.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from daqmill.data.kernel import I64
from daqmill.rows import START
from daqmill.sources.decoder import runs

Range: TypeAlias = tuple[int, int]  # of keys: from the first up to the second

# A rate is known from so many hits, to about a quarter.
STEADY_HITS = 20
# Its order of magnitude is known from so many.
FEWEST_HITS = 5
# A source that gives bursts is silent once a pause is this many times its longest other one.
_LONGER_PAUSE = 8
# Twice STEADY_HITS, since a change of rate is placed only to within so many hits.
_MISSED_HITS = 2 * STEADY_HITS
_SHARE_OF_USUAL_RATE = 0.1
# A source that begins late is judged by its rate over so many hits.
_FIRST_HITS = 5 * STEADY_HITS
# The hits of one particle lie this close, so an event just before a source's return may have it.
_PARTICLE_PICOSECONDS = 10**6
# The sources that a silence is held against are the busiest ones in its slice.
_WITNESSES = 4
# Beside those in a slice, so many points before and after it, and at the start, are kept.
_KEPT_POINTS = 64

# Where a source's rate changes: the count of its hits by then, how many of those came at a steady
# rate, and the sum of that rate over them.
POINT = np.dtype([("key", "i8"), ("count", "i8"), ("steady", "i8"), ("rates", "f8")])
Points: TypeAlias = Annotated[NDArray[np.void], POINT]


class Rates(NamedTuple):
    """How a source's hits are spread over time. Their count rises steadily between `points`."""

    points: Points
    gaps: I64  # pairs: the keys of the hits on either side
    top: int
    apart: float = 1.0  # the share of its hits that come by themselves, and not in small bursts

    def near(self, start: int, end: int) -> "Rates":
        """Only what a slice with this range of keys needs."""
        first, stop = self.points["key"].searchsorted((start, end))
        kept = self.points[: stop + _KEPT_POINTS]
        if first > 2 * _KEPT_POINTS:
            kept = np.delete(kept, slice(_KEPT_POINTS, first - _KEPT_POINTS))
        overlap = (self.gaps[:, 0] < end) & (self.gaps[:, 1] > start)
        return self._replace(points=kept, gaps=self.gaps[overlap])

    @property
    def total(self) -> int:
        return int(self.points["count"][-1]) if len(self.points) else 0

    def count_at(self, key: Any) -> Any:
        return np.interp(key, self.points["key"], self.points["count"], left=0)

    @property
    def settled_at(self) -> int:
        """The key by which its rate is well known, or else its last."""
        return int(np.interp(_FIRST_HITS, self.points["count"], self.points["key"]))

    def usual(self, key: int) -> float:
        """The rate at which its hits up to `key` came, on average; 0 if they are too few."""
        key = max(key, self.settled_at)
        rates, hits = (
            np.interp(key, self.points["key"], self.points[n]) for n in ("rates", "steady")
        )
        return float(rates / max(hits, 1))

    def stretches(self, since: int, until: int, rate: float) -> Iterator[tuple[int, int, float]]:
        """The parts of a range in which it has at least this rate, each with its count of hits."""
        keys = self.points["key"]
        for first, stop in runs(np.diff(self.points["count"]) >= rate * np.diff(keys)):
            start, end = max(int(keys[first]), since), min(int(keys[stop]), until)
            if start < end:
                hits = float(self.count_at(end) - self.count_at(start))
                # Its latest hits are not yet among its points.
                yield start, min(until, self.top + 1) if end == keys[-1] else end, hits


def witnesses(rates: Sequence[Rates], start: int, end: int) -> list[Rates]:
    """The sources that silences in a slice are held against, and one in case it is their own."""
    heard = [each for each in rates if each.total]
    if len(heard) > _WITNESSES + 1:
        heard.sort(key=lambda each: (each.count_at(start) - each.count_at(end), -each.total))
    return heard[: _WITNESSES + 1]


def within_run(own: Rates, end: int) -> Rates:
    """A few first hits past the `end` of the run show no rate, and so excuse no silence."""
    if own.total and own.points["key"][0] >= end and not own.usual(START):
        return own._replace(points=own.points[:0])
    return own


def late_start(own: Rates, others: Sequence[Rates], watermark: int) -> list[Range]:
    """The outages before its first hit."""
    if not own.total:
        return _outages(None, others, START, watermark, START)
    first = int(own.points["key"][0]) - _PARTICLE_PICOSECONDS
    earlier = [other for other in others if other.count_at(first) >= _MISSED_HITS]
    return _outages(own, earlier, START, first, own.settled_at) if earlier else []


def while_rate_is_unknown(own: Rates, watermark: int) -> list[Range]:
    """All keys before its first hit, unless its hits already show how often it gives one."""
    if own.total and own.usual(START):
        return []
    return [(START, int(own.points["key"][0]) - _PARTICLE_PICOSECONDS if own.total else watermark)]


def silences(own: Rates, others: Sequence[Rates], watermark: int) -> list[Range]:
    """The outages after its first hit."""
    if not own.total:
        return []
    gaps = np.vstack([own.gaps, [own.top, watermark]]) if own.top < watermark else own.gaps
    found = []
    for other in others if len(gaps) else ():
        for before, after in gaps[np.diff(other.count_at(gaps))[:, 0] >= _MISSED_HITS].tolist():
            until = after if before == own.top else after - _PARTICLE_PICOSECONDS
            found += _outages(own, [other], before + 1, until, before)
    return joined(found)


def _outages(
    own: Rates | None, others: Sequence[Rates], since: int, until: int, usual_at: int
) -> list[Range]:
    """The parts of a silence in which others went on at the rates that they had at `usual_at`."""
    found = []
    for other in others:
        usual, needed = 0.0, float(_MISSED_HITS)
        if own is not None:
            if not (own_rate := _rate_beside(own, other, since, until, usual_at)):
                continue
            # Where noise makes up most of its hits, the rate with beam is that beside the silence.
            span = _MISSED_HITS / own_rate
            beside = other.count_at(usual_at) - other.count_at(usual_at - span)
            usual = max(other.usual(usual_at), beside / span * (beside >= STEADY_HITS))
            needed *= max(usual / own_rate, 1)
        stretches = other.stretches(since, until, _SHARE_OF_USUAL_RATE * usual)
        found += [(first, stop) for first, stop, hits in stretches if hits >= needed]
    return joined(found)


def _rate_beside(own: Rates, other: Rates, since: int, until: int, usual_at: int) -> float:
    """The rate at which a silent source should have given hits; 0 if silences are its nature."""
    keys, counts, began = own.points["key"], own.points["count"], int(other.points["key"][0])
    length, others_rate = max(int(keys[-1]) - int(keys[0]), 1), other.usual(usual_at)
    since_start = max(int(keys[-1]) - began, length)
    if others_rate * length < FEWEST_HITS:  # all that it gave is one burst
        return 1 / max(since_start, 1 / (others_rate or 1))
    # Bursts beside a steady source are how it always is, unless they stay away for longer.
    # A pause that the other source shares is one of the beam, and says nothing of this source.
    steps, elsewhere = np.diff(keys), (keys[1:] <= since) | (keys[:-1] >= until)
    alone = np.diff(other.count_at(keys)) >= _SHARE_OF_USUAL_RATE * others_rate * steps
    pauses = steps[(np.diff(counts) == 1) & elsewhere & alone]
    rate = own.usual(usual_at)
    bursts = own.total < _SHARE_OF_USUAL_RATE * rate * length or 2 * pauses.sum() > length
    steady = 2 * (other.count_at(keys[-1]) - other.count_at(keys[0])) > others_rate * length
    silence = min(until, other.top) - max(since, began)
    if bursts and steady and len(pauses) > 1 and silence < _LONGER_PAUSE * int(pauses.max()):
        return 0.0
    hits = float(own.total)
    if (earlier := own.count_at(since)) >= FEWEST_HITS:  # the silence is no measure of its rate
        hits, since_start = earlier, max(since - min(began, int(keys[0])), 1)
    return own.apart * (rate or (hits >= FEWEST_HITS) * hits / since_start)


def joined(ranges: Iterable[Range]) -> list[Range]:
    """The same keys, in as few ranges as can be, and in order."""
    found: list[Range] = []
    for since, until in sorted(ranges):
        if found and since <= found[-1][1]:
            found[-1] = (found[-1][0], max(found[-1][1], until))
        else:
            found.append((since, until))
    return found


def without(ranges: Iterable[Range], taken: Iterable[Range]) -> list[Range]:
    left = list(ranges)
    for start, end in taken:
        parts = (p for a, b in left for p in ((a, min(b, start)), (max(a, end), b)))
        left = [(since, until) for since, until in parts if since < until]
    return left
