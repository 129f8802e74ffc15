"""The connection to RabbitMQ: it sends bytes by routing key, and receives from its own queues.

Queues are exclusive and the exchange is the broker's own, so nothing outlasts a process. Messages
are acknowledged on receipt, and dropped while the broker is away: only the controller retries.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import pika
from pika.adapters.asyncio_connection import AsyncioConnection
from pika.adapters.utils.connection_workflow import (
    AMQPConnectionWorkflowFailed,
    AMQPConnectorPhaseErrorBase,
    AMQPConnectorStackTimeout,
)
from pika.exceptions import (
    AMQPConnectionError,
    AMQPHeartbeatTimeout,
    ChannelClosedByBroker,
    ChannelWrongStateError,
    ConnectionClosed,
    ConnectionWrongStateError,
    ProbableAccessDeniedError,
    ProbableAuthenticationError,
)

from daqmill.errors import ConfigError, RunError

log = logging.getLogger(__name__)
# pika logs every failed connection with a traceback; one line of ours says the same.
logging.getLogger("pika").propagate = False

_EXCHANGE = "amq.direct"
# AMQP's own heartbeat. With its default of a minute, a vanished process would keep its queues long.
_HEARTBEAT_SECONDS = 10
# A broker that is up answers far sooner, even over a wide-area network.
_CONNECT_TIMEOUT_SECONDS = 5
# The pause before connecting again, which is short beside the time that a broker takes to start.
_RECONNECT_SECONDS = 0.25
# AMQP's reply codes.
_CONNECTION_FORCED, _NOT_ALLOWED = 320, 530
_ACCESS_REFUSED, _RESOURCE_LOCKED, _PRECONDITION_FAILED = 403, 405, 406
# The queues of a vanished process go when the broker has missed its heartbeats.
_LOCKED_HEARTBEATS = 4
# Beyond this many, the oldest are dropped, so that a stalled broker costs bounded memory.
_MAX_WAITING_MESSAGES = 10_000
_WRONG_LOGIN = "wrong user or password"
_WRONG_VIRTUAL_HOST = "no such virtual host for this user, or too many connections"
_REPLIES = {
    _ACCESS_REFUSED: _WRONG_LOGIN,
    _NOT_ALLOWED: _WRONG_VIRTUAL_HOST,
    _CONNECTION_FORCED: "it has closed the connection",
}
_CAUSES: list[tuple[Any, str]] = [
    (ProbableAuthenticationError, _WRONG_LOGIN),
    (ProbableAccessDeniedError, _WRONG_VIRTUAL_HOST),
    (ConnectionRefusedError, "nothing listens there"),
    (ssl.SSLCertVerificationError, "its certificate is not trusted"),
    (socket.gaierror, "unknown host"),
    (TimeoutError | AMQPHeartbeatTimeout | AMQPConnectorStackTimeout, "it does not answer"),
    (AMQPConnectionError | ChannelWrongStateError | ConnectionError, "the connection was lost"),
]


def without_password(url: str) -> str:
    """The URL with only its scheme, host and virtual host."""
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
    found.heartbeat = found.heartbeat or _HEARTBEAT_SECONDS
    found.socket_timeout = _CONNECT_TIMEOUT_SECONDS
    return found


def connect(url: str) -> pika.Connection:
    """Connect once, to see whether the broker can be used. Raises ConfigError if it cannot."""
    settings = parameters(url)
    try:
        # pika would take a thread and several sockets to find that nothing listens.
        socket.create_connection(
            (settings.host, settings.port), timeout=_CONNECT_TIMEOUT_SECONDS
        ).close()
        return pika.Connection(settings, timeout=_CONNECT_TIMEOUT_SECONDS)
    except Exception as error:  # pika passes on whatever its connection workflow raised
        raise ConfigError(f"no connection to {without_password(url)}: {_explain(error)}") from None


def _explain(error: BaseException) -> str:
    """Why a connection failed or ended, in plain words."""
    match error:
        case AMQPConnectionWorkflowFailed():
            return _explain(error.exceptions[-1])
        case AMQPConnectorPhaseErrorBase():
            return _explain(error.exception)
        case AMQPConnectionError(args=[BaseException() as cause, *_]):
            return _explain(cause)
        case ConnectionClosed():
            return _REPLIES.get(error.reply_code, str(error.reply_text))
    known = (words for kind, words in _CAUSES if isinstance(error, kind))
    return next(known, error.strerror if isinstance(error, OSError) else "") or repr(error)[:200]


class _ConnectionLost(Exception):
    """A connection or channel has ended, for the reason that is its cause."""


class _BrokerSession:
    """Connections on the running loop. The session ends when any of them or their channels does."""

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
            raise _ConnectionLost from outcome
        return outcome

    async def channel(self, settings: pika.URLParameters) -> Any:
        """Open a channel on a connection of its own."""
        connection = AsyncioConnection(settings, self.done, self.end, self.end)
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
    """A connection to the broker that is made again whenever it is lost.

    One thread does all its work, because a message that changes threads costs more than pika does.
    """

    def __init__(
        self,
        url: str,
        queues: Mapping[str, Sequence[str]],
        receive: Callable[[str, bytes], None],
        fail: Callable[[Exception], None],
    ) -> None:
        """`queues` has each queue's routing keys."""
        self._url, self._queues, self._receive, self._fail = url, queues, receive, fail
        self._outbox: deque[tuple[str, Iterable[bytes]]] = deque(maxlen=_MAX_WAITING_MESSAGES)
        self._woken, self._locked_since, self._warned = False, 0.0, False
        self._session, self.connected = _BrokerSession(), threading.Event()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._stay_connected())
        self._thread = threading.Thread(target=self._run, name="broker", daemon=True)
        self._thread.start()

    @property
    def locked(self) -> bool:
        """Whether another process has one of the queues."""
        return bool(self._locked_since)

    def publish(self, key: str, bodies: Iterable[bytes]) -> None:
        """Send without waiting. `bodies` is read on the connection's own thread."""
        self._outbox.append((key, bodies))
        if not self._woken:
            self._woken = True
            self._call_on_loop(self._publish_waiting)

    def close(self) -> None:
        self._call_on_loop(self._task.cancel)
        self._thread.join(2)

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
        settings = parameters(self._url)
        while True:
            self._session = _BrokerSession()
            try:
                await self._serve(self._session, settings)
            # pika may have read on, past the answer that was awaited, to the connection's end.
            except (_ConnectionLost, ChannelWrongStateError, ConnectionWrongStateError) as lost:
                self._report_loss(lost.__cause__ or lost, settings)
            finally:
                self.connected.clear()
                await self._session.close()
            await asyncio.sleep(_RECONNECT_SECONDS)
            self._outbox.clear()

    async def _serve(self, session: _BrokerSession, settings: pika.URLParameters) -> None:
        # An alarm blocks connections that publish, and the broker does not notice their end.
        self._publisher, consumer = await session.channel(settings), await session.channel(settings)
        consumer.add_on_cancel_callback(lambda _: session.done(ConnectionResetError()))
        for queue, keys in self._queues.items():
            consumer.queue_declare(queue, exclusive=True, callback=session.done)
            await session.outcome()
            for key in keys:
                consumer.queue_bind(queue, _EXCHANGE, key, callback=session.done)
                await session.outcome()
            consumer.basic_consume(queue, self._on_message, auto_ack=True, callback=session.done)
            await session.outcome()
        if self._warned:
            log.info("the broker is back")
        self._warned, self._locked_since = False, 0.0
        self.connected.set()
        self._publish_waiting()
        await session.outcome()

    def _report_loss(self, error: BaseException, settings: Any) -> None:
        """Log why the connection was lost, or raise RunError if trying again cannot help."""
        reason = f"no connection to {without_password(self._url)}: {_explain(error)}"
        if isinstance(error, ChannelClosedByBroker):
            if error.reply_code in (_ACCESS_REFUSED, _PRECONDITION_FAILED):
                raise RunError(
                    f"the broker refuses: {error.reply_text}. daqmill needs a max_message_size of "
                    "5 MiB or more, and all permissions on ^(daqmill[.:].*|amq\\.direct)$"
                )
            if error.reply_code == _RESOURCE_LOCKED:
                reason = f"another process serves {', '.join(self._queues)}"
                self._locked_since = self._locked_since or time.monotonic()
                if time.monotonic() > self._locked_since + _LOCKED_HEARTBEATS * settings.heartbeat:
                    raise RunError(f"{reason}; give each builder its own `partition`")
        if not self._warned:
            log.warning("waiting for the broker: %s", reason)
        self._warned = True

    def _on_message(self, _channel: object, method: Any, _properties: object, body: bytes) -> None:
        try:
            self._receive(method.routing_key, body)
        except Exception as error:  # pika would take it for a lost connection
            self._fail(error)

    def _publish_waiting(self) -> None:
        self._woken = False
        while self._outbox and self.connected.is_set() and self._publisher.is_open:
            key, bodies = self._outbox.popleft()
            for body in () if self._session.blocked else bodies:
                self._publisher.basic_publish(_EXCHANGE, key, body)
