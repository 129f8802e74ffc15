"""The moments of a run in words: in clock time, and in time since the start.

A key is never shown as a time, because the zero of a front end's clock means nothing to a reader.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from daqmill.runs.formatting import duration_text, time_text

# A key counts picoseconds. `units` has this too, but is too slow to import for `daqmill status`.
_PICOSECONDS_PER_SECOND = 1e12


@dataclass(frozen=True)
class RunMoments:
    """The start of a run, by which its keys and Unix times are put into words."""

    started: float  # in Unix time
    first_key: int  # the lowest of any source
    by_time: bool  # whether the keys are times, and not trigger numbers
    live: bool = False  # whether an outage's Unix times are from the clock that gave `started`

    @classmethod
    def of(cls, summary: Mapping[str, Any], by_time: bool) -> Self:
        sources = (each for each in summary["sources"].values() if "follows" not in each)
        first_key = min((each["first"] for each in sources if "first" in each), default=0)
        return cls(summary["started"], first_key, by_time)

    def of_source(self, source: Mapping[str, Any]) -> Self:
        """The same for a source of the summary. The keys of a follower are trigger numbers."""
        return replace(self, by_time=self.by_time and "follows" not in source, live=source["live"])

    def key_text(self, key: int) -> str:
        return f"{self._since_first(key)} after the start" if self.by_time else f"number {key}"

    def outage_text(self, outage: Mapping[str, Any]) -> str:
        where = "; ".join(filter(None, self.outage_ranges(outage)))
        count = f"{outage['count']:,} " if "count" in outage else ""
        return f"{outage['cause']}{where and f' ({where})'}: {count}{outage['detail']}"

    def outage_ranges(self, outage: Mapping[str, Any]) -> tuple[str, str, str]:
        """An outage in clock time, in time since the start, and in trigger numbers.

        Each is empty if it is not known.
        """
        first, last, began, ended = (outage[name] for name in ("first", "last", "began", "ended"))
        clock = since = numbers = ""
        if began:
            clock = f"{time_text(began)} to {time_text(ended, date=False) if ended else 'now'}"
        if began and self.live:
            times = [each - self.started for each in (began, ended) if each]
            since = _range_text([duration_text(max(each, 0)) for each in times], bool(ended))
        keys = [first] if last is None or last < first else [first, last]
        if not self.by_time and (last is None or last >= first or not clock):
            numbers = _range_text([f"number {key}" for key in keys], last is not None)
        elif self.by_time and not since:
            since = _range_text([*map(self._since_first, keys)], last is not None)
        return clock, since and f"{since} after the start", numbers

    def _since_first(self, key: int) -> str:
        """The data of a file may span only microseconds, so short times keep their digits."""
        seconds = max(key - self.first_key, 0) / _PICOSECONDS_PER_SECOND
        return f"{seconds:.6g} s" if seconds < 60 else duration_text(seconds)


def _range_text(ends: list[str], is_over: bool) -> str:
    if len(ends) > 1:
        return f"from {ends[0]} to {ends[1]}"
    return f"at {ends[0]}" if is_over else f"from {ends[0]}"
