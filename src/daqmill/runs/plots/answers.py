"""Answers the queries of pages, and makes each picture once for all who look at it."""

import json
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, TypeVar

import xxhash
from numpy.typing import NDArray

from daqmill.errors import RunError, explain
from daqmill.runs.plots.contents import RunContents, StoredRuns, stored_contents, stored_version
from daqmill.runs.plots.packing import compact
from daqmill.runs.plots.queries import PlotQueries, Query, RatesQuery, RunsQuery

K = TypeVar("K")

# A page waits between two requests for as long as it is told. One viewer gets the short time, so a
# hit soon shows. Five get the long one, so they cost the run little.
_SHORT_WAIT_SECONDS, _LONG_WAIT_SECONDS = 0.4, 1.0
# Requests are counted over several waits, so that the wait is steady.
_REQUESTS_COUNTED_SECONDS = 5
# Pages get the long wait when they ask this often, and a shorter one in proportion below that.
_BUSY_REQUESTS_A_SECOND = 5
# A picture that takes long is renewed so seldom that it takes at most this share of a core.
_PICTURE_CORE_SHARE = 0.03
# So many pictures are kept, which is enough for several screens of different plots.
_MOST_PICTURES = 128
# So many stored runs are kept in memory: one that is shown, and a few that are laid over it.
_MOST_STORED_RUNS = 3


@dataclass(frozen=True)
class _Answer:
    """The answer to one query, as JSON."""

    text: str
    tag: str
    version: object  # of the run when this was made
    made: float  # on the monotonic clock
    core_seconds: float  # that it took to make


@dataclass(frozen=True)
class _Reset:
    """The counts that a run had when someone reset the display."""

    run: int
    at: float
    counts: dict[str, NDArray[Any]]


class PlotAnswers:
    """The plots of the runs in one output directory. Only one thread at a time may use it."""

    def __init__(self, runs: StoredRuns) -> None:
        self._runs = runs
        self._answers: dict[object, _Answer] = {}
        self._stored: dict[int, RunContents] = {}
        self._reset: _Reset | None = None
        self._asked_at: deque[float] = deque()  # of the latest requests, on the monotonic clock
        self._wait_seconds = _LONG_WAIT_SECONDS

    def answer(
        self, asked: PlotQueries, latest: int, open_run: RunContents | None, quiet: bool = False
    ) -> str:
        """The answers as JSON. `quiet` says that the open run has nothing left to write."""
        run = asked.run or latest
        # A run that is named is laid over another, or is looked at by itself, so it is shown whole.
        reset = self._reset if self._reset and self._reset.run == run and not asked.run else None
        head: dict[str, Any] = {"run": run or None, "reset": reset and reset.at, "open": False}
        try:
            contents = self._contents(run, open_run)
        except (RunError, OSError) as error:
            return json.dumps(head | {"failure": explain(error), "answers": []})
        self._wait_seconds = head["wait"] = self._pace() if contents.is_open else _LONG_WAIT_SECONDS
        if contents.is_open and contents.rates:
            head |= {"open": True, "now": time.time(), "written": contents.rates["until"]}
        answers = (self._as_json(query, contents, reset, quiet) for query in asked.queries)
        return f'{json.dumps(head)[:-1]}, "answers": [{", ".join(answers)}]}}'

    def reset(self, run: int, open_run: RunContents | None) -> None:
        """From now on, show the histograms of this run without the counts that they have now."""
        contents = self._contents(run, open_run)
        counts = {name: compact(contents.counts(name)) for name in contents.sections}
        self._reset = _Reset(run, time.time(), counts)

    def restore(self) -> None:
        self._reset = None

    def _pace(self) -> float:
        """Count a request, and return the seconds that its page is to wait before the next."""
        self._asked_at.append(now := time.monotonic())
        while self._asked_at[0] < now - _REQUESTS_COUNTED_SECONDS:
            self._asked_at.popleft()
        load = len(self._asked_at) / _REQUESTS_COUNTED_SECONDS / _BUSY_REQUESTS_A_SECOND
        return max(min(load, 1) * _LONG_WAIT_SECONDS, _SHORT_WAIT_SECONDS)

    def _contents(self, run: int, open_run: RunContents | None) -> RunContents:
        if open_run is not None and open_run.summary["run"] == run:
            return open_run
        if not run:
            raise RunError("no run has been taken since the controller started")
        directory = self._runs.directory(run)
        contents = self._stored.get(run)
        if contents is None or contents.version != stored_version(directory):
            contents = stored_contents(directory)
        _keep(self._stored, run, contents, _MOST_STORED_RUNS)
        return contents

    def _as_json(
        self, query: Query, contents: RunContents, reset: _Reset | None, quiet: bool
    ) -> str:
        key = contents.directory, query.model_copy(update={"have": ""}), reset and reset.at
        now, known = time.monotonic(), self._answers.get(key)
        moves = isinstance(query, RunsQuery) or (isinstance(query, RatesQuery) and contents.is_open)
        is_current = known is not None and known.version == contents.version and not moves
        # A picture serves all who ask within one wait. Rates have only one new value a second.
        lasts = _LONG_WAIT_SECONDS if moves else self._wait_seconds
        lasts = max(lasts, known.core_seconds / _PICTURE_CORE_SHARE) if known else 0
        # The last picture of an open run must not pass for that of the run when it has ended.
        serves = known and contents.is_open and now < known.made + lasts
        if known is None or not (is_current or serves):
            try:
                known = self._make(query, contents, reset, quiet)
            except Exception as error:  # One plot must not take the others away.
                return json.dumps({"failure": explain(error)})
        _keep(self._answers, key, known, _MOST_PICTURES)
        age = 0 if is_current else max(now - known.made, 0)
        data = "" if query.have == known.tag else f', "data": {known.text}'
        return f'{{"tag": "{known.tag}", "age": {age:.2f}{data}}}'

    def _make(
        self, query: Query, contents: RunContents, reset: _Reset | None, quiet: bool
    ) -> _Answer:
        made, began = time.monotonic(), time.thread_time()
        if isinstance(query, RunsQuery):
            data: Any = self._runs.numbers()
        else:
            now = time.time() if contents.is_open else None
            data = contents.answer(query, reset.counts if reset else None, now, quiet)
        text = json.dumps(data, allow_nan=False)
        tag = xxhash.xxh3_64_hexdigest(text.encode())
        return _Answer(text, tag, contents.version, made, time.thread_time() - began)


def _keep(cache: dict[K, Any], key: K, value: object, most: int) -> None:
    """Put a value into a cache, which drops the one that has been unused for longest."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > most:
        del cache[next(iter(cache))]
