"""What the benchmarks of formats and of other workloads share."""

import argparse
import resource
import time
from contextlib import suppress
from pathlib import Path


def _cpu_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


class Stopwatch:
    """Adds up the time within its `with` blocks. `cpu` counts threads and ended children."""

    def __init__(self):
        self.cpu = self.wall = 0

    def __enter__(self):
        self.cpu -= _cpu_seconds()
        self.wall -= time.perf_counter()
        return self

    def __exit__(self, *_):
        self.cpu += _cpu_seconds()
        self.wall += time.perf_counter()

    def timed(self, iterator):
        """Its items. Only the time to get them counts."""
        while True:
            with self:
                item = next(iterator, None)
            if item is None:
                return
            yield item


def arguments(description, groups):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--scale", type=float, default=1, help="of the inputs")
    parser.add_argument("--folder", default="/dev/shm", help="for 4 GB of inputs and outputs")
    return parser


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def cpu_seconds(processes):
    """The scheduler's own count, which is finer than clock ticks."""
    total = 0
    for process in processes:
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            with suppress(OSError):
                total += int((thread / "schedstat").read_text().split()[0])
    return total / 1e9
