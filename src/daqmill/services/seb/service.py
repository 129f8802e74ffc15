"""The SEB's state machine for one run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from daqmill.building.records import as_records
from daqmill.data.batch import AFTER_END, Aside
from daqmill.engine.service import CONTROLLER, Outbox, ignore
from daqmill.modules.transitions import RunTransitions
from daqmill.rows import END, START, Rows
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler
from daqmill.services.protocol import HEARTBEAT_SECONDS
from daqmill.services.seb.buffer import RowBuffer
from daqmill.services.seb.device_watch import DeviceStartStopTimes, ExcusedSilences
from daqmill.services.seb.reader import SourceReader
from daqmill.services.seb.reads import DecisionsSinceRead, ReadResult
from daqmill.services.seb.silence import SilenceTimer
from daqmill.services.seb.sorter import SortedChunk
from daqmill.services.seb.stop import BacklogAtStop
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import SourceRows

# One Data message holds about this much, so that a large slice needs no single large allocation.
_PART_BYTES = 32 << 20
# A file's checkpoint may be old, since it can be read again. A live one frees the spool.
_FILE_CHECKPOINT_SECONDS, _LIVE_CHECKPOINT_SECONDS = 2.0, 0.1
# While they read on, all SEBs together announce at most this often, which the controller can bear.
_ANNOUNCES_PER_SECOND = 1000
# After a stop, rows that jump wait this long for later ones to agree: the default disorder.
_SETTLE_SECONDS = 1.0


class Seb(RunHandler):
    """The sub-event buffer of one source.

    It reads the source, announces to the controller how far it has come, sends each slice's rows to
    the ATP that asks for them, and frees them once they are committed.

    The other services speak of the run's keys. The buffer holds the source's own keys, which differ
    from those only for a follower. The methods at the end are for a leader or follower to extend.
    """

    def __init__(
        self, context: ServiceContext, outbox: Outbox, transitions: RunTransitions | None = None
    ) -> None:
        config, self._name, self._outbox = context.config, context.name, outbox
        self._context, self._live = context, config.sources[context.name].live
        self._capacity, self._reach = config.buffer(self._name), context.plan.reach
        self._silence = SilenceTimer(config, self._name)
        self._transitions, self._devices = transitions, DeviceStartStopTimes(outbox.now)
        self._excused: ExcusedSilences | None = None  # as last saved
        self._old_read = False  # the read in hand takes a closed connection for an outage
        self._reader: SourceReader | None = None
        self._opening: SourceReader | None = None  # the same, as the read lane knows it
        self._buffer = RowBuffer(config.slice_size, False, [], START)
        self._state = pb.State()
        self._latest: SortedChunk | None = None
        self._reading: ReadResult | None = None
        self._heard = self._flushed = START  # as the controller has heard, and as it has said
        self._stop: BacklogAtStop | None = None
        self._stop_at: int | None = None
        self._last_request: tuple[str, pb.Slice] | None = None  # it waits for the read in hand
        self._saving = self._in_outage = self._leaving = False
        self._busy, self._closed = False, False
        self._heard_at, self._full_seconds = outbox.now, 0.0
        self._announced: tuple[float, object] = (-1.0, None)
        self._saved: tuple[float, object] = (outbox.now, None)
        outbox.shared_queues |= {"save"} if self._live else {"save", "read"}  # a live read waits
        outbox.work("read", self._open, self._opened)

    def _open(self) -> SourceReader:
        config = self._context.plan.for_reading(self._context.config, self._name)
        holder = self._context.socket_holders.get(self._name)
        self._opening = SourceReader(
            config, self._name, self._outbox.run.number, self._reach, holder, self._transitions
        )
        return self._opening

    def _opened(self, reader: SourceReader) -> None:
        self._reader, slice_size = reader, self._context.config.slice_size
        plan = self._context.plan
        signals = plan.signal_finders(self._name)
        self._buffer = RowBuffer(
            slice_size, plan.needs_earlier_events, reader.recalled, reader.flushed, signals
        )
        if reader.excused:
            self._excused = reader.excused
            self._devices.take_over(reader.excused)
        self._free()
        self._read()

    @property
    def has_opened(self) -> bool:
        reading = self._reading
        return bool(reading and (reading.opened or reading.ended)) or self._state.HasField("end")

    @property
    def problem(self) -> str:
        return self._reading.down if self._reading else ""

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        match envelope.WhichOneof("body"):
            case "state":
                self._on_state(envelope.state)
            case "acknowledge":
                if envelope.acknowledge.HasField("heard"):
                    self._heard = envelope.acknowledge.heard
                    self._announce()
                self._acknowledged(envelope.acknowledge)
                self._in_outage = envelope.acknowledge.in_outage
            case "data_request":
                self._send_data(envelope.sender, envelope.data_request.slice)
            case "flush":
                self._flushed = max(self._flushed, envelope.flush.key)
                self._free()
        self._read()

    def beat(self) -> None:
        self._full_seconds += HEARTBEAT_SECONDS * self._full
        self._announce()

    def measure(self) -> dict[str, float]:
        report = self._latest.report if self._latest else {}
        source = self._context.config.sources[self._name]
        return {
            "rows_total": report.get("read", 0),
            "bytes_total": self._latest.bytes_read if self._latest else 0,
            "lost_total": report.get("lost", 0),
            "busy_seconds_total": self._full_seconds,
            "buffer_bytes": self._buffer.size,
            "buffer_capacity_bytes": self._capacity,
            "data_age_seconds": self._outbox.now - self._heard_at,
            "live": self._live,
            "silent": self._silence.absent
            and source.role != "optional"
            and (not source.by_time or self._in_outage),
            "outage": bool(self._reading and self._reading.down)
            or bool(self._latest and self._latest.unkeyed),
            "ended": bool(self._reading and self._reading.ended),
            "replaying": bool(self._reading and self._reading.replayed),
        }

    def leave(self) -> bool:
        """What is read is in the spool or the file, so a successor can take over at once."""
        self._closed = self._leaving = True
        return not self._busy

    def close(self, then: Callable[[Any], None]) -> None:
        self._closed = True
        self._outbox.work("read", self._close, then)

    def _close(self) -> None:
        if self._opening is not None:
            self._opening.close(forget=self._buffer.flushed == END, hand_over=self._leaving)

    def _on_state(self, state: pb.State) -> None:
        """A State may be out of date, so nothing that an earlier one said is taken back."""
        phase, pauses = self._state.phase, self._state.pauses
        self._state.MergeFrom(state)
        self._state.ClearField("terms")
        self._state.phase, self._state.pauses = max(phase, state.phase), max(pauses, state.pauses)
        stage, top = self._devices.stage, self._latest.top if self._latest else None
        self._devices.follow(state, self._outbox.now, top, self._heard_at)
        self._save_excused()
        if state.phase > phase or self._devices.stage > stage:
            if self._state.phase != pb.State.RUNNING and self._devices.at_rest:
                self._stop = self._stop or BacklogAtStop()
                self._answer_stop()
            self._announce()

    def _save_excused(self) -> None:
        step, reader = self._latest, self._reader
        excused = self._devices.to_save(step.bottom if step else None, self._outbox.now)
        if self._live and reader and excused and excused != self._excused:
            self._excused = excused
            self._outbox.work("save", partial(reader.save_excused, excused), ignore)

    @property
    def _full(self) -> bool:
        unsorted = self._reading.unsorted if self._reading else 0
        return self._buffer.size + unsorted >= self._capacity

    def _read(self) -> None:
        """Start the next read, unless there is no room or no need for one."""
        state, reading = self._state, self._reading
        if self._reader is None or self._busy or self._closed or state.phase == pb.State.FAILED:
            return
        enough = self._has_enough
        if enough and not (reading and reading.replayed):
            return
        if state.pauses % 2 and state.phase == pb.State.RUNNING:
            return
        anchor = self._anchor
        # Until the anchor is known nothing is sorted, and only a live source is read on.
        ready = reading and not self._latest and (reading.keyless or reading.first is not None)
        if ready and anchor is None and not (self._live and reading and not reading.ended):
            return
        if self._full and not (enough or (ready and anchor is not None)):
            return
        request = DecisionsSinceRead(
            anchor,
            self._buffer.flushed,
            stopping=bool(self._stop),
            replay_only=enough,
            may_be_down=bool(self._stop) or self._devices.in_transition,
        )
        self._old_read = not request.may_be_down
        if self._live and reading and not reading.replayed and not enough:
            request = self._live_request(request)
        self._busy, then = True, partial(self._on_read, self._outbox.now, self._stop)
        self._outbox.work("read", partial(self._reader.read, request), then)

    def _live_request(self, request: DecisionsSinceRead) -> DecisionsSinceRead:
        silence, state = self._silence, self._state
        request = replace(request, arrival=silence.arrival(self._outbox.now))
        if request.anchor is None:
            return request
        end = self._own_key(state.end) if state.HasField("end") else None
        return replace(
            request,
            floor=silence.floor(unkeyed=bool(self._latest and self._latest.unkeyed)),
            # While others send, the run ends beyond this source's rows unless those are wild.
            settle=self._rows_are_overdue and not silence.others_send,
            finish=end is not None and silence.drained(end),
        )

    @property
    def _rows_are_overdue(self) -> bool:
        return bool(self._stop and self._stop.emptied) and self._silence.still > _SETTLE_SECONDS

    def _on_read(self, began: float, stop: BacklogAtStop | None, reading: ReadResult) -> None:
        self._busy, self._reading, seconds = False, reading, self._outbox.now - began
        if reading.heard:
            self._heard_at = self._outbox.now
            self._devices.rows_came(self._heard_at)
        for self._latest in reading.steps:
            self._buffer.add(self._latest)
        self._took(reading)
        top = self._latest.top if self._latest else None
        self._silence.listened(seconds, reading.heard, top)
        if stop and self._reader:
            stop.note(reading, self._latest, seconds, self._reader.size)
        self._answer_stop()
        self._read()
        if self._last_request:
            self._send_data(*self._last_request)
        when, told = self._announced
        due = self._outbox.now >= when + len(self._context.config.sources) / _ANNOUNCES_PER_SECOND
        if self._announced_state() != told and (due or not self._busy):
            self._announce()

    def _announced_state(self) -> tuple[object, ...]:
        start = self._reading and (self._reading.first, self._reading.keyless)
        top = self._live and self._latest and self._latest.top
        return self._watermark, self._full, self._stop_at, start, top, self._ready_for

    @property
    def _ready_for(self) -> int:
        return self._devices.ready_for(
            self._reading, self._busy and self._old_read, self._outbox.now
        )

    def _answer_stop(self) -> None:
        """Fix the key before which the run must not end.

        A file can stop anywhere, but all that a live source has sent must be built.
        """
        stop, reading, step = self._stop, self._reading, self._latest
        if stop is None or self._stop_at is not None or reading is None:
            return
        wild = self._rows_are_overdue and self._silence.others_send
        if not self._live:
            self._stop_at = START
        elif (reading.ended and step) or stop.has_keys(step) or wild or self._cannot_drain:
            self._stop_at = self._stop_key(step)

    def _announce(self) -> None:
        if self._reading is None:
            return
        self._announced = (self._outbox.now, self._announced_state())
        announce = self._announcement()
        announce.ready_for = self._ready_for
        self._outbox.send(CONTROLLER, announce=announce)
        self._heard = max(self._heard, self._watermark)  # unless an Acknowledge says otherwise

    def _announcement(self) -> pb.Announce:
        assert self._reading
        marks = self._buffer.marks(self._heard, self._watermark)
        announce = pb.Announce(
            key=self._watermark,
            marks_from=self._heard,
            mark_keys=[key for key, _ in marks],
            mark_bytes=[size for _, size in marks],
            first=self._reading.first,
            top=self._latest.top if self._latest else None,
            bottom=self._latest.bottom if self._latest else None,
            full=self._full,
            flushed=self._buffer.flushed,
            stop_at=self._stop_at,
            keyless=self._reading.keyless,
            quiet=self._silence.quiet,
            unkeyed=bool(self._latest and self._latest.unkeyed),
        )
        if announce.HasField("top") and self._busy and self._tells_the_present:
            announce.top_age = self._outbox.now - self._heard_at
        return announce

    @property
    def _tells_the_present(self) -> bool:
        """Whether the source is live and read as fast as it sends, so its keys are those of now."""
        reading, step = self._reading, self._latest
        listening = reading and not (reading.backlog or reading.replayed)
        return bool(self._live and listening and step and not (step.unkeyed or step.replays))

    def _send_data(self, atp: str, slice_: pb.Slice) -> None:
        start, end = max(slice_.start - self._reach, START), min(slice_.end + self._reach, END)
        if slice_.last:
            self._last_request = (atp, slice_) if self._live and self._busy else None
        low, first, stop, high = map(self._own_key, (start, slice_.start, slice_.end, end))
        if start < self._flushed or (low is not None and low < self._buffer.flushed):
            self._outbox.send(atp, last_data=pb.LastData(slice=slice_, freed=True))
        elif low is None or first is None or stop is None or high is None:
            return
        elif self._reader and end <= self._watermark and not (slice_.last and self._last_request):
            *parts, last = _in_parts([self._reader.template, *self._buffer.rows(low, high)])
            for index, part in enumerate(parts):
                self._outbox.send(atp, SourceRows(part), data=pb.Data(slice=slice_, part=index))
            asides = self._buffer.asides(first, stop)
            report = self._report(slice_, start, end) | {
                "progress": self._buffer.progress(stop),
                "began": self._reader.began,
                "arrival": self._buffer.arrival(first, stop),
                "taken": self._buffer.taken(first, stop),
            }
            if self._reader.field_bits:
                report["field_bits"] = self._reader.field_bits
            if slice_.last and self._latest:
                more, report["after_end"] = self._after_end(stop, self._latest)
                asides += more
            message = pb.LastData(slice=slice_, part=len(parts))
            self._outbox.send(atp, SourceRows(last, tuple(asides), report), last_data=message)

    def _after_end(self, end: int, step: SortedChunk) -> tuple[list[Aside], int]:
        """What is still to be set aside, and how many rows lie past the end of the run.

        Those of a live source are kept. Those of a file are still there, for a run that resumes.
        """
        rest, asides = (
            [*self._buffer.rows_from(end), *step.undecided],
            self._buffer.asides(end, END),
        )
        count = sum(map(len, rest))
        if not self._live:
            count += self._buffer.dropped(end, END)
            return [], count + sum(len(each.data) for each in asides if each.cause != "damaged")
        detail = "it came after the run was stopped"
        return [
            *asides,
            *(Aside(AFTER_END, self._name, detail, as_records(r)) for r in rest),
        ], count

    def _free(self) -> None:
        """Free the rows that are flushed, and save a checkpoint if one is due."""
        if (key := self._flushed_key()) <= self._buffer.flushed:
            return
        buffer, reader = self._buffer, self._reader
        buffer.flush(key)
        when, saved = self._saved
        due = self._outbox.now >= when + (
            _LIVE_CHECKPOINT_SECONDS if self._live else _FILE_CHECKPOINT_SECONDS
        )
        if (
            reader
            and buffer.checkpoint
            and buffer.checkpoint is not saved
            and due
            and not self._saving
        ):
            self._saved, self._saving = (self._outbox.now, buffer.checkpoint), True
            content = {"sorter": buffer.checkpoint, "recalled": buffer.recalled, "flushed": key}
            save = partial(reader.save, content | self._more_to_save())
            self._outbox.work("save", save, partial(self._trim, reader, buffer.checkpoint))

    def _trim(self, reader: SourceReader, checkpoint: dict[str, Any], _: None) -> None:
        self._saving = False
        if self._live and not self._closed:
            self._outbox.work("read", partial(reader.trim, checkpoint), ignore)

    @property
    def _watermark(self) -> int:
        """The key of the run below which this SEB can give every row."""
        return self._latest.watermark if self._latest else START

    @property
    def _has_enough(self) -> bool:
        """Whether the run needs no further rows."""
        beyond = self._state.end + self._reach + self._context.config.build.grid
        return self._watermark >= (min(beyond, END) if self._state.HasField("end") else END)

    @property
    def _anchor(self) -> pb.Anchor | None:
        return self._state.anchor if self._state.HasField("anchor") else None

    @property
    def _cannot_drain(self) -> bool:
        """Whether a stop has to be answered before all that was sent has been sorted."""
        return False

    def _own_key(self, key: int) -> int | None:
        """The source's own key for a key of the run, or None if that is not known."""
        return key

    def _flushed_key(self) -> int:
        """The source's own key below which its rows may be freed."""
        return self._flushed

    def _stop_key(self, step: SortedChunk | None) -> int:
        top = START if step is None or step.top is None else step.top
        return max(top, self._buffer.top()) + 1

    def _acknowledged(self, acknowledge: pb.Acknowledge) -> None:
        self._silence.acknowledged(acknowledge, self._outbox.now)

    def _took(self, reading: ReadResult) -> None:
        """This is called when the rows of a read are in the buffer."""

    def _report(self, slice_: pb.Slice, start: int, end: int) -> dict[str, Any]:
        """What goes with the rows of a slice, which with its reach lie from `start` to `end`."""
        if self._latest is None or not self._latest.rates:
            return self._latest.report if self._latest else {}
        # What the others give after the end of the run makes no outage.
        ends = self._state.HasField("end") and self._live
        heard = min(self._watermark, self._state.end if ends else END)
        report = self._latest.report | {"rates": (*self._latest.rates.near(start, end), heard)}
        excused = self._devices.excused(self._latest.bottom, self._latest.top) if self._live else []
        return report | {"excused": excused} if excused else report

    def _more_to_save(self) -> dict[str, Any]:
        return {}


def _in_parts(blocks: list[Rows]) -> list[tuple[Rows, ...]]:
    parts, size = [list[Rows]()], 0
    for block in blocks:
        if size >= _PART_BYTES:
            parts.append([])
            size = 0
        parts[-1].append(block)
        size += block.nbytes
    return [tuple(part) for part in parts]
