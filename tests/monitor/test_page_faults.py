"""The page while things go wrong, and on an address that is not loopback."""

import json
import re
import socket
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from daqmill.config.load import load
from daqmill.runs.ledger import Ledger
from tools.harness.namespace import ADDRESS, network_namespace
from tools.harness.shifts import Up, crates
from tools.harness.stack import USER_CODE, command, experiment, wait_for

TESTS = Path(__file__).parents[1]
RATE = 500


@pytest.fixture
def address():
    """An address on this host at which nothing listens."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{taken.getsockname()[1]}"


def test_the_page_tells_the_truth_through_a_bad_night(plain_page, tmp_path, address):
    page = plain_page
    tables = crates(rate=RATE)
    tables["sources"]["b"]["missing"] = 0.01
    tables["sources"]["board"] = {"format": "lmd", "url": f"tcp://{address}", "timeout": "200 ms"}
    tables["triggers"]["odd"]["inputs"] = ["a"]
    tables["modules"] = {"hv": {"use": f"{TESTS}/modules/devices.py:Supply"}}
    logbook = {"use": f"{TESTS}/hooks/user_hooks.py:Logbook", "path": "logbook"}
    tables["hooks"] = {"logbook": logbook}
    on_files = load(experiment("number") | {"partition": tables["partition"]})
    with closing(Ledger(tmp_path / "out")) as ledger:
        ledger.begin(on_files)  # This is all that is left of a `daqmill run` that died at once.
    (tmp_path / "trouble").write_text("raise")
    with Up(tmp_path, tables) as up:
        page.goto(up.page)
        expect(page.locator("#banner")).to_contain_text("Run 1 is unfinished")
        expect(page.locator("#runs .badge")).to_have_text("unfinished")
        assert "run 1 is degraded" in command("finish", up.config).stdout
        expect(page.locator("#banner")).not_to_contain_text("unfinished")
        page.click("#options-title")
        expect(page.locator("[name=without][value=a]")).to_be_disabled()
        expect(page.locator("#without")).to_contain_text("a (trigger odd needs it)")
        expect(page.locator("[name='modules.hv.volts']")).to_have_value("10")
        assert page.locator("[name='modules.hv.file']").count() == 0
        page.click("#start")
        expect(page.locator("#banner")).to_contain_text(
            re.compile(f"not connected.*{address}.*refused")
        )
        assert "beam" not in page.inner_text("#banner")
        page.select_option("#commands", "hv ramp")
        page.fill("#arguments [name=volts]", "80")
        page.fill("#arguments [name=why]", "<b>late</b>")
        page.click("#call-button")
        expect(page.locator("#result")).to_contain_text("<b>late</b>")
        expect(page.locator("#modules")).to_contain_text("volts = 80")
        up.finish()
        expect(page.locator("#problems")).to_contain_text(re.compile(f"Then: [^.]*{address}"))

        expect(page.locator("#options-title")).to_contain_text("sources")
        page.click("#options-title")
        page.check("[name=without][value=board]")
        page.click("#start")
        expect(page.locator("#run-options")).to_contain_text("without board")
        expect(page.locator("#banner")).to_contain_text(re.compile(r"b is missing from \d+ of.*%"))
        expect(page.locator("#banner")).to_contain_text("the logbook is down")
        text = up.command("status").stdout
        assert "the logbook is down" in text and "broken = unknown" in text and "None" not in text

        stored = up.output / "run-000003/problems.json"
        wait_for(lambda: stored.exists() and "missing" in stored.read_text() and up.events() > 3000)
        controller = up.services("controller")[0]
        controller.kill()
        psutil.wait_procs([controller])
        seen = []
        up.when(lambda status: seen.append(status) or not status["just_started"])
        up.when(lambda status: RATE / 2 < status["rates"]["events"] < 2 * RATE)
        problems = [problem for status in seen for problem in status["problems"]]
        assert not [each for each in problems if each["key"].startswith("absent")]
        assert not [each for each in seen if each["sources"]["a"]["health"] == "down"]
        expect(page.locator("#problems")).to_contain_text("The controller was restarted")
        wait_for(lambda: "restarted" in stored.read_text())
        keys = [each["key"] for each in json.loads(stored.read_text())["problems"]]
        assert keys.count("incomplete events of source b") == keys.count("restart") == 1
        events = up.events()

    # Leaving the block above has killed every process.
    assert "unfinished" in command("runs", up.config).stdout
    tables["triggers"]["odd"]["prescale"] = 7
    with Up(tmp_path, tables) as up:
        page.goto(up.page)
        expect(page.locator("#runs tr").nth(1)).to_contain_text("cut short by a crash")
        expect(page.locator("#problems")).to_contain_text("The controller was restarted")
        summary = up.opened(3).summary
    assert summary["configuration"]["triggers"]["odd"]["prescale"] == 2
    assert "logbook" in summary["configuration"]["hooks"]
    assert summary["events"] >= events and summary["status"] == "degraded"


def test_the_report_opens_beyond_loopback(browser, tmp_path):
    with network_namespace(tmp_path) as namespace:
        if namespace.refusal:
            pytest.skip(namespace.refusal)
        tables = crates(("a",))
        tables["factories"]["faulty"] = {"use": f"{USER_CODE}:faulty", "inputs": ["keys"]}
        tables["factories"]["faulty"]["how"] = "raise"
        where = {
            "address": f"{ADDRESS}:8750",
            "token": "not-a-real+token",
            "launcher": namespace.enter,
        }
        with (
            Up(tmp_path, tables, **where) as up,
            browser.browser_type.launch(executable_path=namespace.chromium) as inside,
        ):
            page = inside.new_page()
            page.goto(f"{up.url}/#token=wrong")
            expect(page.locator("#login-result")).to_have_text("Wrong token.")
            expect(page.locator("#contact")).to_be_hidden()
            page.goto(f"{up.url}/#token={up.token}")
            page.click("#start")
            expect(page.locator("#runs")).to_contain_text(re.compile("failed.*ValueError: no good"))
            with page.expect_popup() as opened:
                page.click("#runs a")
            advice = opened.value.locator(".banner.plain")
            expect(advice).to_contain_text(re.compile(r"run-000001/\.state.*--resume.*--run 1"))
        assert list((up.output / "run-000001/.state").iterdir())
