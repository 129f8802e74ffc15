"""The routes of the controller's HTTP API. The server checks access to all paths under /api."""

import re
from concurrent.futures import Future
from decimal import Decimal
from typing import Annotated, Any, Literal, Protocol

from fastapi import APIRouter, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from daqmill.config.schema import MAX_REPLICAS
from daqmill.engine.loop import Engine
from daqmill.engine.service import CONTROLLER, TAP, Command, ModuleCall
from daqmill.errors import ConfigError, RunError, suggest
from daqmill.monitor.background_scan import BackgroundScan
from daqmill.monitor.observer import Observer
from daqmill.services.run_options import apply_run_options
from daqmill.units import SECOND, Duration
from daqmill.wire.messages_pb2 import Terms

# Starting a run imports its components, which may be slow. This is less than the client's timeout,
# so that the client gets an answer either way.
_COMMAND_TIMEOUT_SECONDS = 80
_GROUPED_DIGITS = re.compile(r"\d{1,3}([, _]\d{3})+")
_WITH_EXPONENT = re.compile(r"\d{1,20}(\.\d{0,20})?e\+?\d\d?", re.IGNORECASE)


def _count(given: Any) -> Any:
    """People also write a large count as 1e6 or as 1,000,000."""
    text = given.strip() if isinstance(given, str) else ""
    if _GROUPED_DIGITS.fullmatch(text):
        return re.sub(r"\D", "", text)
    return Decimal(text) if _WITH_EXPONENT.fullmatch(text) else given


class Scaler(Protocol):
    """Something that can start and end workers."""

    def scale(self, pool: str, replicas: int) -> None:
        """Ask for that many workers in one of the plan's pools. Raises RunError if it cannot."""


class _RequestBody(BaseModel):
    """The JSON body of a request. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid")


class StartRequest(_RequestBody):
    """The options of a run that is to be started."""

    type: Annotated[str, Field(max_length=40)] = ""
    comment: str = ""
    events: Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_count)] | None = None
    duration: Duration | None = None
    settings: list[str] = []
    without: list[str] = []
    scan: Annotated[int, Field(ge=0, lt=2**32)] = 0
    step: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def terms(self) -> Terms:
        if bool(self.scan) != bool(self.step) or (self.scan and not self.settings):
            raise ConfigError("`scan`, `step` and `settings` go together")
        try:
            terms = Terms(**self.model_dump(exclude={"duration"}))
        except ValueError:
            raise ConfigError("the comment or a setting is not valid Unicode") from None
        terms.seconds = (self.duration or 0) / SECOND
        return terms


class ScanRequest(StartRequest):
    """A scan: its keys, each as KEY=VALUES, and the options that all its runs share."""

    values: Annotated[list[str], Field(min_length=1)]
    together: bool = False


class ScanNumber(_RequestBody):
    """The scan that a command is for."""

    scan: int


class RunRequest(_RequestBody):
    """A command for the current run. If it names a `run`, it is refused for any other."""

    run: int | None = None


class ChangeRequest(RunRequest):
    """The parameters that are to change in the current run, each as KEY=VALUE."""

    settings: Annotated[list[str], Field(min_length=1)]


class ScaleRequest(_RequestBody):
    """The number of workers that a pool is to have."""

    pool: str
    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)]


class CallRequest(_RequestBody):
    """A command for a module. Its arguments are values by name, or texts such as "volts=50"."""

    module: Annotated[str, Field(max_length=100)]
    command: Annotated[str, Field(max_length=100)]
    arguments: dict[str, Any] | list[str] = {}


def routes(
    observer: Observer, engine: Engine, scaler: Scaler | None, scans: BackgroundScan
) -> APIRouter:
    router = APIRouter()

    def command(
        verb: Literal["start", "stop", "pause", "resume", "change"],
        terms: Terms,
        body: RunRequest | None = None,
    ) -> Any:
        answer = Future[int | None]()

        def answered(run: int | None, refusal: Exception | None) -> None:
            return answer.set_exception(refusal) if refusal else answer.set_result(run)

        engine.signal(CONTROLLER, Command(verb, answered, terms, body.run if body else None))
        return {"key" if verb == "change" else "run": answer.result(_COMMAND_TIMEOUT_SECONDS)}

    @router.get("/api/status")
    def status() -> Any:
        return observer.status()

    @router.get("/api/runs")
    def runs() -> Any:
        return observer.runs()

    @router.post("/api/start")
    def start(body: StartRequest | None = None) -> Any:
        return command("start", (body or StartRequest()).terms())

    @router.post("/api/check")
    def check(body: StartRequest) -> Any:
        apply_run_options(observer.context.config, body.terms())
        return {}

    @router.post("/api/stop")
    def stop(body: RunRequest | None = None) -> Any:
        return command("stop", Terms(), body)

    @router.post("/api/pause")
    def pause(body: RunRequest | None = None) -> Any:
        return command("pause", Terms(), body)

    @router.post("/api/resume")
    def resume(body: RunRequest | None = None) -> Any:
        return command("resume", Terms(), body)

    @router.post("/api/change")
    def change(body: ChangeRequest) -> Any:
        return command("change", StartRequest(settings=body.settings).terms(), body)

    @router.post("/api/scan")
    def scan(body: ScanRequest) -> Any:
        options = body.model_dump(mode="json", exclude={"values", "together", "scan", "step"})
        options["type"] = body.type or "scan"
        return {"scan": scans.start(body.values, body.together, options)}

    @router.post("/api/scan/stop")
    def stop_scan(body: ScanNumber) -> Any:
        return {"scan": scans.stop(body.scan)}

    @router.post("/api/scan/resume")
    def resume_scan(body: ScanNumber) -> Any:
        return {"scan": scans.resume(body.scan)}

    @router.post("/api/token")
    def check_token() -> Any:
        """Like every POST, this is reached only with the right token."""
        return {}

    @router.post("/api/call")
    def call(body: CallRequest) -> Response:
        answer = Future[str]()

        def answered(result: str, refusal: Exception | None) -> None:
            return answer.set_exception(refusal) if refusal else answer.set_result(result)

        engine.signal(CONTROLLER, ModuleCall(body.module, body.command, body.arguments, answered))
        # The controller answers within a time that follows from the module's `call_timeout`.
        return Response(f'{{"result": {answer.result()}}}', media_type="application/json")

    @router.post("/api/scale")
    def scale(body: ScaleRequest) -> Any:
        pools = {stage.pool for stage in observer.context.plan.stages}
        if body.pool == TAP:
            raise ConfigError("taps cannot be scaled; set replicas.tap, and restart the services")
        if body.pool not in pools:
            raise ConfigError(f"there is no pool {body.pool!r}; {suggest(body.pool, pools)}")
        if scaler is None:
            raise RunError(
                "this controller starts no workers; use `daqmill up` with --broker, or start "
                "more with `daqmill serve`"
            )
        scaler.scale(body.pool, body.replicas)
        return body

    return router
