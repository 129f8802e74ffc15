"""The connection to RabbitMQ: it sends bytes by routing key, and receives those for its names.

Messages are acknowledged on receipt, and dropped while the broker is away: only the controller
retries.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import pika

from daqmill.engine.amqp_session import (
    ACCESS_REFUSED,
    PRECONDITION_FAILED,
    BrokerSession,
    SessionLost,
    explain,
    open_first,
)
from daqmill.engine.broker_url import name_of, nodes
from daqmill.errors import ConfigError, RunError

log = logging.getLogger(__name__)

# A broker that is up answers far sooner, even over a wide-area network.
_CHECK_TIMEOUT_SECONDS = 5
# A node first gets little time for each answer, so that the next one is soon tried. The time
# doubles whenever all nodes have been too slow, so that a busy broker is reached in the end.
_FIRST_TIMEOUT_SECONDS, _LONGEST_TIMEOUT_SECONDS = 1.5, 12
# The pause before connecting again, which is short beside the time that a broker takes to start.
_RECONNECT_SECONDS = 0.25
# A node that vanishes closes no connection, and AMQP's heartbeats take many seconds to show that.
# A session therefore sends itself an echo this often.
_ECHO_SECONDS = 0.5
# After so many echoes without an answer, another session is tried. They are counted and not timed,
# so that a stall of this process does not look like one of the broker.
_MOST_ECHOES = 3
# On a connection for payloads an echo may wait behind megabytes. It gets from 4 s to a minute, by
# the time that those bytes would take at 1 MB/s.
_ECHOES_BEHIND_PAYLOADS, _SLOWEST_BYTES_PER_ECHO = (8, 120), 500_000
# A node that is cut off from its cluster still answers echoes, but confirms no write. A write costs
# the broker a sync of its disk. With one address, which may be a balancer, it is therefore rarer.
_ECHOES_PER_WRITE = 4
# A balancer gives both connections of a session to working nodes about every other time. Of so many
# attempts, one nearly always succeeds.
_ATTEMPTS_BEHIND_BALANCER = 8
# Beyond this many, the oldest are dropped, so that a stalled broker costs bounded memory.
_MAX_WAITING_MESSAGES = 10_000
# A process that ends waits this long for the broker to confirm that it has closed the connection.
_CLOSE_SECONDS = 1


def connect(broker: str) -> pika.Connection:
    """Connect once, to see whether any node can be used. Raises ConfigError if none can."""
    failures = []
    for node in nodes(broker):
        node.socket_timeout = _CHECK_TIMEOUT_SECONDS
        try:
            # pika would take a thread and several sockets to find that nothing listens.
            socket.create_connection((node.host, node.port), timeout=_CHECK_TIMEOUT_SECONDS).close()
            return pika.Connection(node, timeout=_CHECK_TIMEOUT_SECONDS)
        except Exception as error:  # pika passes on whatever its connection workflow raised
            failures.append(f"no connection to {name_of(node)}: {explain(error)}")
    raise ConfigError("; ".join(failures))


class NameTaken(Exception):
    """Another owner has a name that is wanted. The connection tries again."""


class Names(Protocol):
    """The names that one owner wants on the broker, and its rule for those that are taken."""

    owner: str
    echoed: Sequence[str]  # the names to which echoes are sent, which shows if one is taken away
    grace_seconds: int  # for how long the names stay taken after a connection was lost

    async def take(self, session: BrokerSession) -> None:
        """Take all the names. Raises NameTaken, or RunError if trying again cannot help."""

    async def release(self, session: BrokerSession) -> None:
        """This is called before the last session is closed."""


class BrokerConnection:
    """A connection to the broker that moves to the next node whenever it is lost or in doubt.

    A session that is in doubt is used until another is ready, so a false alarm costs nothing.
    One thread does all the work, because a message that changes threads costs more than pika does.
    """

    def __init__(
        self,
        nodes: Sequence[pika.URLParameters],
        names: Names,
        receive: Callable[[str, bytes, str | None], None],
        fail: Callable[[Exception], None],
        follows: "BrokerConnection | None" = None,
        is_standby: bool = False,
    ) -> None:
        """A connection for payloads `follows` that for other messages from node to node.

        The messages of one that `is_standby` stay on its node, which therefore needs no majority.
        """
        self._nodes, self._names, self._follows = nodes, names, follows
        self._receive, self._fail, self._is_standby = receive, fail, is_standby
        self._outbox = deque[tuple[str, Iterable[bytes], str | None]](maxlen=_MAX_WAITING_MESSAGES)
        self._session: BrokerSession | None = None
        self._followed: BrokerSession | None = None  # the other's, when this one's was made
        self._stale: list[str] = []  # the sessions that may have left an exchange behind
        self._woken = self._warned = False
        self._timeout_seconds, self._timeouts = _FIRST_TIMEOUT_SECONDS, 0
        self._node_index = 0
        self.connected = threading.Event()
        self.unsettled_at = -math.inf  # when a session was last lost, in doubt or replaced
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._stay_connected())
        self._thread = threading.Thread(target=self._run, name="broker", daemon=True)
        self._thread.start()

    def publish(self, key: str, bodies: Iterable[bytes], label: str | None = None) -> None:
        """Send without waiting. `bodies` is read on the connection's own thread.

        The receiver gets the `label` with each body.
        """
        self._outbox.append((key, bodies, label))
        if not self._woken:
            self._woken = True
            self._call_on_loop(self._publish_waiting)

    @property
    def is_in_doubt(self) -> bool:
        return (session := self._session) is None or self._is_in_doubt(session)

    def close(self) -> None:
        self._call_on_loop(self._task.cancel)
        self._thread.join(_LONGEST_TIMEOUT_SECONDS)

    def _call_on_loop(self, call: Callable[[], Any]) -> None:
        with contextlib.suppress(RuntimeError):  # the connection is closed
            self._loop.call_soon_threadsafe(call)

    def _run(self) -> None:
        with contextlib.closing(self._loop), contextlib.suppress(asyncio.CancelledError):
            try:
                self._loop.run_until_complete(self._task)
            except Exception as error:
                self._fail(error)

    async def _stay_connected(self) -> None:
        try:
            while True:
                if await self._try_node():
                    self._timeout_seconds, self._timeouts = _FIRST_TIMEOUT_SECONDS, 0
                elif self._session is None:
                    await asyncio.sleep(_RECONNECT_SECONDS / len(self._nodes))
                    self._outbox.clear()
                if self._session is not None:
                    await self._watch(self._session)
                    self.unsettled_at = time.monotonic()
                self._node_index = (self._node_index + 1) % len(self._nodes)
                if self._has_to_follow and self._follows and (theirs := self._follows._session):
                    self._node_index = self._nodes.index(theirs.node)
        finally:
            self.connected.clear()
            if self._session is not None:
                with contextlib.suppress(SessionLost):
                    await self._names.release(self._session)
                await _leave(self._session)

    async def _try_node(self) -> bool:
        """Open a session, and use it unless the old one has recovered. Returns whether all went."""
        node, old = self._nodes[self._node_index], self._session
        followed = self._follows._session if self._follows else None
        may_be_balancer = old is not None and len(self._nodes) == 1 and not self._is_standby
        owner, grace_seconds = self._names.owner, self._names.grace_seconds
        session, *others = (
            BrokerSession(node, owner, self._on_message, self._timeout_seconds, grace_seconds)
            for _ in range(_ATTEMPTS_BEHIND_BALANCER if may_be_balancer else 1)
        )
        try:
            session = await open_first([session, *others])
            if old is not None and not self._is_in_doubt(old):
                session.close()
                return True
            # With many names, or a busy disk, a node that has answered so far may take its time.
            session.timeout_seconds = _LONGEST_TIMEOUT_SECONDS
            self._stale.append(session.name)
            await self._names.take(session)
            await session.delete(self._stale[:-1])
            del self._stale[:-1]
        except SessionLost as lost:
            session.close()
            self._report_loss(session, lost)
            self._allow_more_time(lost)
            return False
        except NameTaken as taken:
            await _leave(session)
            self._stale.pop()
            if old is not None:  # A process that has been replaced must not go on sending.
                self._drop(old)
            if not self._is_standby:  # The main connection may yet take the name over.
                self._warn(f"waiting for the broker: {taken}")
            return False
        except BaseException:
            await _leave(session)
            raise
        if old is not None:
            old.close()
            if self.connected.is_set() and not self._follows:
                log.warning("%s confirms no write; moved to %s", name_of(old.node), name_of(node))
        if old is not None or self._warned:
            self.unsettled_at = time.monotonic()
        self._session, self._followed = session, followed
        self._report_connected(session)
        self._publish_waiting()
        return True

    async def _watch(self, session: BrokerSession) -> None:
        """Return when the session is lost, or in doubt."""
        names = itertools.cycle(self._names.echoed)
        name = next(names)
        try:
            for echo in itertools.count():
                if not session.blocked:
                    session.send_echo(name)
                is_due = len(self._nodes) > 1 or echo % _ECHOES_PER_WRITE == _ECHOES_PER_WRITE - 1
                if (session.unconfirmed_writes or is_due) and not self._is_standby:
                    session.send_write()
                await session.pause(_ECHO_SECONDS)
                name = name if session.unanswered_echoes else next(names)
                if self._is_silent(session):
                    self.connected.clear()
                    self._report_loss(session, SessionLost(TimeoutError()))
                else:
                    self._report_connected(session)
                if self._is_in_doubt(session):
                    return
        except SessionLost as lost:
            self._drop(session)
            self._report_loss(session, lost)

    def _drop(self, session: BrokerSession) -> None:
        self._session = None
        self.connected.clear()
        session.close()

    def _is_silent(self, session: BrokerSession) -> bool:
        return session.unanswered_echoes >= self._most_echoes(session)

    def _most_echoes(self, session: BrokerSession) -> int:
        if self._follows is None:
            return _MOST_ECHOES
        fewest, most = _ECHOES_BEHIND_PAYLOADS
        return min(fewest + session.bytes_since_echo // _SLOWEST_BYTES_PER_ECHO, most)

    def _is_in_doubt(self, session: BrokerSession) -> bool:
        is_cut_off = session.unconfirmed_writes >= self._most_echoes(session)
        return self._is_silent(session) or is_cut_off or self._has_to_follow

    @property
    def _has_to_follow(self) -> bool:
        """Whether the connection that this one follows has moved, or is on another node."""
        if self._follows is None or (theirs := self._follows._session) is None:
            return False
        self._followed = self._followed or theirs
        is_elsewhere = self._session is not None and self._session.node != theirs.node
        return is_elsewhere or theirs is not self._followed

    def _allow_more_time(self, lost: SessionLost) -> None:
        if isinstance(lost.cause, TimeoutError):
            self._timeouts += 1
            if self._timeouts % (2 * len(self._nodes)) == 0:
                self._timeout_seconds = min(2 * self._timeout_seconds, _LONGEST_TIMEOUT_SECONDS)

    def _report_connected(self, session: BrokerSession) -> None:
        if self._warned and not self.connected.is_set():
            log.info("the broker is back, at %s", name_of(session.node))
        # While no other session can be had, one that is in doubt is not reported again and again.
        self._warned = self._warned and self._is_in_doubt(session)
        self.connected.set()

    def _report_loss(self, session: BrokerSession, lost: SessionLost) -> None:
        """Log why a session was lost, or raise RunError if trying again cannot help."""
        if lost.reply_code in (ACCESS_REFUSED, PRECONDITION_FAILED):
            raise RunError(
                f"the broker refuses: {lost.cause.args[1]}. daqmill needs a max_message_size of "
                "5 MiB or more, and all permissions on ^(daqmill[.:].*|amq\\.direct)$"
            )
        has_other_nodes = self._is_standby or len(self._nodes) > 1
        action = "trying the broker's other nodes" if has_other_nodes else "waiting for the broker"
        self._warn(f"{action}: no connection to {name_of(session.node)}: {lost}")

    def _warn(self, text: str) -> None:
        if not self._warned:
            log.warning("%s", text)
        self._warned = True

    def _on_message(self, key: str, body: bytes, label: str | None) -> None:
        try:
            self._receive(key, body, label)
        except Exception as error:  # pika would take it for a lost connection
            self._fail(error)

    def _publish_waiting(self) -> None:
        self._woken = False
        while self._outbox and (session := self._session):
            key, bodies, label = self._outbox.popleft()
            properties = pika.BasicProperties(message_id=label) if label else None
            for body in () if session.blocked else bodies:
                session.publish(key, body, properties)


async def _leave(session: BrokerSession) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CLOSE_SECONDS):
            await session.leave()
