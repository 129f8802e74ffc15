"""What a service with modules does besides its own work: turns, commands and published values."""

import json
import secrets
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from daqmill.engine.service import (
    CONTROLLER,
    Done,
    Event,
    Exit,
    Instruction,
    Message,
    Outbox,
    ignore,
)
from daqmill.errors import ConfigError, explain
from daqmill.modules.keeper import ModuleKeeper
from daqmill.modules.placement import place_modules
from daqmill.services.context import ServiceContext
from daqmill.services.device_transitions import BeginWork, DeviceTransitionHandler
from daqmill.services.host import RunHandler, ServiceHost
from daqmill.services.protocol import HEARTBEAT_SECONDS, service_of
from daqmill.units import SECOND
from daqmill.wire import messages_pb2 as pb

# A call can be begun for this long beyond its module's `call_timeout`, which covers its way here.
_TRAVEL_SECONDS = 2
# A result is kept for this long after its call has expired, in case it was lost on its way.
_RESULT_SECONDS = 30


class ModuleService:
    """A service that runs modules: the SEB of their source, or that of a module without ports.

    `begin` makes the handler for its own work in a run. It is closed by a task in `closing_queue`.
    """

    def __init__(
        self, address: str, context: ServiceContext, begin: BeginWork, closing_queue: str
    ) -> None:
        placed = place_modules(context.config)
        own = {
            name: each for name, each in placed.items() if service_of(name, each.source) == address
        }
        self.address, self._keeper = address, ModuleKeeper(context.config, own)
        self._begin, self._closing_queue = begin, closing_queue
        self._host, self._outbox = ServiceHost(address, context, self._take_up), Outbox(address)
        self._calls = _CommandCalls(self._keeper, self._outbox)
        self._turns: DeviceTransitionHandler | None = None
        self._next_report, self._closing = 0.0, False
        if context.run_controlled:
            self._outbox.work("devices", self._keeper.begin, ignore)

    @property
    def next_tick(self) -> float:
        return min(self._host.next_tick, self._next_report)

    def status(self) -> dict[str, Any]:
        return self._host.status()

    def handle(self, event: Event, now: float) -> list[Instruction]:
        self._outbox.now = now
        if isinstance(event, Done) and self._outbox.owns(event):
            event.task.then(event.result)
            self._next_report = 0.0
        elif isinstance(event, Message) and event.envelope.HasField("call") and not self._closing:
            self._calls.receive(event.envelope.call)
        earlier = self._outbox.collect()
        instructions = [] if self._closing else self._host.handle(event, now)
        if self._turns is not None and not self._closing:
            instructions += self._turns.advance()
        if now >= self._next_report:
            self._report()
        self._calls.send_results()  # after the report, which has what those commands published
        if any(isinstance(each, Exit) for each in instructions):
            self._closing = True
            self._outbox.work("devices", self._keeper.close, lambda _: self._outbox.exit())
        return [
            *earlier,
            *(i for i in instructions if not isinstance(i, Exit)),
            *self._outbox.collect(),
        ]

    def _take_up(self, context: ServiceContext, outbox: Outbox) -> RunHandler:
        self._turns = DeviceTransitionHandler(
            context, outbox, self._keeper, self._begin, self._closing_queue
        )
        return self._turns

    def _report(self) -> None:
        now = self._outbox.now
        self._next_report, modules = now + HEARTBEAT_SECONDS, json.dumps(self._keeper.report())
        report = pb.ModuleReport(process=self._calls.process, clock=now, modules=modules)
        self._outbox.send(CONTROLLER, module_report=report)
        self._calls.forget_old_results()


class _CommandCalls:
    """The commands that a service has been sent. Each runs at most once, however often it comes.

    A call names this process and a recent time on its clock. A successor therefore refuses it, and
    this process needs to remember it only until that time is long past.
    """

    def __init__(self, keeper: ModuleKeeper, outbox: Outbox) -> None:
        self._keeper, self._outbox, self.process = keeper, outbox, secrets.token_hex(8)
        self._waiting = defaultdict[str, deque[pb.Call]](deque)  # by module; the first is running
        self._results: dict[str, tuple[float, pb.CallResult | None]] = {}  # by id, with its expiry
        self._unsent: list[pb.CallResult] = []

    def receive(self, call: pb.Call) -> None:
        if call.id in self._results:
            self._unsent += filter(None, [self._results[call.id][1]])
        elif call.process != self.process:
            failure = (
                f"the process of module {call.module} was restarted, so it is not known whether "
                f"{call.command} was carried out"
            )
            self._unsent.append(pb.CallResult(id=call.id, failure=failure))
        else:
            self._results[call.id] = (self._expiry(call), None)
            self._waiting[call.module].append(call)
            if len(self._waiting[call.module]) == 1:
                self._run_next(call.module)

    def send_results(self) -> None:
        while self._unsent:
            self._outbox.send(CONTROLLER, call_result=self._unsent.pop())

    def forget_old_results(self) -> None:
        oldest = self._outbox.now - _RESULT_SECONDS
        self._results = {
            name: (until, result)
            for name, (until, result) in self._results.items()
            if result is None or until > oldest
        }

    def _expiry(self, call: pb.Call) -> float:
        timeout = self._keeper.placed[call.module].table.call_timeout / SECOND
        return call.clock + timeout + _TRAVEL_SECONDS

    def _run_next(self, module: str) -> None:
        waiting = self._waiting[module]
        while waiting and self._outbox.now > self._expiry(call := waiting[0]):
            failure = f"module {module} did not get to {call.command} in time, and has dropped it"
            self._finish(waiting.popleft(), pb.CallResult(failure=failure))
        if waiting:
            run: Callable[[], pb.CallResult] = partial(self._carry_out, waiting[0])
            self._outbox.work(f"commands of {module}", run, partial(self._carried_out, module))

    def _carry_out(self, call: pb.Call) -> pb.CallResult:
        try:
            arguments = json.loads(call.arguments)
            return pb.CallResult(result=self._keeper.call(call.module, call.command, arguments))
        except BaseException as error:
            return pb.CallResult(failure=explain(error), wrong=isinstance(error, ConfigError))

    def _carried_out(self, module: str, result: pb.CallResult) -> None:
        self._finish(self._waiting[module].popleft(), result)
        self._run_next(module)

    def _finish(self, call: pb.Call, result: pb.CallResult) -> None:
        result.id = call.id
        self._results[call.id] = (max(self._expiry(call), self._outbox.now), result)
        self._unsent.append(result)
