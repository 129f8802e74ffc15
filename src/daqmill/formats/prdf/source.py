"""The source `prdf`, which reads the PHENIX raw data format and its ONCS variant."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from daqmill.data.kernel import U8
from daqmill.formats.prdf import buffers
from daqmill.formats.prdf.buffers import (
    BLOCK_BYTES,
    END_BYTES,
    HEADER_BYTES,
    header_at,
    open_buffer,
)
from daqmill.formats.prdf.events import RUN_NUMBER_WORD, TYPES, count_rows, fragments, salvage
from daqmill.rows import FOLLOWS, Kind, Rows
from daqmill.sources.decoder import Decoded, Flaw, Window, distinct, runs
from daqmill.sources.encoded import EncodedSource

_BAD_EVENT = "not a whole PRDF event"


@dataclass
class _WindowEvents:
    """The sound events of one window. They are copied only if some cannot be used in place."""

    data: U8
    pieces: list[U8] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # where the pieces begin that are aligned
    size: int = 0
    count: int = 0
    flaws: list[Flaw] = field(default_factory=list)

    def add_buffer(self, at: int, header: buffers.BufferHeader, plain: U8, big: bool) -> None:
        """Add the events of the sound buffer at `at`, whose uncompressed bytes are `plain`."""
        body = plain[HEADER_BYTES:-END_BYTES]
        if big or (count := count_rows(body, 0, len(body))) < 0:
            for start, stop in self._salvage(body, big):
                a, b = HEADER_BYTES + start, HEADER_BYTES + stop
                if header.plain:
                    self.flaws.append(Flaw(at + a, at + b, _BAD_EVENT))
                else:
                    reason = f"{_BAD_EVENT} at byte {a} of the unpacked buffer"
                    self.flaws.append(Flaw(at, at + header.size, reason, plain[a:b].tobytes()))
            return
        if header.plain and at % 4 == 0:
            self.starts.append(at + HEADER_BYTES)
        self._add(body, count)

    def add_damaged(self, at: int, stop: int, cut_off: bool) -> None:
        """Save what can be saved of the damaged `data[at:stop]`. If `cut_off`, the file ends
        there."""
        stretch = self.data[at:stop]
        header = header_at(stretch, 0)
        reason = "not a PRDF buffer"
        if header and header.oversized:
            reason = f"a buffer claims more than the limit of {buffers.MAX_BUFFER_BYTES:,} bytes"
        elif header and cut_off and header.size > len(stretch):
            reason = "a buffer is cut off before its end"
            if not header.plain:
                self._salvage(buffers.unpack(stretch, header)[0], None)
        elif header:
            reason = "a buffer has no end mark" if header.plain else "a buffer cannot be unpacked"
        if header and not header.plain:
            self.flaws.append(Flaw(at, stop, reason))
            return
        bad = self._salvage(stretch, None)
        # The header itself is reported as damaged only if no other bytes are.
        bad = [run for run in bad if not (header and run == [0, HEADER_BYTES])] or bad
        self.flaws += [Flaw(at + a, at + b, reason) for a, b in bad or [[0, len(stretch)]]]

    def rows(self) -> Rows:
        if len(self.starts) == len(self.pieces) and self.data.ctypes.data % 4 == 0:
            stops = [at + len(piece) for at, piece in zip(self.starts, self.pieces, strict=True)]
            return fragments(self.data, self.starts, stops, self.count)
        return fragments(
            np.concatenate([self.data[:0], *self.pieces]), [0], [self.size], self.count
        )

    def _add(self, events: U8, count: int) -> None:
        self.pieces.append(events)
        self.size += len(events)
        self.count += count

    def _salvage(self, data: U8, big: bool | None) -> list[list[int]]:
        events, count, bad = salvage(data, big)
        self._add(events, count)
        return runs(bad.view(np.bool_)) if len(events) < len(data) else []


def _next_buffer(window: Window, start: int) -> int | None:
    """Where the next sound buffer begins or the file ends. None if more bytes must come first."""
    data = window.data
    for match in buffers.MARKER.finditer(data.data, start + 4):
        at = match.start() - 4
        if (header := header_at(data, at)) and not header.oversized:
            if at + header.size > len(data) and not window.final:
                return None
            if open_buffer(data, at, header):
                return at
    return len(data) if window.final else None


class PrdfSource(EncodedSource):
    """This source reads the PHENIX raw data format, and the ONCS variant of rcdaq and sPHENIX."""

    only_by: ClassVar[str] = "number"
    keys_stand_alone: ClassVar[bool] = True
    # Rejected events are of the kind `other`, and may outnumber the physics events by far.
    counted: ClassVar[tuple[Kind, ...]] = (Kind.PHYSICS, Kind.OTHER)

    def set_defaults(self) -> None:
        self.default(bits=32)

    @property
    def triggered(self) -> bool:
        return True

    @property
    def numbers_events_by_run(self) -> bool:
        return True

    def run_numbers_in(self, rows: Rows) -> list[int]:
        headers = rows.data["start"][rows.data["mark"] & FOLLOWS == 0]
        return distinct(rows.words[headers + RUN_NUMBER_WORD])

    def stated_bytes(self, data: U8) -> int:
        """An event's header has no mark, so its size counts only if its buffer has that much."""
        for order in "<>" if len(data) >= 8 else ():
            words, event_type = data[:8].view(f"{order}u4").tolist()
            if 4 * words <= len(data) and event_type in TYPES.values():
                return int(4 * words)
        return 0

    def recognise(self, head: Window, state: Any) -> Any:
        marked = any(header_at(head.data, at) for at in range(0, len(head.data), BLOCK_BYTES))
        if not (marked or salvage(head.data, None)[1]):
            raise ValueError("not a PRDF file: it starts with no buffer")
        return state

    def empty(self, state: Any) -> Rows:
        return fragments(np.empty(0, np.uint8), [], [], 0)

    def decode(self, window: Window, state: Any) -> Decoded:
        """The state is the number of padding bytes of the previous buffer that are still to
        come."""
        data, events = window.data, _WindowEvents(window.data)
        at, padding = 0, (state or 0) if window.offset else 0
        # What a window unpacks to is bounded by its size and one buffer.
        while events.size < len(data) or at == len(data):
            start = at + padding
            header = header_at(data, start)
            if header and (found := open_buffer(data, start, header)):
                events.add_buffer(start, header, *found)
                at, padding = start + header.size, -header.size % BLOCK_BYTES
                continue
            if (
                header
                and not (header.oversized or window.final)
                and start + header.size > len(data)
            ):
                break
            # The search begins in the padding, in case some of that is lost.
            following = _next_buffer(window, at)
            if following is None:
                break
            if following > start:
                events.add_damaged(start, following, following == len(data))
            elif following == len(data) < start:
                events.flaws.append(Flaw(len(data) - 1, len(data), "a buffer's padding is cut off"))
            at, padding = following, 0
            if at == len(data):
                break
        return Decoded(events.rows(), at, padding, tuple(events.flaws))
