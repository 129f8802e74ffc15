"""Runs a stage in a process of its own, to find the events on which user code dies or hangs.

The worker connects to a trial parent: a process that never runs user code, and so can fork safely.
For each batch the parent forks a trial, and watches which call that is in. After a death it forks
another trial that splits the call, until the events at fault are known and the stage is through.
A stalled machine or a kill from outside can end any trial, so an event is at fault only if it has
ended two. A component that only histograms need is not worth the search: if it ends two trials, it
is switched off.
"""

import faulthandler
import json
import logging
import mmap
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, Any, NamedTuple

from daqmill.components.execution.guard import Call, Guard
from daqmill.components.plan import compile_plan
from daqmill.config.load import validate
from daqmill.config.schema import Config
from daqmill.data.batch import Batch
from daqmill.engine.fork_server import ForkServer
from daqmill.engine.parent_watch import ParentWatch
from daqmill.errors import RunError, explain
from daqmill.wire import records

log = logging.getLogger(__name__)

# After this many deaths in a row, the code is at fault and not the events, so the run fails. The
# number is small, because each death costs several processes.
DEATHS_IN_A_ROW = 5
# A trial parent that has had no work for this long is ended, to give its memory back.
_UNUSED_SECONDS = 60
# The shared memory in which a trial posts its current call. A call takes about 100 bytes.
_BOARD_BYTES = 1024
# The parent looks at its trial this often, far more often than the controller must hear of it.
_POLL_SECONDS = 0.1

_Report = Callable[[bool], None]


class _Death(NamedTuple):
    """The end of a trial that crashed or hung."""

    call: Call | None  # None outside user code
    reason: str


def fork_server() -> ForkServer:
    """Start the server that forks trial parents. Call it before any thread or user code runs."""
    return ForkServer("sandbox", _serve_worker)


class Sandbox:
    """A worker's connection to its trial parent, which runs stages for it."""

    def __init__(self, config: Config, pool: str, server: ForkServer | None) -> None:
        self._setup: dict[str, Any] = {
            "given": config.identity,
            "folder": str(config.directory),
            "pool": pool,
        }
        self._setup |= {"started": config.started}
        self._server = server
        self._stream: Any = None  # to the trial parent
        self._used = 0.0
        self.calls = 0  # it rises for as long as calls into user code return

    def run(
        self, stage: int, batch: Batch, optional: list[str], abandoned_components: set[str]
    ) -> Batch:
        """An `optional` component that crashes or hangs is added to `abandoned_components`."""
        request = self._setup | {"stage": stage, "batch": batch, "optional": optional}
        answer: tuple[Batch | str, dict[str, str]] | None = None
        while answer is None:
            self._stream = self._stream or self._connect()
            try:
                records.write(
                    self._stream, request | {"abandoned": dict.fromkeys(abandoned_components, "")}
                )
                while (answer := records.read(self._stream)) is None:
                    self.calls += 1
            except (ConnectionError, EOFError):  # The trial parent was killed.
                self.close()
        self._used = time.monotonic()
        result, reasons = answer
        for name in reasons.keys() - abandoned_components:
            log.warning("%s is switched off, as only histograms need it. %s", name, reasons[name])
            abandoned_components.add(name)
        if isinstance(result, str):
            raise RunError(result)
        return result

    def _connect(self) -> Any:
        assert self._server
        try:
            with self._server.connect() as connection:
                return connection.makefile("rwb")
        except ConnectionError:
            log.error("the sandbox's first process was killed; only a restart makes a new one")
            os._exit(1)

    def close_if_unused(self) -> None:
        if time.monotonic() > self._used + _UNUSED_SECONDS:
            self.close()

    def close(self) -> None:
        if self._stream is not None:
            with suppress(ConnectionError):
                self._stream.close()
            self._stream = None


def cause_of_death(exit_code: int) -> str:
    return signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"


def _serve_worker(connection: socket.socket) -> None:
    """The trial parent's loop. It sends None for each sign of progress, and then the result."""
    worker: Any = connection.makefile("rwb")
    parent_watch = ParentWatch()  # A trial ends when its parent does.

    def report(progressed: bool) -> None:
        if wait([connection], 0):  # A worker that waits sends only the end of its stream.
            raise EOFError
        if progressed:
            records.write(worker, None)

    while True:
        request = records.read(worker)
        try:
            answer = _answer(request, report, parent_watch)
        except OSError as error:
            answer = f"the sandbox for user code cannot run: {explain(error)}"
        records.write(worker, (answer, request["abandoned"]))


def _answer(request: dict[str, Any], report: _Report, parent_watch: ParentWatch) -> Batch | str:
    """The result of the stage, or why the run fails. It adds to the request's `abandoned`."""
    deaths: dict[Call, str] = {}
    suspects: set[Call | str] = set()
    while isinstance(found := _run_trial(request, deaths, report, parent_watch), _Death):
        call = found.call or Call("", request["pool"], 0, 0)
        component, label, first, stop = call
        if component in request["optional"]:
            if component in suspects:
                request["abandoned"][component] = found.reason
            suspects.add(component)
            continue
        if stop - first <= 1 and call not in suspects:
            suspects.add(call)
            continue
        if first == stop:
            return f"{label} failed without any event. {found.reason}"
        deaths[call] = found.reason
        rows = range(first, first - DEATHS_IN_A_ROW, -1)
        if all(Call(component, label, row, row + 1) in deaths for row in rows):
            return f"{label} failed on {DEATHS_IN_A_ROW} events in a row. {found.reason}"
    return found


def _run_trial(
    request: dict[str, Any], deaths: dict[Call, str], report: _Report, parent_watch: ParentWatch
) -> Batch | str | _Death:
    board = mmap.mmap(-1, _BOARD_BYTES)
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile("w+") as stack:
        arguments = (request, deaths, board, result, stack, parent_watch)
        trial = get_context("fork").Process(target=_trial, args=arguments)
        trial.start()
        posted = board[:]
        while trial.exitcode is None:
            trial.join(_POLL_SECONDS)
            before, posted = posted, board[:]
            report(posted != before)
        call, seconds, began = json.loads(board[:].split(b"\0")[0] or "[null, null, 0]")
        if trial.exitcode == 0 and call is None:
            result.seek(0)
            answer: Batch | str = records.read(result)
            return answer
        stack.seek(0)
        if seconds is not None and time.monotonic() - began >= seconds:
            reason = f"It did not return within its timeout of {seconds:g} s."
        else:
            reason = f"It ended its process ({cause_of_death(trial.exitcode)})."
        return _Death(call and Call(*call), f"{reason}\n{stack.read()}".rstrip())


def _trial(
    request: dict[str, Any],
    deaths: dict[Call, str],
    board: mmap.mmap,
    result: IO[bytes],
    stack: IO[str],
    parent_watch: ParentWatch,
) -> None:
    parent_watch.exit_with_parent()
    faulthandler.enable(stack, all_threads=False)
    try:
        config = validate(request["given"], Path(request["folder"]), request["started"])
        run = compile_plan(config).start(request["pool"])
        guard = Guard(partial(_post, board, stack), deaths, set(request["abandoned"]))
        records.write(result, run(request["stage"], request["batch"], guard))
    except BaseException as error:
        records.write(result, explain(error))
    os._exit(0)


def _post(board: mmap.mmap, stack: IO[str], call: Call | None, seconds: float | None) -> None:
    # A timer that has gone off ends the process here, while the board still names its call.
    faulthandler.cancel_dump_traceback_later()
    text = json.dumps([call, seconds, time.monotonic()]).encode() + b"\0"
    board[: len(text)] = text
    if seconds is not None:
        faulthandler.dump_traceback_later(seconds, exit=True, file=stack)
