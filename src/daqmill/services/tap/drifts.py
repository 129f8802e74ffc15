"""Tracks the time offset between a source's hits and those of the first source through a run."""

from typing import Any, NamedTuple

import numpy as np

from daqmill.data.kernel import I64

# One point of the track is measured on so many pairs of hits.
_POINT_PAIRS = 128
# A peak has at least this many of them within this share of the time between hits. Chance gives
# about one pair there.
_PEAK_PAIRS, _PEAK_WIDTH_SHARE = 24, 1 / 200
# A whole peak lies within this many of those widths of its middle.
_PEAK_WIDTHS = 12
# The first peak has gone once fewer than this share of its pairs lie within two of its spreads.
_GONE_SHARE = 1 / 8
# A peak that has gone counts as lost after so many points, if the rate is within this factor of
# what it was. A pause of the beam also takes a peak away, but changes the rate.
_LOST_POINTS, _SAME_RATE_FACTOR = 4, 1.5
# Nor is it lost where the pairs come this many times faster than they did. A burst of noise then
# crowds the true pairs out of the point, which takes 1 / _GONE_SHARE times their rate.
_BURST_FACTOR = 3
# A step takes the offset at least this share of its whole way at once.
_STEP_SHARE = 0.75


class _Peak(NamedTuple):
    """The peak in the time differences at one point of the run. All times are in picoseconds."""

    key: int
    offset: int
    spread: int
    pairs: int
    spacing: int  # the mean time between hits in the slice
    step: int  # the time between the pairs of this point, where they come fastest


class OffsetTrack:
    """The offset of one source at the start of the run, and the first change of it.

    An offset has changed only if its first peak has gone, so a second peak is no change.
    """

    def __init__(self, tick: int, saved: dict[str, Any]) -> None:
        """`tick` is the coarser of the two clocks' units, in picoseconds."""
        self._tick, self._other = tick, saved.get("other", "")
        # The first peak, its latest sighting, and the first and latest peaks elsewhere since then.
        self._peaks = {name: _Peak(*each) for name, each in saved.get("peaks", {}).items()}
        self._lost: int = saved.get("lost", 0)  # points in a row
        self._change: dict[str, Any] | None = saved.get("change")
        self._latest: int | None = saved.get("latest")
        self._time, self._apart = np.empty((2, 0), np.int64)  # too few pairs for a point

    def save(self) -> dict[str, Any]:
        state = {"other": self._other, "peaks": dict(self._peaks), "lost": self._lost}
        return state | {"change": self._change, "latest": self._latest}

    def summary(self) -> dict[str, Any] | None:
        if (first := self._peaks.get("first")) is None:
            return None
        offsets = {"first": first.offset, "last": self._latest, "spread": first.spread}
        return {"against": self._other} | offsets | {"change": self._change}

    def add(self, other: str, time: I64, apart: I64, spacing: int) -> None:
        self._other = other
        time, apart = np.append(self._time, time), np.append(self._apart, apart)
        whole = len(time) - len(time) % _POINT_PAIRS
        self._time, self._apart = time[whole:], apart[whole:]
        keys = time[_POINT_PAIRS // 2 : whole : _POINT_PAIRS].tolist()
        times = time[:whole].reshape(-1, _POINT_PAIRS)
        steps = (times[:, _PEAK_PAIRS:] - times[:, :-_PEAK_PAIRS]).min(axis=1) // _PEAK_PAIRS
        samples = np.sort(apart[:whole].reshape(-1, _POINT_PAIRS))
        for key, sample, step in zip(keys, samples, steps.tolist(), strict=True):
            self._add_point(key, sample, spacing, step)

    def _add_point(self, key: int, apart: I64, spacing: int, step: int) -> None:
        if (first := self._peaks.get("first")) is None:
            if found := self._find_peak(key, apart, spacing, step):
                self._peaks, self._latest = {"first": found, "steady": found}, found.offset
            return
        near = _within(apart, first.offset, 2 * first.spread)
        if len(near) >= _GONE_SHARE * first.pairs:
            self._latest, self._lost = int(near[len(near) // 2]), 0
            self._peaks = {"first": first, "steady": first._replace(key=key, offset=self._latest)}
        elif found := self._find_peak(key, apart, spacing, step):
            self._latest, self._lost = found.offset, 0
            if self._peaks.setdefault("moved", found) is not found:
                self._note_move(found)
        elif 2 * first.pairs > _POINT_PAIRS and "moved" not in self._peaks:
            same_rate = 1 / _SAME_RATE_FACTOR < spacing / first.spacing < _SAME_RATE_FACTOR
            same_rate &= _BURST_FACTOR * step >= first.step
            self._lost = (self._lost + 1) * same_rate
            if self._lost >= _LOST_POINTS and self._change is None:
                self._change = {"kind": "lost", "after": self._peaks["steady"].key, "before": key}

    def _note_move(self, latest: _Peak) -> None:
        first, steady, moved = (self._peaks[name] for name in ("first", "steady", "moved"))
        if self._change and self._change["after"] != steady.key:
            return  # The offset has moved before, and has come back since.
        whole_way = latest.offset - first.offset
        at_once = abs(moved.offset - first.offset) >= _STEP_SHARE * abs(whole_way)
        step = at_once and abs(steady.offset - first.offset) < _STEP_SHARE * first.spread
        self._change = {"kind": "step" if step else "drift", "after": steady.key}
        self._change |= {"before": moved.key, "by": whole_way}
        if not step:
            self._change["ppm"] = round(1e6 * whole_way / max(latest.key - first.key, 1), 6)

    def _find_peak(self, key: int, apart: I64, spacing: int, step: int) -> _Peak | None:
        widths = apart[_PEAK_PAIRS - 1 :] - apart[: 1 - _PEAK_PAIRS]
        at = int(widths.argmin())
        width = max(int(widths[at]), self._tick)
        # In a burst, chance pairs lie as close together as the hits do. At a steady rate, the
        # fastest pairs of a point come at up to twice that rate.
        if width > _PEAK_WIDTH_SHARE * min(spacing, 2 * step):
            return None
        peak = _within(apart, int(apart[at + _PEAK_PAIRS // 2]), _PEAK_WIDTHS * width)
        low, middle, high = peak[np.array([1, 3, 5]) * len(peak) // 6].tolist()
        spread = max((high - low) // 2, self._tick)
        return _Peak(key, middle, spread, len(_within(apart, middle, 2 * spread)), spacing, step)


def _within(values: I64, middle: int, distance: int) -> I64:
    return values[slice(*values.searchsorted((middle - distance, middle + distance + 1)))]
