"""Keeps each pool at the size that its load, the chart or `daqmill scale` asks for."""

import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from daqmill.disk.durable import rename
from daqmill.engine.loop import Engine
from daqmill.engine.service import CONTROLLER
from daqmill.errors import ConfigError, RunError, explain
from daqmill.launch.scaling.deployments import Deployments
from daqmill.launch.scaling.governor import Gauges, Governor

log = logging.getLogger(__name__)

# The governors average over ten seconds or more, for which one look a second is enough.
_PERIOD_SECONDS = 1
# If the controller is too busy to answer within this time, the look is left out.
_STATUS_TIMEOUT_SECONDS = 5
_FILE_VERSION = 1


class Autoscaler:
    """A thread beside the controller that resizes the workers' Deployments."""

    def __init__(
        self,
        deployments: Deployments,
        directory: Path,
        services: Callable[[], Mapping[str, Gauges]],
    ) -> None:
        """`services` gives the gauges of the services that are alive, by address."""
        self._deployments, self._services = deployments, services
        self._governors: dict[str, Governor] = {}
        # The bounds that were last imposed, and on which Deployment: a restart must not undo
        # `daqmill scale`, but this volume may have outlasted an earlier release.
        self._file = directory / ".scaling.json"
        self._imposed: dict[str, list[object]] = {}
        if self._file.exists():
            self._imposed = json.loads(self._file.read_text())["bounds"]
        self._warnings: dict[str, str] = {}
        self._lock, self._closing = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_adjusting, name="autoscaler", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()

    def scale(self, pool: str, replicas: int) -> None:
        if pool not in self._deployments.names:
            raise RunError(f"the chart has made no Deployment for the pool {pool}")
        self.adjust(pool, time.monotonic())
        with self._lock:
            policy = self._governors[pool].policy
            if policy.least < policy.most and policy.bounded(replicas) != replicas:
                raise ConfigError(
                    f"{pool} scales by itself, from {policy.least} to {policy.most}; "
                    f"change workers.{pool}.autoscale with helm upgrade"
                )
            self._deployments.resize(pool, replicas)

    def adjust(self, pool: str, now: float) -> None:
        with self._lock:
            replicas, policy, uid = self._deployments.read(pool)
            if pool not in self._governors or self._governors[pool].policy != policy:
                self._governors[pool] = Governor(policy)
            workers = {a: g for a, g in self._services().items() if a.partition(".")[0] == pool}
            wanted = self._governors[pool].wanted(replicas, workers, now)
            bounds = [uid, policy.least, policy.most]
            if changed := self._imposed.get(pool) != bounds:
                wanted = policy.bounded(wanted)
            if wanted != replicas:
                self._deployments.resize(pool, wanted)
                log.info("scaling %s from %d to %d", pool, replicas, wanted)
            if changed:
                self._imposed[pool] = bounds
                self._save()

    def _save(self) -> None:
        fresh = self._file.with_suffix(".new")
        fresh.write_text(json.dumps({"version": _FILE_VERSION, "bounds": self._imposed}))
        rename(fresh, self._file)

    def _keep_adjusting(self) -> None:
        """Nothing that goes wrong here may harm the run."""
        while not self._closing.wait(_PERIOD_SECONDS):
            for pool in self._deployments.names:
                try:
                    self.adjust(pool, time.monotonic())
                    self._warnings.pop(pool, None)
                except TimeoutError:
                    pass  # the controller is busy
                except Exception as error:
                    if self._warnings.get(pool) != (warning := explain(error)):
                        log.warning("%s", warning)
                    self._warnings[pool] = warning


def for_controller(description: str, directory: Path, engine: Engine) -> Autoscaler:
    """The autoscaler of the Deployments in `description`, for the controller in `engine`."""
    return Autoscaler(
        Deployments(description),
        directory,
        lambda: engine.status(_STATUS_TIMEOUT_SECONDS)[CONTROLLER]["services"],
    )
