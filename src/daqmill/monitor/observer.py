"""The controller's status as users see it, with rates, health and a log of problems."""

import logging
import threading
import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from daqmill.engine.loop import Bus, Engine
from daqmill.engine.service import CONTROLLER, TAP
from daqmill.monitor import problems
from daqmill.monitor.alarms import LAST_WAIT_SECONDS, Alarms
from daqmill.runs.formatting import ACTIVE_STATES, main_counts
from daqmill.runs.ledger import Ledger
from daqmill.services.context import ServiceContext
from daqmill.services.protocol import seb_of
from daqmill.units import SECOND

log = logging.getLogger(__name__)

# The engine answers between two events, so one that takes this long is taken to be stuck.
STATUS_TIMEOUT_SECONDS = 5
# Services that start together have all sent a heartbeat by this time. Absence counts after it.
_STARTUP_SECONDS = 5
# The API lists this many runs, which keeps its answer small.
_MOST_RUNS = 1000
# Rates are taken over 4 s, which evens out the commits and still shows a change soon.
_SAMPLE_SECONDS, _RATE_SAMPLES = 0.5, 8
# A buffer that is filled to this fraction is reported as full, shortly before it holds up data.
_FULL_FRACTION = 0.9


@dataclass(frozen=True)
class Snapshot:
    """The status at one moment."""

    status: dict[str, Any]  # as /api/status gives it


class Observer:
    """A thread that samples the controller, so that problems are logged and sent to people."""

    def __init__(self, engine: Engine, bus: Bus, context: ServiceContext) -> None:
        self._engine, self._bus, self.context = engine, bus, context
        self._samples: deque[tuple[float, dict[tuple[str, str], float]]] = deque(
            maxlen=_RATE_SAMPLES
        )
        self._problem_log = problems.ProblemLog()
        self._alarms, self._delivery = Alarms(context.config, "controller"), ExitStack()
        # A controller that has been restarted does not know that the last run failed.
        self._earlier_failure = problems.of_latest_run(context.config)
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._run: int | None = None
        self._began = self._listening_since = self._caught_up_at = time.monotonic()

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
            status = self._status(raw, time.monotonic()) | {"broker_connected": True}
            self._raise_alarms(status, problems.find(status, self.context.config), is_last=True)
        self._alarms.wait_for_delivery(LAST_WAIT_SECONDS)

    def runs(self, most: int = _MOST_RUNS) -> list[dict[str, Any]]:
        config = self.context.config
        with closing(Ledger(config.output)) as ledger:
            return [entry.listed() for entry in ledger.runs(config.partition, most)]

    def snapshot(self) -> Snapshot:
        """The status now. Raises TimeoutError if the controller does not answer."""
        raw = self._engine.status(STATUS_TIMEOUT_SECONDS).get(CONTROLLER)
        if raw is None:
            raise TimeoutError
        with self._lock:
            status = self._status(raw, now := time.monotonic())
            if not self._closing.is_set() and (raw["run"] or now > self._began + _STARTUP_SECONDS):
                found = problems.find(status, self.context.config)
                found |= {} if raw["run"] else self._earlier_failure
                self._problem_log.update(found, time.time())
                self._raise_alarms(status, found)
            status["problems"] = self._problem_log.entries()
        return Snapshot(status)

    def _keep_sampling(self) -> None:
        while not self._closing.wait(_SAMPLE_SECONDS):
            try:
                self.snapshot()
            except TimeoutError:
                pass
            except Exception:  # One bad sample must not end the alarms for the rest of the night.
                log.exception("the status could not be sampled")

    def _raise_alarms(
        self, status: dict[str, Any], found: dict[str, str], is_last: bool = False
    ) -> None:
        remark = "" if status["state"] in ACTIVE_STATES else "No run is going on."
        undecided = partial(problems.is_undecided, status)
        self._alarms.update(found, undecided, time.time(), is_last, remark)

    def _status(self, raw: dict[str, Any], now: float) -> dict[str, Any]:
        if raw["run"] != self._run:
            self._samples.clear()
            # After a restart of the controller, the run is older than this observer.
            self._run, self._listening_since = raw["run"], now - raw.get("seconds", 0)
        if raw["state"] != "running":
            self._listening_since = now
        rates, summary = self._rates(raw, now), raw.get("summary") or None
        status = {key: raw[key] for key in ("partition", "state", "busy", "run", "failure")}
        status |= {key: raw.get(key) for key in ("terms", "seconds")}
        status |= {
            "absent": raw["absent"],
            "unreachable": raw.get("unreachable", {}) if raw["busy"] else {},
            "disk": raw.get("disk") if raw["busy"] else None,
            "conditions": raw.get("conditions", {}) if raw["busy"] else {},
            "broker_connected": self._bus.connected,
            "rates": {key: rates.get((TAP, key), 0.0) for key in main_counts(None)},
            "stalled_seconds": self._stalled_seconds(raw, now),
            "sources": {
                name: self._source(name, raw, rates, now) for name in self.context.config.sources
            },
            "pools": self._pools(raw["services"], rates),
            "modules": raw["modules"],
            "summary": summary,
        }
        return status

    def _stalled_seconds(self, raw: dict[str, Any], now: float) -> float:
        """How long data have waited without a commit. Waiting for a slow source does not count."""
        if raw["state"] not in ("running", "draining"):
            self._caught_up_at = now
            return 0.0
        age: float = raw["gauges"]["commit_age_seconds"]
        sending = (gauges for gauges in raw["services"].values() if gauges.get("rows_total"))
        newer = (gauges["data_age_seconds"] < age for gauges in sending)
        if not raw["gauges"]["slices_in_flight"] and not any(newer):
            self._caught_up_at = now
        return min(age, now - self._caught_up_at)

    def _rates(self, raw: dict[str, Any], now: float) -> dict[tuple[str, str], float]:
        """The rise per second of each counter, by the service's address and the counter's name."""
        totals = {
            (address, name): value
            for address, gauges in raw["services"].items()
            for name, value in gauges.items()
            if name.endswith("_total")
        }
        totals |= {(TAP, key): count for key, count in main_counts(raw.get("summary")).items()}
        if not self._samples or now >= self._samples[-1][0] + 0.9 * _SAMPLE_SECONDS:
            self._samples.append((now, totals))
        rates = {}
        for key, value in totals.items() if raw["state"] in ACTIVE_STATES else ():
            # A counter starts again when its service does.
            then, before = next(
                (
                    (at, past[key])
                    for at, past in self._samples
                    if past.get(key, value + 1) <= value
                ),
                (now, value),
            )
            rates[key] = (value - before) / max(now - then, _SAMPLE_SECONDS)
        return rates

    def _source(
        self, name: str, raw: dict[str, Any], rates: dict[tuple[str, str], float], now: float
    ) -> dict[str, Any]:
        source, address = self.context.config.sources[name], seb_of(name)
        gauges, active = raw["services"].get(address, {}), raw["state"] in ACTIVE_STATES
        fill = min(gauges.get("buffer_bytes", 0) / gauges.get("buffer_capacity_bytes", 1), 1)
        age = gauges.get("data_age_seconds", 0)
        # Nothing is read during a pause, so that time does not count against a source.
        overdue = min(age, now - self._listening_since) > source.timeout / SECOND
        # The first of these that holds is the health of the source.
        conditions = {
            "left out": active and name in raw["terms"].get("without", ()),
            "down": address not in raw["services"],
            "ready": not active,
            "paused": raw["state"] == "paused",
            "silent": gauges.get("silent"),
            "ended": gauges.get("ended"),
            "full": source.live and fill >= _FULL_FRACTION,
            "quiet": source.live and overdue,
            "waiting": not gauges.get("rows_total"),
        }
        return {
            "health": next((health for health, holds in conditions.items() if holds), "ok"),
            # At the start of a run, a front end has its timeout in which to come up.
            "outage": bool(active and gauges.get("outage") and (gauges["rows_total"] or overdue)),
            "live": source.live,
            "optional": source.role == "optional",
            "rate": rates.get((address, "rows_total"), 0.0),
            "byte_rate": rates.get((address, "bytes_total"), 0.0),
            "lost_rate": rates.get((address, "lost_total"), 0.0),
            "fill": fill,
            "data_age": age if gauges else None,
        }

    def _pools(
        self, services: dict[str, Any], rates: dict[tuple[str, str], float]
    ) -> dict[str, Any]:
        pools = {}
        for pool in dict.fromkeys(stage.pool for stage in self.context.plan.stages):
            workers = [address for address in services if address.partition(".")[0] == pool]
            busy, events = (
                sum(rates.get((worker, name), 0.0) for worker in workers)
                for name in ("busy_seconds_total", "events_total")
            )
            occupancy = min(busy / max(len(workers), 1), 1)
            pools[pool] = {"workers": len(workers), "occupancy": occupancy, "rate": events}
        return pools
