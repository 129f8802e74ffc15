"""The parent that `daqmill serve` gives to the SEBs of live sources, as in a pod.

Whatever started `daqmill serve` can restart it, but cannot keep its connections open. So the
services run in a child, and this process holds their sockets and restarts the child if it dies.
"""

import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial

from daqmill.config.schema import Config
from daqmill.engine.parent_watch import ParentWatch
from daqmill.engine.service import Exit
from daqmill.errors import RunError
from daqmill.launch.children import STOP_SIGNALS, ChildProcess
from daqmill.launch.restart_rule import RESTART_INTERVAL_SECONDS, DeathCount
from daqmill.launch.socket_holders import SocketHolders, socket_holders
from daqmill.services.seb import checkpoint

log = logging.getLogger(__name__)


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
        # A pod cannot see the journal, but an SEB saves its checkpoint only after a commit.
        last_commit = partial(checkpoint.times_saved, config.output, sources)
        return _keep_alive(f"serve {' '.join(names)}", lambda: asdict(serve(holders)), last_commit)


def _keep_alive(
    title: str, call: Callable[[], dict[str, str]], last_commit: Callable[[], object]
) -> Exit:
    child: ChildProcess | None = None
    signals: list[int] = []
    deaths = DeathCount(title)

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
            if signals:
                raise RunError(f"`{title}` died while it was ending ({child.cause_of_death})")
            if failure := deaths.add(last_commit(), child.cause_of_death):
                raise RunError(failure)
            log.warning("`%s` died (%s); restarting it", title, child.cause_of_death)
            time.sleep(max(started + RESTART_INTERVAL_SECONDS - time.monotonic(), 0))
