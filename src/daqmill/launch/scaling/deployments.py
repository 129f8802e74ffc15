"""The workers' Deployments, through the Kubernetes API as the controller's pod may use it."""

import json
from collections.abc import Callable
from typing import Any

from daqmill.errors import ConfigError, RunError
from daqmill.launch.scaling.governor import Policy

_ANNOTATION = "daqmill/scaling"
# A request that hangs holds up the scaling of every pool, so it is given up soon.
_REQUEST_TIMEOUT_SECONDS = 5


class Deployments:
    """The Deployment of each pool, which can be read and resized."""

    def __init__(self, description: str) -> None:
        """`description` is the JSON that the chart puts in DAQMILL_KUBERNETES."""
        try:
            from kubernetes import client, config
        except ImportError:
            raise ConfigError(
                "scaling needs an image with `pip install daqmill[kubernetes]`; "
                "or set the chart's scaling.enabled to false"
            ) from None
        settings = client.Configuration()
        settings.retries = 0  # each pool is looked at again in a second
        try:
            config.load_incluster_config(settings)
        except config.ConfigException as error:
            raise ConfigError(
                f"scaling needs this pod's service account ({error}); "
                "mount its token, or set the chart's scaling.enabled to false"
            ) from None
        given = json.loads(description)
        self._api, self._namespace = (
            client.AppsV1Api(client.ApiClient(settings)),
            given["namespace"],
        )
        self.names: dict[str, str] = given["deployments"]  # by pool

    def read(self, pool: str) -> tuple[int, Policy, str]:
        """The pool's current number of replicas, the chart's policy, and the Deployment's UID."""
        found = self._call(self._api.read_namespaced_deployment, pool)
        try:
            policy = Policy(**json.loads(found.metadata.annotations[_ANNOTATION]))
        except (KeyError, TypeError, ValueError):
            raise RunError(f"{self.names[pool]}: its annotation {_ANNOTATION} is damaged") from None
        return found.spec.replicas, policy, found.metadata.uid

    def resize(self, pool: str, replicas: int) -> None:
        patch = [{"op": "add", "path": "/spec/replicas", "value": replicas}]
        self._call(self._api.patch_namespaced_deployment_scale, pool, patch)

    def _call(self, method: Callable[..., Any], pool: str, *body: Any) -> Any:
        name = self.names[pool]
        try:
            return method(name, self._namespace, *body, _request_timeout=_REQUEST_TIMEOUT_SECONDS)
        except Exception as error:  # the client passes on those of urllib3
            raise RunError(f"{name} cannot be scaled: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """Why a request failed. One fault always gives the same text, so that it is logged once."""
    status = getattr(error, "status", None)
    if not status:
        cause = type(getattr(error, "reason", None) or error).__name__
        return f"the Kubernetes API does not answer ({cause})"
    fix = "; `helm upgrade` restores the chart's Deployments and Role" * (status in (403, 404))
    return f"Kubernetes answers {status} {getattr(error, 'reason', '')}{fix}"
