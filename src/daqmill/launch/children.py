"""Child processes that each make one call.

Children are forked, so that a restart costs no imports. User code is only ever imported in them.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe, get_context
from typing import Any

from setproctitle import setproctitle

from daqmill.components.sandbox.trials import cause_of_death
from daqmill.engine.parent_watch import ParentWatch
from daqmill.errors import ConfigError, RunError, explain
from daqmill.launch.logs import log_to_stderr

# A child's end shows at once on its pipe, unless a process that it forked still has that pipe open.
# For that case the parent also looks this often, which is soon enough to restart within a second.
POLL_SECONDS = 0.2
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class ChildProcess:
    """A forked process that makes one call. The result or the error comes back as JSON."""

    def __init__(self, title: str, call: Callable[[], Any], parent_watch: ParentWatch) -> None:
        self._answers, answer = Pipe(duplex=False)

        def main() -> None:
            parent_watch.exit_with_parent()
            setproctitle(f"daqmill {title}")
            log_to_stderr(title.removeprefix("serve "))
            try:
                result = {"result": call()}
            except BaseException as error:
                result = {"error": explain(error), "config": isinstance(error, ConfigError)}
            sys.stdout.flush()  # the parent may kill this process as soon as it has the answer
            answer.send_bytes(json.dumps(result).encode())
            os._exit(0)

        self._process = get_context("fork").Process(target=main)
        # Signals wait until the child has its own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self._process.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        answer.close()

    def fileno(self) -> int:
        """The descriptor that becomes readable when the child ends."""
        return self._answers.fileno()

    @property
    def has_ended(self) -> bool:
        return self._answers.poll() or not self._process.is_alive()

    @property
    def cause_of_death(self) -> str:
        return cause_of_death(self._process.exitcode or 0)

    def result(self) -> Any:
        """Wait for the child to end. Returns None if it died, and raises what its call raised."""
        while not self.has_ended:
            self._answers.poll(POLL_SECONDS)
        try:
            answer = json.loads(self._answers.recv_bytes()) if self._answers.poll() else {}
        except EOFError:
            answer = {}
            self._process.join()
        if "error" in answer:
            raise (ConfigError if answer["config"] else RunError)(answer["error"])
        return answer.get("result")

    def send_signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def close(self) -> None:
        """Kill the child if it still lives, and wait until it is gone."""
        self._process.kill()
        self._process.join()
        self._answers.close()
