"""A process that has imported daqmill, and forks a `daqmill` command for each request.

The imports take over a second, and the tests start more than a hundred commands. A forked command
is still a process in a session of its own, with the environment and directory that it is given.
This file is also the script of the server.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
from functools import cached_property
from importlib import import_module
from pathlib import Path

import psutil
from setproctitle import setproctitle

# What `daqmill run` and `daqmill up` import, at their start or in most runs.
_IMPORTS = (
    *("daqmill.cli", "daqmill.cli.display", "daqmill.launch.run", "daqmill.launch.up"),
    *("daqmill.engine.rabbit", "daqmill.monitor.server", "daqmill.formats.parquet.output"),
    *("numpy.ma", "pyarrow.compute", "uproot"),
)
# These variables are read only once a command runs. Libraries read others when they are imported.
_READ_LATE = ("DAQMILL_", "PATH", "PYTEST_", "SHIFT_CHAT", "XDG_STATE_HOME")
# A request is a command line and an environment, which are far smaller than this.
_MAX_REQUEST_BYTES = 1 << 17


class ForkedCommand(psutil.Process):
    """A forked command. It is watched like a `psutil.Popen`."""

    def __init__(self, answers):
        self._answers, self.returncode = answers, None
        super().__init__(int(answers.recv(32)))

    def poll(self):
        try:
            return self.wait(0)
        except (BlockingIOError, TimeoutError):
            return None

    def wait(self, timeout=None):
        if self.returncode is None:
            self._answers.settimeout(timeout)
            self.returncode = int(self._answers.recv(32))
            self._answers.settimeout(None)
            self._answers.sendall(b"seen")
            self._answers.recv(1)  # This returns once the process is gone.
            self._answers.close()
        return self.returncode


class CommandServer:
    """The client of a server, which starts with the first command and ends with this process."""

    def __init__(self):
        self._environment = os.environ.copy()  # before any test has changed it

    @cached_property
    def _requests(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, stdin=theirs, env=self._environment)
        return ours

    def suits(self, env):
        """Whether the server's imports have seen what they would see in this environment."""
        return all(
            name.startswith(_READ_LATE) for name, _ in env.items() ^ self._environment.items()
        )

    def start(self, arguments, stdout, stderr, env):
        request = json.dumps([[*map(str, arguments)], env, str(Path.cwd())])
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            descriptors = [theirs.fileno(), stdout.fileno(), stderr.fileno()]
            socket.send_fds(self._requests, [request.encode()], descriptors)
        return ForkedCommand(ours)


def _serve():
    """Return, in the process of each command, its request and the descriptors that came with it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then collects the children.
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 3)
            if not request:
                os._exit(0)
            if not os.fork():
                return json.loads(request), descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def _fork_and_report(answers):
    """Return in a child. The parent stays to report its exit status, as only a parent can."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        os.setsid()
        answers.sendall(b"%d" % os.getpid())
        return
    try:
        # As any child, it stays a zombie until the client has seen its end.
        end = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        answers.sendall(b"%d" % (end.si_status * (1 if end.si_code == os.CLD_EXITED else -1)))
        answers.recv(32)
    finally:
        os.waitpid(child, 0)
        os._exit(0)


def main():
    gc.disable()
    for name in _IMPORTS:
        import_module(name)
    gc.freeze()
    gc.enable()
    (sys.argv, environment, directory), (answers, stdout, stderr) = _serve()
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with socket.socket(fileno=answers) as connection:
        _fork_and_report(connection)
    setproctitle(" ".join(sys.argv))  # It finds its room by the environment, so it comes first.
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    import_module("daqmill.cli").main()


if __name__ == "__main__":
    main()
