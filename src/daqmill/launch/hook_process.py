"""The process that has the hooks called, beside the services.

It looks at the run directories, and forks a child for each hook that has calls due. All that it
knows is on disk, so it goes on after any crash, and a hook that dies or hangs harms nothing else.
"""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from daqmill.config.schema import Config
from daqmill.engine.parent_watch import ParentWatch
from daqmill.engine.service import TAP
from daqmill.errors import ConfigError, RunError, one_line
from daqmill.hooks.calling import make_due_calls
from daqmill.hooks.calls import RunCalls
from daqmill.hooks.failures import record_failures
from daqmill.launch.children import POLL_SECONDS, STOP_SIGNALS, ChildProcess
from daqmill.monitor import problems
from daqmill.monitor.alarms import Alarms

log = logging.getLogger(__name__)

# The run directories are looked at this often, which takes little CPU and is soon enough.
_LOOK_SECONDS = 1.0
# The wait after a failure doubles from the first of these to the second. A hiccup then costs little
# time, and a server that is down for a night costs little CPU.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 300.0
# A hook is a problem once it has failed this often in a row. Once or twice may be a hiccup.
_FAILURES_TO_ALARM = 3
# Services that end wait this long for their hooks. That is enough for a logbook, and less than the
# time that Kubernetes and systemd give by default.
ENDING_WAIT_SECONDS = 20.0
# The hooks give way to the services by this much, on the scale of `nice`.
_NICENESS = 10
_RETRY_ADVICE = "`daqmill hooks CONFIG` or the next run makes the calls that are left"


@dataclass
class _HookState:
    """How the calls of one hook are going."""

    child: ChildProcess | None = None
    failure: str = ""
    failures: int = 0  # in a row
    retry_at: float = -math.inf
    had_last_try: bool = False


class _HookScheduler:
    """The loop of the hook process."""

    def __init__(self, config: Config) -> None:
        self._config, self._watch = config, ParentWatch()
        self._hooks = {name: _HookState() for name in config.hooks}
        self._over: set[Path] = set()  # the runs that need not be looked at again
        self._unreadable: dict[Path, str] = {}  # by run, why it cannot be read now
        self._recorded: dict[str, str] | None = None  # the failures that the status shows
        self._alarms = Alarms(config, "hooks")

    def run(self, told_to_finish: int) -> dict[str, str]:
        """Go on until the descriptor is readable, and then try once more what is due.

        Returns the failure of each hook that still has calls due, or may have.
        """
        os.nice(_NICENESS)
        finishing = False
        while True:
            finishing = finishing or bool(wait([told_to_finish], 0))
            self._collect()
            self._start_what_is_due(finishing)
            children = [state.child.fileno() for state in self._hooks.values() if state.child]
            failures = {name: state.failure for name, state in self._hooks.items() if state.failure}
            ends = finishing and not children
            self._raise_alarms(failures, ends)
            if ends:
                unread = next(iter(self._unreadable.values()), "")
                return dict.fromkeys(self._hooks if unread else (), unread) | failures
            wait([*children, *[told_to_finish] * (not finishing)], _LOOK_SECONDS)

    def _collect(self) -> None:
        for name, state in self._hooks.items():
            if (child := state.child) is None or not child.has_ended:
                continue
            with closing(child):
                failure, cause = _outcome(child)
            state.child, state.failure = None, cause or failure
            state.failures = state.failures + 1 if state.failure else 0
            if state.failure:
                doubled = _FIRST_RETRY_SECONDS * 2.0 ** min(state.failures - 1, 64)
                state.retry_at = time.monotonic() + min(doubled, _LAST_RETRY_SECONDS)
                log.warning("hooks.%s failed, and will be tried again: %s", name, state.failure)

    def _start_what_is_due(self, finishing: bool) -> None:
        runs = list(self._unfinished_runs())
        for name, state in self._hooks.items():
            if state.child:
                continue
            if not (due := [calls.directory for calls in runs if calls.is_due(name)]):
                state.failure, state.failures = "", 0
            elif not state.had_last_try and (finishing or time.monotonic() >= state.retry_at):
                state.had_last_try = finishing
                call = partial(_call_hook, self._config, name, due)
                state.child = ChildProcess(f"hook {name}", call, self._watch)

    def _unfinished_runs(self) -> Iterator[RunCalls]:
        reported, self._unreadable = self._unreadable, {}
        for directory in sorted(set(self._config.output.glob("run-[0-9]*")) - self._over):
            try:
                calls = RunCalls(self._config, directory)
                calls.delete_archived_parts()
            except (OSError, ValueError, KeyError) as error:
                # The fault may pass, as on a network disk, so the run is looked at again.
                if directory.is_dir():
                    self._unreadable[directory] = cause = one_line(error)
                    if directory not in reported:
                        log.warning("the hooks leave out %s for now: %s", directory, cause)
                continue
            if calls.are_over:
                self._over.add(directory)
            yield calls

    def _raise_alarms(self, failures: dict[str, str], ends: bool) -> None:
        """A hook's alarm stays as it is until that hook has nothing left to do."""
        lasting = {
            name: failure
            for name, failure in failures.items()
            if ends or self._hooks[name].failures >= _FAILURES_TO_ALARM
        }
        if lasting != self._recorded:
            record_failures(self._config, lasting)
            self._recorded = lasting
        unsure = {name: "" for name, state in self._hooks.items() if state.child or state.failure}
        undecided = problems.of_hooks(unsure).__contains__
        self._alarms.update(problems.of_hooks(lasting), undecided, time.time(), is_last=ends)
        self._alarms.deliver()


def _outcome(child: ChildProcess) -> tuple[Any, str]:
    """The result of a child that has ended, or else why it has none."""
    try:
        result = child.result()
    except (ConfigError, RunError) as error:
        return None, str(error)
    return result, f"its process died ({child.cause_of_death})" if result is None else ""


def _call_hook(config: Config, name: str, directories: list[Path]) -> str:
    """This runs in the hook's child. Ctrl-C reaches it too, but is meant for the run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return make_due_calls(config, name, directories)


class HookProcess:
    """The parent's handle on the hook process. Without hooks there is no such process."""

    def __init__(self, config: Config, parent_watch: ParentWatch) -> None:
        self._config, self._parent_watch = config, parent_watch
        self._told_to_finish, self._finish = Pipe(duplex=False)
        self._child: ChildProcess | None = None
        self._started = -math.inf

    def keep_alive(self) -> None:
        """Start the process, or start it again if it has ended."""
        if not self._config.hooks or time.monotonic() < self._started + _LOOK_SECONDS:
            return
        if self._child is None or self._child.has_ended:
            self._start()

    def finish(self, seconds: float) -> bool:
        """Wait so long for the calls that are due. Returns whether all of them have succeeded."""
        if not self._config.hooks:
            return True
        child = self._child if self._child and not self._child.has_ended else self._start()
        self._finish.send_bytes(b"")
        began = time.monotonic()
        if not wait([child.fileno()], min(seconds, _LOOK_SECONDS)):
            log.info("waiting for the hooks: %s", ", ".join(self._config.hooks))
        while not child.has_ended and time.monotonic() < began + seconds:
            wait([child.fileno()], POLL_SECONDS)
        failures, cause = _outcome(child) if child.has_ended else (None, "")
        if failures != {}:
            names = ", ".join(f"hooks.{name}" for name in failures or self._config.hooks)
            log.warning("%s did not finish%s; %s", names, cause and f" ({cause})", _RETRY_ADVICE)
        return failures == {}

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._told_to_finish.close()
        self._finish.close()

    def _start(self) -> ChildProcess:
        if self._child:
            with closing(self._child):
                log.warning("restarting the hook process: %s", _outcome(self._child)[1])
        config, told_to_finish = self._config, self._told_to_finish.fileno()
        self._child = ChildProcess(
            "hooks", lambda: _HookScheduler(config).run(told_to_finish), self._parent_watch
        )
        self._started = time.monotonic()
        return self._child


def make_remaining_calls(config: Config) -> bool:
    """Make all calls that are due, and return whether they have succeeded."""
    with closing(ParentWatch()) as watch, closing(HookProcess(config, watch)) as process:
        return process.finish(math.inf)


@contextmanager
def beside_tap(names: list[str], config: Config, wait_seconds: float) -> Iterator[None]:
    """Have the hooks called while `daqmill serve` runs these roles, if the tap is among them."""
    with ExitStack() as stack:
        if config.hooks and {"all", TAP} & set(names):
            Alarms(config, "hooks")  # A channel that is wrong is refused here, and not in a child.
            parent_watch = stack.enter_context(closing(ParentWatch()))
            hooks = stack.enter_context(calling_hooks(config, parent_watch, wait_seconds))
            stack.enter_context(_kept_alive(hooks))
        yield


@contextmanager
def _kept_alive(hooks: HookProcess) -> Iterator[None]:
    """There is no supervisor to poll, so a thread does. It forks only if the process has died."""
    ending = threading.Event()

    def keep_alive() -> None:
        while not ending.wait(_LOOK_SECONDS):
            hooks.keep_alive()

    (thread := threading.Thread(target=keep_alive, name="hooks", daemon=True)).start()
    try:
        yield
    finally:
        ending.set()
        thread.join()


@contextmanager
def calling_hooks(
    config: Config, parent_watch: ParentWatch, wait_seconds: float
) -> Iterator[HookProcess]:
    """Have the hooks called during the block, and for up to `wait_seconds` after it."""
    with closing(HookProcess(config, parent_watch)) as process:
        process.keep_alive()
        yield process
        try:
            process.finish(wait_seconds)
        except KeyboardInterrupt:
            log.warning("the hooks were interrupted; %s", _RETRY_ADVICE)
