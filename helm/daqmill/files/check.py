"""Two of the chart's hooks: `test` takes a short run, and `idle` refuses to upgrade during one."""

import sys
import time

from daqmill.errors import ConfigError, RunError
from daqmill.monitor.client import Control, Unreachable

# Every row that was read must be counted under exactly one of these.
FATES = ("built", "set_aside", "unclaimed", "after_end")


def status_once(control: Control, seconds: float, settled: tuple[str, ...]) -> dict:
    """Wait for one of the `settled` states, and return the last status, or raise Unreachable."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            status = control.status()
            if status["state"] in settled or time.monotonic() > deadline:
                return status
        except Unreachable:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def test(control: Control) -> None:
    status_once(control, 60, ("ready", "running", "paused"))
    ended = control.wait(control.start(type="test", comment="helm test", duration="5 s"))
    summary = control.status()["summary"]
    if ended["status"] != "complete":
        reasons = ended["failure"] or "; ".join(summary["warnings"])
        sys.exit(f"run {ended['run']} is {ended['status']}: {reasons}")
    for name, source in summary["sources"].items():
        print(f"{name}: {source['read']} rows read, {source['built']} built")
        if not source["built"] or source["read"] != sum(source[fate] for fate in FATES):
            sys.exit(f"source {name} gave nothing, or its counts do not balance: {source}")
    print(f"run {ended['run']}: {summary['events']} events, {summary['accepted']} accepted")


def idle(control: Control) -> None:
    try:
        status = status_once(control, 10, ("ready", "failed"))
    except Unreachable:
        return  # The upgrade may be what mends the controller.
    if status["state"] in ("starting", "running", "paused", "draining"):
        sys.exit(f"this upgrade would restart the SEBs during run {status['run']}; stop it first")


if __name__ == "__main__":
    try:
        {"test": test, "idle": idle}[sys.argv[1]](Control())
    except (ConfigError, RunError) as error:
        sys.exit(str(error))
