"""The chart as Helm renders it. What the pods would be given is checked by daqmill itself."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from daqmill.components.plan import compile_plan
from daqmill.config.load import load
from daqmill.launch import roles

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/daqmill"
HELM = ROOT / ".tools/helm/bin/helm"
# The examples that are packages are left out, because they need an image of their own.
EXAMPLES = [
    path
    for path in sorted(ROOT.glob("examples/*/experiment.toml"))
    if not path.with_name("pyproject.toml").exists()
]
SIMULATED = 'build.by = "time"\nsources.a.format = "simulator"\n'
OUTPUT = 'outputs.slices = { format = "parquet", level = "timeslice" }\n'
UDP = """build.by = "time"
[sources.card]
format = "records"
url = "udp://10.0.0.7:5000"
fields = { time = "u8" }
tick = "1 ns"
"""


def helm(*arguments, **values):
    command = [HELM, *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(*options, release="daq", **values):
    """Render the chart, and return its objects by kind and name."""
    result = helm("template", release, *options, **values)
    assert result.returncode == 0, result.stderr
    objects = [found for found in yaml.load_all(result.stdout, yaml.CSafeLoader) if found]
    named = {(found["kind"], found["metadata"]["name"]): found for found in objects}
    assert len(named) == len(objects)
    return named


def pods(objects):
    """The pod specifications of daqmill's services, by role."""
    specs = [
        o["spec"]["template"]["spec"] for o in objects.values() if "template" in o.get("spec", ())
    ]
    return {s["containers"][0]["args"][1]: s for s in specs if "args" in s["containers"][0]}


def configuration(objects, root):
    """Load the configuration as a pod would, with `root` in place of its file system."""
    files, checked = (
        o["data"] for o in objects.values() if "daqmill.toml" in (o.get("data") or ())
    )
    assert files == checked
    containers = [pod["containers"][0] for pod in pods(objects).values()]
    ((path, wait, *options),) = {tuple(container["args"][2:]) for container in containers}
    assert wait == "--wait"
    for mount in containers[0]["volumeMounts"]:
        if mount["name"] == "experiment":
            file = root / mount["mountPath"].lstrip("/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(files[mount["subPath"]])
    return load(root / path.lstrip("/"), [option.removeprefix("--set=") for option in options])


def test_the_chart_passes_lint():
    result = helm("lint", "--strict")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("example", [None, *EXAMPLES], ids=lambda path: path and path.parent.name)
def test_an_unchanged_configuration_gets_every_service_that_it_needs(example, tmp_path):
    beside = [path for path in example.parent.glob("[!.]*.*") if path != example] if example else []
    options = [f"--set-file=files.{path.name}={path}" for path in beside]
    if example and "udp://" in example.read_text():
        options.append("--set=sources.board.expose.type=NodePort")
    objects = render(*options, *[f"--set-file=config={example}"] * bool(example))
    config = configuration(objects, tmp_path)
    assert (config.output, config.partition) == (Path("/data"), "daq")
    plan = compile_plan(config)
    assert set(roles.needed(config, plan)) <= pods(objects).keys()
    roles.expand(list(pods(objects)), config, plan, spares=True)


def test_includes_letter_case_and_settings_are_read_as_daqmill_reads_them(tmp_path):
    objects = render(
        config='\ufeffInclude = "parts/detector.toml"\r\nOutput = "x"\r\nPartition = "beam"\r\n',
        files={
            "parts/detector.toml": 'Build.by = "time"\n[Sources.Left_Arm]\nformat = "compass"\n'
            'URL = "raw/$(HOME) *.CSV"\n[Factories.c]\nuse = "clusters"\n'
        },
        settings=["Factories.c.Pool=gpu"],
        input={"persistentVolumeClaim": {"claimName": "raw"}},
    )
    config = configuration(objects, tmp_path)
    assert pods(objects).keys() == {"controller", "tap", "seb:Left_Arm", "atp", "mapper:gpu"}
    # Kubernetes makes one $ of two.
    assert config.sources["Left_Arm"].url == "/input/parts/raw/$$(HOME) *.CSV"
    assert (config.output, config.partition) == (Path("/data"), "beam")
    readers = [
        r for r, pod in pods(objects).items() if "input" in [v["name"] for v in pod["volumes"]]
    ]
    assert readers == ["seb:Left_Arm"]


@pytest.mark.parametrize("own_volume", [False, True])
def test_the_hook_refuses_a_missing_file_unless_the_seb_has_a_volume_of_its_own(
    tmp_path, own_volume
):
    config = 'build.by = "number"\nsources.a = { format = "lmd", url = "a.lmd" }'
    volumes = [{"name": "card", "emptyDir": {}}] * own_volume
    (hook,) = render(config=config, seb={"volumes": volumes})["Pod", "daq-preflight"]["spec"][
        "containers"
    ]
    (tmp_path / "run.toml").write_text(config)
    command = [sys.executable, *hook["command"][2:], hook["args"][0], tmp_path / "run.toml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (not own_volume), result.stderr
    assert own_volume or re.search(r"(?s)sources\.a: .*--set input\.", result.stderr)


def test_each_module_without_ports_has_a_pod_that_can_be_placed(tmp_path):
    config = """build.by = "time"
    sources.card = { format = "records", url = "module://unzip", fields.time = "u8", tick = "1 ns" }
    modules.link = { use = "read", url = "tcp://crate:5000" }
    modules.unzip = { use = "crate.py:inflate", Inputs = { packed = "link.out" } }
    modules.High_voltage = { use = "supply.py:Supply" }
    """
    objects = render(config=config, devices={"High_voltage": {"nodeSelector": {"rack": "3"}}})
    loaded, found = configuration(objects, tmp_path), pods(objects)
    assert sorted(found) == sorted(roles.needed(loaded, compile_plan(loaded)))
    assert found["device:High_voltage"]["nodeSelector"] == {"rack": "3"}


def test_every_service_sees_a_run_that_is_replayed():
    config = 'build.by = "time"\nsources.old = { format = "run", url = "run-000007" }'
    for pod in pods(render(config=config, input={"nfs": {"server": "a", "path": "/"}})).values():
        assert "/input" in [mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]]


def test_any_names_of_release_and_sources_give_valid_and_distinct_objects(tmp_path):
    names = ["a_b", "a-b", "A_B", "x" * 47 + "1", "x" * 47 + "_"]
    config = 'build.by = "time"\n' + "".join(f'sources.{n}.format = "simulator"\n' for n in names)
    objects = render(release="2027." + "r" * 48, config=config)
    assert list(configuration(objects, tmp_path).sources) == names
    for (_, name), found in objects.items():
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,50}[a-z0-9]", name)
        for label in found["metadata"]["labels"].values():
            assert re.fullmatch(r"[^\W_]([\w.-]{0,61}[^\W_])?", label)


def test_a_pool_has_its_own_resources_and_the_configuration_s_replicas():
    config = SIMULATED + 'factories.c = { use = "clusters", pool = "gpu" }\nreplicas.gpu = 3\n'
    workers = {"gpu": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}
    objects = render(config=config, workers=workers | {"atp": {"autoscale": {"max": 5}}})
    limits = {
        role: pod["containers"][0]["resources"]["limits"] for role, pod in pods(objects).items()
    }
    assert limits["mapper:gpu"] == limits["atp"] | {"nvidia.com/gpu": 1} != limits["atp"]
    for name, bounds in {"daq-mapper-gpu": (3, 3), "daq-atp": (1, 5)}.items():
        deployment = objects["Deployment", name]
        policy = json.loads(deployment["metadata"]["annotations"]["daqmill/scaling"])
        assert (policy["least"], policy["most"]) == bounds
        assert "replicas" not in deployment["spec"]


@pytest.mark.parametrize("mode", ["ReadWriteOnce", "ReadWriteMany"])
def test_several_taps_share_one_volume_and_if_need_be_its_node(mode, tmp_path):
    objects = render(
        config=SIMULATED + OUTPUT + "replicas.tap = 2", tap={"storage": {"accessMode": mode}}
    )
    config, found = configuration(objects, tmp_path), pods(objects)
    assert set(roles.needed(config, compile_plan(config))) == found.keys() > {"tap:0", "tap:1"}
    (claim,) = objects["StatefulSet", "daq-tap"]["spec"]["volumeClaimTemplates"]
    assert claim["spec"]["accessModes"] == [mode]
    shared = {"name": "data", "persistentVolumeClaim": {"claimName": "data-daq-tap-0"}}
    assert shared in found["tap:0"]["volumes"] and shared in found["tap:1"]["volumes"]
    together = {role for role, pod in found.items() if pod["affinity"]}
    assert together == ({"tap", "tap:0", "tap:1"} if mode == "ReadWriteOnce" else set())


def test_only_the_controller_reaches_the_api_and_only_for_its_own_deployments():
    objects = render()
    assert [r for r, pod in pods(objects).items() if pod["automountServiceAccountToken"]] == [
        "controller"
    ]
    own = {name for kind, name in objects if kind == "Deployment"}
    rules = [
        (*r["resources"], *r["verbs"], {*r["resourceNames"]})
        for r in objects["Role", "daq-controller"]["rules"]
    ]
    assert rules == [("deployments", "get", own), ("deployments/scale", "patch", own)]


def test_without_scaling_helm_sets_the_replicas_and_nobody_reaches_the_api():
    objects = render(scaling={"enabled": False}, workers={"mapper": {"replicas": 3}})
    assert objects["Deployment", "daq-mapper"]["spec"]["replicas"] == 3
    assert not {"Role", "ServiceAccount"} & {kind for kind, _ in objects}
    assert not any(pod["automountServiceAccountToken"] for pod in pods(objects).values())


def test_a_front_end_s_port_is_exposed_and_its_seb_pinned(tmp_path):
    expose = {"type": "NodePort", "nodePort": 30500, "from": ["10.0.0.0/24"]}
    objects = render(
        config=UDP, sources={"card": {"expose": expose, "nodeSelector": {"card": "yes"}}}
    )
    assert configuration(objects, tmp_path).sources["card"].url == "udp://0.0.0.0:5000"
    port = {"port": 5000, "protocol": "UDP"}
    (served,) = objects["Service", "daq-seb-card"]["spec"]["ports"]
    assert served == port | {"name": "front-end", "nodePort": 30500}
    (rule,) = objects["NetworkPolicy", "daq-seb-card"]["spec"]["ingress"]
    assert rule == {"ports": [port], "from": [{"ipBlock": {"cidr": "10.0.0.0/24"}}]}
    assert [role for role, pod in pods(objects).items() if pod["nodeSelector"]] == ["seb:card"]


def test_existing_secrets_replace_the_broker_and_the_generated_ones():
    objects = render(existingSecret="mine", broker={"existingSecret": "amqp"})
    assert not [key for key in objects if key[0] == "Secret" or "broker" in key[1]]
    variables = pods(objects)["controller"]["containers"][0]["env"]
    secrets = {v["name"]: v.get("valueFrom", {}).get("secretKeyRef") for v in variables}
    assert secrets["DAQMILL_BROKER"] == {"name": "amqp", "key": "url"}
    assert secrets["DAQMILL_TOKEN"] == {"name": "mine", "key": "token"}


def test_monitoring_and_ingress_are_there_on_request():
    labelled = {"enabled": True, "labels": {"release": "prometheus"}}
    objects = render(
        podMonitor=labelled,
        prometheusRule=labelled,
        ingress={"enabled": True, "host": "daq.example.org", "tlsSecret": "tls"},
        networkPolicy={"httpFrom": [{"namespaceSelector": {}}]},
    )
    assert objects["PodMonitor", "daq-metrics"]["metadata"]["labels"]["release"] == "prometheus"
    assert objects["Ingress", "daq-controller"]["spec"]["tls"][0]["hosts"] == ["daq.example.org"]
    rules = yaml.safe_load((CHART / "rules/alerts.yml").read_text())
    assert objects["PrometheusRule", "daq-alerts"]["spec"] == rules
    dashboards = objects["ConfigMap", "daq-dashboards"]
    assert dashboards["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert {*dashboards["data"].values()} == {
        p.read_text() for p in CHART.glob("dashboards/*.json")
    }
    assert not {"Ingress", "PodMonitor", "PrometheusRule"} & {kind for kind, _ in render()}


def test_sebs_on_one_node_get_its_network_and_cards_and_ports_of_their_own(tmp_path):
    objects = render(
        config=UDP + '[sources.b]\nformat = "simulator"',
        seb={"hostNetwork": True},
        sources={"card": {"hostDevices": ["/dev/xdma0"], "privileged": True}},
        networkPolicy={"nodes": ["10.0.0.0/24"]},
    )
    assert configuration(objects, tmp_path).sources["card"].url == "udp://10.0.0.7:5000"
    found = pods(objects)
    sebs = [pod["containers"][0] for pod in found.values() if pod.get("hostNetwork")]
    assert len({port["containerPort"] for seb in sebs for port in seb["ports"]}) == 4
    assert [seb["securityContext"].get("privileged") for seb in sebs] == [None, True]
    assert {"path": "/dev/xdma0", "type": "CharDevice"} in [
        volume.get("hostPath") for volume in found["seb:card"]["volumes"]
    ]
    rules = objects["NetworkPolicy", "daq-pods"]["spec"]["ingress"]
    assert [{"ipBlock": {"cidr": "10.0.0.0/24"}}] in [rule["from"] for rule in rules]


def test_on_openshift_only_the_ids_that_a_user_chose_are_set():
    ids = r'"(?:runAsUser|runAsGroup|fsGroup)": (\d+)'
    values = {"tap": {"securityContext": {"fsGroup": 7}}}
    assert {*re.findall(ids, json.dumps([*render(**values).values()]))} == {"7", "999", "10001"}
    objects = render("--api-versions=security.openshift.io/v1", **values)
    assert re.findall(ids, json.dumps([*objects.values()])) == ["7"]


def test_the_values_of_a_release_of_0_1_0_give_the_same_pods():
    """With --reuse-values, Helm gives the templates none of the defaults that were added since."""
    config = SIMULATED + 'modules.supply.use = "lab:Supply"'
    values = {"config": config, "existingSecret": "ours"}
    added = "device devices broker.securityContext networkPolicy.nodes"
    added += " services.envFrom"
    reused = render(*(f"--set={key}=null" for key in added.split()), **values)
    assert "device:supply" in pods(reused)
    assert reused == render(**values)


def test_files_that_are_not_utf_8_keep_their_bytes(tmp_path):
    contents = {"map.csv": "channel;T (°C)\r\n".encode("cp1252"), "gains.npy": bytes(range(256))}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    objects = render(*(f"--set-file=files.{name}={tmp_path / name}" for name in contents))
    for name in "daq-experiment", "daq-preflight":
        stored = objects["ConfigMap", name]["binaryData"]
        assert {key: base64.b64decode(text) for key, text in stored.items()} == contents


def test_only_the_controller_and_the_check_get_the_secrets_of_alarms():
    secrets = [{"secretRef": {"name": "alarms"}}]
    objects = render(controller={"envFrom": secrets})
    specs = pods(objects) | {"check": objects["Pod", "daq-preflight"]["spec"]}
    having = {role for role, pod in specs.items() if pod["containers"][0].get("envFrom") == secrets}
    assert having == {"controller", "check"}


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"config": "experiment.toml"}, "--set-file config="),
        ({"input": {"claimName": "raw"}}, "input.persistentVolumeClaim.claimName"),
        ({"config": 'build.by = "time"'}, "[sources]"),
        ({"config": 'include = "more.toml"'}, "files.more.toml"),
        ({"config": UDP}, "sources.card.expose.type"),
        ({"sources": {"lfet": {}}}, "sources.lfet"),
        ({"sources": {"left": {"expose": {"type": "NodePort"}}}}, "expose.port"),
        ({"workers": {"gpu": {}}}, "workers.gpu"),
        ({"workers": {"atp": {"replica": 2}}}, "replica"),
        ({"workers": {"atp": {"replicas": 0}}}, "/workers/atp/replicas"),
        ({"workers": {"atp": {"autoscale": {"min": 3, "max": 2}}}}, "workers.atp.autoscale"),
        ({"seb": {"hostNetwork": True}}, "networkPolicy.nodes"),
        ({"podMonitor": {"enabled": True}}, "networkPolicy.httpFrom"),
    ],
)
def test_wrong_values_are_refused_by_name(values, key):
    result = helm("template", "daq", **values)
    assert result.returncode and key in result.stderr
