"""The routes of the controller's HTTP API. The server checks access to all paths under /api."""

from concurrent.futures import Future
from typing import Annotated, Any, Literal, Protocol

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from daqmill.config.schema import MAX_REPLICAS
from daqmill.engine.loop import Engine
from daqmill.engine.service import CONTROLLER, TAP, Command, ModuleCall
from daqmill.errors import ConfigError, RunError, suggest
from daqmill.monitor.observer import Observer
from daqmill.services.run_options import apply_run_options
from daqmill.units import SECOND, Duration
from daqmill.wire.messages_pb2 import Terms

# Starting a run imports its components, which may be slow. This is less than the client's timeout,
# so that the client gets an answer either way.
_COMMAND_TIMEOUT_SECONDS = 80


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
    events: Annotated[int, Field(gt=0, lt=2**63)] | None = None
    duration: Duration | None = None
    settings: list[str] = []
    without: list[str] = []
    scan: Annotated[int, Field(ge=0, lt=2**32)] = 0
    step: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def terms(self) -> Terms:
        try:
            terms = Terms(**self.model_dump(exclude={"duration"}))
        except ValueError:
            raise ConfigError("the comment or a setting is not valid Unicode") from None
        terms.seconds = (self.duration or 0) / SECOND
        return terms


class ChangeRequest(_RequestBody):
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


def routes(observer: Observer, engine: Engine, scaler: Scaler | None) -> APIRouter:
    router = APIRouter()

    def command(verb: Literal["start", "stop", "pause", "resume", "change"], terms: Terms) -> Any:
        answer = Future[int | None]()

        def answered(run: int | None, refusal: Exception | None) -> None:
            return answer.set_exception(refusal) if refusal else answer.set_result(run)

        engine.signal(CONTROLLER, Command(verb, answered, terms))
        return {"key" if verb == "change" else "run": answer.result(_COMMAND_TIMEOUT_SECONDS)}

    @router.get("/api/status")
    def status() -> Any:
        return observer.snapshot().status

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
    def stop() -> Any:
        return command("stop", Terms())

    @router.post("/api/pause")
    def pause() -> Any:
        return command("pause", Terms())

    @router.post("/api/resume")
    def resume() -> Any:
        return command("resume", Terms())

    @router.post("/api/change")
    def change(body: ChangeRequest) -> Any:
        return command("change", StartRequest(settings=body.settings).terms())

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
