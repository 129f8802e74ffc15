"""The SEB of a source that has only trigger numbers, in a run that is built by time.

It reads, sorts and holds its rows by number, as any SEB does when building by number. The other
services know only times, so it translates each key that comes or goes, by the leader's triggers.
"""

from typing import Any

from daqmill.engine.service import Outbox
from daqmill.modules.transitions import RunTransitions
from daqmill.rows import END, START
from daqmill.services.context import ServiceContext
from daqmill.services.protocol import seb_of
from daqmill.services.seb.reads import ReadResult
from daqmill.services.seb.service import Seb
from daqmill.services.seb.sorter import SortedChunk
from daqmill.services.seb.triggers import TriggerTable
from daqmill.sources.counter.keys import MARGIN_KEYS
from daqmill.wire import messages_pb2 as pb

# No row has a later time. Only the last slice goes beyond it, and owns the rows without a trigger
# that follow the leader's last. That slice has to wait until the follower has ended too.
_LATEST_TIME = END - MARGIN_KEYS


class FollowerSeb(Seb):
    """An SEB whose own keys are trigger numbers, while those of the run are times."""

    def __init__(
        self, context: ServiceContext, outbox: Outbox, transitions: RunTransitions | None
    ) -> None:
        super().__init__(context, outbox, transitions)
        assert context.config.leader
        self._leader = context.config.leader
        self._table = TriggerTable()
        self._first: int | None = None  # the leader's first number
        self._lead, self._pressed = START, False  # as the controller said last

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        if envelope.HasField("triggers"):
            self._add_triggers(envelope.triggers, payload)
        super().receive(envelope, payload)

    def beat(self) -> None:
        self._ask()
        super().beat()

    def _ask(self) -> None:
        if self._table.known < END:
            request = pb.TriggerRequest(since=self._table.known, full=self._full)
            self._outbox.send(seb_of(self._leader), trigger_request=request)

    def _add_triggers(self, triggers: pb.Triggers, payload: Any) -> None:
        """An answer may be repeated or late, or be meant for an earlier SEB of this source."""
        known = self._table.known
        if triggers.since > known and triggers.HasField("number_at_since"):
            self._table = TriggerTable(triggers.since, triggers.number_at_since)
        table = self._table
        if not triggers.since <= table.known <= triggers.until:
            return
        if payload:
            new = payload[0].searchsorted(table.known)
            # The copies let go of the memory that the payload came in.
            table.add(payload[0][new:].copy(), payload[1][new:].copy(), triggers.until)
        table.known = triggers.until
        self._first = triggers.first if triggers.HasField("first") else self._first
        self._tell_silence_timer(triggers.newest if triggers.HasField("newest") else None)
        self._free()
        self._drop_rows_without_triggers()
        if table.known > known or triggers.HasField("newest"):
            self._ask()
        if table.known > known:
            self._announce()

    def _acknowledged(self, acknowledge: pb.Acknowledge) -> None:
        """While any source goes on, building waits for this one only as long as its `timeout`."""
        self._pressed = acknowledge.pressed or acknowledge.lead > self._lead
        self._lead = max(self._lead, acknowledge.lead)
        self._tell_silence_timer(None)

    def _tell_silence_timer(self, newest: int | None) -> None:
        lead = self._table.number_at(min(self._table.known, END - 1))
        news = pb.Acknowledge(lead=lead, pressed=self._pressed, others=newest)
        self._silence.acknowledged(news, self._outbox.now)

    @property
    def _anchor(self) -> pb.Anchor | None:
        """The leader's first number. If the run is to end without a trigger, any number will do."""
        end = self._state.end if self._state.HasField("end") else END
        if self._first is None and self._table.known < end:
            return None
        return pb.Anchor(key=self._first or 0, source=self._leader)

    def _own_key(self, key: int) -> int | None:
        table = self._table
        return table.number_at(key) if table.since <= key <= table.known else None

    @property
    def _watermark(self) -> int:
        """The time of the first trigger whose rows may still come."""
        own, known = super()._watermark, self._table.known
        if own == END:
            return known
        awaited = self._table.trigger_from(own)
        key = awaited[0] if awaited else min(known, _LATEST_TIME)
        # Unsorted rows are in no count, so the last slice has to wait until they are sorted.
        unsorted = self._latest is None and self._state.HasField("end")
        return min(key, self._state.end - 1) if unsorted else key

    @property
    def _has_enough(self) -> bool:
        return super()._watermark == END or super()._has_enough

    def _took(self, reading: ReadResult) -> None:
        self._drop_rows_without_triggers()

    def _drop_rows_without_triggers(self) -> None:
        """Make room in a full buffer, since no slice is cut between two triggers."""

        def lacks_triggers(lowest: int, highest: int) -> bool:
            following = self._table.trigger_from(lowest)
            return following[1] > highest if following else self._table.known == END

        if self._full:
            self._buffer.drop(lacks_triggers)

    def _stop_key(self, step: SortedChunk | None) -> int:
        """The leader's SEB sees to it that the run ends after all triggers that were sent."""
        return START

    @property
    def _cannot_drain(self) -> bool:
        return self._latest is None or self._full

    def _announcement(self) -> pb.Announce:
        since, key = self._heard, self._watermark
        numbers = self._table.number_at(since), self._table.number_at(key)
        marks = [
            (trigger[0], size)
            for number, size in self._buffer.marks(*numbers)
            if (trigger := self._table.trigger_from(number))
        ]
        waits_for_leader = key == self._table.known
        return pb.Announce(
            key=key,
            marks_from=since,
            mark_keys=[time for time, _ in marks],
            mark_bytes=[size for _, size in marks],
            full=self._full and not waits_for_leader,
            flushed=self._table.since,
            stop_at=self._stop_at,
            keyless=True,
            unkeyed=True,
        )

    def _report(self, slice_: pb.Slice, start: int, end: int) -> dict[str, Any]:
        own = self._table.number_at(slice_.start), self._table.number_at(slice_.end)
        # A file's rows past the end are still there, for a run that resumes.
        dropped = self._buffer.dropped(own[0], END if slice_.last and self._live else own[1])
        news = {"own_numbers": own, "dropped": dropped}
        return super()._report(slice_, start, end) | news

    def _flushed_key(self) -> int:
        if self._flushed == END:
            return END
        self._table.forget(min(self._flushed, self._table.known))
        return self._table.number_at(self._table.since)
