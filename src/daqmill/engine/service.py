"""What a service is: a state machine that gets events and gives instructions.

It has no I/O and no clock of its own, so the engine and the simulation can both drive it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from daqmill.wire.messages_pb2 import Envelope, Run, Terms

T = TypeVar("T")

CONTROLLER = "controller"
ALL = "all"


@dataclass(frozen=True)
class Message:
    """As an instruction it is to be sent; as an event it has arrived."""

    to: str
    envelope: Envelope
    payload: Any = None
    failure: str = ""  # why it has arrived without its payload, as every repeat of it would


@dataclass(frozen=True)
class Task:
    """Anything that blocks or takes long. The work of one lane of a service is done in order."""

    queue: str
    call: Callable[[], Any]
    then: Callable[[Any], None]
    owner: object = None


@dataclass(frozen=True)
class Done:
    task: Task
    result: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class Command:
    """Run control, for the controller."""

    verb: Literal["start", "stop", "pause", "resume"]
    answer: Callable[[int | None, Exception | None], None]  # gets the run's number, or a refusal
    terms: Terms = field(default_factory=Terms)


class Signal(Enum):
    TICK = "tick"
    STOP = "stop"  # end the run
    LEAVE = "leave"  # finish what is in hand, then exit; the run goes on


@dataclass(frozen=True)
class Exit:
    """The service has nothing more to do. The controller gives the run's status."""

    status: str = ""
    failure: str = ""


Event: TypeAlias = Message | Done | Command | Signal
Instruction: TypeAlias = Message | Task | Exit


class Service(Protocol):
    address: str

    def handle(self, event: Event, now: float) -> list[Instruction]:
        """`now` counts seconds, but not those in which the process was stalled."""

    def status(self) -> dict[str, Any]:
        """What it knows now, as JSON. Only the thread that calls `handle` may ask."""


class Closable(Protocol):
    def close(self) -> None: ...


@dataclass(eq=False)
class Outbox:
    """Collects the instructions of one service for one run."""

    sender: str
    run: Run = field(default_factory=Run)
    now: float = 0.0
    _instructions: list[Instruction] = field(default_factory=list)

    def send(self, to: str, payload: Any = None, **body: Any) -> None:
        envelope = Envelope(run=self.run, sender=self.sender, **body)
        self._instructions.append(Message(to, envelope, payload))

    def work(self, queue: str, call: Callable[[], T], then: Callable[[T], None]) -> None:
        self._instructions.append(Task(queue, call, then, self))

    def exit(self, status: str = "", failure: str = "") -> None:
        self._instructions.append(Exit(status, failure))

    def owns(self, done: Done) -> bool:
        return done.task.owner is self

    def extend(self, instructions: Iterable[Instruction]) -> None:
        self._instructions += instructions

    def collect(self) -> list[Instruction]:
        instructions, self._instructions = self._instructions, []
        return instructions


def ignore(_result: object) -> None:
    """The `then` of work that has no result."""


TAP = "tap"
