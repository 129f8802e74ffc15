"""What the controller's process and its supervisor tell each other."""

import json
import os
from multiprocessing import Pipe

from daqmill.errors import ConfigError

# More workers than this for each core only take memory.
_MAX_WORKERS_PER_CORE = 8


class SupervisorPipe:
    """A pipe that is made before the controller is forked, and so outlasts its restarts."""

    def __init__(self) -> None:
        self._supervisor, self._controller = Pipe()

    def scale(self, pool: str, replicas: int) -> None:
        """In the controller's process: ask for that many workers in a pool."""
        if replicas > (most := _MAX_WORKERS_PER_CORE * (os.cpu_count() or 1)):
            raise ConfigError(f"replicas: this host takes at most {most} workers in a pool")
        self._controller.send_bytes(json.dumps([pool, replicas]).encode())

    def fileno(self) -> int:
        """In the supervisor: the descriptor that becomes readable with a request to scale."""
        return self._supervisor.fileno()

    def scale_request(self) -> tuple[str, int]:
        """In the supervisor: the pool and the number of workers that were asked for."""
        pool, replicas = json.loads(self._supervisor.recv_bytes())
        return pool, replicas

    def close(self) -> None:
        self._supervisor.close()
        self._controller.close()
