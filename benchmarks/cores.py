"""The share of a run's work that more cores cannot speed up: `python -m benchmarks.cores`.

py-spy, which must be on the PATH, samples each run twice: all working threads, and the thread that
holds Python's global lock. The work of a thread that has no twin is serial too.
"""

import re
import shutil
import subprocess
from collections import Counter

from benchmarks import runs
from benchmarks.inputs import Crates, warm_memory, write_hits
from benchmarks.timing import heading, measure_groups, row
from tools.harness.stack import COMMAND

# At a higher rate, py-spy falls behind on a busy machine and leaves samples out.
SAMPLES_PER_SECOND, REPEATS = 100, 3
# There is one of these threads for each core.
REPLICATED = re.compile(r" stage$| encode \d+$")


def samples(config, *options):
    """How often each of the services' threads was found working, by its name."""
    found, profile = Counter(), config.with_name("profile")
    record = ["py-spy", "record", "--subprocesses", "--threads", "--nonblocking", "--format=raw"]
    record += [f"--rate={SAMPLES_PER_SECOND}", f"--output={profile}", *options]
    for _ in range(REPEATS):
        with warm_memory(config.parent, 2 * 2**30):
            subprocess.run([*record, "--", COMMAND, "run", config], capture_output=True)
        assert '"complete"' in next(config.parent.glob("out/*/summary.json")).read_text()
        shutil.rmtree(config.parent / "out")
        for line in profile.read_text().splitlines():
            if re.search(r"engine/(loop|tasks)\.py|futures/thread\.py", line):
                thread = re.findall(r";thread ([^;]*)", line)[-1].partition(": ")[2]
                found[thread] += int(line.split()[-1])
    return found


def report(name, config):
    working, locked = samples(config), samples(config, "--gil").total()
    thread, serial = next(each for each in working.most_common() if not REPLICATED.search(each[0]))
    shares = [f"{count / working.total():.0%}" for count in (locked, serial)]
    row(name, shares[0], f"{shares[1]}, {thread}", f"{working.total() / max(locked, serial):.1f}")


def workloads(directory, scale):
    heading("workload", "under the global lock", "on the busiest single thread", "cores at most")
    path = directory / "hits.bin"
    for hits, events in (200, 400_000), (8, 6_000_000):
        write_hits(path, events * scale, hits)
        report(f"{hits} hits an event, own loop", runs.clustering(path, "own loop"))
    report("8 hits an event, built-in", runs.clustering(path))
    for format, name in ("root", "ROOT"), ("parquet", "Parquet"):
        config = runs.splitting(path, outputs={"events": {"format": format}})
        report(f"8 hits an event, to {name}", config)
    path.unlink()
    report("4 x 64 B", runs.building(Crates(directory, int(4_000_000 * scale), 64).write()))


if __name__ == "__main__":
    measure_groups(__doc__, workloads)
