"""The status of the services, as Prometheus metrics. Nothing is counted only for the metrics.

Each process gives only what its services know, so that no figure is scraped twice. Labels hold
names from the configuration, and never a run's number or a worker's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector

from daqmill.engine.service import CONTROLLER, TAP

STATES = ("idle", "ready", "starting", "running", "paused", "draining", "failed")

# The help text of each metric, by its name after `daqmill_`. Names in `_total` are counters.
HELP = {
    "services": "Services in this process.",
    "source_rows_total": "Hits or fragments read.",
    "source_bytes_total": "Bytes read.",
    "source_lost_total": "Datagrams or buffers lost before they arrived.",
    "source_busy_seconds_total": "Time for which a full buffer stopped the reading.",
    "source_buffer_bytes": "Bytes that the buffer holds.",
    "source_buffer_capacity_bytes": "Bytes that the buffer may hold.",
    "source_data_age_seconds": "Time since data last came.",
    "source_live": "1 for a source that sends by itself, and 0 for a file.",
    "source_silent": "1 while the source is past its timeout and others send.",
    "source_outage": "1 while the source is not connected, or its keys are unknown.",
    "source_ended": "1 once the input has ended.",
    "worker_slices_total": "Slices processed.",
    "worker_events_total": "Events in the processed slices, once they are built.",
    "worker_bytes_total": "Approximate raw bytes of the processed slices.",
    "worker_busy_seconds_total": "Time spent on slices; its rate is the occupancy.",
    "worker_slices_waiting": "Slices that the workers have received and not yet finished.",
    "tap_slices_waiting": "Slices that wait for their turn or for the disk.",
    "state": "1 for the state of run control, and 0 for the others.",
    "run_number": "The number of the current run, or else of the last.",
    "absent_services": "Needed services and pools that send no heartbeat.",
    "module_value": "A number that a module has published.",
    "slices_in_flight": "Slices that are cut and not yet committed.",
    "slice_latency_seconds": "Time from the cut of a slice to its commit.",
    "commit_age_seconds": "Time since the last commit.",
    "committed_bytes_total": "Approximate raw bytes of the committed slices.",
    "retries_total": "Further attempts that the committed slices took.",
    "events_built_total": "Events built and committed.",
    "events_accepted_total": "Events that the triggers accepted.",
    "events_incomplete_total": "Events that lack a source.",
    "source_built_total": "Rows that went into committed events.",
    "source_missing_total": "Events that lack this source.",
    "set_aside_total": "Records set aside.",
    "trigger_fired_total": "Events on which the trigger fired, before its prescale.",
    "trigger_prescaled_total": "Events on which the trigger fired, after its prescale.",
    "component_events_total": "Events that the component has processed.",
    "component_failed_total": "Events on which the component failed.",
    "component_seconds_total": "Time spent in the component.",
    "disk_free_bytes": "Free space on the output's disk.",
    "disk_size_bytes": "The size of the output's disk.",
}
# For each table of the summary: the label of its rows, the prefix of its metrics, and its counts.
_SUMMARY_COUNTS = {
    "levels": ("level", "events", ("built", "accepted", "incomplete")),
    "sources": ("source", "source", ("built", "missing")),
    "triggers": ("trigger", "trigger", ("fired", "prescaled")),
    "components": ("component", "component", ("events", "failed", "seconds")),
}

Statuses: TypeAlias = Mapping[str, Mapping[str, Any]]
_Sample: TypeAlias = tuple[str, dict[str, str], float]


def registry(partition: str, statuses: Callable[[], Statuses]) -> CollectorRegistry:
    """The metrics of this process. `statuses` gives the status of each service, by address."""
    found = CollectorRegistry()
    found.register(_ServiceCollector(partition, statuses))
    ProcessCollector(registry=found)
    return found


class _ServiceCollector(Collector):
    """The collector that reads the status of this process's services at each scrape."""

    def __init__(self, partition: str, statuses: Callable[[], Statuses]) -> None:
        self._partition, self._statuses = partition, statuses

    def collect(self) -> Iterator[Metric]:
        # The workers of one pool in one process add up.
        sums = defaultdict[tuple[str, tuple[tuple[str, str], ...]], float](float)
        for address, status in self._statuses().items():
            for name, labels, value in _samples(address, status):
                sums[name, tuple(labels.items())] += value
        families: dict[str, Metric] = {}
        for (name, pairs), value in sums.items():
            key = name.removesuffix("_sum").removesuffix("_count")
            if key not in families:
                kind = "counter" if key.endswith("_total") else "gauge"
                family = f"daqmill_{key.removesuffix('_total')}"
                families[key] = Metric(family, HELP[key], kind if key == name else "summary")
            labels = {"partition": self._partition, **dict(pairs)}
            families[key].add_sample(f"daqmill_{name}", labels, value)
        yield from families.values()


def _samples(address: str, status: Mapping[str, Any]) -> Iterator[_Sample]:
    role, _, name = address.partition(".")
    yield "services", {"role": role}, 1
    if address == CONTROLLER:
        yield from _controller_samples(status)
        return
    prefix, labels = {"seb": ("source", {"source": name}), TAP: (TAP, {})}.get(
        role, ("worker", {"pool": role})
    )
    for gauge, value in status["gauges"].items():
        if f"{prefix}_{gauge}" in HELP:
            yield f"{prefix}_{gauge}", labels, value


def _controller_samples(status: Mapping[str, Any]) -> Iterator[_Sample]:
    for state in STATES:
        yield "state", {"state": state}, state == status["state"]
    yield "absent_services", {}, len(status["absent"])
    for module, report in status["modules"].items():
        for name, value in report["values"].items():
            if isinstance(value, int | float):
                yield "module_value", {"module": module, "name": name}, value
    if status["run"] is None:
        return
    gauges = status["gauges"]
    yield "run_number", {}, status["run"]
    yield "slices_in_flight", {}, gauges["slices_in_flight"]
    yield "commit_age_seconds", {}, gauges["commit_age_seconds"]
    yield "committed_bytes_total", {}, gauges["bytes_total"]
    yield "slice_latency_seconds_sum", {}, gauges["slice_seconds_total"]
    yield "slice_latency_seconds_count", {}, gauges["slices_total"]
    for name, value in status.get("disk", {}).items() if status["busy"] else ():
        yield f"disk_{name}_bytes", {}, value
    if summary := status.get("summary"):
        yield "retries_total", {}, summary["retries"]
        yield "set_aside_total", {}, summary["set_aside"]
        for table, (label, prefix, counts) in _SUMMARY_COUNTS.items():
            for name, row in summary.get(table, {}).items():
                for count in counts:
                    yield f"{prefix}_{count}_total", {label: name}, row.get(count, 0)
