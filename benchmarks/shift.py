"""The delays of the page and of a start with devices."""

import socket
import statistics
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np
import psutil

from benchmarks.timing import cpu_seconds, measure_groups
from daqmill.launch.broker import LocalBroker, free_ports
from tools.harness.shifts import Up, chromium
from tools.harness.stack import wait_for

# This is shorter than the default, only so that the benchmark waits less.
SOURCE_TIMEOUT_SECONDS = 2
# In the browser, this gives the number of entries that the first histogram shows.
ENTRIES_SCRIPT = (
    "parseInt(document.querySelector('[data-plot=marks] .note')?.innerText.replaceAll(',', ''))"
)

DEVICE_CODE = """
import time
import numpy as np
from daqmill.modules import Host

class Device:
    def configure(self, run): pass
    def start(self, run): pass
    def stop(self, run): pass

def trigger_unit(host: Host):
    host.publish(began=time.monotonic())
    while True:
        yield {"time": np.full(10, time.monotonic_ns())}
        host.sleep("5 ms")
"""


class FrontEnd(threading.Thread):
    """A sender of a hit every 5 ms. Raising `marks` sends one that reaches the histogram."""

    def __init__(self, port, zero):
        super().__init__(daemon=True)
        self._port, self._zero = port, zero
        self.marks, self.alive, self.last_sent = 0, True, 0.0

    def run(self):
        def connected():
            with suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", self._port))

        marked, self.socket = 0, wait_for(connected)
        while self.alive:
            self.last_sent, mark = time.monotonic(), marked < self.marks
            self.socket.sendall(np.array([1e9 * (self.last_sent - self._zero), mark], "<u8"))
            marked += mark
            time.sleep(0.005)


def live(directory, _scale):
    ports, zero = dict(zip("ab", free_ports(2), strict=True)), time.monotonic()
    source = {
        "format": "records",
        "listen": True,
        "tick": "1 ns",
        "timeout": f"{SOURCE_TIMEOUT_SECONDS} s",
    }
    source["fields"] = {"time": "<u8", "channel": "<u8"}
    tables = {
        "build": {"by": "time"},
        "sources": {n: source | {"url": f"tcp://127.0.0.1:{port}"} for n, port in ports.items()},
        "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
        "factories": {"marked": {"use": "marked.py:marked"}},
        "histograms": {"marks": {"x": "marked.channel", "range": [0, 2]}},
        "outputs": {"events": {"format": "parquet"}},
    }
    (directory / "marked.py").write_text("def marked(hits): return hits[hits.channel == 1]")
    with ExitStack() as stack:
        broker = stack.enter_context(LocalBroker())
        up = stack.enter_context(Up(directory, tables, "--broker", broker.url, quiet=True))
        ours = [up.process, *up.services()]
        rabbit = [p for p in psutil.Process().children(recursive=True) if "beam" in p.name()]
        time.sleep(1)
        before = cpu_seconds(ours), cpu_seconds(rabbit)
        time.sleep(3)
        shares = (cpu_seconds(ours) - before[0]) / 3, (cpu_seconds(rabbit) - before[1]) / 3
        print(
            f"idle: {len(ours)} processes take {shares[0]:.1%} of a core, RabbitMQ {shares[1]:.1%}"
        )

        page = stack.enter_context(chromium()).new_page(viewport={"width": 1300, "height": 1200})
        page.goto(up.page)
        up.start()
        front_ends = [FrontEnd(port, zero) for port in ports.values()]
        for front_end in front_ends:
            front_end.start()
        wait_for(lambda: up.events() > 200)
        delays = []
        for count in range(1, 6):
            time.sleep(count / 5)  # A hit may come at any moment between two refreshes.
            front_ends[0].marks, began = count, time.monotonic()
            page.wait_for_function(f"() => {ENTRIES_SCRIPT} >= {count}", polling=20)
            delays.append(time.monotonic() - began)
        median, worst = statistics.median(delays), max(delays)
        print(f"a hit is in the page's histogram after {median:.2f} s, at worst {worst:.2f} s")

        front_ends[1].alive, seen = False, {}
        looks = {
            "in status": lambda: (
                up.control.status()["sources"]["b"]["health"] in ("quiet", "silent")
            ),
            "on the page": lambda: "Source b " in page.inner_text("#banner"),
        }

        def named():
            for where in [where for where, look in looks.items() if where not in seen and look()]:
                seen[where] = time.monotonic() - front_ends[1].last_sent - SOURCE_TIMEOUT_SECONDS
            return len(seen) == len(looks)

        wait_for(named)
        front_ends[0].alive = False
        for where, seconds in seen.items():
            print(f"a dead source is named {where} {seconds:.2f} s after its timeout")


def devices(directory, _scale):
    """Start a chain of ten devices, of which the last is the source. Each has its own process."""
    (directory / "devices.py").write_text(DEVICE_CODE)
    names = [f"device{number}" for number in range(9)]
    modules = {
        name: {"use": "devices.py:Device", "starts_after": names[:index][-1:]}
        for index, name in enumerate(names)
    }
    unit = {"format": "module", "use": "devices.py:trigger_unit", "starts_after": names[-1]}
    unit["disorder"] = "10 ms"  # By default, a live source's rows wait a second for late ones.
    tables = {
        "build": {"by": "time"},
        "modules": modules,
        "sources": {"unit": unit | {"fields": {"time": "u8"}, "tick": "1 ns"}},
        "outputs": {"slices": {"format": "arrow", "level": "timeslice"}},
    }
    with LocalBroker() as broker:
        for title, options in ("no broker", ()), ("RabbitMQ", ("--broker", broker.url)):
            with Up(directory, tables, *options, quiet=True) as up:
                delays = np.array([_start_delays(up) for _ in range(4)])
            for what, seconds in zip(("sent", "committed"), delays.T, strict=True):
                print(
                    f"{title}: data are {what} {np.median(seconds):.2f} s after `start`, "
                    f"at worst {max(seconds):.2f} s"
                )


def _start_delays(up):
    """The seconds until the last device sends, and until the status shows committed rows."""
    began = time.monotonic()
    run = up.start()

    def has_rows(status):
        summary = status["summary"]
        return summary and summary["run"] == run and summary["sources"]["unit"]["built"]

    up.when(has_rows)
    committed = time.monotonic() - began
    up.control.wait(up.control.stop())
    return up.control.status()["modules"]["unit"]["values"]["began"] - began, committed


if __name__ == "__main__":
    measure_groups(__doc__, live, devices)
