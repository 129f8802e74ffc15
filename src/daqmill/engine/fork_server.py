"""Starts processes that have all that this one had before it began any thread.

A fresh interpreter would lack what a notebook or a script has defined, and a process with threads
cannot fork safely. So one copy is forked early, and forks the others.
"""

import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial

from setproctitle import setproctitle

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class ForkServer:
    """A process that forks others on request, each of which runs `serve` on a connection.

    It ends with the process that made it.
    """

    def __init__(self, title: str, serve: Callable[[socket.socket], None]) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            _fork(partial(self._listen, theirs, title, serve))

    def connect(self) -> socket.socket:
        """Fork a process, and connect to it. Raises OSError if the server was killed."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._requests, [b"fork"], [theirs.fileno()])
        return ours

    def _listen(
        self, requests: socket.socket, title: str, serve: Callable[[socket.socket], None]
    ) -> None:
        def child(connection: socket.socket) -> None:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            serve(connection)

        self._requests.close()
        setproctitle(f"daqmill {title}")
        # A run that is told to stop still needs these processes. Ignoring SIGCHLD leaves no zombie.
        for number in (*_STOP_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        while descriptors := socket.recv_fds(requests, len(b"fork"), 1)[1]:
            with socket.socket(fileno=descriptors[0]) as connection:
                _fork(partial(child, connection))


def _fork(call: Callable[[], None]) -> None:
    sys.stdout.flush()  # or both processes would write what is buffered
    if os.fork() == 0:
        try:
            call()
        finally:
            os._exit(0)
