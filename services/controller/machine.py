"""The controller's state machine: it takes one run from its ledger entry to its end."""

import logging
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from daqmill.engine.service import (
    ALL,
    BEAT,
    CONTROLLER,
    TAP,
    Context,
    Done,
    Event,
    Instruction,
    Message,
    Post,
    Signal,
    seb_of,
)
from daqmill.errors import RunError, explain
from daqmill.folders import lock, run_folder, state_folder
from daqmill.ledger import RUNNING, Cut, Entry, Ledger
from daqmill.rows import END, START
from daqmill.wire import messages_pb2 as pb

from .cutter import Cutter
from .dispatch import Dispatch
from .sources import Sources

log = logging.getLogger(__name__)

# In seconds: how long a service may be absent, and how often that is said;
_ABSENT_LIMIT, _ABSENT_NOTICE = 600, 5
# how long a jam must last to be believed; and how long the tap gets to close a failed run.
_JAM_LIMIT, _CLOSING_LIMIT = 2, 3


class Controller:
    address = CONTROLLER

    def __init__(self, context: Context) -> None:
        config, self._context, self._reach = context.config, context, context.plan.reach
        self._post = Post(CONTROLLER)
        self._sources, self._cutter = Sources(config), Cutter(config, self._reach)
        self._dispatch = Dispatch([stage.pool for stage in context.plan.stages])
        self._sebs = {seb_of(name): name for name in config.sources}
        self._state = pb.State()
        self._committed: int | None = None  # unknown until the tap has said
        self._held: list[Ledger | IO[bytes]] = []
        self._recording = self._stop_wanted = self._ending = False
        self._next_beat = self._complete_at = self._noticed_at = self._moved_at = 0.0
        self._failed_at = 0.0
        self._post.work("ledger", self._take_up, self._taken_up)

    def handle(self, event: Event, now: float) -> list[Instruction]:
        self._post.now = now
        try:
            self._handle(event)
            if self._post.run.started and not self._ending:
                self._advance(ticked=event is Signal.TICK)
        except RunError as error:
            self._fail(str(error))
        return self._post.collect()

    def _handle(self, event: Event) -> None:
        if isinstance(event, Done):
            if event.error is None:
                event.work.then(event.result)
            elif self._ending or not self._post.run.started:
                self._post.exit("failed", self._state.failure or explain(event.error))
            else:
                self._fail(explain(event.error))
        elif isinstance(event, Message):
            if self._post.run.started and not self._ending:
                self._receive(event.envelope)
        elif event is Signal.STOP:
            self._stop_wanted = True
        elif event is Signal.LEAVE:
            self._ending = True
            self._post.work("ledger", self._release, lambda _: self._post.exit())

    def _take_up(self) -> tuple[Entry, list[Cut]]:
        config, number = self._context.config, self._context.run
        self._ledger = Ledger(config.output)
        self._held.append(self._ledger)
        if number is None:
            running = any(run.status == RUNNING for run in self._ledger.runs(config.partition)[-1:])
            number = (self._ledger.reopen if running else self._ledger.begin)(config).number
        folder = state_folder(run_folder(config.output, number))
        folder.mkdir(exist_ok=True)
        self._held.append(lock(folder / "controller.lock", "another controller has this run"))
        return self._ledger.entry(number), self._ledger.take_cuts(number)

    def _taken_up(self, found: tuple[Entry, list[Cut]]) -> None:
        entry, cuts = found
        self._post.run = pb.Run(number=entry.number, started=entry.started)
        self._complete_at = self._noticed_at = self._moved_at = self._post.now
        self._state = pb.State(end=entry.end)
        self._state.phase = pb.State.DRAINING if entry.draining else pb.State.RUNNING
        if entry.anchor_source is not None:
            self._state.anchor.CopyFrom(pb.Anchor(key=entry.anchor_key, source=entry.anchor_source))
        for cut in cuts:
            self._cutter.skip_to(cut.end, cut.last)
            self._dispatch.add(cut)
        if entry.status != RUNNING:
            self._state.failure = entry.failure
            self._end(entry.status)

    def _receive(self, envelope: pb.Envelope) -> None:
        sender, now = envelope.sender, self._post.now
        if envelope.run != self._post.run:
            if envelope.HasField("heartbeat"):
                self._post.send(sender, state=self._state)
            return
        match envelope.WhichOneof("body"):
            case "heartbeat":
                self._dispatch.heartbeat(sender, envelope.heartbeat, now)
                if envelope.heartbeat.failure:
                    self._fail(envelope.heartbeat.failure)
            case "announce" if sender in self._sebs:
                name = self._sebs[sender]
                self._cutter.add(self._sources.announce(name, envelope.announce, now))
                self._post.send(sender, acknowledge=self._sources.acknowledge(name))
            case "reply":
                self._dispatch.replied(envelope.reply.slice, now)
            case "committed":
                self._commit(envelope.committed)

    def _commit(self, committed: pb.Committed) -> None:
        if self._committed is None or committed.key > self._committed:
            self._committed, self._moved_at = committed.key, self._post.now
            self._cutter.skip_to(committed.key, committed.key == END)
            if cuts := self._dispatch.commit(committed.key):
                self._cutter.took(cuts[-1].size, committed.seconds)
            self._flush()
        if committed.status:
            self._end(committed.status)

    @property
    def _flushed(self) -> int:
        committed = START if self._committed is None else self._committed
        return END if committed == END else max(committed - self._reach, START)

    def _flush(self) -> None:
        if self._committed is not None:
            self._post.send(ALL, flush=pb.Flush(key=self._flushed, committed=self._committed))

    def _advance(self, ticked: bool) -> None:
        now = self._post.now
        if now >= self._next_beat:
            self._next_beat = now + BEAT
            self._post.send(ALL, state=self._state)
            self._flush()
        if self._state.phase == pb.State.FAILED:
            if now > self._failed_at + _CLOSING_LIMIT:
                self._end("failed")
            return
        if ticked:
            self._dispatch.expire(now)
        absent = self._dispatch.absent([TAP, *self._sebs])
        if ticked:
            self._watch(absent)
        if not self._recording:
            self._decide()
        if not absent and self._committed is not None:
            held = self._sources.held
            for piece in self._dispatch.assign(held if held == END else held - self._reach, now):
                self._post.send(piece.route[0], assign=pb.Assign(slice=piece))

    def _watch(self, absent: list[str]) -> None:
        now = self._post.now
        if not absent:
            self._complete_at = self._noticed_at = now
        elif now > self._complete_at + _ABSENT_LIMIT:
            raise RunError(f"no word from {', '.join(absent)} for {_ABSENT_LIMIT} s")
        elif now > self._noticed_at + _ABSENT_NOTICE:
            self._noticed_at = now
            log.info("waiting for %s (%.0f s)", ", ".join(absent), now - self._complete_at)
        idle = not absent and not len(self._dispatch) and not self._cutter.finished
        jam = self._sources.jam(self._flushed) if idle else None
        if not jam:
            self._moved_at = now
        elif now > self._moved_at + _JAM_LIMIT:
            raise RunError(jam)

    def _decide(self) -> None:
        """Whatever is decided here is in the ledger before anybody hears of it."""
        state, now = self._state, self._post.now
        draining, ends = state.phase == pb.State.DRAINING, state.HasField("end")
        if self._stop_wanted and not draining:
            self._record(pb.State(phase=pb.State.DRAINING), draining=True)
        elif not state.HasField("anchor"):
            if anchor := self._sources.anchor(now, draining):
                news = pb.State(anchor=anchor)
                self._record(news, anchor_key=anchor.key, anchor_source=anchor.source)
        elif self._committed is None:
            return
        elif draining and not ends and (stop_at := self._sources.stop_at) is not None:
            end = END if self._cutter.finished else self._cutter.end_key(stop_at)
            self._record(pb.State(end=end), end=end)
        elif self._dispatch.has_room:
            cut = self._cutter.cut(self._sources.frontier, state.end if ends else END, now)
            if cut is not None:
                if reason := self._sources.mismatch():
                    raise RunError(reason)
                add = partial(self._ledger.add_cut, self._post.run.number, cut, self._committed)
                self._write(add, partial(self._dispatch.add, cut))

    def _record(self, news: pb.State, **columns: Any) -> None:
        def publish() -> None:
            if self._state.phase != pb.State.FAILED:
                self._state.MergeFrom(news)
                self._next_beat = 0.0

        self._write(partial(self._ledger.update, self._post.run.number, **columns), publish)

    def _write(self, call: Callable[[], None], then: Callable[[], None]) -> None:
        def written(_: None) -> None:
            self._recording = False
            then()

        self._recording = True
        self._post.work("ledger", call, written)

    def _fail(self, reason: str) -> None:
        if self._state.phase != pb.State.FAILED and not self._ending:
            self._state.phase, self._state.failure = pb.State.FAILED, reason
            self._failed_at, self._next_beat = self._post.now, 0.0

    def _end(self, status: str) -> None:
        failure = self._state.failure if status == "failed" else ""

        def close() -> None:
            try:
                self._ledger.update(self._post.run.number, status=status, failure=failure)
            except RunError as error:
                # The summary has the status too, and a run left open in the ledger can be resumed.
                log.debug("%s", error)
            finally:
                self._release()

        def closed(_: None) -> None:
            self._flush()
            self._post.send(ALL, state=pb.State(phase=pb.State.ENDED))
            self._post.exit(status, failure)

        self._ending = True
        self._post.work("ledger", close, closed)

    def _release(self) -> None:
        while self._held:
            self._held.pop().close()
