"""`daqmill up`: keeps services that wait for run control alive, until it is told to end."""

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from daqmill.config.schema import Config
from daqmill.errors import ConfigError, RunError
from daqmill.launch.background import pid_file
from daqmill.launch.finish import finish_before_up
from daqmill.launch.hook_process import ENDING_WAIT_SECONDS
from daqmill.launch.prometheus import LocalPrometheus, targets_file
from daqmill.launch.stop_signal import RunAbandoned, stop_on_signal
from daqmill.launch.supervisor import supervise
from daqmill.monitor import problems
from daqmill.monitor.access import LOOPBACK
from daqmill.monitor.alarms import raise_without_controller
from daqmill.monitor.client import Control, Unreachable
from daqmill.monitor.server import HttpListener, listen

log = logging.getLogger(__name__)


def keep_up(
    config: Config,
    broker: str | None,
    http: HttpListener,
    prometheus: LocalPrometheus | None,
    announce: Callable[[str], None],
) -> None:
    """Go on until Ctrl-C or SIGTERM, which first stop a run. Call `announce` when all is ready."""
    with ExitStack() as stack:
        stack.enter_context(pid_file(http.listener.getsockname()[1]))
        finish_before_up(config)
        supervisor = stack.enter_context(supervise(config, broker, ENDING_WAIT_SECONDS))
        supervisor.wait_for_run_control(http, lambda: listen(f"{LOOPBACK}:0", False))
        stop = stack.enter_context(stop_on_signal())
        stack.callback(targets_file(config).unlink, missing_ok=True)
        lines = [f"partition {config.partition} is up", f"page: {http.page}"]
        if prometheus is not None:
            stack.enter_context(prometheus)
            lines.append(f"Prometheus: http://{prometheus.address}/")
        ready, listed = False, list[str]()
        while True:
            targets = [p.http.address for p in supervisor.processes if p.http and not p.leaving]
            if targets != listed:
                _list_targets(targets_file(config), listed := targets)
            try:
                # A controller that has left on SIGTERM is started again, and ends the run.
                if (ending := supervisor.poll()) and not ending.left and stop.is_set():
                    supervisor.dismiss()
                    return
            except (ConfigError, RunError) as error:
                if not ready or isinstance(error, RunAbandoned):
                    raise
                log.warning("%s; restarting", error)
                raise_without_controller(config, problems.of_latest_run(config))
            if stop.is_set():
                supervisor.stop_run()
            elif not ready and (ready := _is_ready(http)):
                announce("\n".join(lines))


def _list_targets(path: Path, addresses: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".tmp").write_text(json.dumps([{"targets": addresses}]))
    path.with_suffix(".tmp").replace(path)


def _is_ready(http: HttpListener) -> bool:
    try:
        status = Control(http.address, http.token, timeout=1).status()
    except Unreachable:
        return False
    return status["state"] != "idle" and not status["absent"]
