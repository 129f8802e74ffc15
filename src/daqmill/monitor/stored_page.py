"""The page of `daqmill view`, which shows stored runs and needs no services."""

import asyncio
import threading
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from daqmill.monitor import plot_routes, problem_log, report
from daqmill.monitor.markup import static
from daqmill.monitor.page import FILE_HEADERS, file_routes
from daqmill.runs.formatting import run_title
from daqmill.runs.plots.answers import PlotAnswers
from daqmill.runs.plots.contents import StoredRuns
from daqmill.runs.plots.queries import PlotQueries
from daqmill.runs.reading import Run


def routes(directory: Path) -> APIRouter:
    """The page begins with the run in `directory`, and offers the runs beside that."""
    first = Run(directory).summary["run"]
    runs = StoredRuns(directory.parent, {first: directory})
    router, answers, lock = APIRouter(), PlotAnswers(runs), threading.Lock()

    @router.get("/")
    def page(run: str = "") -> Response:
        if not run:
            return RedirectResponse(f"?run={first}")
        return HTMLResponse(static("stored.html"), headers=FILE_HEADERS)

    @router.get("/api/stored")
    def texts(run: Annotated[int, Query(ge=1, lt=2**32)]) -> dict[str, str]:
        summary = Run(runs.directory(run)).summary
        problems = problem_log.stored(runs.directory(run), summary["status"] != "running")
        return {
            "title": f"daqmill {run_title(run, summary['terms'])}",
            "overview": report.overview(summary),
            "details": report.details(summary, problems),
        }

    def answer(asked: PlotQueries) -> str:
        with lock:
            return answers.answer(asked, first, None)

    router.add_api_route("/api/stored/runs", runs.numbers)
    # Only a request with the right token gets this far.
    router.add_api_route("/api/token", lambda: {}, methods=["POST"])
    router.include_router(plot_routes.routes(lambda asked: asyncio.to_thread(answer, asked)))
    router.include_router(file_routes())
    return router
