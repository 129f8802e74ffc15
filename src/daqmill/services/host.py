"""What every service but the controller does: follow the current run, and send heartbeats."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from daqmill.components.plan import Plan
from daqmill.config.schema import Config
from daqmill.engine.service import (
    CONTROLLER,
    Done,
    Event,
    Instruction,
    Message,
    Outbox,
    Signal,
    Transfers,
    ignore,
)
from daqmill.errors import explain
from daqmill.services.context import ServiceContext
from daqmill.services.protocol import HEARTBEAT_SECONDS
from daqmill.services.run_options import apply_run_options
from daqmill.wire.messages_pb2 import Batch, Data, Envelope, Heartbeat, LastData, Run, State


class RunHandler:
    """What a service does in one run. It puts its instructions into the outbox it was given."""

    pool = ""  # the pool for which it takes new slices, if it does
    abandoned_components: Iterable[str] = ()  # the components that it no longer calls

    @property
    def has_opened(self) -> bool:
        """Whether it has made the modules that it makes in this run."""
        return True

    @property
    def problem(self) -> str:
        """What hinders it without failing the run, for the status."""
        return ""

    def receive(self, envelope: Envelope, payload: Any) -> None:
        """Act on a message of this run. After a failure, only State messages still arrive."""

    def beat(self) -> None:
        """Repeat the cumulative messages. This is called with each heartbeat."""

    def holds(self) -> Iterable[int]:
        """The starts of the slices that need no new attempt, because they are here."""
        return ()

    def measure(self) -> dict[str, float]:
        """The gauges. Those named `*_total` count from the start of the run or the process."""
        return {}

    def leave(self) -> bool:
        """Take on no more work. This is called until it answers that nothing is left in hand."""
        return True

    def close(self, then: Callable[[Any], None]) -> None:
        """The run is over: release what it needed, and call `then`."""
        then(None)


class ServiceHost:
    """A service that makes a RunHandler for each run, and sends the heartbeats for it."""

    def __init__(
        self,
        address: str,
        context: ServiceContext,
        begin: Callable[[ServiceContext, Outbox], RunHandler],
    ) -> None:
        self.address, self._context, self._begin = address, context, begin
        self._outbox, self._handler, self._idle = Outbox(address), RunHandler(), True
        self._failure = self._beat_pool = ""
        self._next_beat = 0.0
        self._transfers, self._transfers_at = Transfers(), 0.0
        self._leaving = self._closed = False

    @property
    def next_tick(self) -> float:
        return 0.0 if self._leaving else self._next_beat

    def handle(self, event: Event, now: float) -> list[Instruction]:
        self._outbox.now = now
        if isinstance(event, Message) and event.failure:
            if event.envelope.run == self._outbox.run and not self._idle:
                self._fail(event.failure)
        elif isinstance(event, Message) and not self._closed:
            self._receive(event.envelope, event.payload)
        elif isinstance(event, Done) and self._outbox.owns(event):
            self._done(event)
        elif isinstance(event, Transfers):
            self._transfers, self._transfers_at = event, now
        elif event is Signal.LEAVE:
            self._leaving = True
        if not self._closed:
            if self._leaving and (self._failure or self._handler.leave()):
                self._close()
            if now >= self._next_beat or self._handler.pool != self._beat_pool:
                self._beat()
        return self._outbox.collect()

    def status(self) -> dict[str, Any]:
        return {
            "run": self._outbox.run.number,
            "idle": self._idle,
            "gauges": self._handler.measure(),
        }

    def _receive(self, envelope: Envelope, payload: Any) -> None:
        state = envelope.state
        later = envelope.HasField("state") and envelope.run.started > self._outbox.run.started
        if later and state.phase != State.ENDED:
            self._change_run(envelope.run, idle=False)
            if state.HasField("terms") or self._context.config.counts_from_start:
                started = envelope.run.started / 1e6
                call = partial(apply_run_options, self._context.config, state.terms, started)
                self._outbox.shared_queues.add("terms")
                self._outbox.work("terms", call, partial(self._options_applied, envelope))
                return
            self._handler = self._begin(self._context, self._outbox)
        if self._idle or envelope.run != self._outbox.run:
            return
        if state.phase == State.ENDED and self._context.run_controlled:
            self._change_run(envelope.run, idle=True)
        elif state.phase == State.ENDED:
            self._close()
        elif envelope.HasField("state") or not self._failure:
            self._handler.receive(envelope, payload)

    def _change_run(self, run: Run, idle: bool) -> None:
        """Close the handler. The new Outbox does not own its tasks, and ignores their results."""
        self._handler.close(ignore)
        closing, self._outbox = self._outbox.collect(), Outbox(self.address, run, self._outbox.now)
        self._outbox.extend(closing)
        self._handler, self._idle, self._failure, self._next_beat = RunHandler(), idle, "", 0.0

    def _options_applied(self, first: Envelope, found: tuple[Config, Plan]) -> None:
        if not self._closed:
            terms = first.state.terms if first.state.HasField("terms") else None
            context = replace(self._context, config=found[0], plan=found[1], terms=terms)
            self._handler = self._begin(context, self._outbox)
            self._handler.receive(first, None)

    def _done(self, done: Done) -> None:
        if done.error is None:
            done.task.then(done.result)
        elif self._closed:
            self._outbox.exit()
        else:
            self._fail(explain(done.error))

    def _fail(self, reason: str) -> None:
        if not self._failure:
            self._failure, self._next_beat = reason, 0.0

    def _close(self) -> None:
        self._closed = True
        self._handler.close(lambda _: self._outbox.exit())

    def _arriving_slices(self) -> set[int]:
        """The starts of the slices whose data are on their way here, and so are not lost."""
        ours = (each for each in self._transfers.arriving if each.run == self._outbox.run)
        bodies = (getattr(each, each.WhichOneof("body") or "run") for each in ours)
        return {body.slice.start for body in bodies if isinstance(body, Data | LastData | Batch)}

    def _beat(self) -> None:
        handler = self._handler
        self._next_beat, self._beat_pool = self._outbox.now + HEARTBEAT_SECONDS, handler.pool
        handler.beat()
        if self._outbox.now > self._transfers_at + HEARTBEAT_SECONDS:
            self._transfers = Transfers()
        beat = Heartbeat(
            pool=handler.pool,
            holds=[*handler.holds(), *self._arriving_slices()],
            unreachable=self._transfers.unreachable,
            failure=self._failure,
            idle=self._idle,
            gauges=handler.measure(),
            problem=handler.problem,
            abandoned_components=sorted(handler.abandoned_components),
        )
        self._outbox.send(CONTROLLER, heartbeat=beat)
