"""Lets `daqmill up` leave the terminal, and `daqmill down` find it again."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

from daqmill.disk.directories import lock
from daqmill.errors import ConfigError, RunError, explain
from daqmill.monitor.access import create_private, private_file

# How long `daqmill down` waits. A run that drains for longer probably hangs, and the user is told.
_DRAIN_TIMEOUT_SECONDS = 300


@contextmanager
def announcer(log: Path, detach: bool) -> Iterator[Callable[[str], None]]:
    """Gives the function that tells the user that the services are up.

    With `detach`, the block runs in the background, and this process exits when it is called.
    """
    if not detach:
        yield partial(print, flush=True)
        return
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        file = log.open("ab")
    except OSError as error:
        raise ConfigError(f"output: {explain(error)}") from None
    news, writer = Pipe(duplex=False)
    if os.fork():
        writer.close()
        try:
            status, text = json.loads(news.recv_bytes())
        except EOFError:
            raise RunError(f"the services ended while starting; see {log}") from None
        if status:
            raise (ConfigError if status == 2 else RunError)(text)
        print(f"{text}\nlog: {log}")
        sys.exit(0)
    os.setsid()
    with file, Path(os.devnull).open() as nothing:
        for number, target in enumerate((nothing, file, file)):
            os.dup2(target.fileno(), number)

    def tell(status: int, text: str) -> None:
        with suppress(OSError):
            writer.send_bytes(json.dumps([status, text]).encode())

    news.close()
    try:
        yield partial(tell, 0)
    except Exception as error:
        tell(2 if isinstance(error, ConfigError) else 1, explain(error))
        raise


@contextmanager
def pid_file(port: int) -> Iterator[None]:
    """Keep this process's id in a file. The file is locked meanwhile, so it is never stale."""
    path = private_file(port, "pid")
    create_private(path, str(os.getpid()))
    with lock(path, "another `daqmill up` has this port"):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            private_file(port, "token").unlink(missing_ok=True)


def end(port: int) -> bool:
    """End the `daqmill up` on `port`, and wait for that. Returns whether there was one."""
    path = private_file(port, "pid")
    try:
        pid = int(path.read_text())
        lock(path, "", wait_seconds=0).close()
    except (FileNotFoundError, ValueError):
        return False
    except RunError:
        os.kill(pid, signal.SIGTERM)
        try:
            lock(path, "", _DRAIN_TIMEOUT_SECONDS).close()
        except RunError:
            raise RunError("the run is still draining; `daqmill down` again abandons it") from None
        return True
    return False
