"""A source belongs to one partition at a time: the one that holds its queue on the broker."""

import secrets
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from daqmill.engine.amqp import BrokerConnection
from daqmill.errors import ConfigError, RunError

# A controller that has just died may still hold its claim for a moment.
_PATIENCE, _NEW_PATIENCE = 3, 10


class Claim:
    """Holds `sources` until it is closed, also across restarts of the broker.

    Raises ConfigError, naming the owner, if one is taken. A `new` run starts only with its claim
    made. One that is taken up goes on, and claims once the broker and its predecessor allow.
    """

    def __init__(self, url: str, partition: str, sources: Sequence[str], new: bool) -> None:
        self._partition = partition
        queues = {f"daqmill:source:{name}": name for name in sources}
        self._link = BrokerConnection(
            url, {queue: [queue] for queue in queues}, self._answer, lambda _: None
        )
        deadline = time.monotonic() + (_NEW_PATIENCE if new else _PATIENCE)
        while not self._link.connected.wait(0.05):
            if time.monotonic() > deadline:
                if new:
                    self.close()
                    raise RunError(
                        f"cannot start: one of {', '.join(sources)} belongs to a partition whose "
                        "controller does not answer"
                        if self._link.locked
                        else "cannot start: no connection to the broker"
                    )
                return
            owner = self._link.locked and _ask(url, queues)
            if owner and owner[1] != partition:
                self.close()
                raise ConfigError(
                    f"source {owner[0]} belongs to partition {owner[1]}; stop the run there, or "
                    f"start one of the two runs with --without {owner[0]}"
                )

    def close(self) -> None:
        self._link.close()

    def _answer(self, queue: str, asker: bytes) -> None:
        if asker.startswith(b"daqmill:asker:") and asker.isascii() and len(asker) < 64:
            self._link.publish(asker.decode(), [f"{queue} {self._partition}".encode()])


def _ask(url: str, queues: dict[str, str]) -> tuple[str, str] | None:
    """A source among these that has an owner, and its owner."""
    asker, answers = f"daqmill:asker:{secrets.token_hex(8)}", SimpleQueue[bytes]()
    link = BrokerConnection(
        url, {asker: [asker]}, lambda _, body: answers.put(body), lambda _: None
    )
    with closing(link), suppress(Empty):
        for queue in queues:
            link.publish(queue, [asker.encode()])
        queue, _, owner = answers.get(timeout=_PATIENCE).decode(errors="replace").partition(" ")
        return queues.get(queue, queue), owner
    return None
