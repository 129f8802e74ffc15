"""Metrics, dashboards and alert rules, against a real Prometheus."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest

from daqmill.launch.broker import free_ports
from daqmill.monitor.metrics import HELP
from tools.harness.shifts import Up, crates, environment, fetch
from tools.harness.stack import COMMAND, wait_for, write_config

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/daqmill"
promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on the PATH")


def test_the_dashboards_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/dashboards.py", tmp_path], check=True)
    made, kept = (
        {p.name: p.read_text() for p in f.iterdir()} for f in (tmp_path, CHART / "dashboards")
    )
    assert made == kept, "run `make dashboards`"


def test_every_metric_is_documented():
    text = (ROOT / "docs/reference/metrics.md").read_text()
    assert [name for name in HELP if f"`{name}`" not in text] == []


@promtool
def test_each_alert_fires_and_stays_quiet():
    cases = Path(__file__).with_name("alerts_test.yml")
    result = subprocess.run(["promtool", "test", "rules", cases], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for line in (CHART / "rules/alerts.yml").read_text().splitlines():
        if "- alert: " in line:
            assert cases.read_text().count(f"alertname: {line.split()[-1]}\n") >= 2


@promtool
def test_the_names_follow_the_rules_of_prometheus(up):
    up.start()
    wait_for(up.events)
    targets = json.loads(next(up.output.glob("*.targets.json")).read_text())[0]["targets"]
    texts = [fetch(target, "/metrics")[1] for target in targets]
    absent = [name for name in HELP if not any(f"# HELP daqmill_{name} " in t for t in texts)]
    assert absent == ["module_value"]  # this experiment has no module
    for text in texts:
        result = subprocess.run(
            ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr


def test_a_service_is_alive_but_not_ready_without_its_broker(tmp_path):
    absent, port = free_ports(2)
    arguments = ["serve", "tap", write_config(tmp_path, crates()), "--wait"]
    options = ["--broker", f"amqp://127.0.0.1:{absent}/", "--http", f"127.0.0.1:{port}"]
    address = options[-1]
    with subprocess.Popen(
        [COMMAND, *arguments, *options], stderr=subprocess.PIPE, env=environment(tmp_path)
    ) as process:
        try:
            assert b"waiting for the broker" in process.stderr.readline()
            assert fetch(address, "/healthz")[0] == 200
            assert fetch(address, "/readyz")[0] == 503
            assert fetch(address, "/api/start", "POST", Authorization="Bearer")[0] == 401
        finally:
            process.kill()


@pytest.fixture
def scraped(tmp_path, broker):
    if not shutil.which("prometheus"):
        pytest.skip("prometheus is not on the PATH; `make test` installs it")
    (port,), tables = free_ports(1), crates((f"p_{tmp_path.stat().st_ino}", "p_spare"), disorder=0)
    tables["sources"]["p_spare"]["missing"] = 0.1
    options = "--broker", broker, "--prometheus", port, "--rules", CHART / "rules/alerts.yml"
    with Up(tmp_path, tables | {"replicas": {"mapper": 2}}, *options) as up:

        def query(expression):
            text = expression.replace("$partition", tables["partition"]).replace("$namespace", "")
            text = urlencode({"query": text.replace("$__rate_interval", "1m")})
            answer = json.loads(fetch(f"127.0.0.1:{port}", f"/api/v1/query?{text}")[1])
            assert answer["status"] == "success", answer
            values = [float(series["value"][1]) for series in answer["data"]["result"]]
            return [value for value in values if value == value]

        yield up, query


def test_every_query_has_data_and_the_totals_are_those_of_the_summary(scraped):
    up, query = scraped
    up.start()
    boards = [json.loads(path.read_text()) for path in CHART.glob("dashboards/*.json")]
    queries = [t["expr"] for board in boards for p in board["panels"] for t in p["targets"]]
    assert len(boards) == 2
    for expression in queries:
        print(expression)
        assert expression.count("daqmill_") == expression.count('{namespace="$namespace", ')
        wait_for(lambda expression=expression: query(expression))
    targets = json.loads(next(up.output.glob("*.targets.json")).read_text())[0]["targets"]
    assert len(targets) == len(up.services())
    assert {fetch(target, "/readyz")[0] for target in targets} == {200}
    wait_for(lambda: query("sum(daqmill_services)") == [len(targets)])

    summary = up.finish().summary
    assert summary["incomplete"] > 0
    wait_for(lambda: query('daqmill_state{state="ready"}') == [1])
    expected = {
        "events_built_total": summary["events"],
        "events_accepted_total": summary["accepted"],
        "events_incomplete_total": summary["incomplete"],
        "set_aside_total": summary["set_aside"],
        "retries_total": summary["retries"],
        "trigger_fired_total": summary["triggers"]["odd"]["fired"],
        "trigger_prescaled_total": summary["triggers"]["odd"]["prescaled"],
        'source_built_total{source="p_spare"}': summary["sources"]["p_spare"]["built"],
        'source_missing_total{source="p_spare"}': summary["sources"]["p_spare"]["missing"],
    }
    assert {name: query(f"sum(daqmill_{name})")[0] for name in expected} == expected
    children = up.process.children()
    assert up.end() == 0
    assert not any(child.is_running() for child in children)
