"""The source `hld`, which reads events from files, or transport units from TRB3 boards."""

from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from daqmill.data.kernel import I64, U8
from daqmill.formats.hld import carries
from daqmill.formats.hld.events import (
    DECODING_WORD,
    ERROR_WORD,
    EVENT_BYTES,
    EVENT_DECODING,
    EVENT_HEADER_WORDS,
    MAX_DECODING,
    NUMBER_BITS,
    RUN_NUMBER_WORD,
    STATUS_TRIGGER,
    SUBEVENT_HEADER_WORDS,
    TRAILER_BYTES,
    TRIGGER_TYPES,
    UNIT_BYTES,
    check_units,
    fill_rows,
    find_events,
)
from daqmill.formats.kinds import Label, kinds_by_type
from daqmill.rows import (
    FRAGMENT,
    Kind,
    Rows,
)
from daqmill.sources.decoder import (
    Datagrams,
    Decoded,
    Flaw,
    Window,
    distinct,
    flaws_of,
    joined,
)
from daqmill.sources.encoded import EncodedSource
from daqmill.sources.sequence import check_sequence

_SHORT_COUNTER = (
    "its trigger counter wraps at 16 bits, so daqmill has counted the wraps; set bits = 16, which "
    "also follows gaps of over 4,096 triggers and sources that begin in different wraps"
)


class HldSource(EncodedSource):
    """This source reads HADES list-mode data from files, or from TRB3 boards by UDP."""

    kinds: dict[Annotated[int, Field(ge=1, lt=TRIGGER_TYPES)], Label] = {}
    """The kind of event that each trigger type stands for, such as `{ 13 = "other" }`. It must be
    the same for all HLD sources."""

    only_by: ClassVar[str] = "number"
    agreed: ClassVar[tuple[str, ...]] = ("kinds",)
    counted: ClassVar[tuple[Kind, ...]] = tuple(Kind)
    takes_datagrams: ClassVar[bool] = True
    keys_stand_alone: ClassVar[bool] = True

    def set_defaults(self) -> None:
        self.default(bits=NUMBER_BITS)

    @property
    def triggered(self) -> bool:
        return True

    @property
    def numbers_events_by_run(self) -> bool:
        """Events in files have a run number, but the subevents that boards send do not."""
        return not (self.address and self.address.scheme == "udp")

    def run_numbers_in(self, rows: Rows) -> list[int]:
        headers = rows.data["start"][rows.data["head"] > SUBEVENT_HEADER_WORDS]
        numbers = rows.words[headers + RUN_NUMBER_WORD]
        swapped = rows.words[headers + DECODING_WORD] > MAX_DECODING
        return distinct(np.where(swapped, numbers.byteswap(), numbers))

    def count_error_words(self, rows: Rows) -> int:
        return int(np.count_nonzero(rows.data["status"] & ERROR_WORD))

    def stated_bytes(self, data: U8) -> int:
        for order in "<>" if len(data) >= EVENT_BYTES else ():
            size, decoding = data[:8].view(f"{order}u4").tolist()
            if decoding == EVENT_DECODING:
                return int(size)
        return 0

    def recognise(self, head: Window, state: Any) -> Any:
        orders: Any = ("little", "big")
        start = head.data.tobytes()
        marked = start[4:8] in [EVENT_DECODING.to_bytes(4, order) for order in orders]
        if not (marked or len(self.decode(head, None).rows)):
            raise ValueError("not an HLD file: it starts with no event")
        return state

    def empty(self, state: Any) -> Rows:
        return Rows(np.empty(0, np.int64), np.empty(0, FRAGMENT))

    def decode(self, window: Window, state: Any) -> Decoded:
        data = window.data
        starts, stops = np.empty((2, len(data) // EVENT_BYTES), np.int64)
        bad = np.zeros(len(data), np.uint8)
        used, events, count = find_events(data, window.final, starts, stops, bad)
        rows = self._rows(data, starts[:events], stops[:events], EVENT_HEADER_WORDS, count)
        state, notes = self._repair_numbers(rows.key, state)
        flaws = flaws_of(bad[:used], "not a whole HLD event")
        return Decoded(rows, used, state, flaws, notes=notes)

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded:
        data, bounds = datagrams.data, datagrams.bounds
        counts = np.empty(len(bounds) - 1, np.int64)
        check_units(data, bounds, counts)
        starts, stops = bounds[:-1][counts > 0], bounds[1:][counts > 0]
        total = counts[counts > 0].sum()
        rows = self._rows(data, starts + UNIT_BYTES, stops - TRAILER_BYTES, 0, total)
        flaws = tuple(
            Flaw(int(bounds[i]), int(bounds[i + 1]), "not a TRB3 transport unit")
            for i in np.flatnonzero(counts < 0)
        )
        state, notes = self._repair_numbers(rows.key, state)
        lost, state["sequence"] = self._count_lost_triggers(rows.key, state.get("sequence"))
        return Decoded(rows, len(data), state, flaws, lost, notes)

    def _repair_numbers(self, numbers: I64, state: Any) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Add the carries that a board has left out. Returns the next state, and any warning."""
        state = state if isinstance(state, dict) else {}
        counter = np.array(state.get("carries", carries.FIRST_STATE), np.int64)
        short = self.bits > carries.LOW_BITS and carries.add_missing_carries(numbers, counter)
        return state | {"carries": counter.tolist()}, (_SHORT_COUNTER,) * short

    def _rows(self, data: U8, starts: I64, stops: I64, head: int, count: int) -> Rows:
        key, rows = np.empty(count, np.int64), np.empty(count, FRAGMENT)
        words = joined(data, starts, stops).view(np.uint32)
        kinds = kinds_by_type(TRIGGER_TYPES, {STATUS_TRIGGER: Kind.OTHER}, self.kinds)
        fill_rows(
            words, stops - starts, head, 2 ** min(self.bits, NUMBER_BITS) - 1, kinds, key, rows
        )
        return Rows(key, rows, words)

    def _count_lost_triggers(self, numbers: I64, state: Any) -> tuple[int, Any]:
        """The number of triggers that never arrived, and the next state."""
        if self.role == "optional" or not len(numbers):
            return 0, state
        lost, _, state = check_sequence(
            numbers, np.zeros_like(numbers), min(self.bits, NUMBER_BITS), state
        )
        return lost, state
