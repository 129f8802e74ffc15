"""The outages that an SEB can see by itself. The ATP judges silence, since it sees all sources."""

from typing import Any

from daqmill.rows import START, Rows
from daqmill.services.seb.missed_wraps import CounterDiscontinuity
from daqmill.sources.counter.keys import Counter
from daqmill.sources.outages import LISTED_OUTAGES, Cause, Outage, outage
from daqmill.sources.source import Chunk, Source
from daqmill.units import SECOND, time_text


class OutageLog:
    """The outages of one source that its SEB has seen.

    The list is replaced and never changed, because reports and checkpoints share it.
    """

    def __init__(self, counter: Counter, source: Source, saved: Any) -> None:
        self._counter, self._source, saved = counter, source, saved or {}
        self._outages: list[Outage] = saved.get("outages", [])
        self._unlisted: int = saved.get("unlisted", 0)
        self._heard_at: float | None = saved.get("heard_at")  # when the latest rows came
        self._before = START  # the next key, before the current chunk

    def listed(self) -> dict[str, Any]:
        return {"outages": self._outages, "unlisted_outages": self._unlisted}

    def save(self) -> dict[str, Any]:
        return {"outages": self._outages, "unlisted": self._unlisted, "heard_at": self._heard_at}

    def before(self, chunk: Chunk, restarted: bool, key: int, at: float | None) -> None:
        """Note what happened before the rows of a chunk. `key` follows all earlier rows."""
        self._before, lasting = key, self._unconnected
        if lasting and (len(chunk.rows) or not (chunk.down or chunk.last)):
            patient = getattr(self._source, "listen", False)
            brief = (at or 0) < (lasting["began"] or 0) + self._source.timeout / SECOND
            # Nobody starts a run and its front ends in the same instant.
            self._change(lasting, None if key == START and (patient or brief) else {"ended": at})
        for gap in chunk.gaps:
            cause = Cause.RESTARTED if restarted else Cause.ROWS_LOST
            self._add(
                outage(cause, gap, key, None, self._heard_at or at, None if chunk.last else at)
            )

    def after(self, chunk: Chunk, key: int, at: float | None) -> None:
        """Note what happened during a chunk. `key` follows all its rows."""
        if chunk.down and not self._unconnected:
            self._add(outage(Cause.NOT_CONNECTED, chunk.down, key, None, at))
        if chunk.lost:
            udp = str(getattr(self._source, "url", "")).lower().startswith("udp:")
            detail = f"{'datagrams' if udp else 'buffers'} were lost before they arrived"
            self._count(detail, chunk.lost, self._before, key - 1, at)

    def rows_came(self, rows: Rows, at: float | None) -> None:
        """End the outages that these rows, which are in key order, show to be over."""
        self._heard_at = at
        for each in self._outages:
            if each["last"] is None and each["ended"] is not None:
                self._change(each, {"last": int(rows.key[0]) - 1})
        if (losses := self._source.losses(rows)) and len(keys := rows.key[losses[0]]):
            self._count(losses[1], len(keys), int(keys[0]), int(keys[-1]), at)

    def add_break(self, found: CounterDiscontinuity, watermark: int, at: float | None) -> None:
        first, ended = max(found.first, watermark), None if found.last is None else at
        detail = self._explain(found)
        self._add(outage(found.cause, detail, first, found.last, self._heard_at or at, ended))

    @property
    def _unconnected(self) -> Outage | None:
        lasting = (each for each in self._outages if each["ended"] is None)
        return next((each for each in lasting if each["cause"] == Cause.NOT_CONNECTED), None)

    def _add(self, new: Outage) -> None:
        over = (each for each in self._outages if each["last"] is not None and "count" not in each)
        if len(self._outages) >= LISTED_OUTAGES:
            self._change(next(over, self._outages[0]), None)
            self._unlisted += 1
        self._outages = [*self._outages, new]

    def _change(self, old: Outage, news: Any) -> None:
        """Update an outage with `news`, or remove it if that is None."""
        kept = (each for each in self._outages if news or each is not old)
        self._outages = [each | news if each is old else each for each in kept]

    def _count(self, detail: str, count: int, first: int, last: int, at: float | None) -> None:
        """Losses of one kind make one outage. A negative count takes some back."""
        known = (each for each in self._outages if "count" in each and each["detail"] == detail)
        if (earlier := next(known, None)) is None:
            self._add(outage(Cause.ROWS_LOST, detail, first, last, at, at) | {"count": count})
            return
        news: dict[str, Any] = {"count": earlier["count"] + count}
        if count > 0:
            news |= {"first": min(first, earlier["first"]), "ended": at}
            news["last"] = max(last, earlier["last"] or last)
        self._change(earlier, news if news["count"] > 0 else None)

    def _explain(self, found: CounterDiscontinuity) -> str:
        counter = self._counter
        source = f"sources.{counter.name}"
        if found.cause == Cause.KEY_UNKNOWN:
            seen = "its counter is too narrow to tell how often it wrapped while no rows were read"
            fix = "Use a counter with more bits, or have the board send a row twice in each wrap"
        else:
            value = f"{found.value / SECOND:.6g} s" if counter.by_time else f"{found.value}"
            seen = f"its counter began again, at {value}"
            fix = (
                "Read each acquisition in a run of its own. If the counter only wrapped, set "
                f"{source}.bits; if rows are that far out of order, set {source}.disorder"
            )
            if counter.narrow:
                wrap = self._source.wrap_text
                seen = f"its counter was reset, or gave no rows for over half its range of {wrap}"
                fix = (
                    f"If it only paused, for less than that range, set {source}.max_gap to the "
                    f"longest pause; if rows are that far out of order, set {source}.disorder"
                )
        if found.last is None:
            result = "All its later rows are set aside"
        elif found.moved:
            moved = time_text(found.moved) if counter.by_time else found.moved
            result = f"Its later rows are built after the earlier ones, with {moved} added"
        else:
            result = "Its keys from there on may be wrong by whole wraps"
        return f"{seen}. {result}. {fix}"
