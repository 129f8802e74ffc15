"""One stay of a process on one node of the broker, from connecting until the connection ends.

A cluster keeps the exclusive queues of a dead node, and lets nobody use or delete them. A session's
queue therefore has a name that is never used again, and messages reach it through two exchanges:

    amq.direct -> the exchange of a name -> the exchange of the session -> the session's queue

Exchanges belong to no node. A new session binds its own exchange to its owner's names, and then
deletes that of the session before it, so the names have an owner at every moment. The broker
deletes all these exchanges by itself when it deletes the queue. It does that when the connection
ends, or for a session with a grace period, that much later.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
import ssl
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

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

log = logging.getLogger(__name__)
# pika logs every failed connection with a traceback; one line of ours says the same.
logging.getLogger("pika").propagate = False

_EXCHANGE = "amq.direct"
# The types of the messages that sessions exchange among themselves. Users' messages have none.
_ECHO, _QUESTION, _ANSWER = "echo", "question", "answer"
# A node that works opens a session in less than this time, unless its host is busy.
_NEXT_ATTEMPT_SECONDS = 0.2
# AMQP's reply codes.
_CONNECTION_FORCED, _NOT_ALLOWED = 320, 530
ACCESS_REFUSED, PRECONDITION_FAILED = 403, 406
_WRONG_LOGIN = "wrong user or password (in a URL, a password's % is written %25)"
_WRONG_VIRTUAL_HOST = "no such virtual host for this user, or too many connections"
_REPLIES = {
    ACCESS_REFUSED: _WRONG_LOGIN,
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


def explain(error: BaseException) -> str:
    """Why a connection failed or ended, in plain words."""
    match error:
        case AMQPConnectionWorkflowFailed():
            return explain(error.exceptions[-1])
        case AMQPConnectorPhaseErrorBase():
            return explain(error.exception)
        case AMQPConnectionError(args=[BaseException() as cause, *_]):
            return explain(cause)
        case ConnectionClosed():
            return _REPLIES.get(error.reply_code, str(error.reply_text))
    known = (words for kind, words in _CAUSES if isinstance(error, kind))
    return next(known, error.strerror if isinstance(error, OSError) else "") or repr(error)[:200]


class SessionLost(Exception):
    """A connection or channel has ended, or a request has had no answer in time."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(explain(cause))
        self.cause = cause

    @property
    def reply_code(self) -> int | None:
        """The code with which the broker has closed a channel, if it has."""
        return self.cause.reply_code if isinstance(self.cause, ChannelClosedByBroker) else None


class BrokerSession:
    """Two connections to one node, and a queue there. Its coroutines raise SessionLost."""

    def __init__(
        self,
        node: pika.URLParameters,
        owner: str,
        receive: Callable[[str, bytes, str | None], None],
        timeout_seconds: float,
        grace_seconds: int,
    ) -> None:
        self._grace_seconds = grace_seconds
        self.node, self.owner, self.timeout_seconds = node, owner, timeout_seconds
        self.name = f"daqmill:session:{secrets.token_hex(8)}"  # of its queue and its exchange
        self.blocked = False  # the broker has an alarm, and reads nothing that is published
        self.unanswered_echoes = self.unconfirmed_writes = 0
        # The bytes that have passed either way: in all, and up to each echo that is on its way.
        self._bytes, self._bytes_at_answered_echo, self._bytes_at_echoes = 0, 0, deque[int]()
        self.answers: dict[str, str] = {}  # by name, the owner that has answered `ask`
        self._receive, self._has_exchange, self._takes_answers = receive, False, False
        self._connections: list[AsyncioConnection] = []
        self._outcomes: asyncio.Queue[Any] = asyncio.Queue()
        self._done = self._outcomes.put_nowait

    @property
    def bytes_since_echo(self) -> int:
        """The most that can lie before the next echo: all since the last answered one was sent."""
        return self._bytes - self._bytes_at_answered_echo

    async def open(self, checks_both: bool = False) -> None:
        """Connect, and make the queue. Only a node that has its cluster's majority can do that.

        A balancer may give the two connections to two nodes. With `checks_both`, each must write.
        """
        # An alarm blocks connections that publish, and the broker does not notice their end.
        self._publisher = await self._channel(await self._connect())
        if checks_both:
            await self._call(self._publisher.exchange_delete, self.name)
        self._consuming = await self._connect()
        consumer = await self._channel(self._consuming)
        consumer.add_on_cancel_callback(lambda _: self._done(ConnectionResetError()))
        lifetime: dict[str, Any] = {"exclusive": True}
        if self._grace_seconds:
            # RabbitMQ wants a queue that is not exclusive to be durable. Its messages are not.
            expiry = {"x-queue-type": "classic", "x-expires": 1000 * self._grace_seconds}
            lifetime = {"durable": True, "arguments": expiry}
        await self._call(consumer.queue_declare, self.name, **lifetime)
        await self._call(consumer.basic_consume, self.name, self._on_message, auto_ack=True)
        # A refusal closes its channel, so requests that may be refused have one of their own.
        self._requests = await self._channel(self._consuming)
        await self._call(self._requests.exchange_declare, self.name, "fanout", auto_delete=True)
        await self._call(self._requests.queue_bind, self.name, self.name)
        self._has_exchange = True

    async def take(self, name: str) -> bool:
        """Receive what is forwarded to `name`, unless it belongs to another owner."""
        if not await self.declare(name):
            return False
        await self._call(self._requests.exchange_bind, self.name, name)
        # The broker may have deleted the exchange just now, and another owner may have made it.
        if not await self.declare(name):
            await self.give_up(name)
            return False
        return True

    async def declare(self, name: str) -> bool:
        """Make a name's exchange, or find it. Returns False if it belongs to another owner.

        The alternate exchange is the one argument that the broker compares when an exchange is
        declared again. It serves only to record the owner, and no exchange of that name exists.
        """
        owner = {"alternate-exchange": f"daqmill:owner:{self.owner}"}
        declare = self._requests.exchange_declare
        return await self._is_granted(declare, name, "fanout", auto_delete=True, arguments=owner)

    async def give_up(self, name: str) -> None:
        """Stop receiving what is forwarded to `name`."""
        await self._call(self._requests.exchange_unbind, self.name, name)

    async def forward(self, key: str, to: str) -> None:
        """Have what is sent with the routing key `key` go where the messages for a name go."""
        await self._call(self._requests.exchange_bind, to, _EXCHANGE, key)

    async def delete(self, names: Iterable[str]) -> None:
        """Delete the exchanges of names or of sessions, whoever owns them."""
        for name in names:
            await self._call(self._requests.exchange_delete, name)

    async def delete_if_unused(self, name: str) -> bool:
        """Delete a name that leads to no session. Returns False if it still leads to one."""
        return await self._is_granted(self._requests.exchange_delete, name, if_unused=True)

    async def ask(self, name: str) -> None:
        """Ask who owns `name`, which must be forwarded. A live owner shows up in `answers`."""
        if not self._takes_answers:
            await self.forward(self.name, to=self.name)
            self._takes_answers = True
        self.publish(name, b"", pika.BasicProperties(type=_QUESTION, reply_to=self.name))

    def send_echo(self, name: str) -> None:
        """Send a message to this session by the way that the messages for `name` take."""
        self.unanswered_echoes += 1
        self._bytes_at_echoes.append(self._bytes)
        self.publish(name, self.name.encode(), pika.BasicProperties(type=_ECHO))

    def send_write(self) -> None:
        """Repeat a binding. A node confirms that only if it reaches its cluster's majority."""

        def confirmed(_: object) -> None:
            self.unconfirmed_writes = 0

        self.unconfirmed_writes += 1
        if self.unconfirmed_writes == 1 and self._requests.is_open:
            self._requests.queue_bind(self.name, self.name, callback=confirmed)

    def publish(self, key: str, body: bytes, kind: pika.BasicProperties | None = None) -> None:
        if self._publisher.is_open and not self.blocked:
            self._bytes += len(body)
            self._publisher.basic_publish(_EXCHANGE, key, body, kind)

    async def pause(self, seconds: float) -> None:
        """Wait, but raise as soon as the session is lost."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._outcome()

    def close(self) -> None:
        for connection in self._connections:
            if not (connection.is_closing or connection.is_closed):
                connection.close()

    async def leave(self) -> None:
        """Give up the names without a grace period, close, and wait until the broker has."""
        try:
            if self._grace_seconds and self._has_exchange:
                with contextlib.suppress(SessionLost):
                    await self.delete([self.name])
        finally:
            self.close()
        while not all(connection.is_closed for connection in self._connections):
            await self._outcomes.get()

    async def _is_granted(
        self, request: Callable[..., Any], *arguments: Any, **options: Any
    ) -> bool:
        try:
            await self._call(request, *arguments, **options)
        except SessionLost as lost:
            if lost.reply_code != PRECONDITION_FAILED or self._requests.is_open:
                raise
            self._requests = await self._channel(self._consuming)
            return False
        return True

    async def _connect(self) -> AsyncioConnection:
        self.node.socket_timeout = self.timeout_seconds
        connection = AsyncioConnection(self.node, self._done, self._end, self._end)
        self._connections.append(connection)
        await self._reply()
        connection.add_on_connection_blocked_callback(self._on_alarm)
        connection.add_on_connection_unblocked_callback(self._on_alarm)
        return connection

    async def _channel(self, connection: AsyncioConnection) -> Any:
        with self._while_open():
            connection.channel(on_open_callback=self._done).add_on_close_callback(self._end)
        return await self._reply()

    async def _call(self, request: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        with self._while_open():
            request(*arguments, callback=self._done, **options)
        await self._reply()

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        """pika may have read on, past the answer that was awaited, to the connection's end."""
        try:
            yield
        except (ChannelWrongStateError, ConnectionWrongStateError) as error:
            raise SessionLost(error) from None

    async def _reply(self) -> Any:
        try:
            async with asyncio.timeout(self.timeout_seconds):
                return await self._outcome()
        except TimeoutError as error:
            raise SessionLost(error) from None

    async def _outcome(self) -> Any:
        outcome = await self._outcomes.get()
        if isinstance(outcome, BaseException):
            raise SessionLost(outcome)
        return outcome

    def _end(self, _: object, error: BaseException) -> None:
        self._done(error)

    def _on_alarm(self, _: object, frame: Any) -> None:
        self.blocked = isinstance(frame.method, pika.spec.Connection.Blocked)
        if self.blocked:
            log.warning("the broker has an alarm: %s", frame.method.reason)

    def _on_message(self, _: object, method: Any, kind: pika.BasicProperties, body: bytes) -> None:
        if kind.type is None:
            self._bytes += len(body)
            label = kind.message_id if isinstance(kind.message_id, str) else None
            self._receive(method.routing_key, body, label)
        elif kind.type == _ECHO and body == self.name.encode():
            self.unanswered_echoes = 0
            if self._bytes_at_echoes:
                self._bytes_at_answered_echo = self._bytes_at_echoes.popleft()
        elif kind.type == _QUESTION and isinstance(kind.reply_to, str):
            answer = f"{method.routing_key}\n{self.owner}".encode()
            self.publish(kind.reply_to, answer, pika.BasicProperties(type=_ANSWER))
        elif kind.type == _ANSWER and method.routing_key == self.name:
            name, _, owner = body.decode(errors="replace").partition("\n")
            self.answers[name] = owner


async def open_first(sessions: Sequence[BrokerSession]) -> BrokerSession:
    """Begin to open one session after the other. Returns the first that opens, and closes the rest.

    A balancer may choose the lost node again, and each such attempt would have to time out.
    """

    async def open_in_turn(turn: int) -> BrokerSession:
        await asyncio.sleep(turn * _NEXT_ATTEMPT_SECONDS)
        await sessions[turn].open(checks_both=len(sessions) > 1)
        return sessions[turn]

    attempts = [asyncio.create_task(open_in_turn(turn)) for turn in range(len(sessions))]
    opened = None
    try:
        outcomes = asyncio.as_completed(attempts)
        for _ in attempts[1:]:
            with contextlib.suppress(SessionLost):
                return (opened := await next(outcomes))
        return (opened := await next(outcomes))
    finally:
        for task, session in zip(attempts, sessions, strict=True):
            task.cancel()
            if session is not opened:
                session.close()
        await asyncio.gather(*attempts, return_exceptions=True)
