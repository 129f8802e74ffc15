"""The time that the controller and the broker spend on each slice, measured in the simulation.

This is a benchmark and no test. Run it with `python -m tests.simulation.sizing`.
"""

import tempfile
import time
from collections import Counter
from pathlib import Path
from queue import SimpleQueue

import psutil

from benchmarks.timing import cpu_seconds, heading, row
from daqmill.config.load import load
from daqmill.engine.network import Network
from daqmill.engine.rabbit import RabbitBus
from daqmill.engine.service import ALL, CONTROLLER, Message
from daqmill.launch.broker import LocalBroker
from daqmill.runs.ledger import Ledger
from daqmill.wire.messages_pb2 import Announce, Envelope
from tests.simulation.world import World
from tools.harness.stack import experiment, wait_for

# The simulation's data are so many times smaller than they stand for.
SCALE = 1000
SETUPS = [(4, 4), (16, 32), (64, 128)]


def message_cost():
    """CPU seconds for a message sent and one received, in a process; and for one in the broker."""
    with LocalBroker() as broker:
        config, inbox = load(experiment("number")), SimpleQueue()
        buses = [RabbitBus(config, Network(broker.url, host="127.0.0.1"), [n]) for n in "ab"]
        for bus in buses:
            bus.start(inbox.put, inbox.put)
        wait_for(lambda: all(bus.connected for bus in buses))
        rabbit = [p for p in psutil.Process().children(recursive=True) if "beam" in p.name()]
        marks = Announce(mark_keys=range(10**9, 10**9 + 16), mark_bytes=[10**6] * 16)
        message, count, burst = Message("b", Envelope(sender="a", announce=marks)), 20_000, 4
        before = time.process_time(), cpu_seconds(rabbit)
        for _ in range(count // burst):
            for _ in range(burst):
                buses[0].send(message)
            for _ in range(burst):
                inbox.get()
        costs = time.process_time() - before[0], cpu_seconds(rabbit) - before[1]
        for bus in buses:
            bus.close()
    return [cost / count for cost in costs]


class Counted(World):
    """Counts messages, and the time that the controller takes, with its ledger."""

    def __init__(self, config):
        super().__init__(config)
        self.counts = Counter()

    def send(self, message):
        copies = len(self.processes) if message.to == ALL else 1
        own = CONTROLLER in (message.to, message.envelope.sender)
        self.counts.update(
            broker=copies, controller=own, slices=message.envelope.HasField("assign")
        )
        super().send(message)

    def start(self, role):
        super().start(role)
        if role == CONTROLLER:
            service = self.processes[CONTROLLER].service
            service.handle = self.timed(service.handle)

    def timed(self, call):
        def timed(*arguments):
            began = time.thread_time()
            result = call(*arguments)
            self.counts["seconds"] += time.thread_time() - began
            return result

        return timed


def simulated(sources, workers):
    """By slice: the counts, and its bytes; and the slices in a second of the simulation's clock."""
    with tempfile.TemporaryDirectory() as directory:
        tables = experiment("number", [f"s{n}" for n in range(sources)])
        size = load(tables).slice_size
        for source in tables["sources"].values():
            source |= {
                "events": 150 * size // SCALE // sources // 104,
                "buffer": f"{256 * 10**6 // SCALE} B",
            }
            source["disorder"] = 1
        tables["build"]["slice_size"] = f"{size // SCALE} B"
        tables |= {
            "output": Path(directory),
            "replicas": {"atp": workers // 2, "mapper": workers // 2},
        }
        world, add_cut = Counted(load(tables)), Ledger.add_cut
        Ledger.add_cut = world.timed(add_cut)
        try:
            run = world.run()
        finally:
            Ledger.add_cut = add_cut
        assert run.summary["events"] == source["events"] and not run.summary["retries"]
    slices = world.counts["slices"]
    mean = SCALE * 104 * source["events"] * sources / slices
    return {k: n / slices for k, n in world.counts.items()}, mean, slices / world.clock.now


def main():
    process, broker = message_cost()
    print(
        f"a message costs {process * 1e6:.0f} us at its ends, {broker * 1e6:.0f} us in RabbitMQ\n"
    )
    heading(
        "sources",
        "workers",
        "slice, MB",
        "GB/s",
        "messages a slice",
        "controller, ms a slice",
        "RabbitMQ, ms a slice",
        "GB/s a controller",
        "GB/s a broker core",
    )
    for sources, workers in SETUPS:
        each, size, rate = simulated(sources, workers)
        costs = each["seconds"] + each["controller"] * process / 2, each["broker"] * broker
        row(
            str(sources),
            str(workers),
            f"{size / 1e6:.0f}",
            f"{size * rate / 1e9:.1f}",
            f"{each['broker']:.0f}",
            *(f"{cost * 1e3:.1f}" for cost in costs),
            *(f"{size / cost / 1e9:.0f}" for cost in costs),
        )


if __name__ == "__main__":
    main()
