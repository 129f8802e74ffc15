"""The SEB's state machine for one run."""

from collections.abc import Callable
from functools import partial
from typing import Any

from daqmill.engine.follower import Duty
from daqmill.engine.service import BEAT, CONTROLLER, Context, Post, ignore
from daqmill.rows import END, START, Rows
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import Part

from .buffer import Buffer
from .intake import Intake, Order, Reading
from .silence import Silence
from .sorter import Step

# Rows in one Data message, about.
_PART_BYTES = 32 << 20
# Seconds between checkpoints. Only a checkpoint lets a live source's spool be used again.
_FILE_CHECKPOINT, _LIVE_CHECKPOINT = 2.0, 0.1
# While they read on, all SEBs together announce at most so often a second.
_ANNOUNCES = 1000


class Seb(Duty):
    def __init__(self, context: Context, post: Post) -> None:
        config, self._name, self._post = context.config, context.name, post
        self._context, self._live = context, config.sources[context.name].live
        self._capacity, self._reach = config.buffer(self._name), context.plan.reach
        self._silence = Silence(config, self._name)
        self._intake: Intake | None = None
        self._opening: Intake | None = None  # the same, as the read lane knows it
        self._buffer = Buffer(config.slice_size, False, [], START)
        self._state = pb.State()
        self._step: Step | None = None
        self._reading: Reading | None = None
        self._heard, self._watermark = START, START
        self._stop_at: int | None = None
        self._busy, self._closed = False, False
        self._heard_at, self._full_seconds = post.now, 0.0
        self._announced: tuple[float, object] = (-1.0, None)
        self._saved: tuple[float, object] = (post.now, None)
        post.work("read", self._open, self._opened)

    def _open(self) -> Intake:
        self._opening = Intake(self._context.config, self._name, self._post.run.number)
        return self._opening

    def _opened(self, intake: Intake) -> None:
        self._intake, slice_size = intake, self._context.config.slice_size
        flushed = max(intake.flushed, self._buffer.flushed)
        self._buffer = Buffer(slice_size, self._context.plan.recall, intake.recalled, flushed)
        self._read()

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        match envelope.WhichOneof("body"):
            case "state":
                self._obey(envelope.state)
            case "acknowledge":
                if envelope.acknowledge.HasField("heard"):
                    self._heard = envelope.acknowledge.heard
                    self._announce()
                self._silence.acknowledged(envelope.acknowledge)
            case "data_request":
                self._send_data(envelope.sender, envelope.data_request.slice)
            case "flush":
                self._flush(envelope.flush.key)
        self._read()

    def beat(self) -> None:
        self._full_seconds += BEAT * self._full
        self._announce()

    def measure(self) -> dict[str, float]:
        report = self._step.report if self._step else {}
        role = self._context.config.sources[self._name].role
        return {
            "rows_total": report.get("read", 0),
            "bytes_total": self._step.bytes_read if self._step else 0,
            "lost_total": report.get("lost", 0),
            "busy_seconds_total": self._full_seconds,
            "buffer_bytes": self._buffer.size,
            "buffer_capacity_bytes": self._capacity,
            "data_age_seconds": self._post.now - self._heard_at,
            "live": self._live,
            "silent": self._silence.absent and role != "optional",
            "ended": bool(self._reading and self._reading.ended),
        }

    def leave(self) -> bool:
        """What is read is in the spool or the file, so a successor can take over at once."""
        self._closed = True
        return not self._busy

    def close(self, then: Callable[[Any], None]) -> None:
        self._closed = True
        self._post.work("read", self._close, then)

    def _close(self) -> None:
        if self._opening is not None:
            self._opening.close(forget=self._buffer.flushed == END)

    def _obey(self, state: pb.State) -> None:
        """A State may be stale, so nothing that one has said is taken back."""
        phase, pauses = self._state.phase, self._state.pauses
        self._state.MergeFrom(state)
        self._state.ClearField("terms")
        self._state.phase, self._state.pauses = max(phase, state.phase), max(pauses, state.pauses)
        if state.phase > phase:
            self._answer_stop()
            self._announce()

    @property
    def _full(self) -> bool:
        backlog = self._reading.backlog if self._reading else 0
        return self._buffer.size + backlog >= self._capacity

    def _read(self) -> None:
        state, reading = self._state, self._reading
        enough = min(state.end + self._reach, END) if state.HasField("end") else END
        if self._intake is None or self._busy or self._closed or state.phase == pb.State.FAILED:
            return
        if self._watermark >= enough or (state.pauses % 2 and state.phase == pb.State.RUNNING):
            return
        anchor = state.anchor if state.HasField("anchor") else None
        # Until the anchor is known nothing is sorted, and only a live source is read on.
        ready = reading and not self._step and (reading.keyless or reading.first is not None)
        if ready and anchor is None and not (self._live and reading and not reading.ended):
            return
        if self._full and not (ready and anchor is not None):
            return
        order = Order(anchor)
        if self._live and reading and not reading.replayed and anchor is not None:
            finish = state.HasField("end") and self._silence.drained(state.end)
            silence = self._silence
            order = Order(anchor, *silence.floor(), finish, silence.quiet, silence.missed)
        self._busy = True
        self._post.work(
            "read", partial(self._intake.read, order), partial(self._got, self._post.now)
        )

    def _got(self, began: float, reading: Reading) -> None:
        self._busy, self._reading = False, reading
        self._heard_at = self._post.now if reading.heard else self._heard_at
        for self._step, progress in reading.steps:
            self._buffer.add(self._step, progress)
            self._watermark = self._step.watermark
        top = self._step.top if self._step else None
        self._silence.listened(self._post.now - began, reading.heard, top)
        self._answer_stop()
        self._read()
        when, told = self._announced
        due = self._post.now >= when + len(self._context.config.sources) / _ANNOUNCES
        if self._news() != told and (due or not self._busy):
            self._announce()

    def _news(self) -> tuple[object, ...]:
        start = self._reading and (self._reading.first, self._reading.keyless)
        return self._watermark, self._full, self._stop_at, start

    def _answer_stop(self) -> None:
        """A file can stop anywhere. All that a live source has sent must be built."""
        reading = self._reading
        if self._state.phase != pb.State.DRAINING or self._stop_at is not None or reading is None:
            return
        # The next read tells whether a last row that jumped is wild.
        unsettled = reading.replayed or (reading.pending is not None and reading.heard)
        if not self._live:
            self._stop_at = START
        elif reading.first is not None and not self._step:
            return
        elif reading.ended or self._full or not unsettled:
            pending = START if reading.pending is None else reading.pending
            self._stop_at = max(self._buffer.top(), pending) + 1

    def _announce(self) -> None:
        if self._reading is None:
            return
        self._announced = (self._post.now, self._news())
        marks = self._buffer.marks(self._heard, self._watermark)
        announce = pb.Announce(
            key=self._watermark,
            marks_from=self._heard,
            mark_keys=[key for key, _ in marks],
            mark_bytes=[size for _, size in marks],
            first=self._reading.first,
            top=self._step.top if self._step else None,
            bottom=self._step.bottom if self._step else None,
            full=self._full,
            flushed=self._buffer.flushed,
            stop_at=self._stop_at,
            keyless=self._reading.keyless,
        )
        self._post.send(CONTROLLER, announce=announce)
        self._heard = max(self._heard, self._watermark)  # unless an Acknowledge says otherwise

    def _send_data(self, atp: str, piece: pb.Slice) -> None:
        start, end = max(piece.start - self._reach, START), min(piece.end + self._reach, END)
        if start < self._buffer.flushed:
            self._post.send(atp, last_data=pb.LastData(slice=piece, freed=True))
        elif self._intake is not None and self._step is not None and end <= self._watermark:
            *parts, last = _in_parts([self._intake.template, *self._buffer.rows(start, end)])
            for index, part in enumerate(parts):
                self._post.send(atp, Part(part), data=pb.Data(slice=piece, part=index))
            asides = self._buffer.asides(piece.start, END if piece.last else piece.end)
            progress = self._buffer.progress(piece.end)
            report = self._step.report | {"progress": progress, "began": self._intake.began}
            if piece.last:
                report["after_end"] = self._buffer.count_from(piece.end) + self._step.undecided
            message = pb.LastData(slice=piece, part=len(parts))
            self._post.send(atp, Part(last, tuple(asides), report), last_data=message)

    def _flush(self, key: int) -> None:
        if key <= self._buffer.flushed:
            return
        buffer = self._buffer
        buffer.flush(key)
        when, saved = self._saved
        due = self._post.now >= when + (_LIVE_CHECKPOINT if self._live else _FILE_CHECKPOINT)
        if self._intake and buffer.checkpoint and buffer.checkpoint is not saved and due:
            self._saved = (self._post.now, buffer.checkpoint)
            save = partial(self._intake.save, buffer.checkpoint, buffer.recalled, buffer.flushed)
            self._post.work("read", save, ignore)


def _in_parts(runs: list[Rows]) -> list[tuple[Rows, ...]]:
    parts, size = [list[Rows]()], 0
    for run in runs:
        if size >= _PART_BYTES:
            parts.append([])
            size = 0
        parts[-1].append(run)
        size += run.nbytes
    return [tuple(part) for part in parts]
