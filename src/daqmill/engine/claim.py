"""A source belongs to one partition at a time: the one that has the source's name on the broker."""

import logging
import time
from collections.abc import Callable, Sequence

from daqmill.engine.amqp import BrokerConnection, NameTaken
from daqmill.engine.amqp_session import BrokerSession
from daqmill.engine.broker_url import nodes
from daqmill.errors import ConfigError, RunError

log = logging.getLogger(__name__)

# A partition keeps its sources for this long after the broker has lost its controller's connection.
# That is enough to connect again, also to another node.
_GRACE_SECONDS = 5
# A run that is taken up again goes on without its sources if it has no connection after this time.
_RESUME_TIMEOUT_SECONDS = 3
# A run that cannot claim its sources is refused after this time. Their owner may have just died.
_REFUSAL_TIMEOUT_SECONDS = 2 * _GRACE_SECONDS
# Each source gets this much more, because it costs the broker two syncs of its disk.
_SECONDS_PER_SOURCE = 0.03
# An owner that is alive answers one question within this time, unless its host is very busy.
_ANSWER_SECONDS = 0.25
# A run that ends while its node of the broker is away waits this long for another node, on which it
# can give up its sources.
_RELEASE_TIMEOUT_SECONDS = 5


class _SourceNames:
    """The names of a partition's sources. They are never taken from another partition."""

    grace_seconds = _GRACE_SECONDS

    def __init__(self, partition: str, sources: Sequence[str]) -> None:
        # All partitions go in the same order, so that one of two that start together gets them all.
        self._sources = {f"daqmill:source:{name}": name for name in sorted(sources)}
        # Two controllers of one partition, such as one and its successor, share its sources. They
        # find each other by the partition's own name.
        self.owner, self._own_name = partition, f"daqmill:partition:{partition}"
        self.echoed: Sequence[str] = [self._own_name]
        # The source that the latest attempt found taken, and its owner if that has answered.
        self.taken: tuple[str, str | None] | None = None
        self.on_taken: Callable[[str, str | None], None] | None = None

    async def take(self, session: BrokerSession) -> None:
        await session.take(self._own_name)
        for name, source in self._sources.items():
            if not await session.take(name):
                # Each binding costs the broker a write, so only those that are used are made.
                await session.forward(name, to=name)
                await session.ask(name)
                await session.pause(_ANSWER_SECONDS)
                await session.delete_if_unused(name)  # Its owner may have died while taking it.
                if await session.take(name):
                    continue
                self.taken = source, session.answers.get(name)
                if self.on_taken:
                    self.on_taken(*self.taken)
                raise NameTaken(f"source {source} belongs to another partition")
        await session.forward(self._own_name, to=self._own_name)
        self.taken = None

    async def release(self, session: BrokerSession) -> None:
        """Delete the names, unless another controller of this partition is alive and has them.

        A queue that an earlier controller left on a dead node would keep the names for ever.
        """
        if self.taken or session.unanswered_echoes > 1:
            return
        await session.give_up(self._own_name)
        if not await session.delete_if_unused(self._own_name):
            await session.ask(self._own_name)
            await session.pause(_ANSWER_SECONDS)
        if self._own_name not in session.answers:
            # A controller that was too slow to answer then misses its echoes, and claims again.
            await session.delete([*self._sources, self._own_name])


class Claim:
    """A partition's hold on its sources, which lasts until it is closed.

    Raises ConfigError, naming the owner, if one is taken. A `new` run starts only once it has
    its sources. A run that is taken up again goes on while the broker is away, and claims them as
    soon as it can. If another partition has got a source while this one was away, `lost` is called
    again and again, because a run that is still being opened cannot be stopped yet.
    """

    def __init__(
        self,
        broker: str,
        partition: str,
        sources: Sequence[str],
        new: bool,
        lost: Callable[[], None] = lambda: None,
    ) -> None:
        self._names, self._lost = _SourceNames(partition, sources), lost
        self._has_given_way = False
        self._connection = BrokerConnection(
            nodes(broker), self._names, lambda *_: None, lambda _: None
        )
        try:
            self._wait_for_sources(new, len(sources))
        except (ConfigError, RunError):
            self._connection.close()
            raise
        self._names.on_taken = self._give_way

    def close(self) -> None:
        if not self._names.taken:
            self._connection.connected.wait(_RELEASE_TIMEOUT_SECONDS)
        self._connection.close()

    def _wait_for_sources(self, new: bool, count: int) -> None:
        began, limit = time.monotonic(), _REFUSAL_TIMEOUT_SECONDS + count * _SECONDS_PER_SOURCE
        while not self._connection.connected.wait(0.05):
            source, owner = self._names.taken or (None, None)
            if owner:
                raise ConfigError(
                    f"source {source} belongs to partition {owner}; stop the run there, or "
                    f"start one of the two runs with --without {source}"
                )
            if time.monotonic() - began > (limit if new or source else _RESUME_TIMEOUT_SECONDS):
                if source:
                    raise RunError(
                        f"cannot start: source {source} belongs to a partition whose controller "
                        "does not answer; bring that controller back, and stop its run"
                    )
                if new:
                    raise RunError("cannot start: no connection to the broker")
                return

    def _give_way(self, source: str, owner: str | None) -> None:
        if not self._has_given_way:
            log.error(
                "the run is being stopped, because %s took source %s while this partition had no "
                "connection to the broker",
                f"partition {owner}" if owner else "another partition",
                source,
            )
        self._has_given_way = True
        self._lost()
