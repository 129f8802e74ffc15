"""Runs a stage in a process of its own, to find the events on which user code dies or hangs.

The worker starts a keeper: a fresh process that never imports user code, and so can fork safely.
For each batch the keeper forks a trial, watches which call it is in, and after a death forks
another that splits that call, until the events at fault are known and the stage is through.
A stalled machine or a kill from outside can end any trial, so an event is at fault only if it has
ended two.
"""

import faulthandler
import json
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import IO, Any, NamedTuple

from daqmill.batch import Batch
from daqmill.components.plan import compile_plan
from daqmill.config.load import validate
from daqmill.config.schema import Config
from daqmill.engine.lifeline import Lifeline
from daqmill.errors import RunError, explain
from daqmill.guard import Call, Guard
from daqmill.wire import records

DEATHS_IN_A_ROW = 5
_UNUSED_SECONDS = 60


class _Death(NamedTuple):
    call: Call | None  # None outside user code
    reason: str


class Sandbox:
    def __init__(self, config: Config, pool: str) -> None:
        self._setup = {"given": config.identity, "folder": str(config.folder), "pool": pool}
        self._keeper: subprocess.Popen[bytes] | None = None
        self._used = 0.0

    def run(self, stage: int, batch: Batch) -> Batch:
        if self._keeper is None:
            command = [sys.executable, "-P", "-m", __name__]
            self._keeper = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        assert self._keeper.stdin and self._keeper.stdout
        try:
            records.write(self._keeper.stdin, self._setup | {"stage": stage, "batch": batch})
            result: Batch | str = records.read(self._keeper.stdout)
        except (BrokenPipeError, EOFError):
            if self._keeper.wait() >= 0:
                raise RunError("the sandbox for user code does not start") from None
            self.close()
            return self.run(stage, batch)
        self._used = time.monotonic()
        if isinstance(result, str):
            raise RunError(result)
        return result

    def close_if_unused(self) -> None:
        if time.monotonic() > self._used + _UNUSED_SECONDS:
            self.close()

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.kill()
            self._keeper.wait()
            self._keeper = None


def cause_of_death(exit_code: int) -> str:
    return signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"


def _keep(requests: IO[bytes], answers: IO[bytes]) -> None:
    worker, lifeline = os.getppid(), Lifeline()
    while True:
        records.write(answers, _answer(records.read(requests), worker, lifeline))


def _answer(request: dict[str, Any], worker: int, lifeline: Lifeline) -> Batch | str:
    """The result of the stage, or why the run fails."""
    deaths: dict[Call, str] = {}
    suspects: set[Call | None] = set()
    while isinstance(found := _try(request, deaths, worker, lifeline), _Death):
        name, first, stop = found.call or (request["pool"], 0, 0)
        if stop - first <= 1 and found.call not in suspects:
            suspects.add(found.call)
            continue
        if first == stop:
            return f"{name} failed without any event. {found.reason}"
        deaths[name, first, stop] = found.reason
        if all((name, first - n, first - n + 1) in deaths for n in range(DEATHS_IN_A_ROW)):
            return f"{name} failed on {DEATHS_IN_A_ROW} events in a row. {found.reason}"
    return found


def _try(
    request: dict[str, Any], deaths: dict[Call, str], worker: int, lifeline: Lifeline
) -> Batch | str | _Death:
    board = mmap.mmap(-1, 1024)
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile("w+") as stack:
        arguments = (request, deaths, board, result, stack, lifeline)
        trial = get_context("fork").Process(target=_trial, args=arguments)
        trial.start()
        while trial.exitcode is None:
            trial.join(0.1)
            if os.getppid() != worker:
                trial.kill()
                sys.exit()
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
        return _Death(call and tuple(call), f"{reason}\n{stack.read()}".rstrip())


def _trial(
    request: dict[str, Any],
    deaths: dict[Call, str],
    board: mmap.mmap,
    result: IO[bytes],
    stack: IO[str],
    lifeline: Lifeline,
) -> None:
    lifeline.hold()
    faulthandler.enable(stack, all_threads=False)
    try:
        config = validate(request["given"], Path(request["folder"]))
        run = compile_plan(config).start(request["pool"])
        guard = Guard(partial(_post, board, stack), deaths)
        records.write(result, run(request["stage"], request["batch"], guard))
    except Exception as error:
        records.write(result, explain(error))
    os._exit(0)


def _post(board: mmap.mmap, stack: IO[str], call: Call | None, seconds: float | None) -> None:
    # A timer that has gone off ends the process here, while the board still names its call.
    faulthandler.cancel_dump_traceback_later()
    text = json.dumps([call, seconds, time.monotonic()]).encode() + b"\0"
    board[: len(text)] = text
    if seconds is not None:
        faulthandler.dump_traceback_later(seconds, exit=True, file=stack)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # What user code prints must not get among the answers.
    _answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(BrokenPipeError, EOFError):  # the worker has died
        _keep(os.fdopen(os.dup(0), "rb"), _answers)
    os._exit(0)
