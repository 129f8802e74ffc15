"""What the controller knows of the modules, and the commands that are on their way to them."""

import json
import secrets
from dataclasses import dataclass
from functools import partial
from typing import Any

from daqmill.config.schema import Config
from daqmill.engine.service import ModuleCall, Outbox, ignore
from daqmill.errors import ConfigError, RunError, suggest
from daqmill.modules.placement import place_modules
from daqmill.services.protocol import ABSENT_AFTER_SECONDS, HEARTBEAT_SECONDS, service_of
from daqmill.units import SECOND
from daqmill.wire import messages_pb2 as pb

# A command may wait for one `call_timeout`, and run for another. Its answer gets this long on top,
# in which a module's code can be loaded or a broker restarted.
_ANSWER_SECONDS = 10
# Beyond this many unanswered commands, more are refused, so that run control keeps its threads.
_MOST_PENDING_CALLS = 16
_DOWN = {"state": "down", "failure": "", "values": {}, "commands": {}}


@dataclass
class _PendingCall:
    """A command that has not been answered yet."""

    request: ModuleCall
    service: str
    message: pb.Call
    sent: float
    deadline: float


class ModuleReportsAndCalls:
    """The latest report of each service with modules. It repeats each call until it is answered."""

    def __init__(self, config: Config, outbox: Outbox) -> None:
        self._outbox, self._modules = outbox, place_modules(config)
        self._reports: dict[str, tuple[float, pb.ModuleReport]] = {}  # by service, with its time
        self._pending: dict[str, _PendingCall] = {}  # by id

    def status(self) -> dict[str, Any]:
        found = dict.fromkeys(self._modules, _DOWN)
        for service in self._reports:
            if report := self._recent_report(service):
                found |= json.loads(report.modules)
        return found

    def receive(self, envelope: pb.Envelope) -> None:
        if envelope.HasField("module_report"):
            self._reports[envelope.sender] = (self._outbox.now, envelope.module_report)
        elif pending := self._pending.pop(envelope.call_result.id, None):
            result = envelope.call_result
            refusal = (ConfigError if result.wrong else RunError)(result.failure)
            self._answer(pending.request, result.result, refusal if result.failure else None)

    def call(self, request: ModuleCall) -> None:
        name, now = request.module, self._outbox.now
        refusal: Exception
        if (module := self._modules.get(name)) is None:
            refusal = ConfigError(f"there is no module {name!r}; {suggest(name, self._modules)}")
        elif (report := self._recent_report(service := service_of(name, module.source))) is None:
            refusal = RunError(f"nothing was heard from {service}, which runs module {name}")
        elif len(self._pending) >= _MOST_PENDING_CALLS:
            refusal = RunError(f"{_MOST_PENDING_CALLS} commands are waiting for an answer already")
        else:
            message = pb.Call(
                id=secrets.token_hex(8),
                process=report.process,
                clock=report.clock,
                module=name,
                command=request.command,
                arguments=json.dumps(request.arguments),
            )
            deadline = now + 2 * module.table.call_timeout / SECOND + _ANSWER_SECONDS
            self._pending[message.id] = _PendingCall(request, service, message, now, deadline)
            self._outbox.send(service, call=message)
            return
        self._answer(request, "", refusal)

    def tick(self) -> None:
        now = self._outbox.now
        for name, pending in list(self._pending.items()):
            if now > pending.deadline:
                call = self._pending.pop(name).request
                refusal = RunError(
                    f"module {call.module} gave no answer, so it is not known whether "
                    f"{call.command} was carried out"
                )
                self._answer(call, "", refusal)
            elif now >= pending.sent + HEARTBEAT_SECONDS:
                pending.sent = now
                self._outbox.send(pending.service, call=pending.message)

    def _recent_report(self, service: str) -> pb.ModuleReport | None:
        heard, report = self._reports.get(service, (0.0, None))
        return report if self._outbox.now - heard < ABSENT_AFTER_SECONDS else None

    def _answer(self, request: ModuleCall, result: str, refusal: Exception | None) -> None:
        self._outbox.work("answer", partial(request.answer, result, refusal), ignore)
