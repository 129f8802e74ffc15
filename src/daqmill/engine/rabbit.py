"""The bus over RabbitMQ. Payloads travel with their envelopes, or beside them by a data port."""

import hmac
import json
import logging
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import xxhash
from google.protobuf.message import DecodeError

from daqmill.config.schema import Config
from daqmill.engine.amqp import BrokerConnection
from daqmill.engine.dataport import DataPort
from daqmill.engine.loop import Bus
from daqmill.engine.network import Network
from daqmill.engine.service import ALL, TAP, Message
from daqmill.errors import RunError
from daqmill.wire import codec
from daqmill.wire.messages_pb2 import Envelope

log = logging.getLogger(__name__)

# A larger slice is a mistake in the configuration, and would exhaust the receiver's memory.
MAX_PAYLOAD_BYTES = 2 << 30
# RabbitMQ refuses messages over 16 MiB by default.
_PIECE_BYTES = 4 << 20
# With a data port, payloads up to this size still go with their envelope: it saves a round trip.
_INLINE_BYTES = 32 << 10
# A message begins with its envelope's keyed digest, and that envelope's size.
_HEAD = struct.Struct("<QQ")


class RabbitBus(Bus):
    """One process's end of the bus. Each of its services has a queue on the broker."""

    def __init__(self, config: Config, network: Network, addresses: Sequence[str]) -> None:
        self._network, self._addresses = network, addresses
        self._prefix = f"daqmill.{config.partition}."
        # Only processes with the same configuration and secret understand each other.
        identity = json.dumps(config.identity, sort_keys=True).encode()
        self._seed = int.from_bytes(hmac.digest(network.secret.encode(), identity, "sha256")[:8])
        self._port = None
        if network.host is not None:
            # Only a tap is sure to read all that it gets.
            shares, populate = config.transport == "auto", addresses[0].startswith(TAP)
            secret = network.secret.encode()
            self._port = DataPort(network.host, network.port, secret, shares, populate)
        # Only a queue keeps its order, so a sender has at most one unfinished payload in each.
        self._pieces: dict[tuple[str, str], tuple[bytes, list[memoryview]]] = {}
        self._warnings: set[str] = set()
        self._connections: set[BrokerConnection] = set()

    @property
    def connected(self) -> bool:
        return bool(self._connections) and all(
            connection.connected.is_set() for connection in self._connections
        )

    def start(self, deliver: Callable[[Message], None], fail: Callable[[Exception], None]) -> None:
        self._deliver, self._fail = deliver, fail
        if self._port is not None:
            self._port.start(fail)
        connection = partial(
            BrokerConnection, self._network.broker, receive=self._receive, fail=fail
        )
        queues = {self._prefix + address: [self._prefix + address] for address in self._addresses}
        queues[self._prefix + self._addresses[0]].append(self._prefix + ALL)
        self._control = self._bulk = connection(queues)
        self._bulk_suffix = ""
        if self._port is None:
            # Control messages must not queue behind megabytes of data.
            self._bulk_suffix = "/bulk"
            self._bulk = connection({f"{queue}/bulk": [f"{queue}/bulk"] for queue in queues})
        self._connections = {self._control, self._bulk}
        self._to_pack: SimpleQueue[Message] = SimpleQueue()
        threading.Thread(target=self._pack, name="pack", daemon=True).start()

    def send(self, message: Message) -> None:
        if message.payload is None:
            self._control.publish(self._prefix + message.to, [self._body(message.envelope)])
        else:
            self._to_pack.put(message)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _pack(self) -> None:
        try:
            while True:
                self._send_payload(self._to_pack.get())
        except Exception as error:
            self._fail(error)

    def _send_payload(self, message: Message) -> None:
        envelope, frames = message.envelope, codec.encode(message.payload)
        envelope.payload.sizes.extend(map(len, frames))
        envelope.payload.id = os.urandom(16)
        size = sum(envelope.payload.sizes)
        if size > MAX_PAYLOAD_BYTES:
            raise RunError(f"a slice has grown to {size} bytes, over 2 GiB; lower build.slice_size")
        if self._port is not None and size > _INLINE_BYTES:
            self._port.offer(envelope.payload, frames)
            self._control.publish(self._prefix + message.to, [self._body(envelope)])
        else:
            envelope.payload.checksum = codec.checksum(frames)
            key = self._prefix + message.to + self._bulk_suffix
            self._bulk.publish(key, self._in_pieces(envelope, frames))

    def _in_pieces(self, envelope: Envelope, frames: list[codec.Frame]) -> Iterator[bytes]:
        joined = memoryview(b"".join(codec.padded(frames)))
        starts = range(0, max(len(joined), 1), _PIECE_BYTES)
        envelope.payload.pieces = len(starts)
        for piece, start in enumerate(starts):
            envelope.payload.piece = piece
            yield self._body(envelope, joined[start : start + _PIECE_BYTES])

    def _body(self, envelope: Envelope, piece: codec.Frame = b"") -> bytes:
        text = envelope.SerializeToString()
        head = _HEAD.pack(xxhash.xxh3_64_intdigest(text, self._seed), len(text))
        return b"".join([head, text, piece])

    def _receive(self, key: str, body: bytes) -> None:
        to = key.removeprefix(self._prefix).removesuffix("/bulk")
        try:
            digest, size = _HEAD.unpack_from(body)
            text = body[_HEAD.size : _HEAD.size + size]
            if digest != xxhash.xxh3_64_intdigest(text, self._seed):
                raise DecodeError
            envelope = Envelope.FromString(text)
        except (DecodeError, struct.error):
            self._warn_once("ignoring messages that are damaged, or of another config or secret")
            return
        if envelope.sender in self._addresses:
            return  # a broadcast, which the engine has delivered already
        payload = envelope.payload
        if not envelope.HasField("payload"):
            self._deliver(Message(to, envelope))
        elif not payload.endpoint:
            self._collect(to, envelope, memoryview(body)[_HEAD.size + size :])
        elif self._port is not None:
            then = partial(self._unpack, to, envelope, codec.decode)
            self._port.fetch(payload, then)
        else:
            self._warn_once(f"{envelope.sender} uses a data port, and this process has none")

    def _collect(self, to: str, envelope: Envelope, piece: memoryview) -> None:
        payload, route = envelope.payload, (envelope.sender, to)
        name, pieces = self._pieces.pop(route, (b"", []))
        pieces = [*pieces, piece] if name == payload.id else [piece]
        if len(pieces) == payload.pieces:
            frames = codec.split(b"".join(pieces), payload.sizes)
            self._unpack(to, envelope, partial(codec.verified, payload), frames)
        elif len(pieces) == payload.piece + 1:
            self._pieces[route] = (payload.id, pieces)

    def _unpack(
        self,
        to: str,
        envelope: Envelope,
        decode: Callable[[list[codec.Frame]], Any],
        frames: list[codec.Frame],
    ) -> None:
        try:
            self._deliver(Message(to, envelope, decode(frames)))
        except codec.Undecodable as error:
            self._deliver(Message(to, envelope, failure=f"from {envelope.sender} to {to}, {error}"))
        except codec.Corrupt as error:
            log.warning("from %s: %s; its slice will be tried again", envelope.sender, error)

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", text)
