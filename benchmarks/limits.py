"""Start-up, live latency, and the cost of many sources and long inputs: -m benchmarks.limits"""

import os
import shutil
import socket
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from benchmarks import runs
from benchmarks.inputs import Crates
from benchmarks.timing import Stopwatch, arguments
from daqmill.launch.broker import LocalBroker, free_ports
from tools.harness.shifts import Up, crates
from tools.harness.stack import command, wait_for, write_config

EXAMPLE = Path(__file__).parents[1] / "examples/basic/experiment.toml"
RATE, LIVE_SECONDS = 1000, 15


def seconds(call, repeats=5):
    def once():
        with Stopwatch() as watch:
            assert call().returncode == 0
        return watch.wall

    return statistics.median(once() for _ in range(repeats))


def start(folder, _scale):
    def run(**options):
        return command("run", EXAMPLE, "--set", f"output={folder}/out", **options)

    cold = os.environ | {"NUMBA_CACHE_DIR": str(folder / "no kernels yet")}
    print(f"the first run, which compiles: {seconds(lambda: run(env=cold), 1):.1f} s")
    print(f"a small run: {seconds(run):.2f} s")
    print(f"--help: {seconds(lambda: command('--help')):.2f} s")
    with Up(folder / "up", crates(), quiet=True) as up:
        up.start()
        print(f"status: {seconds(lambda: up.command('status')):.2f} s")


def send(ports, sent):
    """Notes in `sent` when each trigger went out."""

    def connected(port):
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))

    with ExitStack() as stack:
        links = [stack.enter_context(wait_for(lambda p=port: connected(p))) for port in ports]
        began = time.monotonic()
        for number in range(RATE * LIVE_SECONDS):
            time.sleep(max(began + number / RATE - time.monotonic(), 0))
            sent.append(time.monotonic())
            for link in links:
                link.sendall(np.array([number, number % 4096], "<u4"))


def latency(folder, _scale):
    """From the moment that a trigger is sent to the first look that finds it committed."""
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
            with runs.started(write_config(folder / name, tables), broker) as stack:
                sender = threading.Thread(target=send, args=(ports, sent))
                sender.start()
                while sender.is_alive():
                    time.sleep(0.01)
                    count, now = stack.events(), time.monotonic()
                    delays += [now - at for at in sent[len(delays) : count]]
                assert stack.process.wait() == 0 and stack.events() == len(sent)
            median, slow = np.percentile(delays, [50, 99])
            print(f"{name}: committed after {median:.3f} s; 99% within {slow:.3f} s")


def cost(inputs, every=1):
    """Seconds for a gigabyte of input, as the median of three runs in one process."""
    inputs.write()
    rate = statistics.median(runs.build_rate(inputs, None, every) for _ in range(3))
    size = sum(path.stat().st_size for path in inputs.files)
    shutil.rmtree(inputs.folder)
    inputs.folder.mkdir()
    return inputs.events / rate / size * 1e9


def growth(folder, scale):
    for payload in 64, 1024:
        rows = int(scale * 4e9 / (payload + 28))
        few, many = (cost(Crates(folder, rows // n, payload, n)) for n in (4, 64))
        print(f"{payload} B: 4 sources take {few:.2f} s a GB, and 64 {many / few:.2f}x that")
    events = int(scale * 110_000)
    short, long = (cost(Crates(folder, times * events, 1024)) for times in (1, 10))
    print(
        f"1 kB: a short input takes {short:.2f} s a GB, and ten times as much {long / short:.2f}x"
    )


def main():
    parts = {part.__name__: part for part in (start, latency, growth)}
    options = arguments(__doc__, parts).parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            parts[name](Path(folder), options.scale)


if __name__ == "__main__":
    main()
