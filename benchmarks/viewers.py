"""What five viewers of the page cost a run, and how often their plots are renewed."""

import statistics
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np

from benchmarks.timing import cpu_seconds, measure_groups
from daqmill.disk.linux import usable_cores
from tools.harness.plots import Plot
from tools.harness.shifts import Up, chromium, fetch
from tools.harness.stack import wait_for

VIEWERS = 5
# The run is watched and not watched in turns of this length, so that a drift cancels.
TURN_SECONDS, TURNS = 4, 8
# A page asks for this every ten seconds. Here it is once in each turn, which is more often.
RUN_LIST = "/api/page/runs?count=15"
SPREAD_CODE = """
import awkward as ak

def spread(hits):
    return ak.zip({"a": hits.time % 4093, "b": hits.time % 4091})
"""


def _tables(directory, matrix_bins):
    (directory / "spread.py").write_text(SPREAD_CODE)
    source = {"format": "simulator", "rate": 4000, "events": "endless"}
    spectrum = {"x": "hits.energy", "bins": 16384, "range": [0, 1000]}
    matrix = {"x": "spread.a", "y": "spread.b", "bins": matrix_bins, "range": [0, 4096]}
    histograms = {"matrix": matrix} | {f"energy{number}": spectrum for number in range(3)}
    return {
        "build": {"by": "time", "timeslice": "0.5 s"},  # Few slices make the run itself cheap.
        "sources": {"detector": source},
        "factories": {"spread": {"use": "spread.py:spread", "level": "timeslice"}},
        "histograms": {name: each | {"level": "timeslice"} for name, each in histograms.items()},
    }


def _watch_in_browser(up):
    """The requests of one refresh, the bytes of their answers, and the waits for a new matrix."""
    with chromium() as browser:
        page, answers = browser.new_page(viewport={"width": 1300, "height": 1200}), {}
        page.goto(up.page)
        matrix, changes = Plot(page, "matrix"), []
        matrix.ranges()
        page.on("response", lambda each: answers.update({urlsplit(each.url).path: each}))
        for _ in range(7):
            note = matrix.note.inner_text()
            wait_for(lambda note=note: matrix.note.inner_text() != note)
            changes.append(time.monotonic())
    paths = [answers[path].url.removeprefix(up.url) for path in ("/api/page", "/api/plots")]
    return paths, sum(len(fetch(up.url, path)[1]) for path in paths), np.diff(changes[1:])


def _view(url, paths, delay):
    """Ask as a page does, without a browser, which would take the run's cores."""
    began = time.monotonic()
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:  # A browser keeps it open.
        for second in range(TURN_SECONDS):
            time.sleep(max(began + second + delay - time.monotonic(), 0))
            for path in paths + [RUN_LIST] * bool(paths and not second):
                connection.request("GET", path)
                response = connection.getresponse()
                assert response.read() and response.status == 200


def _core_share(up, paths):
    delays = (index / VIEWERS for index in range(VIEWERS))
    viewers = [threading.Thread(target=_view, args=(up.url, paths, delay)) for delay in delays]
    processes = up.services()
    before, began = cpu_seconds(processes), time.monotonic()
    for viewer in viewers:
        viewer.start()
    time.sleep(TURN_SECONDS)
    for viewer in viewers:
        viewer.join()
    return (cpu_seconds(processes) - before) / (time.monotonic() - began)


def _measure(directory, matrix_bins):
    """The sources have a fixed rate, so all further CPU time is the cost of the viewers."""
    with Up(directory, _tables(directory, matrix_bins), quiet=True) as up:
        up.start()
        wait_for(lambda: (up.control.status()["summary"] or {}).get("levels"))
        paths, size, waits = _watch_in_browser(up)
        print(
            f"a refresh has {size / 1000:.0f} kB; the matrix is renewed within {max(waits):.1f} s"
        )
        shares = {False: [], True: []}
        for turn in range(TURNS):
            watched = turn % 4 in (1, 2)
            shares[watched].append(_core_share(up, paths if watched else []))
        cost = statistics.mean(shares[True]) - statistics.mean(shares[False])
        error = sum(statistics.variance(each) / len(each) for each in shares.values()) ** 0.5
        print(f"the run takes {statistics.mean(shares[False]):.1%} of a core")
        print(
            f"{VIEWERS} viewers take {cost:.1%} +- {error:.1%} of a core, "
            f"which is {cost / usable_cores():.1%} of this host's {usable_cores()} cores"
        )


def small(directory, _scale):
    _measure(directory, 64)


def large(directory, _scale):
    _measure(directory, 4096)


if __name__ == "__main__":
    measure_groups(__doc__, small, large)
