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
    Post,
    Signal,
    ignore,
)
from daqmill.errors import explain
from daqmill.services.context import Context
from daqmill.services.protocol import BEAT
from daqmill.services.run_options import agreed
from daqmill.wire.messages_pb2 import Envelope, Heartbeat, Run, State


class Duty:
    """A service's part in one run. It gives its instructions to the Post that it was made with."""

    pool = ""  # set while it takes new slices

    def receive(self, envelope: Envelope, payload: Any) -> None:
        """A message of this run. After a failure, only State still arrives."""

    def beat(self) -> None:
        """Time to repeat whatever is cumulative."""

    def holds(self) -> Iterable[int]:
        """The starts of the slices that need no new attempt, because they are here."""
        return ()

    def measure(self) -> dict[str, float]:
        """Names that end in `_total` count from the start of the run, or of the process."""
        return {}

    def leave(self) -> bool:
        """Take on no more. Called until it answers that nothing is left in hand."""
        return True

    def close(self, then: Callable[[Any], None]) -> None:
        """The run is over: release what it needed, and call `then`."""
        then(None)


class Follower:
    def __init__(
        self, address: str, context: Context, begin: Callable[[Context, Post], Duty]
    ) -> None:
        self.address, self._context, self._begin = address, context, begin
        self._post, self._duty, self._idle = Post(address), Duty(), True
        self._failure = self._beat_pool = ""
        self._next_beat = 0.0
        self._leaving = self._closed = False

    def handle(self, event: Event, now: float) -> list[Instruction]:
        self._post.now = now
        if isinstance(event, Message) and event.failure:
            if event.envelope.run == self._post.run and not self._idle:
                self._fail(event.failure)
        elif isinstance(event, Message) and not self._closed:
            self._receive(event.envelope, event.payload)
        elif isinstance(event, Done) and self._post.owns(event):
            self._done(event)
        elif event is Signal.LEAVE:
            self._leaving = True
        if not self._closed:
            if self._leaving and (self._failure or self._duty.leave()):
                self._close()
            if now >= self._next_beat or self._duty.pool != self._beat_pool:
                self._beat()
        return self._post.collect()

    def status(self) -> dict[str, Any]:
        return {"run": self._post.run.number, "idle": self._idle, "gauges": self._duty.measure()}

    def _receive(self, envelope: Envelope, payload: Any) -> None:
        state = envelope.state
        later = envelope.HasField("state") and envelope.run.started > self._post.run.started
        if later and state.phase != State.ENDED:
            self._turn(envelope.run, idle=False)
            if state.HasField("terms"):
                call = partial(agreed, self._context.config, state.terms)
                self._post.work("terms", call, partial(self._agreed, envelope))
                return
            self._duty = self._begin(self._context, self._post)
        if self._idle or envelope.run != self._post.run:
            return
        if state.phase == State.ENDED and self._context.waits:
            self._turn(envelope.run, idle=True)
        elif state.phase == State.ENDED:
            self._close()
        elif envelope.HasField("state") or not self._failure:
            self._duty.receive(envelope, payload)

    def _turn(self, run: Run, idle: bool) -> None:
        """Close the duty. With a new Post, the results of its work are ignored."""
        self._duty.close(ignore)
        closing, self._post = self._post.collect(), Post(self.address, run, self._post.now)
        self._post.extend(closing)
        self._duty, self._idle, self._failure, self._next_beat = Duty(), idle, "", 0.0

    def _agreed(self, first: Envelope, found: tuple[Config, Plan]) -> None:
        if not self._closed:
            context = replace(
                self._context, config=found[0], plan=found[1], terms=first.state.terms
            )
            self._duty = self._begin(context, self._post)
            self._duty.receive(first, None)

    def _done(self, done: Done) -> None:
        if done.error is None:
            done.work.then(done.result)
        elif self._closed:
            self._post.exit()
        else:
            self._fail(explain(done.error))

    def _fail(self, reason: str) -> None:
        if not self._failure:
            self._failure, self._next_beat = reason, 0.0

    def _close(self) -> None:
        self._closed = True
        self._duty.close(lambda _: self._post.exit())

    def _beat(self) -> None:
        duty = self._duty
        self._next_beat, self._beat_pool = self._post.now + BEAT, duty.pool
        duty.beat()
        beat = Heartbeat(
            pool=duty.pool,
            holds=duty.holds(),
            failure=self._failure,
            idle=self._idle,
            gauges=duty.measure(),
        )
        self._post.send(CONTROLLER, heartbeat=beat)
