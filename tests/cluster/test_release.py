"""The chart on a real Kubernetes. With -s, the tests print what they measure."""

import base64
import json
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import awkward as ak
import numpy as np
import pytest

import daqmill
from daqmill.config.load import load
from daqmill.formats.simulator import truth
from daqmill.launch.broker import free_ports
from tests.cluster.cluster import ROOT, Release, call, wait_for
from tools.harness.stack import write_config

pytestmark = pytest.mark.timeout(900)
PROMETHEUS = ROOT / ".tools/prometheus/bin/prometheus"
CODE = f"--set-file=files.analysis.py={Path(__file__).with_name('analysis.py')}"


def experiment(folder, names, slow, **keys):
    tables = {
        "build": {"by": "number"},
        "sources": {name: {"format": "simulator", "id": i} | keys for i, name in enumerate(names)},
        "factories": {"slow": {"use": "analysis.py:slow"} | slow},
        "outputs": {"events": {"format": "parquet"}},
    }
    return write_config(folder, tables)


def install(namespace, config, name="daq", **values):
    return Release(namespace, name).install(f"--set-file=config={config}", CODE, **values)


def assert_true(run, config):
    """Every event is there once, in order, with the words that the simulators sent."""
    summary, events = run.summary, run.events
    assert (summary["status"], len(events)) == ("complete", summary["events"])
    for place, source in enumerate(load(config).sources.values()):
        sent = truth(source, 0, len(events)).rows
        assert len(events) and np.array_equal(events.key, sent.key)
        assert np.array_equal(ak.flatten(events.fragments.words[:, place]), sent.words)
    assert np.array_equal(events.slow, events.key)


def test_the_default_release_installs_and_passes_its_test_without_compiling(namespace):
    release, began = Release(namespace), time.monotonic()
    release.helm("install")
    installed = time.monotonic()
    release.helm("test")
    print(f"install: {installed - began:.0f} s; test: {time.monotonic() - installed:.0f} s")
    run = release.last_run()
    assert len(run.table()) == run.summary["accepted"] > 0
    compare = ("diff", "-r", "/opt/daqmill/kernels", "/tmp/kernels")
    for pod in release.pods().keys() - {"daq-broker-0"}:
        namespace.kubectl("exec", pod, "--", *compare)


def test_na22_gives_the_same_table_as_in_one_process_and_outlasts_its_release(namespace, samples):
    example, files = ROOT / "examples/na22", sorted(samples.glob("compass/na22/*.CSV"))
    release = Release(namespace).install(
        f"--set-file=config={example}/experiment.toml",
        f"--set-file=files.analysis.py={example}/analysis.py",
        input=namespace.claim_with("raw", files),
    )
    release.daqmill("start", "--wait", check=False)  # The two files end at different times.
    release.helm("uninstall", "--wait")
    namespace.start_shell("reader", {"persistentVolumeClaim": {"claimName": "data-daq-tap-0"}})
    run = namespace.fetch("reader", "/volume/run-000001")
    for path in [*files, *example.glob("*.*")]:
        (namespace.folder / path.name).symlink_to(path)
    local = daqmill.run(namespace.folder / "experiment.toml")
    assert (run.summary["events"], run.summary["accepted"]) == (162_142, 37_858)
    assert run.summary["status"] == local.summary["status"] == "degraded"
    assert run.table().equals(local.table())
    assert run.histograms == local.histograms


def test_deleted_pods_and_an_upgrade_lose_and_repeat_nothing(namespace):
    config = experiment(namespace.folder, "ab", {"seconds": 1e-4}, events="endless", rate=2000)
    release = install(namespace, config)
    secrets = namespace.get("secret", "daq-secrets")["data"]
    release.daqmill("start")
    release.daqmill("scale", "mapper", "2")
    # First with time to leave, and then with a second at most.
    for options in (), ("--now",):
        for part in "atp", "mapper", "controller", "tap", "broker":
            release.wait_for_commits()
            namespace.kubectl("delete", "pod", min(release.pods(part)), *options)
    release.wait_for_commits()

    before = release.pods()
    more = {"resources": {"limits": {"memory": "3Gi"}}}
    release.helm(
        "upgrade", "--reuse-values", workers={"atp": more | {"replicas": 2}, "mapper": more}
    )
    wait_for(lambda: (release.workers("atp"), release.workers("mapper")) == (2, 2))
    kept = {name for name, uid in release.pods().items() if before.get(name) == uid}
    assert kept == {name for name in before if name.endswith("-0")}
    assert namespace.get("secret", "daq-secrets")["data"] == secrets

    change = ("--reuse-values", "--set=settings={factories.slow.seconds=0}")
    refused = release.helm("upgrade", *change, check=False)
    assert refused.returncode and "during run 1; stop it first" in refused.stdout + refused.stderr
    release.wait_for_commits()
    run = release.stop()
    print(f"{run.summary['events']} events, {run.summary['retries']} retries")
    assert_true(run, config)
    release.helm("upgrade", *change)
    release.helm("test")
    assert release.last_run().summary["configuration"]["factories"]["slow"]["seconds"] == 0


def test_broken_code_is_mended_by_an_upgrade_and_a_new_release_goes_on_counting(namespace):
    slow = {"use": "lib/analysis.py:slow", "seconds": 0, "pool": "Big_GPU"}
    config = experiment(namespace.folder, "a", slow, events=1000)
    # Nothing needs this factory, so the plain mapper is a spare.
    values = {"settings": ['factories.unused={use = "lib/analysis.py:slow", seconds = 0}']}
    values["settings"] += ['outputs.events.collections=["fragments", "slow"]', "replicas.Big_GPU=2"]
    options = (f"--set-file=config={config}", CODE.replace("files.", "files.lib/"))
    release = Release(namespace)
    broken = values | {"files": {"lib/analysis.py": "1 +"}}
    refused = release.helm("install", options[0], check=False, **broken)
    assert refused.returncode and "lib/analysis.py: SyntaxError" in refused.stdout + refused.stderr
    release.helm("upgrade", options[0], "--no-hooks", "--wait=hookOnly", **broken)
    wait_for(lambda: "SyntaxError" in namespace.kubectl("logs", "daq-tap-0", check=False))
    for verb, number in ("upgrade", 1), ("install", 2):
        release.helm(verb, *options, **values)
        wait_for(lambda: release.workers("Big_GPU") == 2 and release.status()["state"] == "ready")
        run = release.take()
        assert run.summary["run"] == number
        assert_true(run, config)
        release.helm("uninstall", "--wait")
        wait_for(lambda: not namespace.get("pods")["items"])


def test_two_taps_write_one_run_and_outlast_the_loss_of_one(namespace):
    config = experiment(namespace.folder, "a", {"seconds": 0}, events="endless", rate=2000)
    release = install(namespace, config, settings=["replicas.tap=2"])
    release.daqmill("start")
    release.wait_for_commits()
    namespace.kubectl("delete", "pod", "daq-writer-1-0", "--now")
    release.wait_for_commits()
    run = release.stop()
    assert {path.name[:8] for path in run.folder.glob("*.parquet")} == {"events.0", "events.1"}
    assert_true(run, config)


def test_mappers_follow_the_load(namespace):
    # For its first 40 s, the run has work for three mappers.
    slow = {"seconds": 3e-3, "until": 40_000}
    config = experiment(namespace.folder, "a", slow, events="endless", rate=1000, size="1 kB")
    release = install(
        namespace,
        config,
        workers={"mapper": {"autoscale": {"min": 1, "max": 4}}},
        scaling={"upAfterSeconds": 4, "downAfterSeconds": 10},
    )
    assert release.workers("mapper") == 1
    release.daqmill("start")
    wait_for(lambda: release.workers("mapper") == 4)
    wait_for(lambda: release.workers("mapper") == 1)
    assert release.status()["summary"]["events"] > 40_000
    release.wait_for_commits()
    assert_true(release.stop(), config)


def test_four_mappers_share_a_factory_that_waits(namespace):
    config = experiment(namespace.folder, "a", {"seconds": 1e-3}, events=40_000, size="1 kB")
    release, rates = install(namespace, config), {}
    for count in 1, 4:
        release.daqmill("scale", "mapper", count)
        wait_for(lambda count=count: release.workers("mapper") == count)
        run = release.take()
        assert_true(run, config)
        rates[count] = run.summary["events"] / run.summary["seconds"]
    print(f"events a second, by mappers: {rates}; {rates[4] / rates[1]:.2f} times")
    assert rates[4] >= 3.5 * rates[1]


def test_datagrams_reach_an_exposed_source(namespace):
    source = {"format": "records", "url": "udp://:5000", "tick": "1 us", "fields": {"time": "u8"}}
    tables = {"build": {"by": "time"}, "sources": {"card": source}}
    tables["outputs"] = {"hits": {"format": "parquet", "level": "timeslice"}}
    config = write_config(namespace.folder, tables)
    node = namespace.get("nodes")["items"][0]["metadata"]["labels"]["kubernetes.io/hostname"]
    card = {"expose": {"type": "NodePort"}, "nodeSelector": {"kubernetes.io/hostname": node}}
    release = install(namespace, config, sources={"card": card})
    namespace.start_shell("front-end")
    release.daqmill("start")
    wait_for(
        lambda: (
            ":1388 " in namespace.kubectl("exec", "daq-seb-card-0", "--", "cat", "/proc/net/udp")
        )
    )
    address = namespace.get("pod", "daq-seb-card-0")["status"]["hostIP"]
    port = namespace.get("service", "daq-seb-card")["spec"]["ports"][0]["nodePort"]
    send = (
        "import socket, struct; out = socket.socket(type=socket.SOCK_DGRAM)\n"
        "for i in range(0, 5000, 100):\n"
        f"    out.sendto(struct.pack('<100Q', *range(i, i + 100)), ({address!r}, {port}))"
    )
    namespace.kubectl("exec", "front-end", "--", "python", "-c", send)
    wait_for(lambda: release.status()["sources"]["card"]["health"] != "waiting")
    times = ak.flatten(release.stop().arrays().hits.time)
    assert np.array_equal(times, np.arange(5000) * 10**6)


def test_two_releases_are_two_partitions_and_prometheus_finds_every_pod(namespace):
    live = {"events": "endless", "rate": 500}
    east_config = experiment(namespace.folder / "east", "a", {"seconds": 0}, seed=1, **live)
    west_config = experiment(namespace.folder / "west", "b", {"seconds": 0}, seed=2, **live)
    east = install(namespace, east_config, "east")
    password = base64.b64decode(namespace.get("secret", "east-secrets")["data"]["password"])
    url = f"amqp://daqmill:{password.decode()}@east-broker/"
    namespace.kubectl("create", "secret", "generic", "amqp", f"--from-literal=url={url}")
    west = install(namespace, west_config, "west", broker={"existingSecret": "amqp"})
    for release in east, west:
        release.daqmill("start")
        release.wait_for_commits()

    pods = east.pods() | west.pods()
    with prometheus(namespace) as query:
        wait_for(lambda: {labels["pod"] for labels in query("up == 1")} == pods.keys())
        running = query('daqmill_state{state="running"} == 1')
    assert {labels["partition"] for labels in running} == {"east", "west"}
    assert_true(west.stop(), west_config)
    west.helm("uninstall", "--wait")
    east.wait_for_commits()
    assert_true(east.stop(), east_config)
    for verb, what in ("patch", "deployment/east-atp"), ("get", "secret/east-secrets"):
        account = f"--as=system:serviceaccount:{namespace.name}:east-controller"
        assert (
            call(
                "kubectl", "-n", namespace.name, "auth", "can-i", verb, what, account, check=False
            ).stdout
            == "no\n"
        )


def test_a_card_s_seb_a_table_alarms_any_broker_id_and_a_larger_volume(namespace):
    namespace.allow_privileges()
    source = {
        "format": "records",
        "url": "udp://0.0.0.0:5001",
        "tick": "1 us",
        "channels": "map.csv",
    }
    source["fields"] = {"time": "<u8", "channel": "<u8"}
    tables = {"build": {"by": "time"}, "sources": {"card": source}, "alarms": {"channels": "CHAT"}}
    tables["outputs"] = {"hits": {"format": "parquet", "level": "timeslice"}}
    config, table = write_config(namespace.folder, tables), namespace.folder / "map.csv"
    table.write_bytes("channel;gain;note\r\n0;2,5;20 °C\r\n".encode("utf-16"))
    namespace.kubectl(
        "create", "secret", "generic", "alarms", "--from-literal=CHAT=http://[::1]:9/"
    )
    node = namespace.get("nodes")["items"][0]["status"]["addresses"][0]["address"]
    release = Release(namespace).install(
        f"--set-file=config={config}",
        f"--set-file=files.map.csv={table}",
        sources={"card": {"hostNetwork": True, "hostDevices": ["/dev/kmsg"]}},
        networkPolicy={"nodes": [f"{node}/32"]},
        controller={"envFrom": [{"secretRef": {"name": "alarms"}}]},
        broker={"securityContext": {"runAsUser": 1_000_660_000, "runAsGroup": 0}},
        tap={"storage": namespace.growing_storage()},
    )
    in_seb = ("exec", "daq-seb-card-0", "--")
    namespace.kubectl(*in_seb, "test", "-c", "/dev/kmsg")
    release.daqmill("start")
    wait_for(lambda: ":1389 " in namespace.kubectl(*in_seb, "cat", "/proc/net/udp"))

    before = release.pods()
    release.helm("upgrade", "--reuse-values", "--set=tap.storage.size=60Gi")
    claim = namespace.get("pvc", "data-daq-tap-0")
    assert claim["spec"]["resources"]["requests"]["storage"] == "60Gi"
    assert release.pods() == before

    send = (
        "import socket, struct; hits = b''.join(struct.pack('<QQ', t, 0) for t in range(50))\n"
        f"socket.socket(type=socket.SOCK_DGRAM).sendto(hits, ({node!r}, 5001))"
    )
    namespace.kubectl("exec", "daq-tap-0", "--", "python", "-c", send)
    wait_for(lambda: release.status()["sources"]["card"]["health"] != "waiting")
    assert ak.flatten(release.stop().arrays().hits.gain).tolist() == [2.5] * 50


@contextmanager
def prometheus(namespace):
    """Discovers pods by their annotations, and reaches them through the API server."""
    proxy, port = free_ports(2)
    pod = "__meta_kubernetes_pod"
    relabel = [
        {
            "source_labels": [f"{pod}_annotation_prometheus_io_scrape"],
            "regex": "true",
            "action": "keep",
        },
        {"source_labels": [f"{pod}_name"], "target_label": "pod"},
        {
            "source_labels": ["pod", f"{pod}_annotation_prometheus_io_port"],
            "separator": ":",
            "target_label": "__metrics_path__",
            "replacement": f"/api/v1/namespaces/{namespace.name}/pods/$1/proxy/metrics",
        },
        {"target_label": "__address__", "replacement": f"127.0.0.1:{proxy}"},
    ]
    discovery = {
        "role": "pod",
        "api_server": f"http://127.0.0.1:{proxy}",
        "namespaces": {"names": [namespace.name]},
    }
    job = {
        "job_name": "pods",
        "scrape_interval": "3s",
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": relabel,
    }
    (namespace.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def query(expression):
        with suppress(OSError):
            body = urlencode({"query": expression}).encode()
            with urlopen(f"http://127.0.0.1:{port}/api/v1/query", body) as answer:
                return [series["metric"] for series in json.load(answer)["data"]["result"]]
        return []

    options = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error")
    with ExitStack() as stack:
        for command in (
            ["kubectl", "proxy", f"--port={proxy}"],
            [PROMETHEUS, f"--web.listen-address=127.0.0.1:{port}", *options],
        ):
            process = stack.enter_context(subprocess.Popen(command, cwd=namespace.folder))
            stack.callback(process.kill)
        yield query
