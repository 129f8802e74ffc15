"""What runs on the test hosts: the nodes of a RabbitMQ cluster, and daqmill's services."""

import os
import secrets
import signal
import sys
from contextlib import suppress
from pathlib import Path

from daqmill.engine.amqp import connect
from daqmill.errors import ConfigError
from daqmill.launch.broker import find_server, server_environment
from daqmill.runs.journal import last_record
from tools.harness.stack import COMMAND, wait_for, write_config

AMQP_PORT = 5672
# The password has characters that end the host in an ordinary URL.
_USER, _PASSWORD = "daqmill", "a/b#c?d"
# The setting that docs/operating/hosts.md recommends behind a balancer, for a sooner election.
QUICK_DETECTION = "raft.adaptive_failure_detector.poll_interval = 500"


def broker_url(*hosts):
    return f"amqp://{_USER}:{_PASSWORD}@{','.join(host.address for host in hosts)}/"


class BrokerCluster:
    """A RabbitMQ node on each of some hosts."""

    def __init__(self, hosts, tuned=True):
        self.hosts, self.url, self._cookie = hosts, broker_url(*hosts), secrets.token_hex(16)
        self._servers, self.balancer = {}, None
        lines = [
            f"listeners.tcp.1 = 0.0.0.0:{AMQP_PORT}",
            f"default_user = {_USER}",
            f"default_pass = '{_PASSWORD}'",
            "cluster_formation.peer_discovery_backend = classic_config",
            *(
                f"cluster_formation.classic_config.nodes.{at} = rabbit@{host.name}"
                for at, host in enumerate(hosts, 1)
            ),
            QUICK_DETECTION if tuned else "",
        ]
        for host in hosts:
            (host.folder / "rabbitmq.conf").write_text("\n".join(lines) + "\n")
            (host.folder / "plugins").write_text("[].\n")
            (host.folder / ".erlang.cookie").touch(0o600)
            (host.folder / ".erlang.cookie").write_text(self._cookie)
            self.start(host)

    def start(self, host):
        program = find_server()
        environment = server_environment(program, host.root)
        self._servers[host] = host.start(program, log="rabbitmq.log", environment=environment)

    def kill(self, host):
        """Kill a node with kill -9. Its host stays up, and so closes the node's connections."""
        os.killpg(self._servers[host].pid, signal.SIGKILL)

    def start_balancer(self, host):
        """Returns the URL that leads through it."""
        script, nodes = Path(__file__).with_name("balancer.py"), [h.address for h in self.hosts]
        host.start(sys.executable, script, AMQP_PORT, *nodes, log="balancer.log")
        self.balancer = host
        return broker_url(host)

    def wait_until_up(self):
        def is_up(host):
            with suppress(ConfigError):
                host.call(lambda: connect(broker_url(host)).close())
                return True

        for host in self.hosts:
            wait_for(lambda host=host: is_up(host), 180)

    @property
    def busiest(self):
        return max(self.hosts, key=lambda host: host.clients(AMQP_PORT).total())


class Services:
    """The `daqmill serve` commands of one run. Each host has its own copy of the configuration."""

    def __init__(self, hosts, tables, roles, broker):
        """`roles` has the roles of each host by its name."""
        self._hosts, self._roles = hosts, roles
        self._environment = os.environ | {
            "DAQMILL_SECRET": secrets.token_hex(16),
            "DAQMILL_BROKER": broker,
        }
        self.processes = {}
        [tap] = [hosts[name] for name in roles if "tap" in roles[name]]
        self.folder = tap.folder / tables.get("output", "out") / "run-000001"
        for name in roles:
            write_config(hosts[name].folder, tables)

    def start(self, host):
        command = [COMMAND, "serve", *self._roles[host.name], "run.toml", "--host", host.address]
        self.processes[host.name] = host.start(
            *command, log="daqmill.log", environment=self._environment
        )

    def log(self, name):
        return (self._hosts[name].folder / "daqmill.log").read_text()

    def logs(self):
        return "\n".join(f"--- {name}\n{self.log(name)}" for name in self._roles)

    def events(self):
        """The number of events that are committed."""
        record = last_record(self.folder)
        return record["summary"]["events"] if record else 0

    def wait_for_exits(self, seconds):
        """Returns the exit status of each host's command."""
        wait_for(lambda: all(p.poll() is not None for p in self.processes.values()), seconds)
        return {name: process.returncode for name, process in self.processes.items()}
