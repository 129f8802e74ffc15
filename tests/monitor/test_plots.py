"""The plots in headless Chromium. What is read off them must equal what histograms.root has."""

import io
import json
import re
import subprocess
import tomllib
from contextlib import contextmanager
from urllib.parse import parse_qs, quote, urlsplit

import numpy as np
import pytest
import uproot
from PIL import Image
from playwright.sync_api import expect

import daqmill
from daqmill.config.components import Gate
from tools.harness.plots import DEAD_STRIP, DIP_SECONDS, LINES, Plot, night
from tools.harness.shifts import environment, fetch
from tools.harness.stack import COMMAND, wait_for


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """`daqmill view` on two runs. The second has eight hours of seven sources."""
    folder = tmp_path_factory.mktemp("night")
    runs = [daqmill.run(night(folder, hours, sources=7)) for hours in (0.2, 8)]
    command = [COMMAND, "view", folder / "out", "--http", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(folder)) as process:
        try:
            files = [uproot.open(run.folder / "histograms.root") for run in runs]
            yield process.stdout.readline().split()[1].decode(), runs[1], *files
        finally:
            process.terminate()


@contextmanager
def opened(browser, address, height=1500):
    """A page that must raise no error, and whose queries are noted in `asked`."""
    page = browser.new_page(viewport={"width": 1300, "height": height}, timezone_id="Europe/Berlin")
    errors, page.asked = [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda r: page.asked.extend(parse_qs(urlsplit(r.url).query).get("ask", ())))
    page.goto(address)
    yield page
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def page(browser, stored):
    with opened(browser, stored[0]) as page:
        yield page


def zoom_to_true_bins(plot, centre):
    plot.zoom((centre - 500, None), (centre + 500, None))
    plot.zoom((centre - 40, None), (centre + 40, None))
    expect(plot.note).not_to_contain_text("merged")


def test_a_spectrum_gives_its_true_bins_and_a_peak_also_after_a_reload(page, stored):
    counts, earlier = (file["energy"].values() for file in (stored[3], stored[2]))
    plot, (line, other) = Plot(page, "energy"), LINES
    expect(plot.note).to_contain_text(f"{stored[3]['energy'].values(flow=True).sum():,.0f} entries")
    first, last = map(int, re.search(r"bins (\d+) to (\d+)", plot.read(5000)).groups())
    plot.expect_reading(5000, None, f"\n{counts[first : last + 1].sum():,.0f} counts")
    zoom_to_true_bins(plot, line)
    for at in line, line + 2, other:
        plot.expect_reading(at + 0.5, None, f"(bin {at})\n{counts[at]:,.0f} counts")
    assert counts[line] > 3 * counts[line + 2] < counts[other]

    plot.choose("mark")
    plot.drag((line - 9.5, None), (line + 1.5, None))
    plot.figure.get_by_label("log").check()
    page.get_by_label("Overlay").select_option("1")
    expect(plot.figure.locator(".overlaid")).to_contain_text("run 1")
    shown = plot.ranges()[0]
    page.reload()
    centres, weights = np.arange(line - 10, line + 2) + 0.5, counts[line - 10 : line + 2]
    mean = np.average(centres, weights=weights)
    sigma = np.sqrt(np.average((centres - mean) ** 2, weights=weights))
    expect(plot.figure.locator(".peak")).to_contain_text(f": {weights.sum():,.0f} counts")
    found = re.findall(r"\xa0([\d.]+)", plot.figure.locator(".peak").text_content())
    assert [*map(float, found)] == pytest.approx([mean, sigma, 2.35482 * sigma], abs=1e-3)
    assert (plot.ranges()[0], plot.canvas.evaluate("c => c.layout.yaxis.type")) == (shown, "log")
    plot.expect_reading(line + 0.5, None, f"run 1: {earlier[line]:,.0f}")
    page.get_by_label("Overlay").select_option("")


def test_a_matrix_shows_one_dead_strip_and_no_seam_and_gives_projections_and_gates(page, stored):
    counts, plot = stored[3]["strips"].values(), Plot(page, "strips")
    for width in 1024, 1300:
        page.set_viewport_size({"width": width, "height": 1500})
        plot.expect_reading(DEAD_STRIP + 0.5, 9000, f"(bin {DEAD_STRIP})")
        (left, top), (right, bottom) = plot.place(0.5, 16000), plot.place(255.5, 400)
        clip = {"x": left, "y": top, "width": right - left, "height": bottom - top}
        page.mouse.move(0, 0)
        white = np.array(Image.open(io.BytesIO(page.screenshot(clip=clip))))[..., :3].min(2) > 200
        blank = np.flatnonzero(white.all(axis=0)) / white.shape[1] * 255
        assert 0 < len(blank) < 4
        assert blank == pytest.approx(DEAD_STRIP, abs=2)
        assert not white.all(axis=1).any()
    plot.expect_reading(40.5, 1400, f"(bin 2)\n{counts[40, 2]:,.0f} counts")

    plot.choose("band1")
    plot.drag((100, 1400), (100, 2400))
    projection = Plot(page, "strips onto x")
    for strip in 40, DEAD_STRIP:
        expected = f"(bin {strip})\n{counts[strip, 2:5].sum():,.0f} counts"
        projection.expect_reading(strip + 0.5, None, expected)

    plot.choose("polygon")
    corners = [(20, 2000), (200, 3000), (100, 12000)]
    for corner in corners:
        page.mouse.click(*plot.place(*corner))
    gate = Gate(**tomllib.loads(plot.figure.locator("pre").inner_text())["gates"]["strips_gate"])
    assert (gate.x, gate.y) == ("hits.strip", "hits.energy")
    assert np.array(gate.polygon) == pytest.approx(np.array(corners), rel=0.06)


def test_a_dip_three_minutes_before_the_end_of_eight_hours_is_wide_and_has_its_clock_time(page):
    plot, (begin, end) = Plot(page, "source rates"), DIP_SECONDS
    expect(plot.note).to_contain_text("means over")
    plot.figure.get_by_label("The time that is shown").select_option("300")
    # The run begins at 22:00 UTC in January, which is 23:00 in Berlin.
    last = 8 * 3600
    plot.expect_reading(last - begin - 0.5, 0, "06:56:29 to 06:56:30\ns0: 10 Hz")
    plot.expect_reading(last - begin + 0.5, 0, "06:56:30 to 06:56:31\ns0: 0 Hz")
    plot.expect_reading(last - begin + 0.5, 1, "s1: 1 Hz")
    plot.expect_reading(last - end + 0.5, 0, "s0: 10 Hz")
    assert plot.place(last - end, 0)[0] - plot.place(last - begin, 0)[0] > 20


def test_only_what_is_chosen_and_unfolded_is_asked_for(page):
    page.get_by_title("Choose the plots").click()
    page.locator(".choices").get_by_label("strips").uncheck()
    Plot(page, "energy").figure.locator(".fold").click()
    page.asked.clear()
    page.wait_for_event("request"), page.wait_for_event("request")
    queries = json.loads(page.asked[-1])["queries"]
    assert {query["kind"] for query in queries} == {"contents", "rates"}
    answers = page.request.get(f"{page.url.split('?')[0]}api/plots?ask={quote(page.asked[-1])}")
    assert not any("data" in answer for answer in answers.json()["answers"])


def test_a_report_has_the_true_bins_and_all_plots_and_follows_the_colour_scheme(browser, stored):
    counts, line = stored[3]["energy"].values(), LINES[0]
    with opened(browser, (stored[1].folder / "report.html").as_uri(), height=100) as page:
        expect(page.locator("#plots .nsewdrag")).to_have_count(3)  # All are off the screen.
        page.set_viewport_size({"width": 1300, "height": 1500})
        plot = Plot(page, "energy")
        zoom_to_true_bins(plot, line)
        plot.expect_reading(line + 0.5, None, f"(bin {line})\n{counts[line]:,.0f} counts")
        expected = f"\n{stored[3]['strips'].values()[40, 2]:,.0f} counts"
        Plot(page, "strips").expect_reading(40.5, 1400, expected)
        assert not page.asked
        page.emulate_media(color_scheme="dark")
        ink = page.evaluate("getComputedStyle(document.body).color")
        expect(plot.canvas.locator(".xtick text").first).to_have_css("fill", ink)


@pytest.mark.parametrize(
    ("ask", "status", "cause"),
    [
        ({"queries": [{"kind": "histogram", "name": "enrgy", "axes": [[None, 9]]}]}, 200, "energy"),
        ({"queries": [{"kind": "histogram", "name": "strips", "axes": [[None, 9]]}]}, 200, "axes"),
        (
            {"queries": [{"kind": "histogram", "name": "a", "axes": [[None, 9999]] * 2}]},
            400,
            "bins",
        ),
        ({"run": 9}, 200, "run-000009"),
        ({"run": "../x"}, 400, "ask.run"),
    ],
)
def test_a_wrong_query_is_told_its_fault(stored, ask, status, cause):
    address, token = stored[0].split("/#token=")
    behind_a_proxy = {"Host": "daq.example", "X_Daqmill_Token": token}
    found = fetch(address, f"/api/plots?ask={quote(json.dumps(ask))}", **behind_a_proxy)
    assert found[0] == status
    assert cause in found[1]


def test_live_plots_keep_their_zoom_fall_to_zero_and_say_when_they_are_old(browser, up):
    up.start()
    with opened(browser, up.page) as page:
        plot, rates = Plot(page, "sizes"), Plot(page, "source rates")
        plot.zoom((2, None), (38, None))
        expect(plot.note).to_contain_text("in this range")
        shown, note = plot.ranges()[0], plot.note.inner_text()
        expect(plot.note).not_to_have_text(note)
        assert plot.ranges()[0] == shown
        plot.figure.get_by_text("unzoom").click()

        up.control.pause()
        page.route("**/api/plots*", lambda route: route.abort())
        expect(plot.figure.locator(".old")).to_contain_text("old picture")
        page.unroute("**/api/plots*")
        expect(plot.figure.locator(".old")).to_be_hidden()
        drawn = wait_for(
            lambda: (y := rates.canvas.evaluate("c => c.data[0]?.y")) and not y[-1] and y
        )
        assert max(drawn) > 250

        total = up.finish().histograms["sizes"].sum(flow=True)
        expect(plot.note).to_contain_text(f"{total:,.0f} entries")
        page.get_by_text("Reset display").click()
        expect(plot.note).to_have_text("0 entries")
        expect(page.locator("#plots .since")).to_contain_text("files keep everything")
        page.get_by_text("Show whole run").click()
        expect(plot.note).to_contain_text(f"{total:,.0f} entries")
