"""Run control on the page, and the report, in headless Chromium."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from daqmill.config.load import load
from daqmill.runs.ledger import Ledger
from tools.harness.plots import Plot
from tools.harness.proxy import PASSWORD, USER, nginx
from tools.harness.shifts import fetch, fits

HOSTILE = "<img src=x onerror=\"document.title='run'\"> & </td><b>bold</b> https://" + "long" * 60
PRESCALE = "[name='triggers.odd.prescale']"


def test_a_shifter_takes_a_run_from_a_phone(page, up):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(up.page)
    expect(page.locator("#start")).to_be_enabled()
    assert "token" not in page.url
    assert page.locator("#buttons").bounding_box()["height"] < 60
    page.fill("[name=comment]", HOSTILE)
    page.fill("[name=type]", "<s>")
    page.fill("[name=duration]", "2 hours")
    page.fill("[name=events]", "1e6")
    page.click("#options-title")
    expect(page.locator("[name='sources.a.timeout']")).to_have_value("1 s")
    assert page.locator("[name$='.use'], [name$='.inputs']").count() == 0
    page.fill(PRESCALE, "often")
    page.click("#start")
    expect(page.locator("#feedback")).to_contain_text("triggers.odd.prescale")
    expect(page.locator(PRESCALE)).to_have_attribute("aria-invalid", "true")
    page.fill(PRESCALE, "1e1")
    assert fits(page)
    page.click("#options-title")
    expect(page.locator("#pending")).to_contain_text("triggers.odd.prescale: 2 → 1e1")

    before = len(up.control.runs())
    page.dblclick("#start")
    expect(page.locator("#feedback")).to_contain_text("has started")
    expect(page.locator("#heading")).to_contain_text("2 h 0 min · stops at 1,000,000 events")
    expect(page.locator("#run-options")).to_contain_text(HOSTILE)
    expect(page.locator("#chain .badge")).to_have_text(["sending", "sending"])
    expect(page.locator("#pending")).to_be_hidden()
    page.click("#options-title")
    expect(page.locator(PRESCALE)).to_have_value("1e1")
    assert page.locator("[name^='sources.']").count() == 0
    page.fill(PRESCALE, "3")
    page.click("#apply")
    expect(page.locator("#run-options")).to_contain_text("changed triggers.odd.prescale=3")
    expect(page.locator(PRESCALE)).to_have_value("3")
    page.fill(PRESCALE, "4")  # This is never applied, and must not reach the next run.
    page.click("#pause")
    expect(page.locator("#banner")).to_contain_text("No data are being taken")
    page.click("#resume")
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#stop")
    expect(page.locator("#last-run")).to_contain_text("stopped by hand")
    expect(page.locator("#pending")).to_be_hidden()

    [entry] = up.control.runs()[before:]
    run = up.opened(entry["run"])
    assert run.summary["configuration"]["triggers"]["odd"]["prescale"] == 10
    expect(page.locator("#events b")).to_have_text(f"{run.summary['events']:,}")
    row = page.locator("#runs tr").nth(1)
    expect(row).to_contain_text(re.compile("stopped by hand.*prescale=1e1.*prescale=3"))
    assert HOSTILE in row.inner_text()
    assert page.locator("#runs img, s").count() == 0
    assert fits(page)

    page.goto((run.folder / "report.html").as_uri())
    assert page.inner_text(".state") == "COMPLETE"
    assert page.inner_text(".comment") == HOSTILE
    assert page.inner_text("#accepted b") == f"{run.summary['accepted']:,}"
    assert "stopped by hand" in page.inner_text(".banner")
    page.click("summary:text('run control')")
    assert fits(page)


def test_a_confirmation_that_was_left_open_stops_no_later_run(plain_page, up):
    page = plain_page
    old = up.start()
    page.goto(up.page)

    def let_someone_else_act(dialog):
        assert f"run {old}?" in dialog.message
        up.finish()
        up.start()
        dialog.accept()

    page.once("dialog", let_someone_else_act)
    page.click("#stop")
    expect(page.locator("#feedback")).to_contain_text(re.compile(f"Not done.*run {old}.*{old + 1}"))
    status = up.control.status()
    assert (status["run"], status["state"]) == (old + 1, "running")

    held = []
    page.route("**/api/page?*", lambda route: route.abort())
    page.route("**/api/stop", lambda route: held.append(route))
    expect(page.locator("#contact")).to_contain_text("What is shown below is old")
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#stop")
    expect(page.locator("#feedback")).to_contain_text(f"Stopping run {old + 1}")
    held[0].abort()
    expect(page.locator("#feedback")).to_contain_text("not known")
    page.unroute("**/api/page?*")
    expect(page.locator("#contact")).to_be_hidden()


def test_a_dead_source_is_named_with_advice_and_remembered(browser, plain_page, up):
    page = plain_page
    page.goto(up.page)
    up.start(settings=["sources.a.rate=40000", "sources.b.rate=40000"])
    expect(page.locator("#health .badge")).to_have_text(["SILENT", "sending"])
    expect(page.locator("#banner .bad p")).to_have_text([re.compile("b has been silent.*Check")])
    expect(page).to_have_title(re.compile("\N{WARNING SIGN}"))
    run = up.finish()
    expect(page.locator("#last-run")).to_contain_text(re.compile("degraded.*b: silent"))
    expect(page.locator("#runs tr").nth(1)).to_contain_text(re.compile("degraded.*b: silent"))
    expect(page.locator("#problems")).to_contain_text("Then: Source b has been silent")
    with browser.new_page(java_script_enabled=False) as report:  # Its plots take time.
        report.goto((run.folder / "report.html").as_uri())
        assert re.search(r"\d\d:\d\d:\d\d.* s after the start", report.inner_text(".outages"))
        assert report.inner_text(".problems").count("Source b") == 1


def test_a_watcher_is_told_of_the_token_and_a_wrong_one_is_refused(plain_page, up):
    page = plain_page
    page.goto(up.url)
    expect(page.locator("#login")).to_contain_text("Steering needs")
    for wrong in "wrong", f"\N{LEFT DOUBLE QUOTATION MARK}{up.token}":
        page.fill("[name=token]", wrong)
        page.click("#login button")
        expect(page.locator("#login-result")).to_have_text("Wrong token.")
    page.reload()
    expect(page.locator(".state")).to_be_visible()
    expect(page.locator("#start")).to_be_disabled()
    expect(page.locator("#contact")).to_be_hidden()
    page.fill("[name=token]", up.token)
    page.click("#login button")
    expect(page.locator("#start")).to_be_enabled()
    expect(page.locator("#login")).to_be_hidden()


def test_a_scan_is_taken_stopped_and_resumed_from_the_page(plain_page, up):
    page = plain_page
    page.goto(up.page)
    page.click("#options-title")
    page.select_option("[name=scan_key]", "triggers.odd.prescale")
    page.fill("[name=scan_values]", "1:2:1")
    page.fill("[name=duration]", "1 h")
    page.click("#start")
    page.once("dialog", lambda dialog: dialog.accept())
    expect(page.locator(".state")).to_have_text("running")
    page.click("#stop:text('Stop scan')")
    expect(page.locator("#scan")).to_contain_text("stopped early")
    page.click("#resume-scan")
    expect(page.locator(".state")).to_have_text("running")
    expect(page.locator("#scan")).to_contain_text("is at step 1 of 2")
    [*_, cut_short, again] = up.control.runs()
    assert cut_short["terms"] == again["terms"]
    up.control.request("POST", "scan/stop", {"scan": again["terms"]["scan"]})

    up.control.request("POST", "scan", {"values": ["triggers.odd.prescale=1,5"], "events": 1})
    expect(page.locator("#scan")).to_contain_text("is finished")
    for row, entry, value in zip((1, 2), up.control.runs()[-2:], "15", strict=True):
        cells = page.locator("#scan tr").nth(row).locator("td").all_inner_texts()
        assert (cells[1], cells[-2]) == (value, f"{entry['counts']['accepted']:,}")
    expect(page.locator("#last-run")).to_contain_text("limit of 1 event")


@pytest.fixture
def proxy(up, tmp_path):
    with nginx(tmp_path, up.url, "/daq/hall-b/") as url:
        yield url


def test_plots_and_all_runs_and_their_reports_are_reached_behind_a_proxy(browser, up, proxy):
    first = up.control.wait(up.start(events=1, comment="the Needle"))["run"]
    config = load(up.config)
    with closing(Ledger(config.output)) as ledger:
        for _ in range(20):
            ledger.update(ledger.begin(config).number, status="complete")
    with browser.new_context(http_credentials={"username": USER, "password": PASSWORD}) as context:
        page = context.new_page()
        page.goto(proxy.removesuffix("/"))
        expect(page.locator("#login")).to_contain_text("Watching and steering need")
        page.fill("[name=token]", up.token)
        page.click("#login button")
        counts, plot = up.opened(first).histograms["sizes"].values(), Plot(page, "sizes")
        plot.figure.scroll_into_view_if_needed()
        fullest = counts.argmax()
        plot.expect_reading(fullest + 0.5, None, f"(bin {fullest})\n{counts.max():,.0f} counts")
        expect(page.locator("#runs tr")).to_have_count(1 + 15)
        page.click("#older")
        expect(page.locator("#runs tr")).to_have_count(1 + first + 20)
        page.fill("#search", "needle complete")
        expect(page.locator("#runs td:first-child")).to_have_text([str(first)])
        link = page.get_attribute("#runs a", "href")
        with page.expect_popup() as opened:
            page.click("#runs a")
        expect(opened.value.locator("h1")).to_have_text(f"run {first}")
        page.click("#start")
        expect(page.locator("#feedback")).to_contain_text(f"Run {first + 21} has started")
    key = link.partition("?")[2]
    for path in f"/api/runs/{first + 1}/report?{key}", f"/api/status?{key}":
        assert fetch(up.url, path, Host="daq.example")[0] == 401
