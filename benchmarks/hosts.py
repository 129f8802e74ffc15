"""How throughput grows with the number of hosts, on links so slow that the cores are no limit."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.inputs import Crates
from benchmarks.timing import arguments, heading, row
from tools.harness.hosts import Hosts, why_not_possible
from tools.harness.site import AMQP_PORT, BrokerCluster, Services
from tools.harness.stack import wait_for

LINK_RATE = "100mbit"
FRAGMENT_BYTES = 10_000
# Each source then has 250 MB, which its link carries in 21 s.
EVENTS = 25_000
COUNTS = (1, 2, 4)


def measure(hosts, broker, count, events, transport):
    """Take a verified run with `count` SEBs and ATPs, each on a host of its own."""
    sebs, atps = ([f"{role}{n}" for n in range(count)] for role in ("seb", "atp"))
    crates = Crates(hosts["tap"].folder, events, FRAGMENT_BYTES, count).write()
    for name, path in zip(sebs, crates.files, strict=True):
        path.rename(hosts[name].folder / "input.lmd")
    tables = {
        "partition": f"hosts-{count}",
        "output": f"out-{count}",
        "transport": transport,
        "build": {"by": "number"},
        "sources": {name: {"format": "lmd", "url": "input.lmd"} for name in sebs},
        "triggers": {"tenth": {"use": f"{Path(__file__).with_name('tenth.py')}:tenth"}},
        "outputs": {"events": {"format": "lmd", "select": "accepted"}},
    }
    roles = {name: [f"seb:{name}"] for name in sebs} | {name: ["atp"] for name in atps}
    roles["tap"] = ["tap"]
    services = Services(hosts, tables, roles | {"control": ["controller"]}, broker.url)
    for name in roles:
        services.start(hosts[name])
    # The run begins with the controller, and is not to be timed while the others still start.
    wait_for(lambda: len(hosts["broker"].clients(AMQP_PORT)) == len(roles))
    services.start(hosts["control"])
    if any(services.wait_for_exits(600).values()):
        sys.exit(services.logs())
    crates.verify(sorted(services.folder.glob("*.lmd")), every=10)
    return json.loads((services.folder / "summary.json").read_text())


def scaling(scale, counts=COUNTS, transport="auto", directory=None):
    """Print the table. The hosts' folders are made in `directory`, which cannot be in /dev/shm."""
    if reason := why_not_possible():
        print(f"\nThe scaling over several hosts is not measured: {reason}")
        return
    names = ["broker", "control", "tap"]
    names += [f"{role}{n}" for role in ("seb", "atp") for n in range(max(counts))]
    events, first = int(EVENTS * scale), None
    with (
        tempfile.TemporaryDirectory(dir=directory) as root,
        Hosts(Path(root), names) as hosts,
    ):
        for host in hosts.values():
            hosts.throttle(host, LINK_RATE)
        broker = BrokerCluster([hosts["broker"]])
        broker.wait_until_up()
        heading("hosts of SEBs, and of ATPs", "MB a second", "x the first", "retries")
        for count in counts:
            summary = measure(hosts, broker, count, events, transport)
            rate = count * events * FRAGMENT_BYTES / summary["seconds"] / 1e6
            first = first or rate
            row(str(count), f"{rate:.1f}", f"{rate / first:.2f}", str(summary["retries"]))


def main():
    parser = arguments(__doc__, [str(count) for count in COUNTS])
    parser.add_argument("--transport", default="auto")
    parser.set_defaults(directory=None)
    options = parser.parse_args()
    scaling(options.scale, [*map(int, options.only)], options.transport, options.directory)


if __name__ == "__main__":
    main()
