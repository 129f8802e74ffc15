import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tools.harness.shifts import Up, chromium, chromium_path, crates

for tool in "prometheus/bin", "nginx/sbin":
    os.environ["PATH"] += f"{os.pathsep}{Path(__file__).parents[2]}/.tools/{tool}"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not chromium_path():
        pytest.skip("chromium is not on the PATH")
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    """A page in the browser. It must ask no other host, and raise no error."""
    opened, errors, asked = browser.new_page(), [], []
    opened.set_default_timeout(60_000)
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("request", lambda request: asked.append(request.url))
    yield opened
    opened.close()
    assert not errors
    assert all(url.startswith(("http://127.0.0.1:", "file:", "blob:")) for url in asked)


@pytest.fixture
def plain_page(page):
    """The same without the plots, whose drawing takes most of a test's time."""
    page.route("**/plots.js", lambda route: route.abort())
    return page


@pytest.fixture(scope="session")
def _one_process(tmp_path_factory):
    tables = crates(timeout="1 s", disorder=0)  # The default delays each start and stop by 1 s.
    tables["sources"]["b"]["silent_after"] = 60_000
    tables["factories"]["faulty"] = {
        "use": tables["factories"]["size"]["use"].replace(":size", ":faulty"),
        "inputs": ["keys"],
        "how": "none",
    }
    tables["outputs"]["raw"] = {"format": "prdf", "select": "all", "collections": ["fragments"]}
    with Up(tmp_path_factory.mktemp("up"), tables) as stack:
        yield stack


@pytest.fixture
def up(_one_process):
    """Services in one process, without a run. Source b dies after 60,000 events."""
    _one_process.idle()
    yield _one_process
    _one_process.idle()
