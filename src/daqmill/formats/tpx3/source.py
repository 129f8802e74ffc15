"""The source `tpx3`, which gives the pixel hits or the TDC edges of Timepix3 raw data."""

from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from daqmill.errors import RunError
from daqmill.formats.scanning import MIN_FILLED_SHARE
from daqmill.formats.tpx3.chunks import EDGE, PIXEL, REASONS, decode_chunks
from daqmill.formats.tpx3.clock import (
    BARE,
    FIRST_STATE,
    HAS_EDGES,
    JUMPED_FAR,
    MISSED_WRAPS,
    TICK_PICOSECONDS,
    WENT_BACK_FROM,
)
from daqmill.formats.tpx3.file_start import FileStart, has_bare_words, look_at_start
from daqmill.rows import Rows
from daqmill.section import AnyCase, Listed
from daqmill.sources.decoder import Decoded, Flaw, Window, runs
from daqmill.sources.encoded import EncodedSource
from daqmill.units import SECOND

_UNREAD_EDGES = (
    'its data also has TDC edges; set signal = "pixels", and to have the edges too, read it in '
    'another source with signal = "tdc"'
)
_MISSED_WRAPS = (
    "its words lie seconds apart, so times may be wrong by multiples of 26.8 s; "
    "switch on the global time words"
)
_LACKED_WRAPS = (
    "a TDC edge or global time word lies whole wraps of 26.8 s away from the pixels before it, so "
    "the times of some pixels there may be wrong by that much; leave the global time words on "
    "through pauses, and check that no file is missing"
)
_STALE = "words from before the timer was reset"
_WENT_BACK = (
    "its time goes back at {:.1f} s. Read acquisitions that each start from zero in separate runs. "
    "For pauses of under 25 s, set sparse = true; longer ones need the global time words"
)


class Tpx3Source(EncodedSource):
    """This source reads Timepix3 raw data, as ASI's Serval and the SPIDR board write them."""

    signal: Annotated[Literal["pixels", "tdc"], AnyCase] = "pixels"
    """Whether the pixels or the TDC edges become rows. To have both, name the file in two
    sources."""
    chips: Annotated[tuple[Annotated[int, Field(ge=0, le=255)], ...], Listed] | None = Field(
        None, min_length=1
    )
    """The chips to read. The default is all of them. Each chip of a quad repeats every TDC edge."""
    sparse: bool = False
    """For data without global time words, set this if pixels are always under 25 s apart, or edges
    under 105 s. Wraps are then always counted forward."""
    bare_words: bool = False
    """Set this for words without chunk headers, as the SPIDR board sends them. In files, daqmill
    sees that by itself."""

    only_by: ClassVar[str] = "time"

    def set_defaults(self) -> None:
        if self.signal == "pixels":
            self.default(tick=TICK_PICOSECONDS)

    @model_validator(mode="after")
    def _edges_have_their_unit(self) -> Self:
        if self.signal == "tdc" and self.model_fields_set & {"tick", "bits"}:
            raise ValueError("TDC edges are read in picoseconds; remove `tick` and `bits`")
        return self

    @model_validator(mode="after")
    def _live_source_names_its_signal(self) -> Self:
        if self.live and "signal" not in self.model_fields_set:
            raise ValueError('signal: is missing; a live source keeps only "pixels" or only "tdc"')
        return self

    @property
    def collection_name(self) -> str:
        return self.collection or ("hits" if self.signal == "pixels" else "edges")

    def recognise(self, head: Window, state: Any) -> Any:
        if not (self.bare_words or b"TPX3" in head.data.tobytes() or has_bare_words(head.data)):
            raise ValueError("not a Timepix3 raw file: it starts with no TPX3 chunk or SPIDR words")
        return state

    def empty(self, state: Any) -> Rows:
        return Rows(np.empty(0, np.int64), np.empty(0, PIXEL if self.signal == "pixels" else EDGE))

    def decode(self, window: Window, state: Any) -> Decoded:
        at_file_start = window.offset == 0 and not self.live
        start = look_at_start(window, state is None) if at_file_start else FileStart()
        if start is None:
            return Decoded(self.empty(state), 0)
        state = [*(state or ()), *FIRST_STATE[len(state or ()) :]]  # 0.1.0 stored fewer places.
        data, clock = window.data, np.array(state, np.int64)
        if window.offset == 0:
            clock[BARE] = self.bare_words or start.bare
        first = max(start.header_bytes, start.stale_stop)
        room, tdc = len(data) // 8, self.signal == "tdc"
        key, bad = np.empty(room, np.int64), np.zeros(len(data), np.uint8)
        pixels, edges = np.empty(0 if tdc else room, PIXEL), np.empty(room if tdc else 0, EDGE)
        chips = np.zeros(256, np.bool_)
        chips[list(self.chips) if self.chips else slice(None)] = True
        used, count = decode_chunks(
            data, first, window.final, self.sparse, chips, clock, key, pixels, edges, bad
        )
        if clock[WENT_BACK_FROM] and not self.live:
            seconds = float(int(clock[WENT_BACK_FROM]) * TICK_PICOSECONDS / SECOND)
            raise RunError(f"{self.url}: {_WENT_BACK.format(seconds)}")
        risen = clock > state
        unread = bool(risen[HAS_EDGES]) and "signal" not in self.model_fields_set
        notes = (_UNREAD_EDGES,) * unread + (_MISSED_WRAPS,) * bool(risen[JUMPED_FAR])
        gaps = (_MISSED_WRAPS,) * bool(risen[WENT_BACK_FROM])
        gaps += (_LACKED_WRAPS,) * (bool(risen[MISSED_WRAPS]) and not tdc)
        rows = Rows(key[:count], (edges if tdc else pixels)[:count])
        if count < MIN_FILLED_SHARE * room:
            rows = Rows(rows.key.copy(), rows.data.copy())
        marked = runs(bad > 0) if bad.view(np.bool_).any() else []
        flaws = tuple(Flaw(start, stop, REASONS[bad[start]]) for start, stop in marked)
        if self.signal in start.stale_signals:
            flaws = (Flaw(start.header_bytes, first, _STALE), *flaws)
        elif start.stale_stop:
            notes += (f"it begins with {_STALE}, which were passed over",)
        return Decoded(rows, used, clock.tolist(), flaws, notes=notes, gaps=gaps)
