"""A real `daqmill up`, and a real browser to look at its page."""

import os
import re
import shutil
import signal
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import daqmill
from tools.harness.stack import Stack, command, experiment, start, wait_for, write_config


def crates(names=("a", "b"), **keys):
    """Live sources that are built by number, with a trigger and a histogram."""
    tables = experiment("number", names, **({"events": "endless", "rate": 500} | keys))
    return tables | {"histograms": {"sizes": {"x": "size", "bins": 40, "range": [0, 40]}}}


def environment(folder, **more):
    kept = {key: value for key, value in os.environ.items() if not key.startswith("DAQMILL_")}
    return kept | {"XDG_STATE_HOME": str(folder / "state")} | more


class Up(Stack):
    """By default it listens on a free port, and keeps the token that it makes under `folder`."""

    def __init__(
        self, folder, tables, *options, quiet=False, address="127.0.0.1:0", token="", launcher=()
    ):
        self.config, self.output = write_config(folder, tables), folder / "out"
        self.environment, self._quiet, self._log = environment(folder), quiet, folder / "up.log"
        self.token, self.environment["DAQMILL_TOKEN"] = token, token
        with self._log.open("w") as log:
            arguments = "up", self.config, "--http", address, *options
            self.process = start(
                *arguments, stdout=log, stderr=log, env=self.environment, launcher=launcher
            )

    def __enter__(self):
        try:
            wait_for(lambda: "page: " in self.log or self.process.poll() is not None)
            self.page, self.url, made = re.search(
                r"page: ((\S+)/(?:#token=(\S+))?)\s", self.log
            ).groups()
            self.token = made or self.token
        except BaseException:
            self.__exit__()
            raise
        self.control = daqmill.Control(self.page)
        return self

    def command(self, *arguments):
        return command(*arguments, "--url", self.url, env=self.environment)

    def start(self, **terms):
        """On a loaded machine, a service may seem absent for a moment."""

        def started():
            try:
                return self.control.start(**terms)
            except daqmill.RunError as error:
                if "nothing was heard from" not in str(error):
                    raise
                time.sleep(0.2)

        return wait_for(started)

    def when(self, condition):
        """The first status of which `condition` holds."""
        return wait_for(lambda: (status := self.control.status()) and condition(status) and status)

    def events(self):
        return (self.control.status()["summary"] or {}).get("events", 0)

    def finish(self):
        return self.opened(self.control.wait(self.control.stop())["run"])

    def opened(self, run):
        return daqmill.open(self.output / f"run-{run:06}")

    def idle(self):
        """End any run, whatever the last test left."""
        with suppress(daqmill.RunError):
            self.control.stop()
        self.when(lambda status: not status["busy"] and not status["absent"])

    def end(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(90)


def fetch(address, path, method="GET", body=None, **headers):
    """The status and text of an answer."""
    connection = HTTPConnection(address.removeprefix("http://"), timeout=60)
    try:
        connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def fits(page):
    """Whether a page in the browser is no wider than its window."""
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def chromium_path():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path(), args=["--disable-quic"])
