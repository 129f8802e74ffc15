"""CAEN CoMPASS list-mode files, as CSV or binary."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator

from daqmill.data.kernel import Bool
from daqmill.errors import suggest
from daqmill.formats.compass import binary
from daqmill.formats.compass import text as compass_csv
from daqmill.formats.compass.hits import COLUMNS, LOSSES, column_name, no_hits, without_resets
from daqmill.rows import Rows
from daqmill.sources.decoder import Decoded, Flaw, Window
from daqmill.sources.encoded import EncodedSource

_USUAL = ("board", "channel", "timetag", "energy", "energyshort", "flags")
_LOSSES = (
    "hits carry CoMPASS's flags for a full memory or lost triggers. Lower the rate, or record "
    "shorter waveforms"
)


def _known(columns: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(column_name(text) for text in columns)
    for text, name in zip(columns, names, strict=True):
        if not name:
            raise ValueError(f"{text!r} is no CoMPASS column; {suggest(text, COLUMNS)}")
    compass_csv.check_columns(names)
    return names


def _fields(columns: Any) -> str:
    return ", ".join(name for name in COLUMNS if name in columns)


class CompassSource(EncodedSource):
    """List-mode data of CAEN's CoMPASS, as CSV or binary.

    Its state has the `columns`, and the `separator`, which is None for binary data. `heard` has
    the channels with a hit since the last reset.
    """

    columns: Annotated[tuple[str, ...], AfterValidator(_known)] | None = None
    """The columns of data without a header, or of a live source (by default, the usual six)."""

    only_by: ClassVar[str] = "time"
    marked: ClassVar[bool] = False
    keys_stand_alone: ClassVar[bool] = True

    @property
    def counts_from(self) -> str:
        return "the start of its CoMPASS run"

    def recognise(self, head: Window, state: Any) -> Any:
        opening = self._opening(head, state)
        if opening is None:
            raise ValueError("not a CoMPASS file: no line names the column TIMETAG")
        if opening.state["separator"]:
            rest = Window(head.data[opening.used :], opening.used, False)
            decoded = compass_csv.decode(rest, opening.state)
            if decoded.flaws and not len(decoded.rows):
                raise ValueError(f"no line can be read as a hit: {decoded.flaws[0].reason}")
        return opening.state

    def empty(self, state: Any) -> Rows:
        return no_hits(state["columns"] if state else self.columns or _USUAL)

    def losses(self, rows: Rows) -> tuple[Bool, str] | None:
        if "flags" not in (rows.data.dtype.names or ()):
            return None
        return rows.data["flags"] & LOSSES != 0, _LOSSES

    def decode(self, window: Window, state: Any) -> Decoded:
        decoded = self._decode(window, state)
        rows, resets, heard = without_resets(decoded.rows, (state or {}).get("heard", []))
        state = decoded.state and decoded.state | {"heard": heard}
        return replace(decoded, rows=rows, resets=resets, state=state)

    def _decode(self, window: Window, state: Any) -> Decoded:
        if window.offset == 0:
            if state is None and self.live:
                state = {"columns": list(self.columns or _USUAL)}
            try:
                opening = self._opening(window, state)
            except ValueError as error:
                size, unreadable = len(window.data), {"refused": str(error)}
                state = (state or {"columns": list(self.columns or _USUAL)}) | unreadable
                return Decoded(self.empty(state), size, state, (Flaw(0, size, str(error)),))
            if opening is None or opening.used:
                return opening or Decoded(self.empty(state), 0)
            state = opening.state
        if "refused" in state or "separator" not in state:
            flaw = Flaw(0, len(window.data), state.get("refused", "not CoMPASS data"))
            return Decoded(self.empty(state), flaw.stop, state, (flaw,))
        if state["separator"]:
            return compass_csv.decode(window, state)
        return binary.decode(window, state)

    def _opening(self, window: Window, before: Any) -> Decoded | None:
        """The header at the start of a file, or None if it may yet come."""
        if len(window.data) < 8 and not window.final:
            return None
        known = before["columns"] if before else self.columns
        if columns := binary.announced(window.data):
            opening = Decoded(no_hits(columns), 2, {"columns": columns, "separator": None})
        elif np.all(window.data[:8]) or (before and before.get("separator")):
            found = compass_csv.opening(window, known)
            if found is None:
                return None
            opening = found
        elif known:
            columns = [name for name in COLUMNS if name in (*known, *binary.ALWAYS)]
            opening = Decoded(no_hits(columns), 0, {"columns": columns, "separator": None})
        else:
            raise ValueError(
                "neither UTF-8 text nor binary data with a CoMPASS header; if it is text, save "
                "it as UTF-8; if it is binary data of CoMPASS 1, give its `columns`"
            )
        if known and _fields(known) != _fields(opening.state["columns"]):
            raise ValueError(
                f"has the columns {_fields(opening.state['columns'])}, but {_fields(known)} were "
                "expected, from `columns` or the files before it"
            )
        return opening
