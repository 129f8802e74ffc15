"""Calls user code in pieces, so that an event that breaks it costs only that event."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from daqmill.data.arrays import while_compiling
from daqmill.errors import RunError, user_traceback

T = TypeVar("T")

# After this many failures in a row, the code is at fault and not the events, so the run fails.
FAILURES_IN_A_ROW = 100
# Each try after a death costs a new process, so such a call is split into many pieces at once.
_PIECES_AFTER_A_DEATH = 128
# A call should take about this long: its overhead is then negligible, and a hang shows soon.
_CALL_SECONDS = 0.5
# The first timed call is small, because nothing is known yet of how slow the code is.
_FIRST_CALL_ROWS = 4
# An error's message may hold a whole array. The summary quotes about two lines of a terminal.
_ERROR_CHARACTERS = 200


class Call(NamedTuple):
    """One call of user code, on the rows from `first` to before `stop`."""

    component: str
    label: str  # what messages call it, which also tells the versions of a component apart
    first: int
    stop: int


Watch = Callable[[Call | None, float | None], None]


class ComponentError(RunError):
    """A RunError whose message already names the component or condition that caused it."""


@dataclass(frozen=True)
class Failure:
    """Why user code failed on an event."""

    detail: str  # the traceback, or how the process died
    error: str  # the error's type and the start of its message, or how the process died
    cause: str  # one short line that is the same for all events that fail in the same way

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        cause = type(error).__name__
        for frame, line in traceback.walk_tb(error.__traceback__):
            if not frame.f_globals.get("__name__", "").startswith("daqmill."):
                cause += f", {Path(frame.f_code.co_filename).name}, line {line}"
                break
        # This gives a text even if the `__str__` of the user's exception raises.
        message = str(traceback.TracebackException.from_exception(error, limit=0))
        text = ": ".join([type(error).__name__, *message.strip().splitlines()[:1]])
        return cls(user_traceback(error), text[:_ERROR_CHARACTERS], cause)

    @classmethod
    def of_death(cls, reason: str) -> "Failure":
        """`reason` is a line that says how the process died, which its stack may follow."""
        line = reason.splitlines()[0]
        return cls(reason, line, line)


class RepeatedFailure(ComponentError):
    """A component has failed on so many events in a row that the run cannot go on."""

    def __init__(self, name: str, last: Failure) -> None:
        super().__init__(f"{name} failed on {FAILURES_IN_A_ROW} events in a row:\n{last.detail}")
        self.last = last


def unwatched(_call: Call | None, _seconds: float | None) -> None:
    """The watch of a guard whose calls nobody times."""


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What came of running a component over some rows."""

    results: list[T]  # in order; together they cover the rows that did not fail
    failures: dict[int, Failure]  # by row


@dataclass
class Guard:
    """Runs a component over rows, in pieces that it should finish well within its timeout.

    `watch` hears of each call before it starts, with the seconds that it may take (None: any),
    and hears None when it is over. `deaths` holds the calls that have killed or hung an earlier
    process, with the reason: they are split up or, if they are of one row, failed. The
    components in `abandoned_components` have done so too, and are not to be called at all.
    """

    watch: Watch = unwatched
    deaths: Mapping[Call, str] = field(default_factory=dict)
    abandoned_components: set[str] = field(default_factory=set)
    component: str = ""  # the name of the component whose turn it is in the stage
    calls: int = 0  # the number of calls that have ended
    _rows_per_call: dict[str, int] = field(default_factory=dict)

    def run(
        self,
        label: str,
        rows: int,
        call: Callable[[int, int], T],
        timeout: float,
        warm_up_timeout: float | None = None,
        is_quick: bool = False,
    ) -> Outcome[T]:
        """Apply `call(start, stop)` to all of `range(rows)`; with no rows, once to none.

        `call` must treat each row on its own, and `label` must be unique within a stage. Raises
        RepeatedFailure if many rows in a row fail. The first call has no rows and a timeout of its
        own, because that is where code compiles or loads a model. Code that `is_quick` is not
        timed on a few rows first, since pieces have to be joined again.
        """
        outcome: Outcome[T] = Outcome([], {})
        call_on = partial(Call, self.component, label)
        if label not in self._rows_per_call or not rows:
            self._attempt(
                call_on(0, 0), call, warm_up_timeout, Outcome([], {}) if rows else outcome
            )
            self._rows_per_call.setdefault(label, sys.maxsize if is_quick else _FIRST_CALL_ROWS)
        start = streak = 0
        while start < rows:
            # After a death the pieces must be the same in every process, for `deaths` to match.
            step = rows if self.deaths else self._rows_per_call[label]
            pending = [(start, min(start + step, rows))]
            start = pending[0][1]
            while pending:
                first, stop = pending.pop()
                failure: Failure | None
                if reason := self.deaths.get(call_on(first, stop)):
                    failure, pieces = Failure.of_death(reason), _PIECES_AFTER_A_DEATH
                else:
                    failure, pieces = self._attempt(call_on(first, stop), call, timeout, outcome), 2
                if failure is None:
                    streak = 0
                elif stop - first > 1:
                    size = -(-(stop - first) // pieces)
                    pending += [(at, min(at + size, stop)) for at in range(first, stop, size)][::-1]
                else:
                    outcome.failures[first] = failure
                    streak += 1
                    if streak == FAILURES_IN_A_ROW:
                        raise RepeatedFailure(label, failure)
        return outcome

    @contextmanager
    def _without_timeout(self, which: Call, timeout: float | None) -> Iterator[None]:
        """Lift the timeout of a running call. It begins anew afterwards."""
        self.watch(which, None)
        try:
            yield
        finally:
            self.watch(which, timeout)

    def _attempt(
        self, which: Call, call: Callable[[int, int], T], timeout: float | None, outcome: Outcome[T]
    ) -> Failure | None:
        _, label, first, stop = which
        self.watch(which, timeout)
        token = while_compiling.set(partial(self._without_timeout, which, timeout))
        began = time.perf_counter()
        try:
            outcome.results.append(call(first, stop))
        except RunError:
            raise
        except BaseException as error:
            return Failure.of(error)
        finally:
            while_compiling.reset(token)
            self.calls += 1
            self.watch(None, None)
        if timeout is not None and stop > first:
            seconds = min(_CALL_SECONDS, timeout / 10)
            fit = int((stop - first) * seconds / (time.perf_counter() - began + 1e-6)) + 1
            before = self._rows_per_call[label]
            self._rows_per_call[label] = max(fit, before) if fit > stop - first else fit
        return None
