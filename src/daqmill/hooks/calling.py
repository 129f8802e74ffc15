"""The loading of a hook's code, and the making of the calls that are due to it."""

import inspect
import logging
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from daqmill.components.model.code import Code, bind, find
from daqmill.config.hooks import Hook
from daqmill.config.schema import Config
from daqmill.disk.directories import lock
from daqmill.errors import ConfigError, RunError, one_line, user_traceback
from daqmill.hooks.calls import RunCalls
from daqmill.runs.closed_files import closed_file
from daqmill.runs.reading import Run
from daqmill.units import SECOND, time_text

log = logging.getLogger(__name__)

# The methods that a hook may have, each with its arguments.
_METHODS = {"closed": ("self", "run", "file"), "ended": ("self", "run")}


class _Overdue(BaseException):
    """A call has passed its timeout. It is no Exception, so that retrying code lets it through."""


def load_hook(config: Config, name: str) -> Code:
    """Import a hook, and check its methods and parameters. Raises ConfigError."""
    section, where = config.hooks[name], f"hooks.{name}"
    target = find(section.use, config.directory, where)
    methods = [method for method in _METHODS if hasattr(target, method)]
    if not (inspect.isclass(target) and methods):
        raise ConfigError(f"{where}.use: a hook is a class with `closed`, `ended` or both")
    for method in methods:
        function, arguments = getattr(target, method), _METHODS[method]
        try:
            inspect.signature(function).bind(*arguments)
            fits = not inspect.iscoroutinefunction(function)
        except TypeError:
            fits = False
        if not fits:
            raise ConfigError(f"{where}.use: write `def {method}({', '.join(arguments)})`")
    given = section.model_extra or {}
    return bind(target, "hook", given, config.directory, where, Hook.model_fields)


def make_due_calls(config: Config, name: str, directories: Iterable[Path]) -> str:
    """Make the calls that these runs owe to one hook. Returns the first failure, or "".

    A call that fails does not keep the hook from other files, but a run's `ended` waits until all
    its `closed` have succeeded. This must run on the main thread, which gets the timeouts.
    """
    timeout, failures = config.hooks[name].timeout, list[str]()
    path = config.output / f".{config.partition}.{name}.hook-lock"
    with lock(path, f"another process is calling hooks.{name}", timeout / SECOND):
        code = load_hook(config, name)
        hook: Any = None

        def succeeds(what: str, method: str, arguments: Callable[[], Iterable[Any]]) -> bool:
            nonlocal hook
            try:
                with _deadline(timeout):
                    hook = code.target(**code.values) if hook is None else hook
                    if hasattr(hook, method):
                        getattr(hook, method)(*arguments())
            except (Exception, SystemExit, _Overdue) as error:
                foreseen = isinstance(error, RunError | _Overdue)
                failures.append(f"{what}: {error if foreseen else one_line(error)}")
                if len(failures) == 1 and not foreseen and code.is_user_code:
                    log.warning("`%s` failed:\n%s", method, user_traceback(error).rstrip())
                return False
            return True

        for directory in directories:
            _call_for_run(RunCalls(config, directory), name, succeeds)
    return next(iter(failures), "")


def _call_for_run(calls: RunCalls, name: str, succeeds: Callable[..., bool]) -> None:
    directory = calls.directory
    opened: list[Run] = []

    def run() -> Run:
        """The run is opened within a call, so that a damaged one fails only its own calls."""
        opened[:] = opened or [Run(directory)]
        return opened[0]

    for part in calls.parts_due(name):

        def run_and_file(part: str = part) -> list[Any]:
            return [run(), closed_file(directory / part, run().summary.get("files", {}))]

        if succeeds(f"{directory.name}/{part}", "closed", run_and_file):
            calls.record(name, part)
    is_last = calls.is_ending_due(name) and not calls.parts_due(name)
    if is_last and succeeds(directory.name, "ended", lambda: [run()]):
        calls.record(name, calls.ending)


@contextmanager
def _deadline(timeout: int) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _Overdue(f"the call took longer than its `timeout` of {time_text(timeout)}")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, timeout / SECOND)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
