"""Write the Grafana dashboards into the chart: dashboards.py [DIRECTORY]"""

import json
import re
import sys
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

DATA_SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")


def rate(metric: str, by: str = "", where: str = "") -> str:
    selector = f"{metric}{{{where}}}" if where else metric
    return f"sum{f' by ({by}) ' if by else ''}(rate({selector}[$__rate_interval]))"


def of_partition(expression: str) -> str:
    """Limit every daqmill metric in the expression to the chosen namespace and partition."""

    def limited(match: re.Match[str]) -> str:
        others = f", {match[2]}" if match[2] else ""
        return f'{match[1]}{{namespace="$namespace", partition="$partition"{others}}}'

    return re.sub(r"(daqmill_\w+)(?:\{([^}]*)\})?", limited, expression)


def query(expression: str, legend: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(of_partition(expression)).legend_format(legend)


def figure(title: str, unit: str, expression: str, alarm: float | None = None) -> stat.Panel:
    """A panel with the latest value, which turns red from `alarm` on."""
    steps = [models.Threshold(color="text" if alarm is None else "green")]
    steps += [] if alarm is None else [models.Threshold(value=alarm, color="red")]
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
    panel = stat.Panel().title(title).unit(unit).datasource(DATA_SOURCE).span(3).height(4)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"])).thresholds(thresholds)
    return panel.with_target(query(expression, "{{state}}").instant().ref_id("A"))


def graph(title: str, unit: str, lines: dict[str, str]) -> timeseries.Panel:
    """A panel of values over time. `lines` has the expression for each legend."""
    panel = (
        timeseries.Panel().title(title).unit(unit).min(0).datasource(DATA_SOURCE).span(8).height(8)
    )
    panel.legend(common.VizLegendOptions().show_legend(True))
    for (legend, expression), letter in zip(lines.items(), "ABCD", strict=False):
        panel.with_target(query(expression, legend).ref_id(letter))
    return panel


def board(name: str, title: str, panels: list[stat.Panel | timeseries.Panel]) -> str:
    built = dashboard.Dashboard(f"daqmill: {title}").uid(f"daqmill-{name}").tags(["daqmill"])
    built.refresh("5s").time("now-30m", "now")
    built.with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
    # Outside Kubernetes the namespace stays empty, which matches the series that have none.
    for label, among in ("namespace", ""), ("partition", '{namespace="$namespace"}'):
        built.with_variable(
            dashboard.QueryVariable(label)
            .datasource(DATA_SOURCE)
            .query(f"label_values(daqmill_services{among}, {label})")
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        )
    for number, panel in enumerate(panels, 1):
        built.with_panel(panel.id(number))
    return json.dumps(built.build(), cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


def shift() -> list[stat.Panel | timeseries.Panel]:
    def of_events(expression: str) -> str:
        """Count events, or timeslices in a run that makes no events."""
        return " or ".join(
            expression.replace("LEVEL", f'level="{level}"') for level in ("event", "timeslice")
        )

    fill = "max by (source) (daqmill_source_buffer_bytes / daqmill_source_buffer_capacity_bytes)"
    return [
        figure("State", "none", "daqmill_state == 1").text_mode(styles.BigValueTextMode.NAME),
        figure("Run", "none", "max(daqmill_run_number)"),
        figure("Events", "locale", of_events("sum(daqmill_events_built_total{LEVEL})")),
        figure("Accepted", "locale", of_events("sum(daqmill_events_accepted_total{LEVEL})")),
        figure("Incomplete", "locale", of_events("sum(daqmill_events_incomplete_total{LEVEL})"), 1),
        figure("Set aside", "locale", "sum(daqmill_set_aside_total)", 1),
        figure("Silent sources", "none", "sum(daqmill_source_silent)", 1),
        figure("Absent services", "none", "max(daqmill_absent_services)", 1),
        graph(
            "Event rate",
            "hertz",
            {
                count: of_events(rate(f"daqmill_events_{count}_total", where="LEVEL"))
                for count in ("built", "accepted", "incomplete")
            },
        ),
        graph("Data read", "Bps", {"{{source}}": rate("daqmill_source_bytes_total", "source")}),
        graph("Buffer fill", "percentunit", {"{{source}}": fill}).max(1),
        graph(
            "Trigger rates",
            "hertz",
            {
                "{{trigger}}": rate("daqmill_trigger_fired_total", "trigger"),
                "{{trigger}} after prescale": rate("daqmill_trigger_prescaled_total", "trigger"),
            },
        ),
        graph(
            "Time since data last came",
            "s",
            {"{{source}}": "max by (source) (daqmill_source_data_age_seconds)"},
        ),
        graph("Free disk", "decbytes", {"free": "min(daqmill_disk_free_bytes)"}),
    ]


def expert() -> list[stat.Panel | timeseries.Panel]:
    def by(label: str, metric: str) -> dict[str, str]:
        return {f"{{{{{label}}}}}": rate(f"daqmill_{metric}_total", label)}

    def of_processes(expression: str) -> dict[str, str]:
        ours = "max by (instance) (daqmill_services)"
        return {"{{instance}}": f"{expression} and on (instance) {ours}"}

    latency = [rate(f"daqmill_slice_latency_seconds_{part}") for part in ("sum", "count")]
    cost = [rate(f"daqmill_component_{n}_total", "component") for n in ("seconds", "events")]
    workers = 'sum by (pool) (label_replace(daqmill_services, "pool", "$1", "role", "(.*)"))'
    occupancy = f"{rate('daqmill_worker_busy_seconds_total', 'pool')} / {workers}"
    waiting = {
        "in flight": "max(daqmill_slices_in_flight)",
        "at {{pool}}": "sum by (pool) (daqmill_worker_slices_waiting)",
        "at the tap": "sum(daqmill_tap_slices_waiting)",
    }
    return [
        graph("Rows read", "hertz", by("source", "source_rows")),
        graph("Busy time: the buffer is full", "percentunit", by("source", "source_busy_seconds")),
        graph("Buffers lost before they arrived", "hertz", by("source", "source_lost")),
        graph("Events that lack the source", "hertz", by("source", "source_missing")),
        graph("Events by pool", "hertz", by("pool", "worker_events")),
        graph("Data by pool", "Bps", by("pool", "worker_bytes")),
        graph("Worker occupancy", "percentunit", {"{{pool}}": occupancy}),
        graph("Services", "none", {"{{role}}": "sum by (role) (daqmill_services)"}),
        graph("Slices waiting", "none", waiting),
        graph("Time from cut to commit", "s", {"mean": " / ".join(latency)}),
        graph("Time since the last commit", "s", {"age": "max(daqmill_commit_age_seconds)"}),
        graph("Retries", "hertz", {"retries": rate("daqmill_retries_total")}),
        graph("Time in components", "percentunit", by("component", "component_seconds")),
        graph("Time for each event", "s", {"{{component}}": " / ".join(cost)}),
        graph("Failures of components", "hertz", by("component", "component_failed")),
        graph(
            "CPU", "percentunit", of_processes("rate(process_cpu_seconds_total[$__rate_interval])")
        ),
        graph("Memory", "bytes", of_processes("process_resident_memory_bytes")),
    ]


if __name__ == "__main__":
    default = Path(__file__).parents[1] / "helm/daqmill/dashboards"
    directory = Path(sys.argv[1]) if len(sys.argv) > 1 else default
    (directory / "shift.json").write_text(board("shift", "shift overview", shift()))
    (directory / "expert.json").write_text(board("expert", "expert view", expert()))
