"""The thread that watches the controller, logs its problems, and sends them to people."""

import json
import logging
import math
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, Self

from daqmill.config.schema import Config
from daqmill.disk.directories import run_directory
from daqmill.engine.loop import Bus, Engine
from daqmill.engine.service import CONTROLLER, PlotCall
from daqmill.errors import RunError
from daqmill.monitor import problem_log, problems
from daqmill.monitor.alarms import LAST_WAIT_SECONDS, Alarms
from daqmill.monitor.live_status import LiveStatus
from daqmill.runs import unfinished
from daqmill.runs.formatting import ACTIVE_STATES
from daqmill.runs.ledger import RUNNING, Ledger
from daqmill.services.context import ServiceContext
from daqmill.wire.messages_pb2 import PlotRequest

log = logging.getLogger(__name__)

# The engine answers between two events, so one that takes this long is taken to be stuck.
STATUS_TIMEOUT_SECONDS = 5
# The API lists this many runs, which keeps its answer small.
_MOST_RUNS = 1000
# Problems are looked for this often, which is sooner than a person would notice one.
_SAMPLE_SECONDS = 0.5
# Problems that last are stored again this often. A crash makes them seem shorter by at most this.
_STORE_SECONDS = 5.0


class Observer:
    """A thread that samples the controller, so that problems are logged and sent to people."""

    def __init__(self, engine: Engine, bus: Bus, context: ServiceContext) -> None:
        self._engine, self._bus, self.context = engine, bus, context
        self._live_status = LiveStatus(context, time.monotonic())
        self._problem_log = problem_log.ProblemLog(_problems_of_latest_run(context.config))
        self._alarms, self._delivery = Alarms(context.config, "controller"), ExitStack()
        # A controller that has been restarted does not know that the last run failed.
        self._earlier_failure = problems.of_latest_run(context.config)
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._noted_run: int | None = None  # the run whose taking up is in the log
        self._noted_death = -math.inf  # the time of the latest death that is in the log
        self._stored = (-math.inf, 0)  # when the run's problems were stored, and their revision
        # These two come from disks, so only the thread renews them. A request never waits for that.
        self._hook_problems: dict[str, str] = {}
        self._unfinished: list[int] = []
        self._has_read_ledger = False

    def __enter__(self) -> Self:
        self._delivery.enter_context(self._alarms.delivering())
        threading.Thread(target=self._keep_sampling, name="observer", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._delivery.close()

    def conclude(self, raw: dict[str, Any], failure: str) -> None:
        """Send the last alarms. `raw` is the status of a controller that has ended with its run."""
        self._closing.set()
        raw = raw | {"run": raw["run"] or self.context.run, "failure": failure, "absent": []}
        with self._lock:
            status = self._live_status.sample(raw, time.monotonic())
            status |= {"broker_connected": True, "just_started": False}
            self._raise_alarms(status, problems.find(status, self.context.config), is_last=True)
        self._alarms.wait_for_delivery(LAST_WAIT_SECONDS)

    def runs(self, most: int = _MOST_RUNS) -> list[dict[str, Any]]:
        config = self.context.config
        with closing(Ledger(config.output)) as ledger:
            entries = ledger.runs(config.partition, most)
        return [unfinished.listed(config.output, entry) for entry in entries]

    def status(self) -> dict[str, Any]:
        """The status now. Raises TimeoutError if the controller does not answer."""
        raw = self._engine.status(STATUS_TIMEOUT_SECONDS).get(CONTROLLER)
        if raw is None:
            raise TimeoutError
        with self._lock:
            status = self._live_status.sample(raw, time.monotonic())
            status["broker_connected"] = self._bus.connected
            if not self._closing.is_set() and (raw["run"] or not status["just_started"]):
                run = raw["run"] if raw["state"] in ACTIVE_STATES else None
                self._note_restarts(raw, run)
                found = problems.find(status, self.context.config)
                found |= {} if raw["run"] else self._earlier_failure
                # A new controller cannot tell yet whether its predecessor's problems are over.
                is_unsure = status["just_started"] and run is not None and run == raw["taken_up"]
                logged = {problems.logged_key(key): text for key, text in found.items()}
                # The hook process sends its own alarms.
                self._problem_log.update(logged | self._hook_problems, run, time.time(), is_unsure)
                self._raise_alarms(status, found)
            status["problems"] = self._problem_log.entries()
        return status | {"unfinished": self._unfinished}

    def _keep_sampling(self) -> None:
        while not self._closing.wait(_SAMPLE_SECONDS):
            try:
                self._ask_for_hook_failures()
                status = self.status()
                self._store_problems(status)
                self._find_unfinished_runs(status)
            except TimeoutError:
                pass
            except Exception:  # One bad sample must not end the alarms for the rest of the night.
                log.exception("the status could not be sampled")

    def _ask_for_hook_failures(self) -> None:
        """The hooks run beside the tap, which may be on another host."""

        def answered(text: str, refusal: Exception | None) -> None:
            if refusal is None:
                self._hook_problems = problems.of_hooks(json.loads(text))

        if self.context.config.hooks:
            request = PlotRequest(action=PlotRequest.HOOK_FAILURES)
            self._engine.signal(CONTROLLER, PlotCall(request, answered))

    def _note_restarts(self, raw: dict[str, Any], run: int | None) -> None:
        if raw["taken_up"] not in (None, self._noted_run):
            self._noted_run = raw["taken_up"]
            text = f"The controller was restarted, and has taken up run {self._noted_run} again."
            self._problem_log.note_restart(text, self._noted_run, time.time())
        for died_at, addresses in raw["deaths"]:
            if died_at > self._noted_death:
                self._problem_log.note_restart(problems.death_text(addresses), run, time.time())
        self._noted_death = max([self._noted_death, *(at for at, _ in raw["deaths"])])

    def _store_problems(self, status: dict[str, Any]) -> None:
        """A run's directory is left alone once the run has ended, since hooks then copy it."""
        summary, now = status["summary"], time.monotonic()
        if status["state"] not in ACTIVE_STATES or (summary and summary["status"] != RUNNING):
            return
        with self._lock:
            entries, revision = self._problem_log.of_run(status["run"]), self._problem_log.revision
        lasting = any(entry["until"] is None for entry in entries)
        is_due = revision != self._stored[1] or (lasting and now > self._stored[0] + _STORE_SECONDS)
        if entries and is_due:
            self._stored = now, revision
            problem_log.store(run_directory(self.context.config.output, status["run"]), entries)

    def _find_unfinished_runs(self, status: dict[str, Any]) -> None:
        """Runs are left unfinished before a controller starts, and may be finished at any time."""
        is_opening = status["busy"] and status["state"] not in ACTIVE_STATES
        if is_opening or (self._has_read_ledger and not self._unfinished):
            return
        config = self.context.config
        with suppress(RunError), closing(Ledger(config.output)) as ledger:
            earlier = map(ledger.entry, self._unfinished)
            entries = earlier if self._has_read_ledger else ledger.runs(config.partition)
            found = (each for each in entries if unfinished.is_unfinished(config.output, each))
            self._unfinished, self._has_read_ledger = [each.number for each in found], True

    def _raise_alarms(
        self, status: dict[str, Any], found: dict[str, str], is_last: bool = False
    ) -> None:
        remark = "" if status["state"] in ACTIVE_STATES else "No run is going on."
        undecided = partial(problems.is_undecided, status)
        self._alarms.update(found, undecided, time.time(), is_last, remark)


def _problems_of_latest_run(config: Config) -> list[problem_log.Entry]:
    # The controller reports a ledger that cannot be read.
    with suppress(RunError, OSError), closing(Ledger(config.output)) as ledger:
        for entry in ledger.runs(config.partition, 1):
            directory = run_directory(config.output, entry.number)
            return problem_log.stored(directory, run_has_ended=entry.status != RUNNING)
    return []
