"""The checks that the sources stay in step through a run, and the sentences that report them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from daqmill.config.schema import Config
from daqmill.runs.moments import RunMoments
from daqmill.services.tap.drifts import OffsetTrack
from daqmill.services.tap.slips import NumberComparison, TimeComparison


class InStepChecks:
    """Each source's comparisons with another. They begin when an ATP first pairs their rows."""

    def __init__(self, config: Config, saved: Mapping[str, Any]) -> None:
        self._ticks = {name: math.ceil(source.tick) for name, source in config.sources.items()}
        self._reference_tick = next(
            self._ticks[n] for n in self._ticks if n not in config.followers
        )
        self._times = {name: TimeComparison(each) for name, each in saved.get("times", {}).items()}
        self._numbers = {n: NumberComparison(each) for n, each in saved.get("numbers", {}).items()}
        self._offsets = {n: self._track(n, each) for n, each in saved.get("offsets", {}).items()}

    def _track(self, name: str, saved: dict[str, Any]) -> OffsetTrack:
        return OffsetTrack(max(self._ticks[name], self._reference_tick), saved)

    def save(self) -> dict[str, Any]:
        return {
            "times": {name: each.save() for name, each in self._times.items()},
            "numbers": {name: each.save() for name, each in self._numbers.items()},
            "offsets": {
                name: each.save() for name, each in self._offsets.items() if each.summary()
            },
        }

    def add(self, name: str, report: dict[str, Any], last: bool) -> None:
        """Take the pairs of one slice out of a source's report."""
        report.pop("field_bits", None)
        if pairs := report.pop("paired_times", None):
            other, bits, columns = pairs
            self._times.setdefault(name, TimeComparison({})).add(other, bits, columns, last)
        if pairs := report.pop("paired_numbers", None):
            self._numbers.setdefault(name, NumberComparison({})).add(*pairs)
        if pairs := report.pop("paired_hits", None):
            self._offsets.setdefault(name, self._track(name, {})).add(*pairs)

    def describe(self, sources: dict[str, Any]) -> None:
        """Add the findings to the sources' entries in the summary."""
        comparisons: dict[str, TimeComparison | NumberComparison] = {**self._times, **self._numbers}
        for name, comparison in comparisons.items():
            if comparison.slip:
                sources[name]["slip"] = comparison.slip
        for name, track in self._offsets.items():
            if found := track.summary():
                sources[name]["time_offset"] = found


def slip_text(slip: Mapping[str, Any]) -> str:
    other, trigger, by = slip["against"], slip["trigger"], slip["by"]
    if by is None:
        return (
            f"its time stamps disagree with those of {other} from trigger {trigger} on; it may "
            "have slipped by many triggers, or one of the two clocks is faulty"
        )
    return (
        f"it is out of step with {other} from trigger {trigger} on, where their times show its "
        f"numbers to be {abs(by)} too {'low' if by > 0 else 'high'}; if that is the first trigger, "
        f"add {by} to its `offset`. Otherwise one of the two has missed or added triggers"
    )


def slip_mixes_events(source: Mapping[str, Any], config: Config) -> bool:
    """Whether a source has surely slipped, and its rows were joined with others by number."""
    by_number = config.build.by == "number" or "follows" in source
    return by_number and source.get("slip", {}).get("by") is not None


def step_warnings(source: Mapping[str, Any], config: Config, moments: RunMoments) -> Iterator[str]:
    if "slip" in source and not slip_mixes_events(source, config):
        yield slip_text(source["slip"])
    if change := source.get("time_offset", {}).get("change"):
        other = source["time_offset"]["against"]
        after, before = (moments.key_text(change[end]) for end in ("after", "before"))
        if change["kind"] == "lost":
            seen = f"its hits no longer coincide with those of {other}, from {after} on"
        elif change["kind"] == "step":
            seen = f"its time offset to {other} steps by {change['by'] / 1000:,.1f} ns"
            seen += f", between {after} and {before}"
        else:
            seen = f"its time offset to {other} drifts by {change['ppm']:.3g} ppm"
            seen += f", and has moved by {change['by'] / 1000:,.1f} ns"
        yield f"{seen}; check that the two share one clock, and that events still hold both"
