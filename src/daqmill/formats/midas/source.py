"""The source `midas`, which reads the events that MIDAS's logger writes."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from daqmill.data.kernel import U8
from daqmill.formats.kinds import Label, kinds_by_type
from daqmill.formats.midas import events
from daqmill.formats.midas.events import BEGIN_OF_RUN, END_OF_RUN, HEADER_BYTES, MESSAGE
from daqmill.rows import FRAGMENT, PHYSICS, Kind, Rows
from daqmill.sources import files
from daqmill.sources.decoder import Decoded, Window, flaws_of
from daqmill.sources.encoded import EncodedSource

_EVENT_IDS = 1 << 16
_EventId = Annotated[int, Field(ge=0, lt=BEGIN_OF_RUN)]
_TEXT_KINDS = {BEGIN_OF_RUN: Kind.BEGIN_OF_RUN, END_OF_RUN: Kind.END_OF_RUN, MESSAGE: Kind.OTHER}


class MidasSource(EncodedSource):
    """This source reads MIDAS events. Each bank becomes a fragment."""

    kinds: dict[_EventId, Label] = {}
    """The kind of event that each event id stands for, such as `{ 2 = "scaler" }`. By default all
    are physics; with `numbered_by`, only that id is."""
    numbered_by: _EventId | None = None
    """The event id whose serial numbers are the keys, for building with other sources. By default,
    the keys count all events in the order of the files."""

    only_by: ClassVar[str] = "number"

    def set_defaults(self) -> None:
        self.default(bits=64 if self.numbers_rows_itself else 32)

    @property
    def triggered(self) -> bool:
        return True

    @property
    def numbers_rows_itself(self) -> bool:
        return self.numbered_by is None

    @property
    def counted(self) -> tuple[Kind, ...]:  # type: ignore[override]
        return tuple(Kind) if self.numbers_rows_itself else (Kind.PHYSICS,)

    @cached_property
    def _kind_by_id(self) -> U8:
        kinds = kinds_by_type(_EVENT_IDS, _TEXT_KINDS, self.kinds)
        if self.numbered_by is not None:
            kinds[kinds == PHYSICS] = Kind.OTHER
            kinds[self.numbered_by] = PHYSICS
        return kinds

    def run_numbers_of(self, path: Path) -> list[int]:
        """A begin-of-run record has the run number in place of a serial number."""
        head = files.head(path, HEADER_BYTES).data
        begins = self.stated_bytes(head) > 0 and head.view("<u2")[0] == BEGIN_OF_RUN
        return [int(head.view("<u4")[1])] if begins else []

    def stated_bytes(self, data: U8) -> int:
        return events.stated_bytes(data, 0)

    def recognise(self, head: Window, state: Any) -> Any:
        if self.stated_bytes(head.data) <= 0:
            raise ValueError("not a little-endian MIDAS file: it starts with no event")
        return state

    def empty(self, state: Any) -> Rows:
        return Rows(np.empty(0, np.int64), np.empty(0, FRAGMENT))

    def decode(self, window: Window, state: Any) -> Decoded:
        """The state is the key of the last event."""
        data, bad = window.data, np.zeros(len(window.data), np.uint8)
        starts = np.empty(len(data) // HEADER_BYTES, np.int64)
        used, found, count = events.find_events(data, window.final, starts, bad)
        # Each fragment may be padded to a whole word, and the kernel clears one word more.
        words = np.empty(used // 4 + found + 1, np.uint32)
        key, rows = np.empty(count, np.int64), np.empty(count, FRAGMENT)
        numbered_by = -1 if self.numbered_by is None else self.numbered_by
        before = min(numbered_by, 0) if state is None else state
        length, last = events.fill_rows(
            data, starts[:found], self._kind_by_id, numbered_by, before, words, key, rows
        )
        flaws = flaws_of(bad[:used], "not a whole MIDAS event")
        return Decoded(Rows(key, rows, words[:length]), used, last, flaws)
