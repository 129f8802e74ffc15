"""The parent that `daqmill serve` gives to the SEBs of live sources, as in a pod.

Whatever started `daqmill serve` can restart it, but cannot keep its connections open. So the
services run in a child, and this process holds their sockets and restarts the child if it dies.
"""

import logging
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict

from daqmill.config.schema import Config
from daqmill.engine.parent_watch import ParentWatch
from daqmill.engine.service import Exit
from daqmill.errors import RunError
from daqmill.launch.children import STOP_SIGNALS, ChildProcess
from daqmill.launch.socket_holders import SocketHolders, socket_holders
from daqmill.launch.supervisor import MAX_DEATHS_WITHOUT_COMMIT, RESTART_INTERVAL_SECONDS

log = logging.getLogger(__name__)

# This process does not see the commits, so it gives up on a child that dies too often in this time.
# The time is long enough for that many starts, even if each takes a few seconds.
_DEATHS_SECONDS = 120


def serve_with_parent(
    names: list[str], config: Config, serve: Callable[[SocketHolders], Exit]
) -> Exit:
    """Call `serve` for these roles: in a child if they read a live source, and otherwise here.

    SIGTERM and SIGINT are passed on to the child, which is then not started again.
    """
    sources = [name for name in config.sources if {"all", "seb", f"seb:{name}"} & set(names)]
    with socket_holders(config, sources) as holders:
        if not holders:
            return serve(holders)
        return _keep_alive(f"serve {' '.join(names)}", lambda: asdict(serve(holders)))


def _keep_alive(title: str, call: Callable[[], dict[str, str]]) -> Exit:
    child: ChildProcess | None = None
    signals: list[int] = []
    deaths: deque[float] = deque(maxlen=MAX_DEATHS_WITHOUT_COMMIT)

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        if child is not None:
            child.send_signal(number)

    with ExitStack() as stack:
        parent_watch = stack.enter_context(closing(ParentWatch()))
        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        while True:
            started = time.monotonic()
            with closing(child := ChildProcess(title, call, parent_watch)):
                if signals:  # It came while there was no child.
                    child.send_signal(signals[-1])
                result = child.result()
            if result is not None:
                return Exit(**result)
            deaths.append(time.monotonic())
            if signals:
                raise RunError(f"`{title}` died while it was ending ({child.cause_of_death})")
            if len(deaths) == deaths.maxlen and deaths[-1] < deaths[0] + _DEATHS_SECONDS:
                raise RunError(
                    f"`{title}` died {len(deaths)} times within {_DEATHS_SECONDS} s "
                    f"({child.cause_of_death})"
                )
            log.warning("`%s` died (%s); restarting it", title, child.cause_of_death)
            time.sleep(max(started + RESTART_INTERVAL_SECONDS - time.monotonic(), 0))
