"""The routes of the status page. Its parts are drawn here, and the browser puts them in place."""

import asyncio
import threading
import time
from importlib.resources import files
from mimetypes import guess_type
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from daqmill.monitor import page_parts
from daqmill.monitor.background_scan import BackgroundScan
from daqmill.monitor.markup import Html, join, static, tag
from daqmill.monitor.observer import Observer
from daqmill.monitor.parameters import RunForm
from daqmill.monitor.run_list import scan_table
from daqmill.runs.formatting import ACTIVE_STATES, open_problems

# The page loads nothing from another site, and no other site may show it in a frame.
# The plotting library writes styles of its own.
_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data: blob:; "
    "form-action 'none'; frame-ancestors 'none'"
)
FILE_HEADERS = {"Content-Security-Policy": _SECURITY_POLICY, "Cache-Control": "no-cache"}
# All who ask within this time get the same page, so that more viewers cost hardly more.
_SHARED_SECONDS = 0.5


def file_routes() -> APIRouter:
    """The routes of the page itself, and of its styles and scripts."""
    router = APIRouter()

    def add(path: str, name: str) -> None:
        text = static(name)
        router.add_api_route(path, lambda: Response(text, 200, FILE_HEADERS, guess_type(name)[0]))

    add("/", "page.html")
    for file in (files("daqmill.monitor") / "static").iterdir():
        if file.name.endswith((".css", ".js")):
            add(f"/{file.name}", file.name)
    return router


class StatusPage:
    """The routes that give the page what it shows of the controller."""

    def __init__(self, observer: Observer, scan: BackgroundScan) -> None:
        self._observer, self._scan, self._lock = observer, scan, threading.Lock()
        self._form = RunForm(observer.context.plan)
        self._shared: tuple[float, dict[str, Any]] | None = None  # the page, and when it was drawn
        self._scan_part: tuple[object, Html] = (None, Html())  # with the state that it shows

    def routes(self) -> APIRouter:
        router = APIRouter()
        router.add_api_route("/api/page", self._page)
        router.add_api_route("/api/page/form", lambda: self._form.describe(self._observer.status()))
        return router

    async def _page(self, request: Request, folded: str = "", fresh: bool = False) -> Response:
        """The `folded` parts are left out. After a command, the page asks for a `fresh` one."""
        shared = self._shared
        if fresh or shared is None or time.monotonic() > shared[0] + _SHARED_SECONDS:
            shared = await asyncio.to_thread(self._renew)
        page, left_out = shared[1], folded.split(",")
        parts = {name: html for name, html in page["parts"].items() if name not in left_out}
        return JSONResponse(page | {"parts": parts, "token": request.state.token})

    def _renew(self) -> tuple[float, dict[str, Any]]:
        status = self._observer.status()
        with self._lock:
            self._shared = time.monotonic(), self._draw(status)
            return self._shared

    def _draw(self, status: dict[str, Any]) -> dict[str, Any]:
        alarm, scan = "\N{WARNING SIGN} " * bool(open_problems(status)), self._scan.status()
        if self._scan_part[0] != (state := (status["run"], status["busy"], scan)):
            self._scan_part = state, self._latest_scan(scan)
        return {key: status[key] for key in ("state", "busy", "run", "unfinished")} | {
            "title": f"{alarm}{status['state']} \N{MIDDLE DOT} {status['partition']}",
            "in_run": status["state"] in ACTIVE_STATES,
            "changes": len(status["changes"]),
            "scan": scan,
            "commands": {
                f"{name} {command}": about
                for name, module in status["modules"].items()
                for command, about in module["commands"].items()
            },
            "has_devices": bool(status["modules"] or status["conditions"]),
            "parts": {
                "heading": page_parts.heading(status),
                "run-options": page_parts.options(status),
                "banner": page_parts.banner(status),
                "last-run": page_parts.last_run(status),
                "tiles": page_parts.tiles(status),
                "health": page_parts.health(status),
                "chain": page_parts.chain(status, self._observer.context.plan),
                "modules": page_parts.modules(status),
                "scan-table": self._scan_part[1],
                "problems": page_parts.problems(status),
            },
        }

    def _latest_scan(self, own: dict[str, Any] | None) -> Html:
        """The scan that the latest run belongs to, whoever has started that scan."""
        latest = [entry["terms"].get("scan") for entry in self._observer.runs(1)]
        if not (number := next(iter(latest), None)):
            return Html()
        entries = [each for each in self._observer.runs() if each["terms"].get("scan") == number]
        text = f"Scan {number}"
        if own and own["scan"] == number and own["running"]:
            text += f" is at step {entries[-1]['terms']['step']} of {own['steps']}."
        elif own and own["scan"] == number:
            text += f": {own['failure']}" if own["failure"] else " is finished."
        return join([tag("p", text), scan_table(entries)])
