"""The bus over RabbitMQ. Payloads travel with their envelopes, or beside them by a data port."""

import hmac
import json
import logging
import os
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import xxhash
from google.protobuf.message import DecodeError

from daqmill.config.schema import Config
from daqmill.engine.dataport import DataPort
from daqmill.engine.loop import Bus
from daqmill.engine.network import Network
from daqmill.engine.pieces import PieceCollector
from daqmill.engine.routes import Routes
from daqmill.engine.service import ALL, TAP, Message, Transfers
from daqmill.engine.tcp_transport import MAX_PAYLOAD_BYTES
from daqmill.errors import RunError
from daqmill.wire import codec
from daqmill.wire.messages_pb2 import Envelope

log = logging.getLogger(__name__)

# RabbitMQ refuses messages over 16 MiB by default.
_PIECE_BYTES = 4 << 20
# With a data port, payloads up to this size still go with their envelope: it saves a round trip.
_INLINE_BYTES = 32 << 10
# A service is told of a payload that has been on its way for this long, which is one heartbeat.
_SLOW_SECONDS = 0.2
# A message begins with its envelope's keyed digest, and that envelope's size.
_HEAD = struct.Struct("<QQ")


class RabbitBus(Bus):
    """One process's end of the bus. Each of its services has an address on the broker."""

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
            secret, rdma = network.secret.encode(), config.transport == "rdma"
            self._port = DataPort(network.host, network.port, secret, shares, populate, rdma)
        self._pieces = PieceCollector()
        self._warnings: set[str] = set()
        self._routes: set[Routes] = set()

    @property
    def connected(self) -> bool:
        return bool(self._routes) and all(routes.connected for routes in self._routes)

    def start(self, deliver: Callable[[Message], None], fail: Callable[[Exception], None]) -> None:
        self._deliver, self._fail = deliver, fail
        if self._port is not None:
            self._port.start(fail)
        routes = partial(Routes, self._network.broker, receive=self._receive, fail=fail)
        names = [self._prefix + address for address in self._addresses]
        self._control = self._bulk = routes(names, broadcast_key=self._prefix + ALL)
        self._bulk_suffix = ""
        if self._port is None:
            # Control messages must not queue behind megabytes of data.
            self._bulk_suffix = "/bulk"
            bulk_names = [name + self._bulk_suffix for name in names]
            self._bulk = routes(bulk_names, follows=self._control)
        self._routes = {self._control, self._bulk}
        self._to_pack: SimpleQueue[Message] = SimpleQueue()
        threading.Thread(target=self._pack, name="pack", daemon=True).start()

    def send(self, message: Message) -> None:
        if message.payload is None:
            self._control.publish(self._prefix + message.to, [self._body(message.envelope)])
        else:
            self._to_pack.put(message)

    def transfers(self) -> Mapping[str, Transfers]:
        found, before = defaultdict[str, Transfers](Transfers), time.monotonic() - _SLOW_SECONDS
        for to, envelope in (self._port or self._pieces).arriving(before):
            found[to].arriving.append(envelope)
        for to, report in self._port.unreachable() if self._port else ():
            found[to].unreachable.append(report)
        return found

    def close(self) -> None:
        for routes in self._routes:
            routes.close()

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
        is_large = size > _INLINE_BYTES
        if is_large:
            # The envelope goes ahead, so that the receiver knows what is on its way.
            if self._port is not None:
                self._port.offer(message.to, envelope.payload, frames)
            self._control.publish(self._prefix + message.to, [self._body(envelope)])
        if self._port is None or not is_large:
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
        elif payload.pieces:
            whole = self._pieces.add(to, envelope, memoryview(body)[_HEAD.size + size :])
            if whole is not None:
                frames = codec.split(whole, payload.sizes)
                self._unpack(to, envelope, partial(codec.verified, payload), frames)
        elif self._port is not None and payload.endpoint:
            self._port.fetch(to, envelope, partial(self._unpack, to, envelope, codec.decode))
        elif self._port is None and not payload.endpoint:
            self._pieces.announce(to, envelope)
        else:
            having, lacking = (to, envelope.sender) if self._port else (envelope.sender, to)
            self._warn_once(
                f"{having} has a data port, and {lacking} has none; give all services --host"
            )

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
