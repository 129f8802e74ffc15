"""The time to start, the latency of a live run, and the cost of many sources and long inputs."""

import os
import shutil
import socket
import statistics
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from benchmarks import runs
from benchmarks.inputs import Crates
from benchmarks.timing import Stopwatch, measure_groups
from daqmill.launch.broker import LocalBroker, free_ports
from tools.harness.shifts import Up, crates
from tools.harness.stack import command, wait_for, write_config

EXAMPLE = Path(__file__).parents[1] / "examples/basic/experiment.toml"
# The rate is far below what the machine can do, so that no queue adds to the latency.
TRIGGERS_PER_SECOND = 1000
# This gives hundreds of commits, which a 99th percentile needs.
LIVE_SECONDS = 15


def seconds(call, repeats=5):
    def once():
        with Stopwatch() as watch:
            assert call().returncode == 0
        return watch.wall

    return statistics.median(once() for _ in range(repeats))


def start(directory, _scale):
    def run(**options):
        return command("run", EXAMPLE, "--set", f"output={directory}/out", **options)

    cold = os.environ | {"NUMBA_CACHE_DIR": str(directory / "no kernels yet")}
    print(f"the first run, which compiles: {seconds(lambda: run(env=cold), 1):.1f} s")
    print(f"a small run: {seconds(run):.2f} s")
    print(f"--help: {seconds(lambda: command('--help')):.2f} s")
    with Up(directory / "up", crates(), quiet=True) as up:
        up.start()
        print(f"status: {seconds(lambda: up.command('status')):.2f} s")


def send(ports, count, sent):
    """Send `count` triggers to every port, and note in `sent` when each went out."""

    def connected(port):
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))

    with ExitStack() as stack:
        links = [stack.enter_context(wait_for(lambda p=port: connected(p))) for port in ports]
        began = time.monotonic()
        for number in range(count):
            time.sleep(max(began + number / TRIGGERS_PER_SECOND - time.monotonic(), 0))
            sent.append(time.monotonic())
            for link in links:
                link.sendall(np.array([number, number % 4096], "<u4"))


def latency(directory, scale):
    """Measure the time from the sending of a trigger until it is first seen to be committed."""
    triggers = int(TRIGGERS_PER_SECOND * max(LIVE_SECONDS * scale, 1))
    with LocalBroker() as local:
        for name, broker in {"one process": None, "services": local.url}.items():
            ports, sent, delays = free_ports(4), [], []
            source = {"format": "records", "listen": True, "reconnect": False, "disorder": 0}
            source["fields"] = {"number": "<u4", "energy": "<u4"}
            tables = {
                "build": {"by": "number"},
                "sources": {f"s{p}": source | {"url": f"tcp://127.0.0.1:{p}"} for p in ports},
                "outputs": {"events": {"format": "parquet"}},
            }
            with runs.started(write_config(directory / name, tables), broker) as stack:
                sender = threading.Thread(target=send, args=(ports, triggers, sent))
                sender.start()
                while sender.is_alive():
                    time.sleep(0.01)
                    count, now = stack.events(), time.monotonic()
                    delays += [now - at for at in sent[len(delays) : count]]
                assert stack.process.wait() == 0 and stack.events() == len(sent)
            median, slow = np.percentile(delays, [50, 99])
            print(f"{name}: committed after {median:.3f} s; 99% within {slow:.3f} s")


def cost(inputs, every=1):
    """Return the seconds for a gigabyte of input, as the median of three runs in one process."""
    inputs.write()
    rate = statistics.median(runs.build_rate(inputs, None, every) for _ in range(3))
    size = sum(path.stat().st_size for path in inputs.files)
    shutil.rmtree(inputs.directory)
    inputs.directory.mkdir()
    return inputs.events / rate / size * 1e9


def growth(directory, scale):
    for payload in 64, 1024:
        rows = int(scale * 4e9 / (payload + 28))
        few, many = (cost(Crates(directory, rows // n, payload, n)) for n in (4, 64))
        print(f"{payload} B: 4 sources take {few:.2f} s a GB, and 64 {many / few:.2f}x that")
    events = int(scale * 110_000)
    short, long = (cost(Crates(directory, times * events, 1024)) for times in (1, 10))
    print(
        f"1 kB: a short input takes {short:.2f} s a GB, and ten times as much {long / short:.2f}x"
    )


if __name__ == "__main__":
    measure_groups(__doc__, start, latency, growth)
