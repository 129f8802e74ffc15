"""The scripts that draw the plots, and the plots of a report, which carries its own numbers."""

import json
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.metadata import distribution
from math import isqrt
from pathlib import Path
from typing import Any

from daqmill.monitor.markup import Html, join, static, tag
from daqmill.runs.plots.contents import RunContents
from daqmill.runs.plots.queries import ContentsQuery, HistogramQuery, RatesQuery

# These files in static/plots are joined into one script, so a report can carry it. Each may use
# what those before it define.
_SCRIPTS = (
    *("elements", "settings", "pictures", "measuring", "backends"),
    *("figure", "histogram", "spectrum", "matrix", "rates", "board"),
)
# A report has about this many bins of all histograms together, which is a megabyte or two.
_REPORT_BINS = 1 << 21
# It has at most this many of a spectrum, and on each axis of a matrix.
_REPORT_BINS_AN_AXIS = {1: 1 << 16, 2: 1 << 9}
# It has this many steps of time, so a run of an hour is there second by second.
_REPORT_RATE_STEPS = 3600
# The library is large, so it takes this place only when the report is bytes.
_LIBRARY_PLACE = "<!--library-->"


def library_path() -> Path:
    """The JavaScript in Plotly's wheel. Its Python is not used, and would be slow to import."""
    return Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))


@cache
def script() -> Html:
    parts = (static(f"plots/{name}.js") for name in _SCRIPTS)
    return Html('(() => {\n"use strict";\n' + "\n".join(parts) + "})();\n")


@cache
def script_hashes() -> str:
    """The hashes by which a Content-Security-Policy allows a report's two scripts, and no other."""
    scripts = library_path().read_bytes(), script().encode()
    return " ".join(f"'sha256-{b64encode(sha256(each).digest()).decode()}'" for each in scripts)


def report_policy() -> Html:
    """The element that lets a report load nothing from elsewhere."""
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; script-src "
    return tag("meta", http_equiv="Content-Security-Policy", content=policy + script_hashes())


def in_report(contents: RunContents) -> Html:
    """The plots of a report. `with_library` must complete the report that has them."""
    data = Html(json.dumps(_report_data(contents)).replace("<", "\\u003c"))
    return join(
        [
            tag("style", static("plots/plots.css")),
            tag("section", tag("noscript", "The plots need JavaScript."), id="plots"),
            tag("script", data, type="application/json", id="plot-data"),
            Html(_LIBRARY_PLACE),
            tag("script", script()),
        ]
    )


def with_library(report: bytes) -> bytes:
    before, _, after = report.partition(_LIBRARY_PLACE.encode())
    return b"".join([before, b"<script>", library_path().read_bytes(), b"</script>", after])


def _report_data(contents: RunContents) -> dict[str, Any]:
    share = max(_REPORT_BINS // max(len(contents.sections), 1), 1)
    histograms = []
    for name, section in contents.sections.items():
        axes = len(section.axes)
        most = min(_REPORT_BINS_AN_AXIS[axes], share if axes == 1 else isqrt(share))
        query = HistogramQuery(name=name, axes=((None, most),) * axes)
        histograms.append([name, contents.answer(query)])
    queries = (
        RatesQuery(of="events", most=_REPORT_RATE_STEPS),
        RatesQuery(of="sources", most=_REPORT_RATE_STEPS),
    )
    return {
        "run": contents.summary["run"],
        "contents": contents.answer(ContentsQuery()),
        "histograms": histograms,
        "rates": {query.of: contents.answer(query) for query in queries if contents.rates},
    }
