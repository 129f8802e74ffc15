"""The controller's status as users see it, with the rates and the health of each source."""

from typing import Any

from daqmill.engine.service import TAP
from daqmill.monitor.counter_rates import CounterRates, RecurringLoss
from daqmill.runs.formatting import ACTIVE_STATES, main_counts
from daqmill.services.context import ServiceContext
from daqmill.services.protocol import seb_of
from daqmill.units import SECOND

# A new controller has reached the broker and heard all services by this time.
STARTUP_SECONDS = 5
# A buffer that is filled to this fraction is reported as full, shortly before it holds up data.
_FULL_FRACTION = 0.9

# The rise per second of each counter, by the service's address and the counter's name.
_Rates = dict[tuple[str, str], float]


class LiveStatus:
    """Makes the status from samples of what the controller knows. It has no clock and no I/O."""

    def __init__(self, context: ServiceContext, now: float) -> None:
        self._context, self._run = context, None
        self._began = self._listening_since = self._caught_up_at = now
        self._rates = CounterRates[tuple[str, str]]()
        self._losses: dict[tuple[str, str], RecurringLoss] = {}  # by kind and source
        self._causes: dict[str, str] = {}  # by source, why it was not connected in the last sample

    def sample(self, raw: dict[str, Any], now: float) -> dict[str, Any]:
        """The status that follows from `raw`, which is what `RunControl.status` gives."""
        if raw["run"] != self._run:
            self._rates, self._losses = CounterRates(), {}
            # After a restart of the controller, the run is older than this object.
            self._run, self._listening_since = raw["run"], now - raw.get("seconds", 0)
        if raw["state"] != "running":
            self._listening_since = now
        summary = raw.get("summary") or None
        rates = self._rates.update(_totals(raw) if raw["state"] in ACTIVE_STATES else {}, now)
        events = main_counts(summary)["events"]
        status = {key: raw[key] for key in ("partition", "state", "busy", "run", "failure")}
        return status | {
            "terms": raw.get("terms"),
            "seconds": raw.get("seconds"),
            "changes": raw.get("changes", []),
            "just_started": now < self._began + STARTUP_SECONDS,
            "absent": raw["absent"],
            "unreachable": raw.get("unreachable", {}) if raw["busy"] else {},
            "disk": raw.get("disk") if raw["busy"] else None,
            "conditions": raw.get("conditions", {}) if raw["busy"] else {},
            "rates": {key: rates.get((TAP, key), 0.0) for key in main_counts(None)},
            "setting_aside": summary
            and self._loss(raw, ("aside", ""), summary["set_aside"], events),
            "stalled_seconds": self._stalled_seconds(raw, now),
            "sources": {
                name: self._source(name, raw, rates, now) | self._losses_of(name, raw, events)
                for name in self._context.config.sources
            },
            "pools": self._pools(raw["services"], rates),
            "modules": raw["modules"],
            "summary": summary,
        }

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

    def _source(self, name: str, raw: dict[str, Any], rates: _Rates, now: float) -> dict[str, Any]:
        source, address = self._context.config.sources[name], seb_of(name)
        gauges, active = raw["services"].get(address, {}), raw["state"] in ACTIVE_STATES
        fill = min(gauges.get("buffer_bytes", 0) / gauges.get("buffer_capacity_bytes", 1), 1)
        age, is_heard = gauges.get("data_age_seconds", 0), address in raw["services"]
        # An SEB whose run is ending no longer minds that its front end is gone.
        is_ending = raw["state"] == "draining"
        if not is_ending:
            self._causes[name] = raw["hindrances"].get(address, "") if active else ""
        cause = self._causes.get(name, "")
        # Nothing is read during a pause, so that time does not count against a source.
        overdue = min(age, now - self._listening_since) > source.timeout / SECOND
        # At the start of a run, a front end has its timeout in which to come up.
        outage = bool(active and gauges.get("outage") and (gauges["rows_total"] or overdue))
        outage |= is_ending and bool(cause)
        # The first of these that holds is the health of the source.
        conditions = {
            "left out": active and name in raw["terms"].get("without", ()),
            "unheard": not is_heard and now < self._began + STARTUP_SECONDS,
            "down": not is_heard,
            "ready": not active,
            "paused": raw["state"] == "paused",
            "unreachable": outage and cause,
            "silent": gauges.get("silent"),
            "ended": gauges.get("ended") or (is_ending and not gauges),
            "full": source.live and fill >= _FULL_FRACTION,
            "quiet": source.live and overdue,
            "waiting": not gauges.get("rows_total"),
        }
        return {
            "health": next((health for health, holds in conditions.items() if holds), "ok"),
            "outage": outage,
            "cause": cause,
            "live": source.live,
            "optional": source.role == "optional",
            "rate": rates.get((address, "rows_total"), 0.0),
            "byte_rate": rates.get((address, "bytes_total"), 0.0),
            "lost_rate": rates.get((address, "lost_total"), 0.0),
            "fill": fill,
            "data_age": age if gauges else None,
        }

    def _losses_of(self, name: str, raw: dict[str, Any], events: int) -> dict[str, Any]:
        gauges = raw["services"].get(seb_of(name), {})
        counts = (raw.get("summary") or {}).get("sources", {}).get(name, {})
        lost = gauges["lost_total"] if _has_caught_up(gauges) and "lost_total" in gauges else None
        missing = self._loss(raw, ("missing", name), counts.get("missing"), events)
        return {
            # A source's outage ends when it is read out, and must not come back as a loss.
            "missing": None if raw["state"] == "draining" else missing,
            "losing": self._loss(raw, ("lost", name), lost, gauges.get("rows_total", 0)),
        }

    def _loss(
        self, raw: dict[str, Any], key: tuple[str, str], count: float | None, total: float
    ) -> dict[str, int] | None:
        """A `count` of None is not known now."""
        if raw["state"] not in ACTIVE_STATES or (count is None and key not in self._losses):
            return None
        if key not in self._losses:
            # What was lost before this controller took up the run may have been lost hours ago.
            is_old = raw["taken_up"] == raw["run"]
            self._losses[key] = RecurringLoss(count or 0, total) if is_old else RecurringLoss(0, 0)
        return self._losses[key].update(count or 0, total, raw["seconds"])

    def _pools(self, services: dict[str, Any], rates: _Rates) -> dict[str, Any]:
        pools = {}
        for pool in dict.fromkeys(stage.pool for stage in self._context.plan.stages):
            workers = [address for address in services if address.partition(".")[0] == pool]
            busy, events = (
                sum(rates.get((worker, name), 0.0) for worker in workers)
                for name in ("busy_seconds_total", "events_total")
            )
            occupancy = min(busy / max(len(workers), 1), 1)
            pools[pool] = {"workers": len(workers), "occupancy": occupancy, "rate": events}
        return pools


def _has_caught_up(gauges: dict[str, float]) -> bool:
    """The counts of an SEB that was restarted jump from 0 to those of its checkpoint and spool."""
    return gauges.get("rows_total") != 0 and not gauges.get("replaying")


def _totals(raw: dict[str, Any]) -> dict[tuple[str, str], float]:
    """The counters whose true values are known. The tap's are not, until its summary has come."""
    totals = {
        (address, name): value
        for address, gauges in raw["services"].items()
        if _has_caught_up(gauges)
        for name, value in gauges.items()
        if name.endswith("_total")
    }
    counts = main_counts(raw["summary"]) if raw.get("summary") else {}
    return totals | {(TAP, key): count for key, count in counts.items()}
