"""The page and the report, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tools.harness.shifts import chromium, chromium_path

HOSTILE = "<img src=x onerror=\"document.title='run'\"> & </td><b>bold</b>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not chromium_path():
        pytest.skip("chromium is not on the PATH")
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser, up):
    """It must ask nobody but the controller, and raise no error."""
    opened, errors, asked = browser.new_page(), [], []
    opened.set_default_timeout(60_000)
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("request", lambda request: asked.append(request.url))
    opened.on("dialog", lambda dialog: dialog.accept())
    yield opened
    opened.close()
    assert not errors
    assert all(url.startswith((f"{up.url}/", "file:")) for url in asked)


def test_a_shifter_takes_a_run_from_the_page(page, up):
    page.goto(up.page)
    assert "token" not in page.url
    page.fill("[name=comment]", HOSTILE)
    page.fill("[name=type]", "<i>")
    page.click("#start")
    expect(page.locator(".state")).to_have_text("running")
    expect(page.locator("#heading")).to_contain_text(HOSTILE)
    expect(page.locator("#chain .badge")).to_have_text(["sending", "sending"])
    page.click("#pause")
    expect(page.locator("#banner")).to_contain_text("No data are being taken")
    page.click("#resume")
    page.click("#stop")
    expect(page.locator("#start")).to_be_enabled()

    run = up.opened(up.control.status()["run"])
    expect(page.locator("#events b")).to_have_text(f"{run.summary['events']:,}")
    expect(page.locator("#runs tr").nth(1)).to_contain_text(HOSTILE)
    assert page.locator("img, i").count() == 0

    link = page.locator("#runs a").first.get_attribute("href")
    for address in f"{up.url}/{link}", (run.folder / "report.html").as_uri():
        page.goto(address)
        assert page.inner_text(".state") == "COMPLETE"
        assert page.inner_text(".comment") == HOSTILE
        assert page.inner_text("#accepted b") == f"{run.summary['accepted']:,}"


def test_a_dead_source_is_named_and_remembered(page, up):
    page.goto(up.page)
    up.start(settings=["sources.a.rate=40000", "sources.b.rate=40000"])
    expect(page.locator("#banner .bad")).to_contain_text("Source b has been silent")
    expect(page.locator("#chain .badge")).to_have_text(["sending", "SILENT"])
    expect(page).to_have_title(re.compile("\N{WARNING SIGN}"))
    up.finish()
    expect(page.locator("#tiles .badge")).to_have_text("degraded")
    expect(page.locator("#problems")).to_contain_text("Then: Source b has been silent")


def test_the_page_asks_for_the_token_and_shows_refusals(page, up):
    page.goto(up.url)
    page.click("#start")
    expect(page.locator("#refusal")).to_contain_text("token")
    page.fill("[name=token]", up.token)
    page.click("#login button")
    page.click("summary")
    page.fill("[name=settings]", "factories.size.use=evil.py:size")
    page.click("#start")
    expect(page.locator("#refusal")).to_contain_text("factories.size.use")
    assert not up.control.status()["busy"]


def test_old_figures_do_not_pass_for_live_ones(page, up):
    page.goto(up.page)
    expect(page.locator("#start")).to_be_enabled()
    page.route("**/api/page*", lambda route: route.abort())
    expect(page.locator("#contact")).to_contain_text("What is shown below is old")
    page.unroute("**/api/page*")
    expect(page.locator("#contact")).to_be_hidden()
