"""A source belongs to one partition at a time: the one that holds its queue on the broker."""

import secrets
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from daqmill.engine.amqp import Link
from daqmill.errors import ConfigError

# A controller that has just died may still hold its claim for a moment.
_PATIENCE = 3


class Claim:
    """Holds `sources` until it is closed, also across restarts of the broker.

    Raises ConfigError, naming the owner, if one is taken. If the broker is away, the claim is
    made once it is back.
    """

    def __init__(self, url: str, partition: str, sources: Sequence[str]) -> None:
        self._partition = partition
        queues = {f"daqmill:source:{name}": name for name in sources}
        self._link = Link(url, {queue: [queue] for queue in queues}, self._answer, lambda _: None)
        deadline = time.monotonic() + _PATIENCE
        while not self._link.connected.wait(0.05):
            owner = self._link.locked and _ask(url, queues)
            if owner and owner[1] != partition:
                self.close()
                raise ConfigError(
                    f"source {owner[0]} belongs to partition {owner[1]}; stop the run there, or "
                    f"start one of the two runs with --without {owner[0]}"
                )
            if time.monotonic() > deadline:
                return

    def close(self) -> None:
        self._link.close()

    def _answer(self, queue: str, asker: bytes) -> None:
        if asker.startswith(b"daqmill:asker:") and asker.isascii() and len(asker) < 64:
            self._link.publish(asker.decode(), [f"{queue} {self._partition}".encode()])


def _ask(url: str, queues: dict[str, str]) -> tuple[str, str] | None:
    """A source among these that has an owner, and its owner."""
    asker, answers = f"daqmill:asker:{secrets.token_hex(8)}", SimpleQueue[bytes]()
    link = Link(url, {asker: [asker]}, lambda _, body: answers.put(body), lambda _: None)
    with closing(link), suppress(Empty):
        for queue in queues:
            link.publish(queue, [asker.encode()])
        queue, _, owner = answers.get(timeout=_PATIENCE).decode(errors="replace").partition(" ")
        return queues.get(queue, queue), owner
    return None
