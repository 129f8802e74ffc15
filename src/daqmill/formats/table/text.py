"""A table in a CSV file of any size, which is read in windows of whole lines.

The start of the file decides its encoding, its header and the types of its columns. A window that
is as a program writes it goes straight to Arrow's parser. Any other takes the slower way through
`spreadsheet`, which gives the same values.
"""

import codecs
import csv
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from daqmill.data.kernel import U8
from daqmill.errors import ConfigError, RunError
from daqmill.formats.table.reader import TablePiece
from daqmill.sources import files
from daqmill.sources.decoder import MAX_WINDOW_BYTES, Window
from daqmill.sources.source import Damage
from daqmill.spreadsheet.cells import TOTAL_LABEL, Cells, matches, read_cells
from daqmill.spreadsheet.columns import NO_VALUE, ColumnTypes
from daqmill.spreadsheet.header import column_name, find_header
from daqmill.spreadsheet.text import (
    encoding_of,
    split_padding,
    with_plain_characters,
    without_padding,
)

# This much holds any title and thousands of rows, and is parsed in a few hundredths of a second.
_HEAD_BYTES = 128 << 10
# Larger windows would be no quicker, and one odd line sends a whole window the slow way.
_MAX_READ_BYTES = 4 << 20
# The last line end nearly always lies in so many characters at the end of a window.
_TAIL_CHARACTERS = 4096
# These match the whole numbers that fit in 64 bits.
_INTEGER = r"^-?(\d{1,18}|[1-8]\d{18})$"
_HEXADECIMAL = r"^0[xX][0-9a-fA-F]{1,15}$"
# A spreadsheet shows a number of 12 digits or more like this, and saves only the digits it shows.
_ROUNDED = r"^\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d)$"
_ROUNDED_PROBLEM = "was rounded by a spreadsheet; go back to the file that has all the digits"
_UNITS_BY_ENCODING = {"utf-16-le": "<u2", "utf-16-be": ">u2"}


class CsvTable:
    """A CSV file. A position is a byte offset, and the number of the line that begins there."""

    def __init__(
        self,
        path: Path,
        key: str,
        choose_key: Callable[[list[str]], str | None],
        decimal: str | None,
        floats: Collection[str],
    ) -> None:
        """`key` and `choose_key` are those of `find_header`. `floats` has names of columns."""
        self._path, self._types = path, ColumnTypes(decimal)
        self._content: files.OpenFile | None = None
        head = files.head(path, _HEAD_BYTES)
        try:
            self._encoding = _encoding_without_mark(head.data.tobytes())
            self._unit = np.dtype(_UNITS_BY_ENCODING.get(self._encoding, "u1"))
            text = self._text(head.data[: self._whole_lines(head)])
            self._header = find_header(without_padding(text), key, choose_key)
            self._titles = {column_name(t): t.strip() for t in self._header.titles}
            self._key = column_name(self._header.titles[self._header.key])
            self.schema = self._find_types(self._without_cut_line(text)[0], head.final, floats)
        except (ValueError, csv.Error) as error:
            raise ConfigError(f"{path}: {error}") from None

    def _find_types(self, text: str, is_whole: bool, floats: Collection[str]) -> pa.Schema:
        """The key's field also has any unit that stands below its title or in its cells."""
        self._lines_above, unit = self._header.lines, ""
        table, lines = read_cells(self._below_header(text), self._header, self._lines_above + 1)
        if len(table) and not any(re.search(r"\d", column[0].as_py()) for column in table.columns):
            self._lines_above, unit = int(lines[0]), table[self._key][0].as_py()
            table, lines = table[1:], lines[1:]
        for name in (n for n in table.column_names if matches(table[n], _HEXADECIMAL).any()):
            whole = pc.if_else(matches(table[name], _HEXADECIMAL), "0", table[name])
            table = table.set_column(table.column_names.index(name), name, whole)
        typed, keys = self._types.convert(table, lines, self._key), Cells(table[self._key], lines)
        numbers = self._types.numbers(self._types.without_unit(self._key, keys.text))
        if (rounded := matches(keys.text, _ROUNDED)).any():
            raise keys.fault(rounded.argmax(), _ROUNDED_PROBLEM)
        if len(table) and numbers.null_count == len(table):
            raise keys.fault(0, "is not a number, as every value in the column of keys must be")
        unit = unit or "".join(re.findall(r"\d (\w+)$", keys.text[0].as_py() if len(table) else ""))
        self.has_rows, fields = bool(len(table)) or not is_whole, []
        for name in table.column_names:
            kind = typed[name].type
            if name == self._key or kind != pa.string():
                cells = self._types.numbers(self._types.without_unit(name, table[name]))
                cells = cells.drop_null() if name == self._key else cells.fill_null("")
                whole = name not in floats and matches(pc.ascii_ltrim(cells, "+"), _INTEGER).all()
                kind = pa.int64() if whole else pa.float64()
            about = {"unit": unit} if name == self._key else None
            fields.append(pa.field(self._titles[name], kind, metadata=about))
        return pa.schema(fields)

    def read(self, titles: Sequence[str], position: Any, size: int) -> TablePiece:
        offset, line = position or (0, 1)
        try:
            content = self._content = self._content or files.open_file(self._path)
            data, last = self._lines_at(content, offset, size)
            if offset and self._unit.itemsize == 1:
                plain = data.tobytes()
            else:
                text = self._text(data)
                plain = (text if offset else self._below_header(text)).encode(
                    self._plain_encoding, "replace"
                )
                line = line if offset else self._lines_above + 1
            table, damage = self._parse_regular(plain, titles), list[Damage]()
            if table is not None:
                line += len(table)
            else:
                text = with_plain_characters(plain.decode(self._plain_encoding, "replace"))
                whole, cut = self._without_cut_line(text) if last else (text, "")
                table, damage = self._parse_any(whole, cut, titles, line)
                line += text.count("\n")
            progress = content.disk_offset(offset + len(data)) / self._path.stat().st_size
        except OSError as error:
            raise RunError(f"{self._path}: {error.strerror or error}") from None
        except (ValueError, csv.Error) as error:
            raise RunError(f"{self._path}: {error}") from None
        if last and content.fault:
            damage.append(Damage(f"{self._path}, line {line}: {content.fault}", b""))
        return TablePiece(table, None if last else [offset + len(data), line], progress, (*damage,))

    def close(self) -> None:
        if self._content:
            self._content.file.close()
        self._content = None

    @property
    def _plain_encoding(self) -> str:
        """The encoding in which lines go to the parsers. Arrow cannot read UTF-16."""
        return self._encoding if self._unit.itemsize == 1 else "utf-8"

    def _text(self, data: U8) -> str:
        text = data.tobytes().decode(self._encoding, "replace")
        return with_plain_characters(text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}"))

    def _below_header(self, text: str) -> str:
        return "".join(text.split("\n", self._lines_above)[self._lines_above :])

    def _lines_at(self, content: files.OpenFile, offset: int, size: int) -> tuple[U8, bool]:
        """The whole lines in about `size` bytes, and whether they are the last."""
        size = max(min(size, _MAX_READ_BYTES), _HEAD_BYTES)
        while size <= MAX_WINDOW_BYTES:
            window = content.window(offset, size)
            if (used := self._whole_lines(window)) or window.final:
                return window.data[:used], window.final
            size *= 2
        raise ValueError(f"a line is longer than the limit of {MAX_WINDOW_BYTES >> 20} MiB")

    def _whole_lines(self, window: Window) -> int:
        """The bytes up to the last line end that is outside quotes, or else up to the last one."""
        if window.final:
            return len(window.data)
        width = self._unit.itemsize
        letters = window.data[: len(window.data) // width * width].view(self._unit)
        start = max(len(letters) - _TAIL_CHARACTERS, 0)
        for tail in letters[start:], letters:
            # The last letter is left out, since it may be the first of a carriage return and feed.
            is_end = (tail[:-1] == ord("\n")) | (tail[:-1] == ord("\r")) & (tail[1:] != ord("\n"))
            if len(ends := np.flatnonzero(is_end)):
                above = len(letters) - len(tail)
                quotes = np.count_nonzero(letters[:above] == ord('"'))
                outside = ends[(np.cumsum(tail == ord('"'))[ends] + quotes) % 2 == 0]
                return (above + int((outside if len(outside) else ends)[-1]) + 1) * width
        return 0

    def _parse_regular(self, data: bytes, titles: Sequence[str]) -> pa.Table | None:
        """The rows, if each line is one row of plain numbers. `titles` include that of the key."""
        types = {title: self.schema.field(title).type for title in titles}
        key, first = self._titles[self._key], self.schema[0]
        may_be_rounded = types[key] == pa.float64() and b"E+" in data
        if not data.endswith((b"\n", b"\r")) or b"#" in data or may_be_rounded:
            return None
        names = [title.strip() if column_name(title) else "" for title in self._header.titles]
        labels = {first.name: first.type} if first.type == pa.string() else {}
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                arrow_csv.ParseOptions(delimiter=self._header.separator, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(
                    column_types=types | labels,
                    include_columns=list(types | labels),
                    null_values=[""],
                    decimal_point=self._types.mark,
                ),
            )
        except pa.ArrowInvalid:
            return None
        is_odd = (
            any(table[t].null_count for t in titles if t == key or types[t] == pa.int64())
            or (b'"' in data and len(table) != data.count(b"\n"))  # A quote may hide rows.
            or (labels and matches(table[first.name], TOTAL_LABEL).any())
        )
        return None if is_odd else table.select(titles)

    def _without_cut_line(self, text: str) -> tuple[str, str]:
        """The text without padding, and apart from it a last line that is cut off.

        Such a line has no line end. It has too few cells, or NULs stand where it may have gone on.
        """
        text, padding = split_padding(text)
        above, end, last = text.rpartition("\n")
        cells = self._header.split(last)
        width = max(at for at, title in enumerate(self._header.titles) if column_name(title)) + 1
        is_short = len(cells) < width and bool(re.match(r"[-+\d]", last))
        return (above + end, last) if is_short or padding.startswith("\0") else (text, "")

    def _parse_any(
        self, text: str, cut: str, titles: Sequence[str], first_line: int
    ) -> tuple[pa.Table, list[Damage]]:
        """The rows, and the lines to set aside, which include the `cut` line after the text."""
        cells, lines = read_cells(text, self._header, first_line)
        columns, sound, damage = {}, np.ones(len(cells), np.bool_), []
        for title in titles:
            name = column_name(title)
            columns[title] = self._numbers(name, cells[name], self.schema.field(title).type)
            if (bad := sound & np.asarray(columns[title].is_null())).any():
                sound &= ~bad
                cell = Cells(cells[name], lines).fault(
                    bad.argmax(), self._problem(title, cells[name][bad.argmax()].as_py())
                )
                raw = np.array(text.split("\n"), object)[lines[bad] - first_line]
                others = f" (and {bad.sum() - 1:,} more lines)" * bool(bad.sum() > 1)
                damage.append(Damage(f"{self._path}, {cell}{others}", "\n".join(raw).encode()))
        if cut:
            line = first_line + text.count("\n")
            damage.append(
                Damage(f"{self._path}, line {line}: cut off before its end", cut.encode())
            )
        return pa.table(columns).filter(sound), damage

    def _numbers(self, name: str, cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
        """The values of a column, with null for a cell that does not fit its type."""
        text = self._types.numbers(self._types.without_unit(name, cells))
        if kind == pa.int64():
            text = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
            text = pc.if_else(pc.match_substring_regex(text, _INTEGER), text, None)
            return pc.if_else(matches(cells, _HEXADECIMAL), cells, text).cast(kind)
        if name == self._key:
            return pc.if_else(matches(cells, _ROUNDED), None, text).cast(kind)
        return pc.if_else(matches(cells, NO_VALUE), "nan", text).cast(kind)

    def _problem(self, title: str, cell: str) -> str:
        """Why a cell does not fit its column."""
        is_key, is_number = (
            column_name(title) == self._key,
            self._types.numbers(pa.array([cell]))[0].is_valid,
        )
        if is_key and matches([cell], _ROUNDED)[0]:
            return _ROUNDED_PROBLEM
        if is_number or (not is_key and matches([cell], NO_VALUE)[0]):
            return (
                f"is not a whole number, unlike the first values of {title}; if that is "
                "intended, list the column in `floats`"
            )
        advice = '; if it has a decimal comma, set decimal = ","' if "," in cell else ""
        return f"is not a number, in the column {title}{advice}"


def _encoding_without_mark(head: bytes) -> str:
    """The encoding by a name that also decodes the middle of the file. Raises ValueError."""
    name = codecs.lookup(encoding_of(head)).name
    if name == "utf-16":
        return "utf-16-be" if head.startswith(codecs.BOM_UTF16_BE) else "utf-16-le"
    return "utf-8" if name in ("utf-8-sig", "ascii") else name
