"""Faults of the network and of a broker's nodes, with every service on a host of its own.

NETWORK_FAULTS sets how many there are in all. Without it, a few fixed ones are dealt out.
"""

import math
import os
import random
import socket
import statistics
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice, pairwise

import pytest

import daqmill
from benchmarks.inputs import Crates
from daqmill.engine.claim import Claim
from tools.harness.hosts import Hosts, why_not_possible
from tools.harness.site import AMQP_PORT, BrokerCluster, Services, broker_url
from tools.harness.stack import USER_CODE, wait_for

FAULTS = int(os.environ.get("NETWORK_FAULTS", 0))
# Each run's transport, how its services reach the nodes, and whether those have default settings.
RUNS = [
    ("auto", "balancer", "tuned"),
    ("auto", "list", "default"),
    ("broker", "list", "default"),
    ("tcp", "balancer", "default"),
][: None if FAULTS else 1]
ROLES = {
    "control": ["controller"],
    "file": ["seb:file"],
    "live": ["seb:live"],
    "worker1": ["atp", "mapper"],
    "worker2": ["atp", "mapper"],
    "tap": ["tap"],
}
NODES = ["node1", "node2", "node3"]
# Each burst of the front end is too large to travel with its message, and so uses the data ports.
FRAGMENT_BYTES, BURST_EVENTS, BURST_SECONDS = 4000, 10, 0.25
# The front end sends no more while so many events wait, which bounds the input that a run needs.
MOST_WAITING_EVENTS = 200
# A run that takes longer than this to go on has hung.
HANG_SECONDS = 120
FRONT_END_PORT, AWAITED_BURSTS = 6000, 4
# A long fault outlasts the broker's heartbeats, or the minute after which a node is given up.
LONG_CUT_SECONDS, LONG_ABSENCE_SECONDS = 35, 80
# When a cluster accepts writes again, the services make their new sessions within this time.
MOVING_SECONDS = 3


class FrontEnd:
    """A TCP server that sends an LMD file in bursts, to the one client that it accepts."""

    def __init__(self, host, path, events, committed):
        self._server = host.call(socket.create_server, (host.address, FRONT_END_PORT))
        self._path, self._events, self._committed = path, events, committed
        self.sent, self._hurry = 0, threading.Event()
        threading.Thread(target=self._send, daemon=True).start()

    def _send(self):
        burst_bytes = BURST_EVENTS * (self._path.stat().st_size // self._events)
        with suppress(OSError), self._server.accept()[0] as client, self._path.open("rb") as file:
            client.sendall(file.read(48))
            while not self._hurry.wait(BURST_SECONDS):
                if self.sent < self._committed() + MOST_WAITING_EVENTS:
                    self.sent += BURST_EVENTS
                    client.sendall(file.read(burst_bytes))
            client.sendfile(file, file.tell())

    def finish(self):
        """Send the rest of the file at once, and close the connection."""
        self._hurry.set()

    def close(self):
        self._hurry.set()
        self._server.close()


class Faults:
    """The kinds of fault. Each method deals one out, and returns when the run has gone on."""

    def __init__(self, hosts, cluster, services, front_end, rng):
        self.hosts, self.cluster, self.services = hosts, cluster, services
        self.front_end, self.rng = front_end, rng
        self.seconds = defaultdict(list)  # by kind, how long the run took to go on

    def goes_on(self, kind=None, began=None, seconds=0, until=lambda: True):
        """Wait for the commit of events that are not sent yet, and note the longest pause.

        Several bursts are awaited, because the first may have taken a way that was not struck.
        """
        times, events = [began or time.monotonic()], self.services.events()
        wanted = self.front_end.sent + BURST_EVENTS * (AWAITED_BURSTS if kind else 1)
        while events < wanted or times[-1] < times[0] + seconds or not until():
            wait_for(lambda before=events: self.services.events() > before, HANG_SECONDS)
            events = self.services.events()
            times.append(time.monotonic())
        if kind:
            self.seconds[kind].append(max(b - a for a, b in pairwise(times)))
            print(f"{time.strftime('%X')} {kind}: {self.seconds[kind][-1]:.1f} s", flush=True)

    def goes_on_without(self, node, kind, began, seconds=0):
        """Watch the run until `seconds` after the other nodes have refused a rival its source."""

        def refuse_rival():
            wait_for(lambda: "source live belongs to" in self.refusal_of_rival(node), HANG_SECONDS)
            time.sleep(seconds)

        with ThreadPoolExecutor(1) as thread:
            refused = thread.submit(refuse_rival)
            self.goes_on(kind, began, until=refused.done)
            refused.result()

    def kill_node(self):
        node = self.any_node()
        self.cluster.kill(node)
        self.goes_on_without(node, "kill -9 of a node", time.monotonic())
        if FAULTS:
            self.cluster.start(node)
            self.cluster.wait_until_up()

    def vanish_node(self, seconds=0):
        node, began = self.any_node(), time.monotonic()
        self.hosts.vanish(node)
        self.goes_on_without(node, "a node vanishes", began, MOVING_SECONDS)
        if seconds:
            self.goes_on("a node stays away", seconds=seconds)
        self.hosts.plug_in(node)
        self.cluster.start(node)
        self.cluster.wait_until_up()

    def vanish_node_for_long(self):
        self.vanish_node(LONG_ABSENCE_SECONDS)

    def split_cluster(self):
        node, began = self.any_node(), time.monotonic()
        with self.cut([node], self.cluster.hosts):
            self.goes_on_without(node, "a node is cut from the other two", began, MOVING_SECONDS)

    def lose_node_and_majority(self):
        """The run must go on although no new session can be made, so it waits for no election."""
        node, began = self.any_node(), time.monotonic()
        self.hosts.cut(self.cluster.hosts, self.cluster.hosts)
        self.hosts.cut([node], self.hosts.values())
        self.goes_on("a node is lost, and the other two are cut apart", began, MOVING_SECONDS)
        self.hosts.heal(self.cluster.hosts, self.hosts.values())
        self.goes_on_without(None, "the cluster is whole again", time.monotonic())

    def cut_link_to_node(self):
        host = self.cluster.balancer or self.any_host()
        node = max(self.cluster.hosts, key=lambda node: node.clients(AMQP_PORT)[host.address])
        self.while_cut([host], [node], "a host is cut from the node that it uses")

    def cut_worker(self):
        worker = self.any_host("worker1", "worker2")
        self.while_cut([worker], self.hosts.values(), "one of two workers is cut off")

    def cut_host(self):
        host, seconds = self.any_host("control", "file", "live", "tap"), self.rng.uniform(0.5, 4)
        self.while_cut([host], self.hosts.values(), "a short cut of a needed host heals", seconds)

    def cut_host_for_long(self):
        """The live source's host is spared, because its connection would not outlast this."""
        host, kind = self.any_host("control", "file", "tap"), "a long cut of a needed host heals"
        self.while_cut([host], self.hosts.values(), kind, LONG_CUT_SECONDS)

    def cut_data_port(self):
        """The messages name both ends while the workers cannot reach an SEB."""
        seb, workers = self.any_host("file", "live"), [self.hosts[f"worker{n}"] for n in (1, 2)]
        before = {worker.name: len(self.services.log(worker.name)) for worker in workers}
        self.hosts.cut([seb], workers)

        def names_both_ends(worker):
            news = self.services.log(worker.name)[before[worker.name] :]
            ends = f"on {worker.address} cannot reach the data port of seb.{seb.name} at "
            return ends + seb.address in news

        wait_for(lambda: any(map(names_both_ends, workers)), HANG_SECONDS)
        self.hosts.heal([seb], workers)
        self.goes_on("a data port was unreachable, and is back")

    def throttle(self):
        host, rate = self.any_host(), self.rng.choice(["256kbit", "1mbit", "10mbit"])
        ways = self.rng.choice([(True, True), (True, False), (False, True)])
        self.hosts.throttle(host, rate, *ways)
        time.sleep(self.rng.uniform(1, 3))
        self.hosts.throttle(host, None)
        self.goes_on("a link was throttled, and is free again")

    def vanish_host(self):
        """The live source's host is spared, because its connection would end with it."""
        host, began = self.any_host("control", "file", "worker1", "tap"), time.monotonic()
        self.hosts.vanish(host)
        if host.name == "worker1":
            self.goes_on("one of two workers vanishes", began)
        self.hosts.plug_in(host)
        self.services.start(host)
        if host.name != "worker1":
            self.goes_on("a needed host vanished, and is started again")

    def any_node(self):
        """Mostly the busiest, but also another, which may be the one that leads the cluster.

        The services first get over the last fault, or the loss of this node would be a second one.
        """
        if not self.cluster.balancer:
            wait_for(self.have_standby_routes, HANG_SECONDS)
        self.goes_on(seconds=MOVING_SECONDS if FAULTS else 0)
        return self.rng.choice([self.cluster.busiest] * 3 + self.cluster.hosts)

    def have_standby_routes(self):
        clients = [node.clients(AMQP_PORT) for node in self.cluster.hosts[-2:]]
        return all(each[self.hosts[name].address] >= 2 for each in clients for name in ROLES)

    def any_host(self, *names):
        return self.hosts[self.rng.choice(names or list(ROLES))]

    def while_cut(self, some, others, kind, seconds=0):
        """Without `seconds`, the run must go on before the healing."""
        began = time.monotonic()
        with self.cut(some, others):
            if seconds:
                time.sleep(seconds)
            else:
                self.goes_on(kind, began)
        if seconds:
            self.goes_on(kind)

    @contextmanager
    def cut(self, some, others):
        """Cut one way or both."""
        ways = [(some, list(others)), (list(others), some)]
        ways = self.rng.sample(ways, self.rng.choice([1, 2]))
        for way in ways:
            self.hosts.cut(*way)
        yield
        for way in ways:
            self.hosts.heal(*way)

    def refusal_of_rival(self, lost_node):
        with pytest.raises((daqmill.ConfigError, daqmill.RunError)) as refusal:
            self.claim_live_source(lost_node)
        return str(refusal.value)

    def claim_live_source(self, dead_node=None):
        url = broker_url(*(node for node in self.cluster.hosts if node is not dead_node))
        self.hosts["front"].call(lambda: Claim(url, "rival", ["live"], new=True).close())


def deck(transport, way, rng):
    """Every kind of fault comes up before any comes again."""
    kinds = [Faults.kill_node, Faults.vanish_node, Faults.split_cluster, Faults.vanish_host]
    kinds += [Faults.cut_link_to_node, Faults.cut_worker, Faults.cut_host, Faults.throttle] * 3
    kinds += [Faults.vanish_host] + [Faults.cut_data_port] * (transport != "broker")
    yield Faults.vanish_node_for_long if transport == "auto" else Faults.cut_host_for_long
    if way == "list":
        yield Faults.lose_node_and_majority
    while True:
        yield from rng.sample(kinds, len(kinds))


@pytest.mark.parametrize(("transport", "way", "settings"), RUNS)
def test_faults_of_the_network_and_of_nodes_lose_and_repeat_nothing(
    tmp_path, transport, way, settings
):
    if reason := why_not_possible():
        (pytest.fail if FAULTS else pytest.skip)(reason)
    rng = random.Random(f"{transport} {way} {os.environ.get('SEED', 0)}")
    kinds = list(islice(deck(transport, way, rng), math.ceil(FAULTS / len(RUNS))))
    kinds = kinds or [Faults.cut_data_port, Faults.cut_worker, Faults.kill_node]
    # A fault lasts less than 15 s on average, also on a busy machine.
    events = int((len(kinds) + 8) * 15 * BURST_EVENTS / BURST_SECONDS)
    crates = Crates(tmp_path, events, FRAGMENT_BYTES, sources=2).write()
    (tmp_path / "site").mkdir()
    with ExitStack() as stack:
        hosts = stack.enter_context(Hosts(tmp_path / "site", [*NODES, *ROLES, "front", "balancer"]))
        cluster = BrokerCluster([hosts[name] for name in NODES], settings == "tuned")
        url = cluster.start_balancer(hosts["balancer"]) if way == "balancer" else cluster.url
        crates.files[0].rename(hosts["file"].folder / "input.lmd")
        live = {"url": f"tcp://{hosts['front'].address}:{FRONT_END_PORT}", "reconnect": False}
        tables = {
            "transport": transport,
            "build": {"by": "number"},
            "sources": {
                "file": {"format": "lmd", "url": "input.lmd", "buffer": "8 MB"},
                "live": {"format": "lmd", "timeout": "1 h", "disorder": 0} | live,
            },
            "factories": {"size": {"use": f"{USER_CODE}:size"}},
            "outputs": {"events": {"format": "lmd"}, "sizes": {"format": "arrow"}},
        }
        tables["outputs"]["sizes"]["collections"] = ["size"]
        cluster.wait_until_up()
        services = Services(hosts, tables, ROLES, url)
        for name in ROLES:
            services.start(hosts[name])
        stack.push(lambda failure, *_: failure and print(services.logs()))
        front_end = FrontEnd(hosts["front"], crates.files[1], events, services.events)
        stack.enter_context(closing(front_end))
        faults = Faults(hosts, cluster, services, front_end, rng)
        faults.goes_on()
        for kind in kinds:
            kind(faults)
        front_end.finish()
        assert services.wait_for_exits(HANG_SECONDS) == dict.fromkeys(ROLES, 0)
        faults.claim_live_source()  # The run has given it up, even if a node is still dead.

    summary = daqmill.open(services.folder).summary
    assert (summary["status"], summary["events"]) == ("complete", events), summary["reasons"]
    crates.verify(sorted(services.folder.glob("events*.lmd")))
    print(f"{len(kinds)} faults, {events} events, {summary['retries']} retries")
    print("| the longest pause of commits, after | times | median, s | worst, s |")
    for kind, seconds in sorted(faults.seconds.items()):
        print(
            f"| {kind} | {len(seconds)} | {statistics.median(seconds):.1f} | {max(seconds):.1f} |"
        )
