"""The time to recover from a fault, the time to stop, and the memory that a longer run needs."""

import json
import math
import shutil
import signal
import statistics
import time
from contextlib import closing

from benchmarks import runs
from benchmarks.inputs import Crates, write_hits
from benchmarks.timing import measure_groups
from daqmill.launch.broker import LocalBroker
from daqmill.runs.ledger import Ledger
from tools.harness.stack import USER_CODE, Stack, experiment, wait_for, write_config

# A slice that had already passed the killed service is committed within this time. Its commit must
# not be taken for the recovery.
SETTLE_SECONDS = 0.4


def resumed_after(stack):
    began = time.monotonic()
    time.sleep(SETTLE_SECONDS)
    stack.wait_for_commits()
    seconds = time.monotonic() - began
    time.sleep(1.5)
    return seconds


def recovery(directory, scale):
    """Kill each service of a live run three times, or once at a scale of a third or less."""
    config = write_config(directory, experiment("time", events="endless", rate=20_000))
    with LocalBroker() as broker, Stack(config, "--broker", broker.url, quiet=True) as stack:
        stack.wait_for_commits(10)
        for role in ("atp", "unfolder", "mapper", "folder", "seb", "tap", "controller", "broker"):
            seconds = []
            for _ in range(math.ceil(3 * scale)):
                broker.start() if role == "broker" else stack.services(role)[0].kill()
                seconds.append(resumed_after(stack))
            print(f"| {role} | {statistics.median(seconds):.2f} s | {max(seconds):.2f} s |")


def stopping(directory, _scale):
    """Stop a run in which a slow factory keeps every buffer full."""
    tables = experiment("number", events="endless")
    tables["factories"] = {"slow": {"use": f"{USER_CODE}:slow", "seconds": 1e-4}}
    with Stack(write_config(directory, tables), quiet=True) as stack:
        stack.wait_for_commits(10)
        with closing(Ledger(stack.folder.parent)) as ledger:
            began = time.monotonic()
            stack.process.send_signal(signal.SIGINT)
            wait_for(lambda: ledger.entry(1).end)
        obeyed = time.monotonic() - began
        assert stack.process.wait() == 0
    print(f"a stop is obeyed in {obeyed:.2f} s, and drained in {time.monotonic() - began:.2f} s")


def peak(config):
    """Return the most bytes that a run held, mapped input included, and the run's seconds."""
    with Stack(config, quiet=True) as stack:
        most = stack.peak_memory()
    seconds = json.loads((stack.folder / "summary.json").read_text())["seconds"]
    shutil.rmtree(stack.folder.parent)
    return most, seconds


def memory(directory, scale):
    """The shorter inputs just fill the default buffers. The longer ones take 12 GB and 8 GB."""

    def crates(times):
        return runs.building(
            Crates(directory, int(times * scale * 280_000), 1024).write(), every=10
        )

    def hits(times):
        write_hits(directory / "hits.bin", times * scale * 6e6, 8)
        return runs.clustering(directory / "hits.bin")

    for name, make in {"4 x 1 kB, 10% kept": crates, "8 hits an event": hits}.items():
        (short, quick), (long, slow) = peak(make(1)), peak(make(10))
        print(
            f"| {name} | {short / 1e6:.0f} MB | {long / 1e6:.0f} MB | {slow / quick:.1f} x time |"
        )
        for path in directory.iterdir():
            path.unlink()


if __name__ == "__main__":
    measure_groups(__doc__, recovery, stopping, memory)
