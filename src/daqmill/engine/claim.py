"""A source belongs to one partition at a time: the one that holds its queue on the broker."""

import secrets
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from daqmill.engine.amqp import BrokerConnection
from daqmill.errors import ConfigError, RunError

# How long an owner gets to answer, or to let go: a controller that has just died may still hold its
# claim for a moment.
_OWNER_TIMEOUT_SECONDS = 3
# A new run is refused if it cannot claim its sources, so it tries for longer.
_NEW_RUN_TIMEOUT_SECONDS = 10


class Claim:
    """A partition's hold on its sources. It lasts until it is closed, even if the broker restarts.

    Raises ConfigError, naming the owner, if one is taken. A `new` run starts only once it has
    its sources. A run that is taken up again goes on meanwhile, and claims them as soon as it can.
    """

    def __init__(self, url: str, partition: str, sources: Sequence[str], new: bool) -> None:
        self._partition = partition
        queues = {f"daqmill:source:{name}": name for name in sources}
        self._connection = BrokerConnection(
            url, {queue: [queue] for queue in queues}, self._answer, lambda _: None
        )
        deadline = time.monotonic() + (_NEW_RUN_TIMEOUT_SECONDS if new else _OWNER_TIMEOUT_SECONDS)
        while not self._connection.connected.wait(0.05):
            if time.monotonic() > deadline:
                if new:
                    self.close()
                    raise RunError(
                        f"cannot start: one of {', '.join(sources)} belongs to a partition whose "
                        "controller does not answer"
                        if self._connection.locked
                        else "cannot start: no connection to the broker"
                    )
                return
            owner = self._connection.locked and _find_owner(url, queues)
            if owner and owner[1] != partition:
                self.close()
                raise ConfigError(
                    f"source {owner[0]} belongs to partition {owner[1]}; stop the run there, or "
                    f"start one of the two runs with --without {owner[0]}"
                )

    def close(self) -> None:
        self._connection.close()

    def _answer(self, queue: str, asker: bytes) -> None:
        if asker.startswith(b"daqmill:asker:") and asker.isascii() and len(asker) < 64:
            self._connection.publish(asker.decode(), [f"{queue} {self._partition}".encode()])


def _find_owner(url: str, queues: dict[str, str]) -> tuple[str, str] | None:
    """One of these sources that has an owner, and that owner; or None if nobody answers."""
    asker, answers = f"daqmill:asker:{secrets.token_hex(8)}", SimpleQueue[bytes]()
    connection = BrokerConnection(
        url, {asker: [asker]}, lambda _, body: answers.put(body), lambda _: None
    )
    with closing(connection), suppress(Empty):
        for queue in queues:
            connection.publish(queue, [asker.encode()])
        queue, _, owner = (
            answers.get(timeout=_OWNER_TIMEOUT_SECONDS).decode(errors="replace").partition(" ")
        )
        return queues.get(queue, queue), owner
    return None
