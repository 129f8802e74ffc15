"""The SEB of a source that others follow. It tells their SEBs the time of each trigger."""

from dataclasses import replace
from typing import Any

from daqmill.data.kernel import I64
from daqmill.engine.service import Outbox
from daqmill.modules.transitions import RunTransitions
from daqmill.rows import END, START
from daqmill.services.context import ServiceContext
from daqmill.services.seb.numbering import first_state
from daqmill.services.seb.reader import SourceReader
from daqmill.services.seb.reads import DecisionsSinceRead, ReadResult
from daqmill.services.seb.service import Seb
from daqmill.services.seb.triggers import TriggerTable, columns_between, pieces_between
from daqmill.units import SECOND
from daqmill.wire import messages_pb2 as pb

# A live source's rows are out of order by at most this, unless its `disorder` is longer.
_DISORDER_SECONDS = 1.0


class LeaderSeb(Seb):
    """An SEB that also keeps the table of its source's triggers, until they are flushed."""

    def __init__(
        self, context: ServiceContext, outbox: Outbox, transitions: RunTransitions | None
    ) -> None:
        super().__init__(context, outbox, transitions)
        self._table, self._numbering_state = TriggerTable(), first_state()
        # The time of every row, with its unwrapped number and with its raw number.
        self._numbers: list[tuple[I64, I64]] = []
        self._raw: list[tuple[I64, I64]] = []
        self._newest: int | None = None
        self._requests: dict[str, pb.TriggerRequest] = {}  # by follower; they wait for news
        self._full_followers: set[str] = set()
        self._patience = (context.config.sources[context.name].disorder or 0) / SECOND

    def _opened(self, reader: SourceReader) -> None:
        self._numbering_state = saved = reader.numbering_state
        self._table = TriggerTable(saved["since"], saved["top"] + 1 if saved["top"] >= 0 else START)
        super()._opened(reader)

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        if not envelope.HasField("trigger_request"):
            super().receive(envelope, payload)
            return
        follower, request = envelope.sender, envelope.trigger_request
        self._full_followers = self._full_followers - {follower} | (
            {follower} if request.full else set()
        )
        repeated, self._requests[follower] = follower in self._requests, request
        if self._reader and (repeated or request.since < self._table.known):
            self._answer(follower, listening=self._busy)

    def _answer(self, follower: str, listening: bool) -> None:
        table, request = self._table, self._requests.pop(follower)
        since = max(request.since, table.since)
        triggers = pb.Triggers(
            since=since,
            until=max(table.known, since),
            number_at_since=table.number_at(since) if request.since < since else None,
            first=self._numbering_state["first"],
            newest=self._newest if listening and self._tells_the_present else None,
        )
        time, number = table.between(since, table.known)
        self._outbox.send(follower, (time, number) if len(time) else None, triggers=triggers)

    @property
    def _watermark(self) -> int:
        return min(super()._watermark, self._table.known)

    def _took(self, reading: ReadResult) -> None:
        if reading.triggers is None:
            return
        (time, number, raw), known, newest = reading.triggers
        if len(time):
            self._numbers.append((time, number))
            self._raw.append((time, raw))
            if number.min() < 0:
                time, number = time[number >= 0], number[number >= 0]
        if len(number) and self._numbering_state["first"] is None:
            self._numbering_state = self._numbering_state | {"first": int(number[0])}
        news = known > self._table.known or newest != self._newest
        self._table.add(time, number, known)
        self._newest = newest
        self._free()
        for follower in list(self._requests) if news else ():
            self._answer(follower, listening=True)

    def _live_request(self, request: DecisionsSinceRead) -> DecisionsSinceRead:
        """A full follower may hold up the triggers, so that no later row will end the wait."""
        request, step = super()._live_request(request), self._latest
        overdue = self._silence.still > max(self._patience, _DISORDER_SECONDS)
        if self._full_followers and overdue and step and step.top is not None:
            return replace(request, floor=max(request.floor, step.top + 1))
        return request

    def _report(self, slice_: pb.Slice, start: int, end: int) -> dict[str, Any]:
        numbers = columns_between(self._numbers, start, end)[1]
        return super()._report(slice_, start, end) | {"numbers": numbers}

    def _flushed_key(self) -> int:
        """A restarted SEB has to number its rows again before it may free them."""
        key = END if self._flushed == END else min(self._flushed, self._table.known)
        if self._table.since < key < END:
            state = self._numbering_state | {"since": key}
            if gone := pieces_between(self._numbers, START, key):
                state["verdict"] = int(gone[-1][1][-1])
                state["raw"] = int(pieces_between(self._raw, START, key)[-1][1][-1])
            self._table.forget(key)
            self._numbers = pieces_between(self._numbers, key, END)
            self._raw = pieces_between(self._raw, key, END)
            self._numbering_state = state | {"top": max(self._table.number_at(key) - 1, -1)}
        return key

    def _more_to_save(self) -> dict[str, Any]:
        return {"numbering": self._numbering_state}
