"""What a service is: a state machine that gets events and gives instructions.

It has no I/O and no clock of its own, so the engine and the simulation can both drive it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from daqmill.wire.messages_pb2 import Envelope, PlotRequest, Run, Terms, Unreachable

T = TypeVar("T")

CONTROLLER = "controller"
TAP = "tap"
ALL = "all"


@dataclass(frozen=True)
class Message:
    """A message between services. As an instruction it is to be sent; as an event it has come."""

    to: str
    envelope: Envelope
    payload: Any = None
    failure: str = ""  # why its payload cannot be decoded, which a repeat would not mend


@dataclass(frozen=True)
class Task:
    """A call that blocks or takes long. The tasks in one queue of a service are run in order."""

    queue: str
    call: Callable[[], Any]
    then: Callable[[Any], None]  # the service calls this with the result
    owner: object = None
    shares_thread: bool = False  # other services' tasks may wait behind it


@dataclass(frozen=True)
class Done:
    """The event that a task has ended, with its result or its error."""

    task: Task
    result: Any = None
    error: BaseException | None = None


@dataclass(frozen=True)
class Command:
    """A command of run control, for the controller."""

    verb: Literal["start", "stop", "pause", "resume", "change"]
    # This gets the run's number or, for a change, its key; or else a refusal.
    answer: Callable[[int | None, Exception | None], None]
    terms: Terms = field(default_factory=Terms)
    run: int | None = None  # if it is set, the command is refused for any other run


@dataclass(frozen=True)
class ModuleCall:
    """A command for a module, which the controller passes on."""

    module: str
    command: str
    arguments: dict[str, Any] | list[str]  # values by name, or texts such as "volts=50"
    answer: Callable[[str, Exception | None], None]  # gets the result as JSON, or a refusal


@dataclass(frozen=True)
class PlotCall:
    """A page's request for plots, which the controller passes on to the tap."""

    request: PlotRequest
    answer: Callable[[str, Exception | None], None]  # gets the answers as JSON, or a refusal


@dataclass(frozen=True)
class Died:
    """The event that the supervisor has seen the process of these services end."""

    addresses: list[str]


@dataclass(frozen=True)
class Transfers:
    """The event that payloads for a service are slow to come. It is repeated while that lasts."""

    arriving: list[Envelope] = field(default_factory=list)  # their payloads are on the way
    unreachable: list[Unreachable] = field(default_factory=list)


class Signal(Enum):
    """An event that has no contents."""

    TICK = "tick"  # time has passed
    STOP = "stop"  # end the run
    LEAVE = "leave"  # finish what is in hand, then exit; the run goes on


@dataclass(frozen=True)
class Exit:
    """The instruction to end the service. The controller gives the run's status with it."""

    status: str = ""
    failure: str = ""
    left: bool = False  # the engine sets this if the services were told to leave


Event: TypeAlias = Message | Done | Command | ModuleCall | PlotCall | Died | Transfers | Signal
Instruction: TypeAlias = Message | Task | Exit


class Service(Protocol):
    """A state machine that the engine can host."""

    address: str

    @property
    def next_tick(self) -> float:
        """The time from which it wants a tick. Before that, only its other events wake it."""

    def handle(self, event: Event, now: float) -> list[Instruction]:
        """Act on one event. `now` counts seconds, but not those in which the process stalled."""

    def status(self) -> dict[str, Any]:
        """What the service knows now, as JSON. Only the thread that calls `handle` may ask."""


class Closable(Protocol):
    """Anything that is held until it is closed."""

    def close(self) -> None: ...


@dataclass(eq=False)
class Outbox:
    """The instructions that one service has given in one run, until the engine collects them."""

    sender: str
    run: Run = field(default_factory=Run)
    now: float = 0.0
    # The queues whose tasks never wait for long, and so need no thread to themselves.
    shared_queues: set[str] = field(default_factory=set)
    _instructions: list[Instruction] = field(default_factory=list)

    def send(self, to: str, payload: Any = None, **body: Any) -> None:
        envelope = Envelope(run=self.run, sender=self.sender, **body)
        self._instructions.append(Message(to, envelope, payload))

    def work(self, queue: str, call: Callable[[], T], then: Callable[[T], None]) -> None:
        """Have `call` made on another thread, after the earlier tasks of `queue`."""
        self._instructions.append(Task(queue, call, then, self, queue in self.shared_queues))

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
    """The `then` of a task that has no result."""
