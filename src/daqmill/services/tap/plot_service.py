"""The service at the address `tap`, which also answers for the plots of the page."""

import json
from functools import partial

from daqmill.disk.directories import run_directory
from daqmill.engine.service import CONTROLLER, TAP, Done, Event, Instruction, Message, Outbox
from daqmill.errors import RunError, explain
from daqmill.hooks.failures import recorded_failures
from daqmill.runs.plots.answers import PlotAnswers
from daqmill.runs.plots.contents import StoredRuns
from daqmill.runs.plots.queries import PlotQueries
from daqmill.runs.reading import REPORT
from daqmill.services.context import ServiceContext
from daqmill.services.host import ServiceHost
from daqmill.services.tap.service import Tap
from daqmill.wire import messages_pb2 as pb


class TapWithPlots(ServiceHost):
    """The tap, during and between runs. Only it has the histograms, and sees the stored runs."""

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(TAP, context, self._take_up)
        self._answers = PlotAnswers(StoredRuns(context.config.output))
        self._plot_outbox = Outbox(TAP)
        self._tap: Tap | None = None

    def handle(self, event: Event, now: float) -> list[Instruction]:
        if isinstance(event, Done) and self._plot_outbox.owns(event):
            event.task.then(event)
        elif isinstance(event, Message) and event.envelope.HasField("plot_request"):
            request = event.envelope.plot_request
            answer = partial(self._answer, request, self._tap)
            self._plot_outbox.work("plots", answer, partial(self._send, request.id))
        else:
            return super().handle(event, now)
        return self._plot_outbox.collect()

    def _take_up(self, context: ServiceContext, outbox: Outbox) -> Tap:
        self._tap = Tap(context, outbox)
        return self._tap

    def _answer(self, request: pb.PlotRequest, tap: Tap | None) -> str:
        if request.action == pb.PlotRequest.HOOK_FAILURES:
            return json.dumps(recorded_failures(self._context.config))
        if request.action == pb.PlotRequest.REPORT:
            path = run_directory(self._context.config.output, request.report_of) / REPORT
            if not path.is_file():
                raise RunError(f"run {request.report_of} has no report")
            return path.read_text(encoding="utf-8")
        open_run = tap.contents() if tap else None
        if request.action == pb.PlotRequest.RESET:
            self._answers.reset(request.run, open_run)
        elif request.action == pb.PlotRequest.RESTORE:
            self._answers.restore()
        else:
            asked = PlotQueries.model_validate_json(request.queries)
            return self._answers.answer(asked, request.run, open_run, request.quiet)
        return "{}"

    def _send(self, request_id: str, done: Done) -> None:
        """A plot that fails is only reported. It never ends a run."""
        failure = explain(done.error) if done.error else ""
        answer = pb.PlotAnswer(id=request_id, failure=failure)
        self._plot_outbox.send(CONTROLLER, done.result, plot_answer=answer)
