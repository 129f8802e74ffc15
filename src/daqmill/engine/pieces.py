"""The receiving end of payloads that travel through the broker, in one or more pieces."""

import threading
import time
from collections import defaultdict

from daqmill.wire.messages_pb2 import Envelope

# Announced payloads count as arriving while any piece has come within this time. On a link of
# 100 Mbit/s a piece takes a third of a second, and its sender may first serve other receivers.
_FLOWING_SECONDS = 3
# Small payloads get only the time that they take at this rate, so that their loss shows soon.
_SLOWEST_BYTES_PER_SECOND = 100e3


class PieceCollector:
    """The payloads that are announced or partly here. Several threads may use it."""

    def __init__(self) -> None:
        # Both are by sender and receiver. Their messages keep their order, so only one payload
        # between them is unfinished at a time.
        self._pieces: dict[tuple[str, str], tuple[bytes, list[memoryview]]] = {}
        self._announced = defaultdict[tuple[str, str], list[tuple[float, Envelope]]](list)
        self._heard, self._lock = 0.0, threading.Lock()

    def announce(self, to: str, envelope: Envelope) -> None:
        with self._lock:
            self._announced[envelope.sender, to].append((time.monotonic(), envelope))

    def add(self, to: str, envelope: Envelope, piece: memoryview) -> bytes | None:
        """Returns the whole payload if this piece completes it."""
        payload, route = envelope.payload, (envelope.sender, to)
        with self._lock:
            self._heard = time.monotonic()
            name, pieces = self._pieces.pop(route, (b"", []))
            pieces = [*pieces, piece] if name == payload.id else [piece]
            if len(pieces) != payload.piece + 1:
                return None  # A piece was lost or repeated.
            if len(pieces) < payload.pieces:
                self._pieces[route] = (payload.id, pieces)
                return None
            ids = [each.payload.id for _, each in self._announced.get(route, ())]
            if payload.id in ids:
                del self._announced[route][: ids.index(payload.id) + 1]
        return b"".join(pieces)

    def arriving(self, announced_before: float) -> list[tuple[str, Envelope]]:
        """The receivers and envelopes of the payloads that are on their way."""
        now, found = time.monotonic(), []
        with self._lock:
            for route, announced in list(self._announced.items()):
                size = max((sum(each.payload.sizes) for _, each in announced), default=0)
                since = now - min(size / _SLOWEST_BYTES_PER_SECOND, _FLOWING_SECONDS)
                if not announced or max(self._heard, announced[-1][0]) < since:
                    del self._announced[route]
                else:
                    found += [(route[1], each) for at, each in announced if at < announced_before]
        return found
