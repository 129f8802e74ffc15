"""Takes a service's modules through the turns that the controller calls out in one run."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

from daqmill.engine.service import CONTROLLER, Instruction, Outbox, ignore
from daqmill.errors import explain
from daqmill.modules.keeper import ModuleKeeper
from daqmill.modules.transitions import RunTransitions
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.messages_pb2 import Turn

BeginWork: TypeAlias = Callable[[ServiceContext, Outbox, RunTransitions], RunHandler]


class DeviceTransitionHandler(RunHandler):
    """The handler of a service with modules. It passes all else on to that of the service's work.

    A turn implies those before it. A service that is restarted in a run therefore catches up, and
    one that is told to stop makes no more of the transitions that lead to a start.
    """

    def __init__(
        self,
        context: ServiceContext,
        outbox: Outbox,
        keeper: ModuleKeeper,
        begin: BeginWork,
        closing_queue: str,
    ) -> None:
        self._context, self._outbox, self._begin = context, outbox, begin
        self._closing_queue = closing_queue
        self._work, self._state = RunHandler(), pb.Envelope()
        self._transitions = RunTransitions(
            keeper, context.config, outbox.run.number, context.terms or pb.Terms()
        )
        self._called = self._taken = (int(Turn.NONE), 0)  # each is a stage and a step
        self._made: set[tuple[str, str]] = set()  # each is a module and a transition
        self._failure, self._run_failed = "", False
        self._busy, self._leaving, self._closed = True, False, False
        outbox.work("devices", self._transitions.load, self._loaded)

    def _loaded(self, _: None) -> None:
        self._busy = False
        if not self._closed:
            self._work = self._begin(self._context, self._outbox, self._transitions)
            self._work.receive(self._state, None)
            self._report()

    @property
    def problem(self) -> str:
        return self._work.problem

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        if envelope.HasField("state"):
            self._state, turn = envelope, envelope.state.turn
            self._called = max(self._called, (turn.stage, turn.step))
            self._run_failed |= envelope.state.phase == pb.State.FAILED
        self._work.receive(envelope, payload)

    def advance(self) -> list[Instruction]:
        """Begin the next transition that is due, or else report the turn as taken."""
        if not (self._busy or self._leaving or self._closed) and self._taken < self._called:
            due = next((each for each in self._due() if each not in self._made), None)
            if due is None:
                self._taken = self._called
                self._report()
            elif self._work.has_opened or self._run_failed:
                self._busy = True
                self._made.add(due)
                self._outbox.work("devices", partial(self._make, *due), self._made_one)
        return self._outbox.collect()

    def _due(self) -> Iterator[tuple[str, str]]:
        """All transitions that the turn which was called implies, in their order."""
        (stage, step), own = self._called, self._transitions
        depths = {name: own.placed[name].depth for name in own.devices}
        if stage >= Turn.STOPPING:
            lowest = own.deepest - step if stage == Turn.STOPPING else 0
            yield from ((name, "stop") for name in reversed(depths) if depths[name] >= lowest)
        elif stage <= Turn.STARTED and not self._failure:
            for when, transition in (Turn.CONFIGURING, "configure"), (Turn.STARTING, "start"):
                yield from (
                    (name, transition) for name in depths if (when, depths[name]) <= (stage, step)
                )

    def _make(self, name: str, transition: str) -> str:
        """Returns why it failed. The service goes on, so that the data in hand can be written."""
        try:
            self._transitions.take(name, transition)
        except Exception as error:
            return explain(error)
        return ""

    def _made_one(self, failure: str) -> None:
        self._busy, self._failure = False, self._failure or failure

    def _report(self) -> None:
        (stage, step), own = self._taken, self._transitions
        taken = pb.TurnTaken(failure=self._failure, has_devices=bool(own.devices))
        taken.turn.stage, taken.turn.step = stage, step  # type: ignore[assignment]
        self._outbox.send(CONTROLLER, turn_taken=taken)

    def beat(self) -> None:
        if not self._busy and self._taken[0] < Turn.STOPPED:
            self._failure = self._failure or self._transitions.failure()
        if self._transitions.loaded:
            self._report()
        self._work.beat()

    def holds(self) -> Iterable[int]:
        return self._work.holds()

    def measure(self) -> dict[str, float]:
        return self._work.measure()

    def leave(self) -> bool:
        """The devices go on, and a successor takes them over."""
        self._leaving = True
        return self._work.leave() and not self._busy

    def close(self, then: Callable[[Any], None]) -> None:
        self._closed = True
        if not self._leaving:
            self._outbox.work(self._closing_queue, self._transitions.stop_the_rest, ignore)
        self._work.close(then)
