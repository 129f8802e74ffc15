"""The format `roc`: the 6-byte messages of one board, from a module or a file."""

from fractions import Fraction
from typing import Any

import numpy as np

from daqmill.rows import Rows
from daqmill.sources.decoder import Decoded, Flaw, Window, runs
from daqmill.sources.encoded import EncodedSource
from daqmill_roc.protocol import EPOCH, HIT, LOST_PACKET, MESSAGE_BYTES, SYSTEM

# The lowest bit and the width of each field of a hit, in a message read as one integer.
_FIELDS = {
    "board": (42, 3),
    "chip": (40, 2),
    "channel": (16, 7),
    "amplitude": (3, 12),
    "pileup": (2, 1),
    "overflow": (1, 1),
}
_HITS = np.dtype([(name, "u2" if width > 8 else "u1") for name, (_, width) in _FIELDS.items()])
_UNKNOWN = -1


class RocSource(EncodedSource):
    """The messages of a ROC. Only hits become rows, and the state is the current epoch."""

    def set_defaults(self) -> None:
        self.default(tick=Fraction(1000), bits=46)

    def empty(self, state: Any) -> Rows:
        return Rows(np.empty(0, np.int64), np.empty(0, _HITS))

    def decode(self, window: Window, state: Any) -> Decoded:
        count = len(window.data) // MESSAGE_BYTES
        wide = np.zeros((count, 8), np.uint8)
        wide[:, 2:] = window.data[: count * MESSAGE_BYTES].reshape(count, MESSAGE_BYTES)
        words = wide.view(">i8")[:, 0].astype(np.int64)
        kind = words >> 45
        lost = (kind == SYSTEM) & (wide[:, 3] == LOST_PACKET[1])

        # A lost packet may have held an epoch, so times are unknown from there to the next one.
        sets = (kind == EPOCH) | lost
        told = np.where(lost[sets], _UNKNOWN, words[sets] >> 8 & 0xFFFFFFFF)
        epochs = np.append(_UNKNOWN if state is None else state, told)
        epoch = epochs[np.cumsum(sets)]
        timed = (kind == HIT) & (epoch != _UNKNOWN)
        flaws = tuple(
            Flaw(start * MESSAGE_BYTES, stop * MESSAGE_BYTES, "hits whose epoch is unknown")
            for start, stop in runs((kind == HIT) & ~timed)
        )

        hits = words[timed]
        late = hits & 1  # the hit belongs to the epoch before
        time = (epoch[timed] - late) % 2**32 << 14 | hits >> 23 & 0x3FFF
        data = np.empty(len(hits), _HITS)
        for name, (low, width) in _FIELDS.items():
            data[name] = hits >> low & (1 << width) - 1
        used = count * MESSAGE_BYTES
        return Decoded(Rows(time, data), used, int(epochs[-1]), flaws, int(lost.sum()))
