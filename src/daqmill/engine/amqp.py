"""One self-repairing link to RabbitMQ: bytes out by routing key, and bytes in from own queues.

Queues are exclusive and the exchange is the broker's own, so nothing outlasts a process. Messages
are acknowledged on receipt, and dropped while the broker is away: only the controller retries.
"""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import pika
from pika.adapters.asyncio_connection import AsyncioConnection
from pika.exceptions import ChannelClosedByBroker, ChannelWrongStateError, ConnectionWrongStateError

from daqmill.errors import ConfigError, RunError

log = logging.getLogger(__name__)
# pika logs every failed connection with a traceback; one line of ours says the same.
logging.getLogger("pika").propagate = False

_EXCHANGE = "amq.direct"
_HEARTBEAT, _CONNECT_SECONDS = 10, 5
_ACCESS_REFUSED, _RESOURCE_LOCKED, _PRECONDITION_FAILED = 403, 405, 406
# The queues of a vanished process go when the broker has missed its heartbeats.
_LOCKED_HEARTBEATS = 4
_BACKLOG = 10_000


def without_password(url: str) -> str:
    """The scheme, host and virtual host only."""
    scheme, slashes, rest = url.rpartition("://")
    return f"{scheme[:5]}{slashes}{rest.rpartition('@')[2].partition('?')[0]}"


def parameters(url: str) -> pika.URLParameters:
    try:
        if urlsplit(url).scheme not in ("amqp", "amqps"):
            raise ValueError
        found = pika.URLParameters(url)
    except (OSError, SyntaxError, TypeError, ValueError):
        raise ConfigError(
            f"the broker {without_password(url)} is not 'local' or a valid amqp:// or amqps:// URL"
        ) from None
    found.heartbeat = found.heartbeat or _HEARTBEAT
    found.socket_timeout = _CONNECT_SECONDS
    return found


def connect(url: str) -> pika.Connection:
    """Raises ConfigError, also where trying again may help."""
    checked = parameters(url)
    try:
        # pika would take a thread and several sockets to find that nothing listens.
        socket.create_connection((checked.host, checked.port), timeout=_CONNECT_SECONDS).close()
        return pika.Connection(checked, timeout=_CONNECT_SECONDS)
    except Exception as error:  # pika passes on whatever its connection workflow raised
        raise ConfigError(f"no connection to {without_password(url)}: {_why(error)}") from None


def _why(error: BaseException) -> str:
    text = repr(error)
    known = {
        "ACCESS_REFUSED": "wrong user or password",
        "NOT_ALLOWED": "no such virtual host for this user, or too many connections",
        "CONNECTION_FORCED": "it has closed the connection",
        "ConnectionRefused": "nothing listens there",
        "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted",
        "gaierror": "unknown host",
        "Timeout": "it does not answer",
        "No route": "there is no route to it",
        "StreamLost": "the connection was lost",
        "ConnectionReset": "the connection was lost",
        "WrongState": "the connection was lost",
    }
    return next((words for mark, words in known.items() if mark in text), text[:200])


class _Lost(Exception):
    """A connection or channel has ended, for the reason that is its cause."""


class _Session:
    """Connections on the running loop, until one of them or of their channels ends."""

    def __init__(self) -> None:
        self.blocked = False
        self._connections: list[AsyncioConnection] = []
        self._outcomes: asyncio.Queue[Any] = asyncio.Queue()
        self.done = self._outcomes.put_nowait

    def end(self, _: object, error: BaseException) -> None:
        self.done(error)

    async def outcome(self) -> Any:
        """What pika next gives to `done`."""
        outcome = await self._outcomes.get()
        if isinstance(outcome, BaseException):
            raise _Lost from outcome
        return outcome

    async def channel(self, checked: pika.URLParameters) -> Any:
        """On a connection of its own."""
        connection = AsyncioConnection(checked, self.done, self.end, self.end)
        self._connections.append(connection)
        await self.outcome()
        connection.add_on_connection_blocked_callback(self._on_alarm)
        connection.add_on_connection_unblocked_callback(self._on_alarm)
        connection.channel(on_open_callback=self.done).add_on_close_callback(self.end)
        return await self.outcome()

    def _on_alarm(self, _: object, frame: Any) -> None:
        self.blocked = isinstance(frame.method, pika.spec.Connection.Blocked)
        if self.blocked:
            log.warning("the broker has an alarm: %s", frame.method.reason)

    async def close(self) -> None:
        for connection in self._connections:
            if not (connection.is_closing or connection.is_closed):
                connection.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                while not all(connection.is_closed for connection in self._connections):
                    await self._outcomes.get()


class BrokerConnection:
    """One thread does all its work: a message that changes threads costs more than pika does."""

    def __init__(
        self,
        url: str,
        queues: Mapping[str, Sequence[str]],
        receive: Callable[[str, bytes], None],
        fail: Callable[[Exception], None],
    ) -> None:
        """`queues` has each queue's routing keys."""
        self._url, self._queues, self._receive, self._fail = url, queues, receive, fail
        self._outbox: deque[tuple[str, Iterable[bytes]]] = deque(maxlen=_BACKLOG)
        self._woken, self._locked_since, self._complained = False, 0.0, False
        self._session, self.connected = _Session(), threading.Event()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._keep_up())
        self._thread = threading.Thread(target=self._run, name="broker", daemon=True)
        self._thread.start()

    @property
    def locked(self) -> bool:
        """Whether another process has one of the queues."""
        return bool(self._locked_since)

    def publish(self, key: str, bodies: Iterable[bytes]) -> None:
        """Never waits. `bodies` is read on the link's own thread."""
        self._outbox.append((key, bodies))
        if not self._woken:
            self._woken = True
            self._soon(self._pump)

    def close(self) -> None:
        self._soon(self._task.cancel)
        self._thread.join(2)

    def _soon(self, call: Callable[[], Any]) -> None:
        with contextlib.suppress(RuntimeError):  # the link is closed
            self._loop.call_soon_threadsafe(call)

    def _run(self) -> None:
        with contextlib.closing(self._loop), contextlib.suppress(asyncio.CancelledError):
            try:
                self._loop.run_until_complete(self._task)
            except Exception as error:
                self._fail(error)

    async def _keep_up(self) -> None:
        checked = parameters(self._url)
        while True:
            self._session = _Session()
            try:
                await self._serve(self._session, checked)
            # pika may have read on, past the answer that was awaited, to the connection's end.
            except (_Lost, ChannelWrongStateError, ConnectionWrongStateError) as lost:
                self._judge(lost.__cause__ or lost, checked)
            finally:
                self.connected.clear()
                await self._session.close()
            await asyncio.sleep(0.25)
            self._outbox.clear()

    async def _serve(self, session: _Session, checked: pika.URLParameters) -> None:
        # An alarm blocks connections that publish, and the broker does not notice their end.
        self._publisher, consumer = await session.channel(checked), await session.channel(checked)
        consumer.add_on_cancel_callback(lambda _: session.done(ConnectionResetError()))
        for queue, keys in self._queues.items():
            consumer.queue_declare(queue, exclusive=True, callback=session.done)
            await session.outcome()
            for key in keys:
                consumer.queue_bind(queue, _EXCHANGE, key, callback=session.done)
                await session.outcome()
            consumer.basic_consume(queue, self._on_message, auto_ack=True, callback=session.done)
            await session.outcome()
        if self._complained:
            log.info("the broker is back")
        self._complained, self._locked_since = False, 0.0
        self.connected.set()
        self._pump()
        await session.outcome()

    def _judge(self, error: BaseException, checked: Any) -> None:
        """Raises RunError where trying again cannot help."""
        reason = f"no connection to {without_password(self._url)}: {_why(error)}"
        if isinstance(error, ChannelClosedByBroker):
            if error.reply_code in (_ACCESS_REFUSED, _PRECONDITION_FAILED):
                raise RunError(
                    f"the broker refuses: {error.reply_text}. daqmill needs a max_message_size of "
                    "5 MiB or more, and all permissions on ^(daqmill[.:].*|amq\\.direct)$"
                )
            if error.reply_code == _RESOURCE_LOCKED:
                reason = f"another process serves {', '.join(self._queues)}"
                self._locked_since = self._locked_since or time.monotonic()
                if time.monotonic() > self._locked_since + _LOCKED_HEARTBEATS * checked.heartbeat:
                    raise RunError(f"{reason}; give each builder its own `partition`")
        if not self._complained:
            log.warning("waiting for the broker: %s", reason)
        self._complained = True

    def _on_message(self, _channel: object, method: Any, _properties: object, body: bytes) -> None:
        try:
            self._receive(method.routing_key, body)
        except Exception as error:  # pika would take it for a lost connection
            self._fail(error)

    def _pump(self) -> None:
        self._woken = False
        while self._outbox and self.connected.is_set() and self._publisher.is_open:
            key, bodies = self._outbox.popleft()
            for body in () if self._session.blocked else bodies:
                self._publisher.basic_publish(_EXCHANGE, key, body)
