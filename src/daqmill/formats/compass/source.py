"""The source `compass`, which finds out whether its data are CSV, binary or ROOT."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator

from daqmill.data.kernel import Bool
from daqmill.errors import ConfigError, suggest
from daqmill.formats.compass import binary
from daqmill.formats.compass import text as compass_csv
from daqmill.formats.compass.hits import (
    COLUMNS,
    LOSS_FLAGS,
    column_name,
    empty_hits,
    without_resets,
)
from daqmill.formats.compass.root import RootDecoder
from daqmill.formats.table.reader import TableReader
from daqmill.rows import Rows
from daqmill.sources import files
from daqmill.sources.decoder import Decoded, Flaw, Window
from daqmill.sources.encoded import HEAD_BYTES, EncodedSource
from daqmill.sources.file_kinds import MAGIC_BYTES, container_of
from daqmill.sources.source import LikelyKeys, Reader

_USUAL_COLUMNS = ("board", "channel", "timetag", "energy", "energyshort", "flags")
_LOSS_DETAIL = (
    "hits carry CoMPASS's flags for a full memory or lost triggers. Lower the rate, or record "
    "shorter waveforms"
)
# Text has no zero byte, while a binary record has one within so many bytes.
_PROBE_BYTES = 8
# A file of CoMPASS 1 has the energies that the user chose, and always a count of samples.
_ENERGIES_OF_VERSION_1 = (
    ("energy", "energyshort"),
    ("energy",),
    ("energy", "calib_energy", "energyshort"),
    ("energy", "calib_energy"),
)
_VERSION_1_DOUBT = "it has no header, but its records fit these `columns` of CoMPASS 1"


def _checked_columns(columns: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(column_name(text) for text in columns)
    for text, name in zip(columns, names, strict=True):
        if not name:
            raise ValueError(f"{text!r} is not a CoMPASS column; {suggest(text, COLUMNS)}")
    compass_csv.check_columns(names)
    return names


def _column_list(columns: Any) -> str:
    return ", ".join(name for name in COLUMNS if name in columns)


def _is_root(path: Path) -> bool:
    return container_of(files.head(path, MAGIC_BYTES).data) == "ROOT"


class CompassSource(EncodedSource):
    """This source reads the list-mode data of CAEN's CoMPASS, as CSV, binary or ROOT.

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

    @classmethod
    def likely_keys(cls, path: Path) -> Iterator[LikelyKeys]:
        if path.is_dir():
            return
        if _is_root(path):
            with suppress(ConfigError):  # The source `table` says what is wrong with such a file.
                yield from [LikelyKeys()] * RootDecoder().is_of_compass(path)
            return
        yield LikelyKeys()
        head = files.head(path, HEAD_BYTES)
        for energies in _ENERGIES_OF_VERSION_1:
            columns = ["board", "channel", "timetag", *energies, "flags", "samples"]
            if binary.fits(head, columns):
                yield LikelyKeys({"columns": columns}, doubt=_VERSION_1_DOUBT)

    @cached_property
    def _root_columns(self) -> list[str] | None:
        """The columns of the files, if they are ROOT files."""
        paths = files.with_content(self.input_files())
        return RootDecoder().columns(paths) if paths and _is_root(paths[0]) else None

    def template(self) -> Rows:
        return empty_hits(self._root_columns) if self._root_columns else super().template()

    def open(self, position: Any = None) -> Reader:
        if not self._root_columns:
            return super().open(position)
        paths = files.with_content(self.input_files())
        reader = TableReader(paths, RootDecoder(), self.template(), position)
        return self._rebased(reader)

    def heads(self) -> Iterator[tuple[Path, Rows]]:
        if not self._root_columns:
            yield from super().heads()
        elif len(paths := files.with_content(self.input_files())) > 1:
            for path in paths:
                with closing(TableReader([path], RootDecoder(), self.template(), None)) as reader:
                    yield path, reader.read(HEAD_BYTES).rows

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
