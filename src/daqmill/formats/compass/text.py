"""The decoder of CoMPASS's CSV.

Text that is as CoMPASS writes it takes a fast path. Text that has been through a spreadsheet or an
editor is read line by line.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from daqmill.data.kernel import I64, U8
from daqmill.formats.compass.hits import (
    COLUMNS,
    FAULT_FLAGS,
    FAULT_REASON,
    column_name,
    empty_hits,
    hits,
)
from daqmill.rows import Rows
from daqmill.sources.decoder import Decoded, Flaw, Window, runs

_SEPARATORS = ";,\t| "
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|$)")
# A header must come within the 64 KiB that the check before a run reads of a file.
_MAX_TITLE_BYTES = 60_000
# The last line end nearly always lies in this much of the end of a window.
_TAIL_BYTES = 4096
# With more samples than this, a column for each is slower than splitting the lines.
_MAX_SAMPLE_COLUMNS = 2000
_HEX = r"0[xX][0-9a-fA-F]{1,15}"
_INTEGER = rf"(?:\+?0*[0-9]{{1,19}}(?:[.,]00?)?|{_HEX})"
_REAL = r"[-+]?(?:(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]{1,3})?|(?i:nan|inf))"
_MAX_VALUES = {name: np.iinfo(kind).max for name, kind in COLUMNS.items() if kind[1] == "u"}
_MAX_VALUES |= {"timetag": 2**63 - 1, "samples": 2**16 - 1}
_NO_SAMPLES = np.empty(0, np.uint16)


def check_columns(names: Sequence[str]) -> None:
    """Raise ValueError if hits cannot be read from these columns."""
    if "timetag" not in names:
        raise ValueError("the column TIMETAG is missing")
    for name in filter(None, names):
        if names.count(name) > 1:
            raise ValueError(f"the column {name.upper()} is there twice")
    if "samples" in names[:-1]:
        raise ValueError("SAMPLES must be the last column")


def _parse_header_line(line: str) -> dict[str, Any] | None:
    """The decoder's state for a header line, or None. A column that CoMPASS lacks is named ""."""
    for separator in _SEPARATORS:
        names = [column_name(text) for text in line.split(separator)]
        if "timetag" in names and (separator != " " or all(names)):
            while not names[-1] and "samples" in names:
                names.pop()
            return {"columns": names, "separator": separator}
    return None


def read_header(window: Window, known: Sequence[str] | None) -> Decoded | None:
    """Pass over what comes before the first hit. Returns None if more bytes must come first.

    A title may stand above the header. A continuation file has neither, and has the `known`
    columns.
    """
    text = window.data[:_MAX_TITLE_BYTES].tobytes()
    whole = window.final and len(text) == len(window.data)
    for match in _LINE.finditer(text):
        if match.end() == len(text) and not whole and not text.endswith(b"\n"):
            break
        line = match[0].decode("utf-8-sig", "replace").strip("\r\n")
        if state := _parse_header_line(line):
            check_columns(state["columns"])
            return Decoded(empty_hits(state["columns"]), match.end(), state)
        for separator in _SEPARATORS:
            if not _fault_in_line(line, known or ("timetag",) * 3, separator):
                if not known:
                    raise ValueError(
                        "has no header line; let the url also match the first file of the run, "
                        "or give its `columns`"
                    )
                used = len(BOM_UTF8) * text.startswith(BOM_UTF8)
                state = {"columns": list(known), "separator": separator}
                return Decoded(empty_hits(known), used, state)
    if known and (whole or len(text) == _MAX_TITLE_BYTES) and not text.strip():
        return Decoded(empty_hits(known), 0, {"columns": list(known), "separator": ";"})
    if len(text) == _MAX_TITLE_BYTES:
        raise ValueError("not a CoMPASS file: no line names the column TIMETAG")
    return None


def decode(window: Window, state: Any) -> Decoded:
    """The hits in the whole lines of a window."""
    data = window.data if window.final else window.data[: _after_last_line(window.data)]
    names, separator = state["columns"], state["separator"]
    if len(data) and all(names):
        with suppress(pa.ArrowInvalid):
            if (rows := _parse_regular_lines(data, names, separator)) is not None:
                return Decoded(rows, len(data), state)
    rows, flaws = _parse_line_by_line(data, names, separator)
    return Decoded(rows, len(data), state, flaws)


def _after_last_line(data: U8) -> int:
    for start in (max(len(data) - _TAIL_BYTES, 0), 0):
        text = data[start:].tobytes()
        if (last := max(text.rfind(b"\n"), text.rfind(b"\r"))) >= 0:
            return start + last + 1
    return 0


def _parse_regular_lines(data: U8, names: list[str], separator: str) -> Rows | None:
    """The hits, if all lines are as CoMPASS writes them and their waveforms are of one length."""
    plain = [name for name in names if name != "samples"]
    types = {name: pa.from_numpy_dtype(np.dtype(COLUMNS[name])) for name in plain}
    length = 0
    if "samples" in names:
        first = data[: 8 * _MAX_SAMPLE_COLUMNS].tobytes().lstrip().splitlines()[:1]
        length = b"".join(first).count(separator.encode()) + 1 - len(plain)
        if not 0 < length <= _MAX_SAMPLE_COLUMNS:
            return None
        types |= dict.fromkeys(map(str, range(length)), pa.uint16())
    table = csv.read_csv(
        pa.py_buffer(data),
        csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=list(types)),
        csv.ParseOptions(delimiter=separator, quote_char=False),
        csv.ConvertOptions(column_types=types, null_values=[]),
    )
    columns, samples = {name: table[name].to_numpy() for name in plain}, _NO_SAMPLES
    if np.any(columns["timetag"] > _MAX_VALUES["timetag"]) or np.any(
        columns.get("flags", 0) & FAULT_FLAGS
    ):
        return None
    if length:
        columns["samples"] = np.full(len(table), length)
        samples = np.array([column.to_numpy() for column in table.columns[len(plain) :]]).T.ravel()
    return hits(columns, samples)


def _cell_pattern(name: str, separator: str) -> str:
    """The pattern of one cell in the column `name`."""
    if not name:
        return f"[^{separator}]*"
    space = "[{}]*".format(" \t".replace(separator, "")) if separator != " " else ""
    number = _REAL if name == "calib_energy" else _INTEGER
    plain = number.replace("[.,]", r"\.") if separator == "," else number
    return f'{space}(?:{plain}|"{space}{plain}{space}"){space}'


def _line_pattern(names: Sequence[str], separator: str) -> str:
    """The pattern of a whole line. Use it only with Arrow, which matches without backtracking."""
    line = f"[{separator}]".join(
        _cell_pattern(name, separator) for name in names if name != "samples"
    )
    if "samples" in names:
        line += f"(?:[{separator}]{_cell_pattern('samples', separator)})*"
    return f"^{line}[{separator} \t]*[\r\n]?$"


def _fault_in_line(line: str, names: Sequence[str], separator: str) -> str:
    """What is wrong with the cells before the samples, or "" if nothing is."""
    names = [name for name in names if name != "samples"]
    cells = line.split(separator, len(names))
    if len(cells) < len(names):
        return f"a line has {len(cells)} of {len(names)} columns"
    for name, cell in zip(names, cells, strict=False):
        if not re.fullmatch(_cell_pattern(name, separator), cell):
            what = "a number" if name == "calib_energy" else "a whole number in plain digits"
            return f"{name.upper()} is {cell[:40]!r}, which is not {what}"
    return ""


def _numbers(cells: Any, name: str) -> NDArray[Any]:
    """The values of cells that match their pattern."""
    if name != "calib_energy":
        with suppress(pa.ArrowInvalid):
            return np.asarray(pc.cast(cells, pa.uint64()))
    cells = pc.replace_substring(pc.ascii_trim(cells, ' \t"+'), ",", ".")
    if name == "calib_energy":
        return np.asarray(pc.cast(cells, pa.float64()))
    return np.asarray(pc.cast(pc.replace_substring_regex(cells, r"\..*", ""), pa.uint64()))


def _parse_line_by_line(
    data: U8, names: list[str], separator: str
) -> tuple[Rows, tuple[Flaw, ...]]:
    """The hits, and the lines to set aside. Empty lines and repeated headers are passed over."""
    ends = np.flatnonzero((data == ord("\n")) | (data == ord("\r"))) + 1
    bounds: I64 = np.concatenate([[0], ends, [len(data)]]).astype(np.int64)
    # Only ASCII can be part of a number, and this keeps the lines valid as UTF-8.
    ascii_only = data if data.max(initial=0) < 128 else np.where(data < 128, data, ord("?"))
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(ascii_only)]
    lines = pa.Array.from_buffers(pa.large_string(), len(bounds) - 1, buffers)
    good = np.array(pc.match_substring_regex(lines, _line_pattern(names, separator)))
    cells = pc.split_pattern(pc.ascii_rtrim(lines.filter(good), f"{separator} \t\r\n"), separator)
    offsets = np.asarray(cells.offsets).astype(np.int64)
    columns, samples = {}, _NO_SAMPLES
    sound = np.ones(len(cells), np.bool_)
    for i, name in enumerate(names):
        if name == "samples":
            waveforms = pc.list_slice(cells, i)
            columns[name] = np.maximum(np.diff(offsets) - i, 0)
            samples = _numbers(waveforms.flatten(), name)
            large = np.flatnonzero(samples > _MAX_VALUES[name])
            sound[np.searchsorted(np.cumsum(columns[name]), large, "right")] = False
        elif name:
            columns[name] = _numbers(cells.values.take(offsets[:-1] + i), name)
            if name in _MAX_VALUES:
                sound &= columns[name] <= _MAX_VALUES[name]
    if "samples" in columns and not sound.all():
        samples = samples[np.repeat(sound, columns["samples"])]
    columns = {name: column[sound] for name, column in columns.items()}
    good[good] = sound

    bad = ~good
    bad[bad] = ~np.asarray(pc.match_substring_regex(lines.filter(bad), r'^[;,|"\s]*$'))
    suspects = np.flatnonzero(bad)
    for i in suspects[np.asarray(pc.match_substring(lines.filter(bad), "tag", ignore_case=True))]:
        bad[i] = _parse_header_line(lines[i].as_py()) != {"columns": names, "separator": separator}
    flaws = []
    for first, stop in runs(bad):
        fault = _fault_in_line(lines[first].as_py().strip("\r\n"), names, separator)
        reason = fault or "a line has too many columns, or a value out of range"
        flaws.append(Flaw(int(bounds[first]), int(bounds[stop]), reason))
    if "flags" in columns:
        faults = np.flatnonzero(good)[columns["flags"] & FAULT_FLAGS != 0]
        flaws += [Flaw(int(bounds[i]), int(bounds[i + 1]), FAULT_REASON) for i in faults]
    return hits(columns, samples.astype(np.uint16)), tuple(flaws)
