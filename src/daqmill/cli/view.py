"""The command that opens the page on stored runs."""

from pathlib import Path
from typing import Annotated

import typer

from daqmill.monitor import access

# This is not the controller's port, so that stored runs can be looked at while services are up.
_ADDRESS = f"{access.LOOPBACK}:8751"


def view(
    path: Annotated[
        Path, typer.Argument(metavar="DIRECTORY", help="An output directory, or a run in one.")
    ],
    http: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Serve the page at this address.")
    ] = _ADDRESS,
) -> None:
    """Show stored runs and their plots in the browser, until Ctrl-C. No services are needed."""
    from daqmill.monitor import server, stored_page
    from daqmill.runs.reading import find_run

    routes, listener = stored_page.routes(find_run(path)), server.listen(http, controls=True)
    print(f"page: {listener.page}", flush=True)  # Behind a proxy, reading needs its token.
    server.serve_routes(listener, routes)
