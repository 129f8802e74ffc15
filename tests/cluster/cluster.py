"""Drives the cluster that KUBECONFIG names as a user does, with helm and kubectl."""

import json
import os
import shlex
import subprocess
import time
from functools import cached_property
from pathlib import Path

import yaml

import daqmill

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/daqmill"
HELM = ROOT / ".tools/helm/bin/helm"
# So that two releases fit on a small node.
SMALL = {"resources": {"requests": {"cpu": "20m", "memory": "256Mi"}}}


def call(*command, check=True, input=None):
    result = subprocess.run(list(map(str, command)), input=input, capture_output=True, text=True)
    assert not (check and result.returncode), f"{command}\n{result.stdout}{result.stderr}"
    return result


def apply(*objects):
    items = {"apiVersion": "v1", "kind": "List", "items": objects}
    call("kubectl", "apply", "-f", "-", input=json.dumps(items))


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(1)
    return result


class Namespace:
    """A new one, which enforces the restricted profile."""

    def __init__(self, folder):
        self.name, self.folder = f"daqmill-test-{os.urandom(3).hex()}", folder
        self.options = shlex.split(os.environ["DAQMILL_HELM_ARGS"])

    def __enter__(self):
        apply(self._own("Namespace", self.name))
        if "is-default-class" not in call("kubectl", "get", "storageclass", "-o", "json").stdout:
            self._provide_volumes()
        self.kubectl(
            "label", "namespace", self.name, "pod-security.kubernetes.io/enforce=restricted"
        )
        return self

    def allow_privileges(self):
        label = "pod-security.kubernetes.io/enforce=privileged"
        self.kubectl("label", "--overwrite", "namespace", self.name, label)

    def growing_storage(self):
        """The values of a volume whose claim may grow. A default class must allow that."""
        if not (volume := self.kubectl("get", "pv", f"{self.name}-0", "-o", "name", check=False)):
            return {}
        kind = {"provisioner": "kubernetes.io/no-provisioner", "allowVolumeExpansion": True}
        apply(self._own("StorageClass", self.name, **kind, apiVersion="storage.k8s.io/v1"))
        change = json.dumps({"spec": {"storageClassName": self.name}})
        self.kubectl("patch", volume.strip(), "-p", change)
        return {"className": self.name}

    def describe(self):
        print(self.kubectl("get", "pods,pvc", check=False))
        print(
            self.kubectl(
                "get", "events", "--field-selector=type=Warning,reason!=Unhealthy", check=False
            )
        )
        logs = ("-l", "daqmill/role", "--prefix", "--tail=25", "--max-log-requests=99")
        print(self.kubectl("logs", *logs, check=False))

    def __exit__(self, *_):
        self.kubectl("delete", "statefulsets,deployments,pods", "--all", "--now")
        self.kubectl(
            "delete", "namespace,pv,storageclass", "-l", f"test={self.name}", "--wait=false"
        )

    def kubectl(self, *arguments, **options):
        return call("kubectl", "-n", self.name, *arguments, **options).stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def start_shell(self, name, volume=None, root=False):
        """A pod of daqmill's image that waits for `kubectl exec`, with `volume` at /volume."""
        like = self._rendered["containers"][0]
        container = {
            key: like[key] for key in ("name", "image", "imagePullPolicy", "securityContext")
        }
        mounts = [{"name": "volume", "mountPath": "/volume"}]
        spec = {
            "containers": [container | {"command": ["sleep", "3600"], "volumeMounts": mounts}],
            "volumes": [{"name": "volume"} | (volume or {"emptyDir": {}})],
            "securityContext": {"runAsUser": 0} if root else self._rendered["securityContext"],
            "terminationGracePeriodSeconds": 0,
        }
        wait_for(lambda: self.kubectl("get", "serviceaccount", "default", check=False))
        apply(self._own("Pod", name, spec=spec))
        self.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=180s")

    def claim_with(self, name, files):
        """A volume that holds these files."""
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        apply(self._own("PersistentVolumeClaim", name, spec=spec))
        volume = {"persistentVolumeClaim": {"claimName": name}}
        self.start_shell("loader", volume)
        for path in files:
            self.kubectl("cp", path, f"loader:/volume/{path.name}")
        self.kubectl("delete", "pod", "loader")
        return volume

    def fetch(self, pod, path):
        """A run, from the folder `path` of a pod."""
        local = self.folder / pod / Path(path).name
        self.kubectl("cp", f"{pod}:{path}", local)
        return daqmill.open(local)

    @cached_property
    def _rendered(self):
        text = call(HELM, "template", CHART, "-s", "templates/hooks.yaml", *self.options).stdout
        return next(yaml.safe_load_all(text))["spec"]

    def _own(self, kind, name, **body):
        metadata = {"name": name, "namespace": self.name, "labels": {"test": self.name}}
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata} | body

    def _provide_volumes(self, count=10):
        """For a one-node cluster that provides none."""
        home = f"/var/lib/{self.name}"
        self.start_shell("root", {"hostPath": {"path": home, "type": "DirectoryOrCreate"}}, True)
        self.kubectl(
            "exec", "root", "--", "mkdir", "-m777", *(f"/volume/{i}" for i in range(count))
        )
        self.kubectl("delete", "pod", "root")
        spec = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "100Gi"}}
        specs = [spec | {"hostPath": {"path": f"{home}/{i}"}} for i in range(count)]
        apply(
            *(
                self._own("PersistentVolume", f"{self.name}-{i}", spec=s)
                for i, s in enumerate(specs)
            )
        )


class Release:
    def __init__(self, namespace, name="daq"):
        self.namespace, self.name = namespace, name

    def helm(self, verb, *options, check=True, **values):
        chart = [CHART, "--wait", "-f", "-", *self.namespace.options]
        arguments = [*chart * (verb in ("install", "upgrade")), *options]
        command = (HELM, "-n", self.namespace.name, verb, self.name, *arguments)
        return call(*command, check=check, input=json.dumps(values))

    def install(self, *options, **values):
        self.helm("install", *options, services=SMALL, **values)
        wait_for(lambda: self.status().get("state") == "ready")
        return self

    def daqmill(self, *arguments, check=True):
        command = ("exec", f"{self.name}-controller-0", "--", "daqmill", *arguments)
        return self.namespace.kubectl(*command, check=check)

    def status(self):
        """Empty while the controller is away."""
        return json.loads(self.daqmill("status", "--json", check=False) or "{}")

    def workers(self, pool):
        """Those that the controller hears."""
        return self.status().get("pools", {}).get(pool, {}).get("workers")

    def wait_for_commits(self):
        def events():
            status = self.status()
            return (
                status and not status["absent"] and (status["summary"] or {}).get("events")
            ) or 0

        before = wait_for(events)
        wait_for(lambda: events() > before)

    def pods(self, part=None):
        labels = f"app.kubernetes.io/instance={self.name}"
        labels += f",app.kubernetes.io/component={part}" if part else ""
        found = [pod["metadata"] for pod in self.namespace.get("pods", "-l", labels)["items"]]
        return {pod["name"]: pod["uid"] for pod in found if "deletionTimestamp" not in pod}

    def take(self, *options):
        self.daqmill("start", "--wait", *options)
        return self.last_run()

    def stop(self):
        self.daqmill("stop")
        wait_for(lambda: self.status().get("state") in ("ready", "failed"))
        return self.last_run()

    def last_run(self):
        return self.namespace.fetch(f"{self.name}-tap-0", f"/data/run-{self.status()['run']:06}")
