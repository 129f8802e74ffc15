"""The routes of a process's messages through the broker: the main one, and two standby routes.

The main route moves to another node when its own is lost. For that it must write to the cluster's
metadata, and a cluster that has lost its leader accepts no write for many seconds.

With a list of nodes, all processes therefore also keep a session on each of the same two nodes.
These never move, and have routing keys of their own, so a message on a standby route stays on one
node and needs nothing from the others. Whichever node is lost, one such route is left.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from daqmill.engine.addresses import Addresses, StandbyAddresses
from daqmill.engine.amqp import BrokerConnection
from daqmill.engine.broker_url import nodes

# The ends of the routing keys of the standby routes.
_STANDBY_SUFFIXES = "/standby1", "/standby2"
# Payloads take a standby route too for this long after the main one was in doubt or has moved. The
# other processes have moved by then, even if one of their attempts has had to time out.
_UNSETTLED_SECONDS = 15


class Routes:
    """A process's connections for one kind of message. It delivers only a message's first copy."""

    def __init__(
        self,
        broker: str,
        names: Sequence[str],
        receive: Callable[[str, bytes], None],
        fail: Callable[[Exception], None],
        broadcast_key: str | None = None,
        follows: "Routes | None" = None,
    ) -> None:
        """The routes for payloads `follow` those for other messages from node to node."""
        self._receive, self._follows = receive, follows
        self._sender, self._numbers = secrets.token_hex(8), itertools.count()
        self._latest: dict[str, int] = {}  # by sender, the highest number that has been delivered
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._addresses, listed = Addresses(names, broadcast_key), nodes(broker)
        followed = follows._connections if follows else {}
        main = BrokerConnection(
            listed, self._addresses, partial(self._on_message, ""), fail, followed.get("")
        )
        self._connections: dict[str, BrokerConnection] = {"": main}  # by the end of their keys
        if len(listed) > 1:
            # All processes choose the same nodes, in whichever order they were given them.
            chosen = sorted(listed, key=lambda node: (node.host, node.port))[-2:]
            for suffix, node in zip(_STANDBY_SUFFIXES, chosen, strict=True):
                copies = StandbyAddresses(self._addresses.owner, names, broadcast_key, suffix)
                on_message = partial(self._on_message, suffix)
                self._connections[suffix] = BrokerConnection(
                    [node], copies, on_message, fail, followed.get(suffix), is_standby=True
                )

    @property
    def connected(self) -> bool:
        return bool(self._open_routes())

    def publish(self, key: str, bodies: Iterable[bytes]) -> None:
        """Send without waiting."""
        if len(self._connections) == 1:
            self._connections[""].publish(key, bodies)
            return
        routes = self._follows._routes_for_payloads() if self._follows else self._open_routes()
        for body in bodies:
            with self._sending:
                label = f"{self._sender} {next(self._numbers)}"
                for suffix in routes or [""]:
                    self._connections[suffix].publish(key + suffix, [body], label)

    def close(self) -> None:
        for connection in reversed(self._connections.values()):
            connection.close()

    def _open_routes(self) -> list[str]:
        if self._addresses.are_refused:  # A process that has been replaced must not go on sending.
            return []
        return [suffix for suffix, each in self._connections.items() if each.connected.is_set()]

    def _routes_for_payloads(self) -> list[str]:
        """A copy of a payload costs much, so there is one at most, and only around a fault."""
        routes, main = self._open_routes(), self._connections[""]
        if main.is_in_doubt:  # A route that has stalled would pile payloads up in memory.
            return [suffix for suffix in routes if suffix]
        return routes[: 2 if time.monotonic() < main.unsettled_at + _UNSETTLED_SECONDS else 1]

    def _on_message(self, suffix: str, key: str, body: bytes, label: str | None) -> None:
        if label is None:
            self._receive(key, body)
            return
        sender, _, digits = label.partition(" ")
        number = int(digits) if digits.isdecimal() else -1
        with self._receiving:  # This also keeps a sender's messages in their order.
            if number > self._latest.get(sender, -1) and not self._addresses.are_refused:
                self._latest[sender] = number
                self._receive(key.removesuffix(suffix), body)
