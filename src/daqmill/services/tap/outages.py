"""Each source's outages over a whole run, and the live time that they leave."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from daqmill.building.silences import STEADY_HITS, joined
from daqmill.config.clocks import utc_origin
from daqmill.config.schema import Config
from daqmill.sources.counter.keys import Counter
from daqmill.sources.outages import LISTED_OUTAGES, Cause, Outage, absent_ranges, outage
from daqmill.units import SECOND, time_text

_SILENT = "it gave no rows while other sources did. Check its front end"
_ENDED = "its data end before those of the other sources. Check that none of its files is missing"
_HIDDEN_RESET = (
    "its counter passed zero in that silence, and the sources do not end together, so it may have "
    "been reset. Its later keys are then wrong. To set those rows aside, set sources.{}.max_gap to "
    "less than the silence"
)


def add_silences(report: dict[str, Any], pieces: list[dict[str, Any]]) -> None:
    """Join a slice's pieces of silence to those before it, in a source's `report`."""
    silences, lasts = list(report.get("silences", [])), report.get("silence_lasts")
    for slice_ in pieces:
        if lasts and slice_["at_start"]:
            earlier = silences.pop()
            slice_ = slice_ | {"first": earlier["first"], "began": earlier["began"]}
            slice_["events"] += earlier["events"]
        silences.append(slice_)
        lasts = False
    lasts = bool(pieces) and pieces[-1]["at_end"]
    long = [s for s in silences if s["events"] >= STEADY_HITS or (lasts and s is silences[-1])]
    report["unlisted_silences"] = report.get("unlisted_silences", 0) + len(long[:-LISTED_OUTAGES])
    report["silences"], report["silence_lasts"] = long[-LISTED_OUTAGES:], lasts


class RunOutages:
    """Joins the outages that the SEBs and ATPs have found into one list for each source."""

    def __init__(self, config: Config) -> None:
        self._config, self._by_time = config, config.build.by == "time"
        self._counters = {name: Counter(config.sources[name], name) for name in config.sources}
        origin = utc_origin(config)
        self._origin = origin.timestamp() if origin and self._by_time else None

    def describe(self, sources: dict[str, Any], began: float, now: float, over: bool) -> None:
        """Replace the reports' raw entries by the outages, and by what follows from those."""
        config = self._config
        followers = {name: sources[name] for name in config.followers}
        others = {name: source for name, source in sources.items() if name not in followers}
        unsure = dict(self._missed_wraps(others)) if over else {}
        spans = {False: _span(others)}  # by whether the keys are a follower's trigger numbers
        if config.leader and "last_trigger" in (leader := sources[config.leader]):
            triggers = {"first": leader["first_trigger"], "last": leader["last_trigger"]}
            followers[config.leader] = triggers | {"role": "required", "on_time": True}
            unsure |= self._missed_wraps(followers) if over else {}
        spans[True] = _span(followers)
        for name, source in sources.items():
            first, last = spans["follows" in source]
            found = [*source.pop("outages", ()), *self._silences(source), *unsure.get(name, ())]
            if over:
                found = [_ended(each, last, now, source) for each in found]
            found = [self._dated(each, first, "follows" in source) for each in found]
            found.sort(key=lambda each: (each["first"], each["began"] or 0))
            source["unlisted_outages"] += source.pop("unlisted_silences", 0)
            source["outages"], source["absent"] = found, joined(absent_ranges(found))
            source["gaps"] = [
                each["detail"]
                for each in found
                if each["cause"] not in (Cause.SILENT, Cause.ENDED_EARLY) and "count" not in each
            ]
            source |= self._live_time(source, (first, last + 1), (began, now))
            for raw in ("silences", "silence_lasts", "late_start", "on_time", "timed_out_at_start"):
                source.pop(raw, None)

    def _silences(self, source: dict[str, Any]) -> Iterator[Outage]:
        silences = [*source.get("late_start", ()), *source.get("silences", ())]
        for each in (each for each in silences if each["events"] >= STEADY_HITS):
            lasts = source.get("silence_lasts") and each is silences[-1]
            last, ended = (None, None) if lasts else (each["last"], each["ended"])
            gone = source["ended"] and source.get("last", each["first"]) < each["first"]
            early = gone and not source["live"]
            cause, detail = (Cause.ENDED_EARLY, _ENDED) if early else (Cause.SILENT, _SILENT)
            yield outage(cause, detail, each["first"], last, each["began"], ended)

    def _dated(self, each: Outage, first: int, follows: bool) -> Outage:
        """The outage within the keys of the run, with Unix times if its keys stand for dates."""
        last = each["last"]
        each = each | {"first": max(each["first"], first)}
        if last is not None:
            each["last"] = max(last, each["first"] - 1)
        if each["began"] is None and self._origin is not None and not follows:
            each["began"] = self._origin + each["first"] / SECOND
            each["ended"] = None if last is None else self._origin + last / SECOND
        return each

    def _live_time(
        self, source: dict[str, Any], keys: tuple[int, int], times: tuple[float, float]
    ) -> dict[str, float | None]:
        """A source's live time: by the wall clock if it is live, and otherwise by its keys."""
        span: tuple[float, float] = times if source["live"] else keys
        by_time = self._by_time and "follows" not in source
        unit, (start, end), ranges = 1 / SECOND * by_time, span, source["absent"]
        if source["live"]:
            off = (each for each in source["outages"] if "count" not in each and each["began"])
            ranges = [(each["began"], each["ended"] or times[1]) for each in off]
            unit = 1.0
        if source["unlisted_outages"] or end <= start:
            return {"live_seconds": None, "live_share": None}
        dead = sum(max(min(until, end) - max(since, start), 0) for since, until in joined(ranges))
        seconds = round((end - start - dead) * unit, 6) if unit else None
        return {"live_seconds": seconds, "live_share": round(1 - dead / (end - start), 6)}

    def _missed_wraps(self, sources: Mapping[str, Any]) -> Iterator[tuple[str, list[Outage]]]:
        """A counter that was only followed from row to row must end where the others do."""
        heard = sorted(
            (n for n, s in sources.items() if "last" in s), key=lambda n: -sources[n]["last"]
        )
        expected = [name for name in heard if sources[name]["role"] != "optional"]
        causes = {each["cause"] for name in heard for each in self._silences(sources[name])}
        for name in heard:
            counter, source = self._counters[name], sources[name]
            lasting = any(each["last"] is None for each in source.get("outages", ()))
            if not counter.narrow or source.get("on_time") or lasting:
                continue
            wrap, last = counter.wrap_keys, source["last"]
            # It may end after a source that is optional, or whose own wraps are no surer.
            later = (other for other in heard[:1] if 2 * (sources[other]["last"] - last) > wrap)
            others = expected if wrap < self._config.widest_wrap_keys else ()
            wider = (n for n in others if self._counters[n].wrap_keys > wrap)
            earlier = (n for n in islice(wider, 1) if 2 * (last - sources[n]["last"]) > wrap)
            if (other := next(chain(later, earlier), None)) is None:
                if Cause.ENDED_EARLY in causes:
                    yield name, [*islice(self._hidden_resets(counter, source), 1)]
                continue
            together = 8 * abs(source["first"] - sources[other]["first"]) < wrap
            if not (together and self._config.sources[name].max_gap):
                wraps = round((sources[other]["last"] - last) / wrap)
                detail = self._explain(counter, source["first"], other, wraps)
                yield name, [outage(Cause.KEY_UNKNOWN, detail, source["first"], last)]

    def _hidden_resets(self, counter: Counter, source: dict[str, Any]) -> Iterator[Outage]:
        """A reset looks like a silence until the counter wraps, and moves all the later keys."""
        for each in self._silences(source):
            first, last = each["first"], each["last"]
            if last is None or not source["first"] < first <= source["last"]:
                continue
            if counter.ticks(first) // counter.wrap < counter.ticks(last + 1) // counter.wrap:
                detail = _HIDDEN_RESET.format(counter.name)
                yield outage(Cause.KEY_UNKNOWN, detail, last + 1, source["last"])

    def _explain(self, counter: Counter, first: int, other: str, wraps: int) -> str:
        wrap, key = counter.wrap_keys, f"sources.{counter.name}"
        size = self._config.sources[counter.name].wrap_text
        text = (
            f"its counter wraps after {size}, and it ends about {abs(wraps)} of those "
            f"{'before' if wraps > 0 else 'after'} {other}, so its keys may be wrong by whole wraps"
        )
        if total := (first - counter.offset) // wrap + wraps:
            offset = counter.given_offset + round(total * wrap)
            value = f'"{time_text(offset)}"' if counter.by_time else offset
            text += f". Only if all its rows are off by that much, set {key}.offset = {value}"
        return (
            f"{text}. If it was quiet for a whole wrap in between, the keys after that are wrong, "
            f"and it needs more bits. If it just stopped early, set {key}.max_gap to its longest "
            "pause"
        )


def _span(sources: Mapping[str, Any]) -> tuple[int, int]:
    """The first and the last key that any of these sources has."""
    keys = [each[end] for each in sources.values() for end in ("first", "last") if end in each]
    return min(keys, default=0), max(keys, default=-1)


def _ended(each: Outage, last: int, now: float, source: dict[str, Any]) -> Outage:
    """An outage that still lasts, ended with the run."""
    if each["last"] is not None:
        return each
    return each | {"last": last, "ended": each["ended"] or (now if source["live"] else None)}
