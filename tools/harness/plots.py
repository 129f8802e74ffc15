"""A night's made-up data, and a plot in a browser as someone with a mouse uses it."""

import numpy as np
from playwright.sync_api import expect

from tools.harness.stack import wait_for

# Two lines lie four bins apart, one strip is dead, and the first source is silent for 30 s.
LINES, DEAD_STRIP = (1332, 1336), 77
DIP_SECONDS = (210, 180)  # before the end


def night(folder, hours, sources):
    """The configuration of a run on files. Its first source has 10 hits a second, the others 1."""
    random, seconds = np.random.default_rng(1), round(3600 * hours)
    fields = {"time": "<u8", "energy": "<u2", "strip": "<u2"}
    source = {
        "format": "records",
        "tick": "1 ms",
        "origin": "2027-01-01T22:00:00Z",
        "fields": fields,
    }
    tables = {}
    for index in range(sources):
        times = np.arange(index, 1000 * seconds, 1000 if index else 100)
        if not index:
            times = times[
                ~np.isin(seconds - times // 1000, range(DIP_SECONDS[0], DIP_SECONDS[1], -1))
            ]
        hits = np.zeros(len(times), list(fields.items()))
        peaks = random.choice(LINES, len(hits)) + random.normal(0.5, 0.7, len(hits))
        flat = random.integers(0, 17_000, len(hits))
        hits["time"], hits["energy"] = times, np.where(random.random(len(hits)) < 0.1, peaks, flat)
        hits["strip"] = random.choice(np.delete(np.arange(256), DEAD_STRIP), len(hits))
        hits.tofile(path := folder / f"s{index}-{seconds}.bin")
        tables[f"s{index}"] = source | {"url": str(path)}
    energy = {"x": "hits.energy", "bins": 16384, "range": [0, 16384]}
    strips = {"x": "hits.strip", "y": "hits.energy", "bins": [256, 32]}
    strips["range"] = [[0, 256], [0, 16384]]
    return {
        "output": folder / "out",
        "build": {"by": "time", "timeslice": "10 s"},
        "sources": tables,
        "histograms": {
            name: table | {"level": "timeslice"}
            for name, table in {"energy": energy, "strips": strips}.items()
        },
    }


class Plot:
    """One figure of a page. Places are given as values, and a y of None is half way up."""

    def __init__(self, page, title):
        self.page, self.figure = page, page.locator(f'[data-plot="{title}"]')
        self.canvas, self.note = (
            self.figure.locator(".canvas"),
            self.figure.locator("figcaption .note"),
        )

    def ranges(self):
        self.canvas.locator(".nsewdrag").wait_for()
        return self.canvas.evaluate("c => [c.layout.xaxis.range, c.layout.yaxis.range]")

    def place(self, x, y):
        """Where the library has drawn these values."""
        (left, right), (bottom, top) = self.ranges()
        box = self.canvas.locator(".nsewdrag").bounding_box()
        up = 0.5 if y is None else (y - bottom) / (top - bottom)
        return (
            box["x"] + box["width"] * (x - left) / (right - left),
            box["y"] + box["height"] * (1 - up),
        )

    def read(self, x, y=None):
        self.page.mouse.move(*self.place(x, y))
        return self.figure.locator(".tip").text_content()

    def expect_reading(self, x, y, text):
        try:
            wait_for(lambda: text in self.read(x, y))
        except (AssertionError, TimeoutError):
            raise AssertionError(f"{text!r} is not in {self.read(x, y)!r}") from None

    def choose(self, tool):
        self.figure.get_by_label("What dragging does").select_option(tool)

    def drag(self, start, end):
        start, end = self.place(*start), self.place(*end)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=2)
        self.page.mouse.up()

    def zoom(self, start, end):
        before = self.ranges()[0]
        self.drag(start, end)
        wait_for(lambda: self.ranges()[0] != before)
        expect(self.figure.get_by_text("unzoom")).to_be_visible()
