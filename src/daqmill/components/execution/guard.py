"""Calls into user code, so that an event that breaks it costs only that event."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from daqmill.errors import RunError, user_traceback

T = TypeVar("T")

FAILURES_IN_A_ROW = 100
_PIECES = 128
_SECONDS_A_CALL = 0.5
_FIRST_ROWS = 4

# A component's name, and the start and stop of the rows of a call.
Call = tuple[str, int, int]
Watch = Callable[[Call | None, float | None], None]


def unwatched(_call: Call | None, _seconds: float | None) -> None:
    pass


@dataclass(frozen=True)
class Outcome(Generic[T]):
    results: list[T]  # in order; together they cover the rows that did not fail
    failures: dict[int, str]  # tracebacks, by row


@dataclass
class Guard:
    """Runs a component over rows, in pieces that it should finish well within its timeout.

    `watch` hears of each call before it starts, with the seconds that it may take (None: any),
    and hears None when it is over. `deaths` holds the calls that have killed or hung an earlier
    process, with the reason: they are split up or, if they are of one row, failed.
    """

    watch: Watch = unwatched
    deaths: Mapping[Call, str] = field(default_factory=dict)
    calls: int = 0  # those that have ended
    _rows_a_call: dict[str, int] = field(default_factory=dict)

    def run(
        self, name: str, rows: int, call: Callable[[int, int], T], timeout: float
    ) -> Outcome[T]:
        """Apply `call(start, stop)` to all of `range(rows)`; with no rows, once to none.

        `call` must treat each row on its own, and `name` must be unique within a stage. Raises
        RunError if many rows in a row fail.
        """
        outcome: Outcome[T] = Outcome([], {})
        if name not in self._rows_a_call or not rows:
            self._start(name, call, outcome if not rows else Outcome([], {}))
        start = streak = 0
        while start < rows:
            # After a death the pieces must be the same in every process, for `deaths` to match.
            step = rows if self.deaths else self._rows_a_call[name]
            pending = [(start, min(start + step, rows))]
            start = pending[0][1]
            while pending:
                first, stop = pending.pop()
                failure = self.deaths.get((name, first, stop))
                pieces = _PIECES if failure else 2
                failure = failure or self._attempt((name, first, stop), call, timeout, outcome)
                if failure is None:
                    streak = 0
                elif stop - first > 1:
                    size = -(-(stop - first) // pieces)
                    pending += [(at, min(at + size, stop)) for at in range(first, stop, size)][::-1]
                else:
                    outcome.failures[first] = failure
                    streak += 1
                    if streak == FAILURES_IN_A_ROW:
                        raise RunError(f"{name} failed on {streak} events in a row:\n{failure}")
        return outcome

    def _start(self, name: str, call: Callable[[int, int], T], outcome: Outcome[T]) -> None:
        """A call without rows is not timed: that is where code compiles or loads a model."""
        self._attempt((name, 0, 0), call, None, outcome)
        self._rows_a_call.setdefault(name, _FIRST_ROWS)

    def _attempt(
        self, which: Call, call: Callable[[int, int], T], timeout: float | None, outcome: Outcome[T]
    ) -> str | None:
        name, first, stop = which
        self.watch(which, timeout)
        began = time.perf_counter()
        try:
            outcome.results.append(call(first, stop))
        except RunError:
            raise
        except BaseException as error:
            return user_traceback(error)
        finally:
            self.calls += 1
            self.watch(None, None)
        if timeout is not None:
            seconds = min(_SECONDS_A_CALL, timeout / 10)
            fit = int((stop - first) * seconds / (time.perf_counter() - began + 1e-6)) + 1
            before = self._rows_a_call[name]
            self._rows_a_call[name] = max(fit, before) if fit > stop - first else fit
        return None
