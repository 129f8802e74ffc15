"""The HTTP server of a process: metrics and probes, and on the controller the API and the page."""

import hmac
import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers, QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from daqmill.engine.loop import Bus, Engine
from daqmill.errors import ConfigError, RunError
from daqmill.monitor import access, api, metrics, plot_routes
from daqmill.monitor.api import Scaler
from daqmill.monitor.background_scan import BackgroundScan
from daqmill.monitor.client import Control
from daqmill.monitor.observer import STATUS_TIMEOUT_SECONDS, Observer
from daqmill.monitor.page import StatusPage, file_routes
from daqmill.monitor.run_list import RunList
from daqmill.services.context import ServiceContext

# This is far more than any valid request needs, and bounds the memory that a client can take.
MAX_BODY_BYTES = 64_000


@dataclass(frozen=True)
class HttpListener:
    """The socket that an HTTP server listens on, and the token that it asks for."""

    listener: socket.socket
    token: str = field(default="", repr=False)  # only the controller has one
    issued: bool = False  # the token was made here, not given

    @property
    def address(self) -> str:
        host, port = self.listener.getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @property
    def local(self) -> bool:
        return access.is_loopback(self.listener.getsockname()[0])

    @property
    def page(self) -> str:
        """The URL of the status page. It carries the token if the user cannot know that yet."""
        return f"http://{self.address}/" + (f"#token={self.token}" if self.issued else "")


def listen(address: str, controls: bool) -> HttpListener:
    """Bind HOST:PORT. A server that `controls` runs gets a token."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname or access.LOOPBACK, parts.port
        if port is None:
            raise ValueError
    except ValueError:
        raise ConfigError(f"--http {address}: write HOST:PORT, such as {access.ADDRESS}") from None
    token = os.environ.get("DAQMILL_TOKEN", "").strip() if controls else ""
    if controls and not token and not access.is_loopback(host):
        raise ConfigError(f"--http {address}: beyond loopback, run control needs DAQMILL_TOKEN")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigError(
            f"--http {address}: {error.strerror}; choose another address, "
            "or stop what listens there"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if controls and not token:
        return HttpListener(listener, access.issue_token(listener.getsockname()[1]), issued=True)
    return HttpListener(listener, token)


@contextmanager
def serving(
    http: HttpListener,
    engine: Engine,
    bus: Bus,
    context: ServiceContext,
    scaler: Scaler | None,
    observer: Observer | None,
) -> Iterator[None]:
    """Serve HTTP on a thread that lasts as long as the process. A slow client delays no data."""
    app = _new_app()
    registry = metrics.registry(
        context.config.partition, lambda: engine.status(STATUS_TIMEOUT_SECONDS)
    )

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/healthz")
    def alive() -> Response:
        engine.status(STATUS_TIMEOUT_SECONDS)
        return PlainTextResponse("alive\n")

    @app.get("/readyz")
    def ready() -> Response:
        if bus.connected:
            return PlainTextResponse("ready\n")
        return PlainTextResponse("no connection to the broker\n", 503)

    if observer:
        scans = BackgroundScan(Control(http.address, http.token), context.config)
        app.include_router(api.routes(observer, engine, scaler, scans))
        app.include_router(plot_routes.of_services(engine))
        app.include_router(StatusPage(observer, scans).routes())
        app.include_router(RunList(context.config, http.token, engine).routes())
        app.include_router(file_routes())
    threading.Thread(target=_run, args=(app, http), daemon=True).start()
    yield


def serve_routes(http: HttpListener, routes: APIRouter) -> None:
    """Serve only these routes, until the process gets SIGINT or SIGTERM."""
    app = _new_app()
    app.include_router(routes)
    _run(app, http)


def _new_app() -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (RequestValidationError, ConfigError, RunError, TimeoutError):
        app.add_exception_handler(kind, _refusal)
    return app


def _run(app: FastAPI, http: HttpListener) -> None:
    options = uvicorn.Config(
        _AccessCheck(app, http), log_config=None, log_level="error", lifespan="off", ws="none"
    )
    uvicorn.Server(options).run([http.listener])


def _refusal(_: Request, error: Exception) -> Response:
    """The answer to a request whose route has raised `error`."""
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"][1:] or ["body"]))
        cause = fault["ctx"]["error"] if fault["type"] == "value_error" else fault["msg"]
        return _error_response(400, f"{key}: {cause}")
    if isinstance(error, TimeoutError):
        return _error_response(503, "the service does not answer")
    return _error_response(400 if isinstance(error, ConfigError) else 409, str(error))


def _error_response(status: int, text: str) -> Response:
    headers: dict[str, Any] = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return JSONResponse({"detail": text}, status, headers)


class _AccessCheck:
    """The check of a request's token and size, which comes before every route.

    The token is never kept in a cookie, so another site cannot make a browser send it.
    """

    def __init__(self, app: ASGIApp, http: HttpListener) -> None:
        self._app, self._token, self._local = app, http.token, http.local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refuse(scope) or self._app)(scope, receive, send)

    def _refuse(self, scope: Scope) -> Response | None:
        headers, reads = Headers(scope=scope), scope["method"] == "GET"
        if reads and not scope["path"].startswith("/api/"):
            return None
        token = scope.setdefault("state", {})["token"] = self._judge_token(headers)
        # Another site can make its own name point at loopback; then its name is in the request.
        host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")
        local = self._local and access.is_loopback(host)
        if token != "right" and not (reads and (local or self._has_link_key(scope))):
            return _error_response(
                401,
                f"{'wrong token' if token == 'wrong' else 'this needs a token'}: set DAQMILL_TOKEN "
                "to the controller's, or open the page at the address that daqmill printed",
            )
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _error_response(
                413, f"a request must state its length, at most {MAX_BODY_BYTES} bytes"
            )
        return None

    def _judge_token(self, headers: Headers) -> Literal["right", "wrong", "missing"]:
        """The page has a header of its own, because a proxy may use or remove Authorization."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = unquote(headers.get("x-daqmill-token", "")) or bearer * (scheme == "Bearer")
        if not given:
            return "missing"
        return "right" if hmac.compare_digest(given.encode(), self._token.encode()) else "wrong"

    def _has_link_key(self, scope: Scope) -> bool:
        given = QueryParams(scope["query_string"]).get("key", "").encode()
        expected = access.link_key(self._token, scope["path"]).encode()
        return bool(self._token) and hmac.compare_digest(given, expected)
