"""The routes of the page's plots: their files, and the answers to their queries."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from pydantic import ValidationError

from daqmill.engine.loop import Engine
from daqmill.engine.service import CONTROLLER, PlotCall
from daqmill.errors import ConfigError
from daqmill.monitor import charts
from daqmill.monitor.markup import static
from daqmill.runs.plots.queries import PlotQueries
from daqmill.wire.messages_pb2 import PlotRequest

# A browser keeps the library for a day, since it is large and changes only with an upgrade.
_LIBRARY_CACHE_SECONDS = 86_400
# This is longer than the controller waits for the tap, so that its refusal comes first.
_ANSWER_SECONDS = 5


def routes(answer: Callable[[PlotQueries], Awaitable[str]]) -> APIRouter:
    """The routes that only read. `answer` gives JSON."""
    router, fresh = APIRouter(), {"Cache-Control": "no-cache"}

    @router.get("/plots.js")
    def script() -> Response:
        return Response(charts.script(), 200, fresh, "text/javascript")

    @router.get("/plots.css")
    def style() -> Response:
        return Response(static("plots/plots.css"), 200, fresh, "text/css")

    @router.get("/plotly.js")
    def library() -> Response:
        kept = {"Cache-Control": f"max-age={_LIBRARY_CACHE_SECONDS}"}
        return FileResponse(charts.library_path(), 200, kept, "text/javascript")

    @router.get("/api/plots")
    async def plots(ask: str) -> Response:
        try:
            asked = PlotQueries.model_validate_json(ask)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, ("ask", *fault["loc"])))
            raise ConfigError(f"{place}: {fault['msg']}") from None
        return Response(await answer(asked), 200, {"Cache-Control": "no-store"}, "application/json")

    return router


async def ask_tap(engine: Engine, request: PlotRequest) -> str:
    """The tap's answer. Raises RunError if it has none."""
    answer = Future[str]()
    answer.set_running_or_notify_cancel()  # The answer may come after the request has ended.

    def answered(text: str, refusal: Exception | None) -> None:
        return answer.set_exception(refusal) if refusal else answer.set_result(text)

    engine.signal(CONTROLLER, PlotCall(request, answered))
    return await asyncio.wait_for(asyncio.wrap_future(answer), _ANSWER_SECONDS)


def of_services(engine: Engine) -> APIRouter:
    """The routes of a controller, which asks the tap. A request that waits takes no thread."""

    router = routes(lambda asked: ask_tap(engine, PlotRequest(queries=asked.model_dump_json())))

    @router.post("/api/histograms/reset")
    async def reset() -> None:
        await ask_tap(engine, PlotRequest(action=PlotRequest.RESET))

    @router.post("/api/histograms/restore")
    async def restore() -> None:
        await ask_tap(engine, PlotRequest(action=PlotRequest.RESTORE))

    return router
