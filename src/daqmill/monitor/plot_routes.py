"""The routes of the page's plots."""

from fastapi import APIRouter, Response

from daqmill.engine.loop import Engine
from daqmill.monitor.markup import static


def of_services(engine: Engine) -> APIRouter:
    router = APIRouter()
    router.add_api_route("/plots.js", lambda: Response("", media_type="text/javascript"))
    style = static("plots/plots.css")
    router.add_api_route("/plots.css", lambda: Response(style, media_type="text/css"))
    return router
