"""The requests of pages for plots, which the controller passes on to the tap."""

import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

from daqmill.engine.service import TAP, Outbox, PlotCall, ignore
from daqmill.errors import RunError
from daqmill.wire import messages_pb2 as pb

# A request is given up after this long. A page asks again by itself.
_ANSWER_SECONDS = 4
# Rows that came this long ago are written or on their way, since the default disorder is 1 s.
_QUIET_SECONDS = 2


class PlotRequests:
    """The requests that the tap has not answered yet."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._pending: dict[str, tuple[PlotCall, float]] = {}  # by id, each with its deadline

    def call(self, call: PlotCall, status: Mapping[str, Any]) -> None:
        """`status` is that of run control."""
        request, gauges = call.request, status["services"].values()
        ages = (each["data_age_seconds"] for each in gauges if "data_age_seconds" in each)
        in_flight = status.get("gauges", {}).get("slices_in_flight")
        request.quiet = not in_flight and min(ages, default=0) > _QUIET_SECONDS
        request.id, request.run = secrets.token_hex(8), status["run"] or 0
        self._pending[request.id] = call, self._outbox.now + _ANSWER_SECONDS
        self._outbox.send(TAP, plot_request=request)

    def receive(self, answer: pb.PlotAnswer, text: str | None) -> None:
        if answer.id in self._pending:
            self._answer(answer.id, text, answer.failure or "the tap's answer cannot be read")

    def tick(self) -> None:
        for name, (_, deadline) in list(self._pending.items()):
            if self._outbox.now > deadline:
                self._answer(name, None, "the tap does not answer")

    def _answer(self, name: str, text: str | None, failure: str) -> None:
        answer = self._pending.pop(name)[0].answer
        refusal = None if text else RunError(failure)
        self._outbox.work("answer", partial(answer, text or "", refusal), ignore)
