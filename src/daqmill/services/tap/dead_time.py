"""The dead time of each veto in the summary, and the signs that a veto kept busy events."""

from collections.abc import Iterator, Mapping
from typing import Any

from daqmill.data.counts import ALL_VETOES
from daqmill.runs.moments import RunMoments
from daqmill.units import SECOND


def describe_vetoes(summary: dict[str, Any]) -> None:
    """Replace the raw counts of each veto by its dead time from the run's first hit to its last."""
    for name, counts in summary.get("vetoes", {}).items():
        first, last = counts.pop("first_hit", 0), counts.pop("last_hit", 0)
        # Every interval touches a row, so only the first and the last can reach beyond the keys.
        early = max(first - counts.pop("dead_since", first), 0)
        late = max(counts.pop("dead_until", last) - last, 0)
        dead = min(max(counts.pop("dead_picoseconds") - early - late, 0), last - first)
        counts["dead_seconds"] = dead / SECOND
        counts["live_seconds"] = (last - first - dead) / SECOND
        counts["dead_share"] = dead / max(last - first, 1)
        if counts.get("first_end") == first:
            del counts["first_end"]  # No event came before it.
        if name != ALL_VETOES:
            judged = summary.get("components", {}).get(name, {}).get("events", 0)
            counts["vetoed"] = judged - summary.get("triggers", {}).get(name, {}).get("fired", 0)


def veto_reasons(summary: Mapping[str, Any], moments: RunMoments) -> Iterator[str]:
    for name, counts in summary.get("vetoes", {}).items():
        if "first_end" in counts:
            yield (
                f"triggers.{name}: the first row of its source, at "
                f"{moments.key_text(counts['first_end'])}, ends an interval, so the events before "
                "it may have been busy; they were kept"
            )
        if faulty := counts["faulty_rows"]:
            yield (
                f"triggers.{name}: {faulty:,} rows of its source end an interval that had not "
                "begun, or have a `length` that is negative or ends within the interval before, so "
                "busy events may have been kept; each busy signal needs a source of its own, and "
                "one that sends its state again and again needs `repeats = true`"
            )
