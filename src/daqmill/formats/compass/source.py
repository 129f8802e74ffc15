"""The source `compass`, which finds out whether its data are CSV or binary."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator

from daqmill.data.kernel import Bool
from daqmill.errors import suggest
from daqmill.formats.compass import binary
from daqmill.formats.compass import text as compass_csv
from daqmill.formats.compass.hits import (
    COLUMNS,
    LOSS_FLAGS,
    column_name,
    empty_hits,
    without_resets,
)
from daqmill.rows import Rows
from daqmill.sources.decoder import Decoded, Flaw, Window
from daqmill.sources.encoded import EncodedSource

_USUAL_COLUMNS = ("board", "channel", "timetag", "energy", "energyshort", "flags")
_LOSS_DETAIL = (
    "hits carry CoMPASS's flags for a full memory or lost triggers. Lower the rate, or record "
    "shorter waveforms"
)
# Text has no zero byte, while a binary record has one within so many bytes.
_PROBE_BYTES = 8


def _checked_columns(columns: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(column_name(text) for text in columns)
    for text, name in zip(columns, names, strict=True):
        if not name:
            raise ValueError(f"{text!r} is not a CoMPASS column; {suggest(text, COLUMNS)}")
    compass_csv.check_columns(names)
    return names


def _column_list(columns: Any) -> str:
    return ", ".join(name for name in COLUMNS if name in columns)


class CompassSource(EncodedSource):
    """This source reads the list-mode data of CAEN's CoMPASS, as CSV or binary.

    The decoder's state has the `columns`, and the `separator`, which is None for binary data. Its
    entry `heard` lists the channels that have had a hit since the last reset.
    """

    columns: Annotated[tuple[str, ...], AfterValidator(_checked_columns)] | None = None
    """The columns of data that have no header, or of a live source. For a live source, the default
    is `board`, `channel`, `timetag`, `energy`, `energyshort` and `flags`."""

    only_by: ClassVar[str] = "time"
    marked: ClassVar[bool] = False
    keys_stand_alone: ClassVar[bool] = True

    @property
    def counts_from(self) -> str:
        return "the start of its CoMPASS run"

    def recognise(self, head: Window, state: Any) -> Any:
        header = self._read_header(head, state)
        if header is None:
            raise ValueError("not a CoMPASS file: no line names the column TIMETAG")
        if header.state["separator"]:
            rest = Window(head.data[header.used :], header.used, False)
            decoded = compass_csv.decode(rest, header.state)
            if decoded.flaws and not len(decoded.rows):
                raise ValueError(f"no line can be read as a hit: {decoded.flaws[0].reason}")
        return header.state

    def empty(self, state: Any) -> Rows:
        return empty_hits(state["columns"] if state else self.columns or _USUAL_COLUMNS)

    def losses(self, rows: Rows) -> tuple[Bool, str] | None:
        if "flags" not in (rows.data.dtype.names or ()):
            return None
        return rows.data["flags"] & LOSS_FLAGS != 0, _LOSS_DETAIL

    def decode(self, window: Window, state: Any) -> Decoded:
        decoded = self._decode(window, state)
        rows, resets, active = without_resets(decoded.rows, (state or {}).get("heard", []))
        state = decoded.state and decoded.state | {"heard": active}
        return replace(decoded, rows=rows, resets=resets, state=state)

    def _decode(self, window: Window, state: Any) -> Decoded:
        if window.offset == 0:
            if state is None and self.live:
                state = {"columns": list(self.columns or _USUAL_COLUMNS)}
            try:
                header = self._read_header(window, state)
            except ValueError as error:
                size, unreadable = len(window.data), {"refused": str(error)}
                state = (state or {"columns": list(self.columns or _USUAL_COLUMNS)}) | unreadable
                return Decoded(self.empty(state), size, state, (Flaw(0, size, str(error)),))
            if header is None or header.used:
                return header or Decoded(self.empty(state), 0)
            state = header.state
        if "refused" in state or "separator" not in state:
            flaw = Flaw(0, len(window.data), state.get("refused", "not CoMPASS data"))
            return Decoded(self.empty(state), flaw.stop, state, (flaw,))
        if state["separator"]:
            return compass_csv.decode(window, state)
        return binary.decode(window, state)

    def _read_header(self, window: Window, before: Any) -> Decoded | None:
        """The header at the start of a file, or None if more bytes must come first."""
        if len(window.data) < _PROBE_BYTES and not window.final:
            return None
        known = before["columns"] if before else self.columns
        if columns := binary.header_columns(window.data):
            header = Decoded(empty_hits(columns), 2, {"columns": columns, "separator": None})
        elif np.all(window.data[:_PROBE_BYTES]) or (before and before.get("separator")):
            found = compass_csv.read_header(window, known)
            if found is None:
                return None
            header = found
        elif known:
            columns = [name for name in COLUMNS if name in (*known, *binary.FIXED_COLUMNS)]
            header = Decoded(empty_hits(columns), 0, {"columns": columns, "separator": None})
        else:
            raise ValueError(
                "neither UTF-8 text nor binary data with a CoMPASS header; if it is text, save "
                "it as UTF-8; if it is binary data of CoMPASS 1, give its `columns`"
            )
        if known and _column_list(known) != _column_list(header.state["columns"]):
            raise ValueError(
                f"has the columns {_column_list(header.state['columns'])}, "
                f"but {_column_list(known)} were expected, "
                "from `columns` or the files before it"
            )
        return header
