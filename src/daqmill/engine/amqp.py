"""One self-repairing link to RabbitMQ: bytes out by routing key, and bytes in from own queues.

Queues are exclusive and the exchange is the broker's own, so nothing outlasts a process. Messages
are acknowledged on receipt, and dropped while the broker is away: only the controller retries.
"""

import contextlib
import logging
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from queue import Empty, Full, Queue
from urllib.parse import urlsplit

import pika
from pika.exceptions import AMQPError, ChannelClosedByBroker

from daqmill.errors import ConfigError, RunError

log = logging.getLogger(__name__)
# pika logs every failed connection with a traceback; one line of ours says the same.
logging.getLogger("pika").propagate = False

_EXCHANGE = "amq.direct"
_HEARTBEAT = 10
_RESOURCE_LOCKED = 405
# The queues of a vanished process go when the broker has missed its heartbeats.
_LOCKED_SECONDS = 4 * _HEARTBEAT
_BACKLOG = 1000


def without_password(url: str) -> str:
    """The scheme, host and virtual host only."""
    scheme, _, rest = url.rpartition("://")
    return f"{scheme[:5]}://{rest.rpartition('@')[2].partition('?')[0]}"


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
    return found


def connect(url: str) -> pika.Connection:
    """Raises ConfigError, also where trying again may help."""
    checked = parameters(url)
    try:
        # pika would take a thread and several sockets to find that nothing listens.
        socket.create_connection((checked.host, checked.port), timeout=5).close()
        return pika.Connection(checked, timeout=5)
    except Exception as error:  # pika passes on whatever its connection workflow raised
        raise ConfigError(f"no connection to {without_password(url)}: {_why(error)}") from None


def _why(error: BaseException) -> str:
    text = repr(error)
    known = {
        "ACCESS_REFUSED": "wrong user or password",
        "NOT_ALLOWED": "no such virtual host for this user",
        "ConnectionRefused": "nothing listens there",
        "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted",
        "gaierror": "unknown host",
        "StreamLost": "the connection was lost",
        "ConnectionReset": "the connection was lost",
    }
    return next((words for mark, words in known.items() if mark in text), text[:200])


class Link:
    def __init__(
        self,
        url: str,
        queues: Mapping[str, Sequence[str]],
        receive: Callable[[str, bytes], None],
        fail: Callable[[Exception], None],
    ) -> None:
        """`queues` has each queue's routing keys."""
        self._url, self._queues, self._receive, self._fail = url, queues, receive, fail
        # pika leaves the sockets of a lost connection's loop to the garbage collector.
        warnings.filterwarnings("ignore", "unclosed <socket.*family=1,", ResourceWarning)
        self._outbox: Queue[tuple[str, Iterable[bytes]] | None] = Queue(_BACKLOG)
        self._closing, self.connected = threading.Event(), threading.Event()
        self.locked = False  # another process has one of the queues
        self._thread = threading.Thread(target=self._keep_up, name="broker", daemon=True)
        self._thread.start()

    def publish(self, key: str, bodies: Iterable[bytes]) -> None:
        """Never waits. `bodies` is read on the link's own thread."""
        with contextlib.suppress(Full):
            self._outbox.put_nowait((key, bodies))

    def close(self) -> None:
        self._closing.set()
        with contextlib.suppress(Full):
            self._outbox.put_nowait(None)
        self._thread.join(2)

    def _keep_up(self) -> None:
        complained, locked_since = False, None
        while not self._closing.is_set():
            try:
                with self._connected() as (publisher, consumer):
                    if complained:
                        log.info("the broker is back")
                    complained, locked_since, self.locked = False, None, False
                    self.connected.set()
                    self._pump(publisher, consumer)
            except (AMQPError, ConfigError, OSError) as error:
                self.connected.clear()
                reason = str(error) if isinstance(error, ConfigError) else _why(error)
                if (
                    isinstance(error, ChannelClosedByBroker)
                    and error.reply_code == _RESOURCE_LOCKED
                ):
                    reason = f"another process serves {', '.join(self._queues)}"
                    locked_since, self.locked = locked_since or time.monotonic(), True
                    if time.monotonic() - locked_since > _LOCKED_SECONDS:
                        self._fail(RunError(f"{reason}; give each builder its own `partition`"))
                if not complained:
                    log.warning("waiting for the broker: %s", reason)
                complained = True
                self._closing.wait(0.25)
                self._drop_backlog()
            except Exception as error:
                self._fail(error)
                return

    @contextlib.contextmanager
    def _connected(self) -> Iterator[tuple[pika.Connection, pika.Connection]]:
        # An alarm blocks connections that publish, and the broker does not notice their end.
        with contextlib.ExitStack() as stack:
            publisher, consumer = (self._open(stack) for _ in range(2))
            channel = consumer.channel()
            for queue, keys in self._queues.items():
                channel.queue_declare(queue, exclusive=True)
                for key in keys:
                    channel.queue_bind(queue, _EXCHANGE, key)
                channel.basic_consume(
                    queue,
                    lambda _channel, method, _, body: self._receive(method.routing_key, body),
                    auto_ack=True,
                )
            channel.add_on_cancel_callback(lambda _: consumer.abort(timeout=1))
            publisher.add_on_connection_blocked_callback(
                lambda _, frame: log.warning("the broker has an alarm: %s", frame.method.reason)
            )
            yield publisher, consumer

    def _open(self, stack: contextlib.ExitStack) -> pika.Connection:
        connection = connect(self._url)
        stack.callback(connection.abort, timeout=1)
        return connection

    def _pump(self, publisher: pika.Connection, consumer: pika.Connection) -> None:
        channel = publisher.channel()
        while channel.is_open and consumer.is_open:
            try:
                item = self._outbox.get(timeout=0.25)
            except Empty:
                continue
            if item is None:
                return
            for body in item[1]:
                channel.basic_publish(_EXCHANGE, item[0], body)
        raise ConnectionResetError

    def _drop_backlog(self) -> None:
        with contextlib.suppress(Empty):
            while True:
                self._outbox.get_nowait()
