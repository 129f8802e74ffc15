"""What every service but the controller does: follow the current run, and send heartbeats."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from daqmill.engine.service import (
    BEAT,
    CONTROLLER,
    Done,
    Event,
    Instruction,
    Message,
    Post,
    Signal,
    Work,
)
from daqmill.errors import explain
from daqmill.wire.messages_pb2 import Envelope, Heartbeat, State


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

    def leave(self) -> bool:
        """Take on no more. Called until it answers that nothing is left in hand."""
        return True

    def close(self, then: Callable[[Any], None]) -> None:
        """The run is over: release what it needed, and call `then`."""
        then(None)


class Follower:
    def __init__(self, address: str, begin: Callable[[Post], Duty]) -> None:
        self.address = address
        self._begin = begin
        self._post = Post(address)
        self._duty = Duty()
        self._ours: WeakValueDictionary[int, Work] = WeakValueDictionary()
        self._failure = ""
        self._next_beat = 0.0
        self._beat_pool = ""
        self._leaving = self._closed = False

    def handle(self, event: Event, now: float) -> list[Instruction]:
        self._post.now = now
        earlier: list[Instruction] = []
        if isinstance(event, Message):
            earlier = self._follow(event.envelope)
            self._receive(event)
        elif isinstance(event, Done):
            self._done(event)
        elif event is not Signal.TICK:
            self._leaving = True
        if not self._closed:
            if self._leaving and (self._failure or self._duty.leave()):
                self._close()
            if now >= self._next_beat or self._duty.pool != self._beat_pool:
                self._beat()
        instructions = self._post.collect()
        self._ours.update({id(work): work for work in instructions if isinstance(work, Work)})
        return earlier + instructions

    def _follow(self, envelope: Envelope) -> list[Instruction]:
        """Take up a later run. Returns the instructions that close the earlier one."""
        later = envelope.HasField("state") and envelope.run.started > self._post.run.started
        if not later or self._closed or envelope.state.phase == State.ENDED:
            return []
        self._duty.close(lambda _: None)
        closing = self._post.collect()
        self._post = Post(self.address, envelope.run, self._post.now)
        self._ours.clear()
        self._failure, self._next_beat = "", 0.0
        self._duty = self._begin(self._post)
        return closing

    def _receive(self, message: Message) -> None:
        envelope = message.envelope
        if self._closed or not envelope.run.started or envelope.run != self._post.run:
            return
        if envelope.state.phase == State.ENDED:
            self._close()
        elif envelope.HasField("state") or not self._failure:
            self._duty.receive(envelope, message.payload)

    def _done(self, done: Done) -> None:
        if self._ours.pop(id(done.work), None) is None:
            return
        if done.error is None:
            done.work.then(done.result)
        elif self._closed:
            self._post.exit()
        elif not self._failure:
            self._failure, self._next_beat = explain(done.error), 0.0

    def _close(self) -> None:
        self._closed = True
        self._duty.close(lambda _: self._post.exit())

    def _beat(self) -> None:
        self._next_beat, self._beat_pool = self._post.now + BEAT, self._duty.pool
        self._duty.beat()
        beat = Heartbeat(pool=self._duty.pool, holds=self._duty.holds(), failure=self._failure)
        self._post.send(CONTROLLER, heartbeat=beat)
