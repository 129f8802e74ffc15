"""A private RabbitMQ on loopback, which ends with the process that started it."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from daqmill.engine.amqp import connect
from daqmill.errors import ConfigError, RunError

# RabbitMQ starts in a few seconds, but can take a minute on a busy host.
_START_TIMEOUT_SECONDS = 120
# Erlang's name server is started here, so that it is not left behind as a daemon. The process
# group ends with the server, or when the shell's input closes, as it does on its parent's kill -9.
_SCRIPT = 'epmd & ("$0"; kill -s KILL 0) & read -r _; rm -rf "$1"; kill -s KILL 0'


def find_server() -> str:
    server = shutil.which("rabbitmq-server")
    # A system's package has a wrapper there, which runs it as another user and is on few PATHs.
    if server is None or Path(server).parent.resolve() == Path("/usr/sbin").resolve():
        server = shutil.which("/usr/lib/rabbitmq/bin/rabbitmq-server") or server
    if server is None:
        raise ConfigError(
            "--broker local needs rabbitmq-server, which Debian and conda-forge have under that "
            "name; install it, or give an amqp:// URL"
        )
    return server


def server_environment(program: str, directory: Path) -> dict[str, str]:
    """The variables that keep a server's files in `directory`, beside its configuration."""
    # The settings of this host's own broker, in variables or in /etc, would override ours.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RABBITMQ_")}
    return inherited | {
        "PATH": f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(directory),
        "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
        "RABBITMQ_CONFIG_FILES": str(directory / "none.d"),
        "RABBITMQ_CONF_ENV_FILE": str(directory / "none"),
        "RABBITMQ_ADVANCED_CONFIG_FILE": str(directory / "none.config"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(directory / "data"),
        "RABBITMQ_PID_FILE": str(directory / "pid"),
        "RABBITMQ_LOGS": "-",
        "RABBITMQ_LOG_BASE": str(directory),
        # Idle schedulers otherwise spin, on cores that the services need.
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
    }


class LocalBroker:
    """A RabbitMQ server with a directory, ports and a password of its own."""

    def __init__(self, settings: str = "") -> None:
        """`settings` are further lines for rabbitmq.conf."""
        self._program = find_server()
        self._directory = Path(tempfile.mkdtemp(prefix="daqmill-broker-"))
        (port, names, cluster), password = free_ports(3), secrets.token_hex(16)
        self.url = f"amqp://daqmill:{password}@127.0.0.1:{port}/"
        (self._directory / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
            f"default_user = daqmill\ndefault_pass = {password}\n"
            f"{settings}\n"
        )
        (self._directory / "plugins").write_text("[].\n")
        self.environment = server_environment(self._program, self._directory) | {
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(names),
            "RABBITMQ_DIST_PORT": str(cluster),
            "RABBITMQ_NODENAME": "daqmill@localhost",
        }
        self._shell: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "LocalBroker":
        with ExitStack() as stack:
            stack.push(self)
            self.start()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self._directory, ignore_errors=True)

    @property
    def alive(self) -> bool:
        return self._shell is not None and self._shell.poll() is None

    def start(self) -> None:
        """Start the server afresh, and wait until it takes connections."""
        self.kill()
        shutil.rmtree(self._directory / "data", ignore_errors=True)
        with (self._directory / "log").open("w") as log:
            self._shell = subprocess.Popen(
                ["sh", "-c", _SCRIPT, self._program, self._directory],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self.environment,
                cwd=self._directory,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self.alive and time.monotonic() < deadline:
            with suppress(ConfigError):
                connect(self.url).close()
                return
            time.sleep(0.1)
        lines = (self._directory / "log").read_text(errors="replace").strip().splitlines()
        raise RunError("\n".join(["the local RabbitMQ does not start:", *lines[-10:]]))

    def signal(self, number: int) -> None:
        if self._shell is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._shell.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        if self._shell is not None:
            self._shell.communicate()
            self._shell = None


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]
