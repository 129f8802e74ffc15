"""What the controller's process and its supervisor tell each other."""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from daqmill.disk.linux import usable_cores
from daqmill.errors import ConfigError

# More workers than this for each core only take memory.
_MAX_WORKERS_PER_CORE = 8
# By default, a local socket sends no more than this at once.
_MAX_MESSAGE_BYTES = 256 << 10


class SupervisorPipe:
    """A connection that is made before the controller is forked, and so outlasts its restarts."""

    def __init__(self) -> None:
        self._supervisor, self._controller = socket.socketpair(type=socket.SOCK_DGRAM)

    def scale(self, pool: str, replicas: int) -> None:
        """In the controller's process: ask for that many workers in a pool."""
        if replicas > (most := _MAX_WORKERS_PER_CORE * usable_cores()):
            raise ConfigError(f"replicas: this host takes at most {most} workers in a pool")
        self._controller.send(json.dumps([pool, replicas]).encode())

    def on_death(self, call: Callable[[list[str]], None]) -> None:
        """In the controller's process: have a thread give `call` the addresses of dead services."""

        def listen() -> None:
            while message := self._controller.recv(_MAX_MESSAGE_BYTES):
                call(json.loads(message))

        threading.Thread(target=listen, name="supervisor pipe", daemon=True).start()

    def fileno(self) -> int:
        """In the supervisor: the descriptor that becomes readable with a request to scale."""
        return self._supervisor.fileno()

    def scale_request(self) -> tuple[str, int]:
        """In the supervisor: the pool and the number of workers that were asked for."""
        pool, replicas = json.loads(self._supervisor.recv(_MAX_MESSAGE_BYTES))
        return pool, replicas

    def report_death(self, addresses: list[str]) -> None:
        """In the supervisor. A controller that is too stalled to hear it misses the heartbeats."""
        with suppress(BlockingIOError):
            self._supervisor.send(json.dumps(addresses).encode(), socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._supervisor.close()
        self._controller.close()
