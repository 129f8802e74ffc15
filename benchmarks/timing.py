"""The clocks, the command line and the table rows that the benchmarks share."""

import argparse
import resource
import tempfile
import time
from contextlib import suppress
from pathlib import Path


def _cpu_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


class Stopwatch:
    """A sum of the time within its `with` blocks. `cpu` counts threads and ended children too."""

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
        """Yield the iterator's items, and count only the time that it takes to make them."""
        while True:
            with self:
                item = next(iterator, None)
            if item is None:
                return
            yield item


def arguments(description, groups):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the inputs' size")
    parser.add_argument("--directory", default="/dev/shm", help="for inputs and outputs")
    return parser


def measure_groups(description, *groups):
    """Call each group that the command line asks for, with an empty directory and the scale."""
    by_name = {group.__name__: group for group in groups}
    options = arguments(description, by_name).parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            by_name[name](Path(directory), options.scale)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def cpu_seconds(processes):
    """Return the processes' CPU time by the scheduler's count, which is finer than clock ticks."""
    total = 0
    for process in processes:
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            with suppress(OSError):
                total += int((thread / "schedstat").read_text().split()[0])
    return total / 1e9
