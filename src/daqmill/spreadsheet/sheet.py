"""A small table that people keep by hand, and in which daqmill can fill in a column."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from unicodedata import normalize

import pyarrow as pa

from daqmill.data.kernel import I64
from daqmill.spreadsheet.cells import Cells, read_cells
from daqmill.spreadsheet.header import Header, column_name, find_header
from daqmill.spreadsheet.text import read_text


@dataclass(frozen=True)
class Sheet:
    """The cells of a file as text, by the names of their columns."""

    text: str  # of the whole file
    header: Header
    columns: pa.Table
    lines: I64  # of the rows
    units: Mapping[str, str]  # by column: from its title, or from a row of units below that

    @classmethod
    def read(
        cls, path: Path, limit_mib: int, key: str, choose_key: Callable[[list[str]], str | None]
    ) -> Self:
        """`key` and `choose_key` are as for `find_header`. Raises OSError or ValueError."""
        text = read_text(path, limit_mib)
        try:
            header = find_header(text, key, choose_key, "correct its header")
            rows = "".join(text.split("\n", header.lines)[header.lines :])
            columns, lines = read_cells(rows, header, header.lines + 1)
        except csv.Error as error:
            raise ValueError(str(error)) from None
        titles = (normalize("NFKC", title) for title in header.titles)
        bracketed = {column_name(t): re.search(r"[(\[](.*)[)\]]", t) for t in titles}
        units = {name: found[1].strip() for name, found in bracketed.items() if found}
        for row in columns[:1].to_pylist():
            if not any(re.match(r"[-+]?[.,]?\d+(?![\d/])", cell) for cell in row.values()):
                units = {name: cell.strip("()[] -") for name, cell in row.items()} | units
                columns, lines = columns[1:], lines[1:]
        return cls(text, header, columns, lines, units)

    def cells(self, name: str) -> Cells:
        return Cells(self.columns[name], self.lines)

    def with_column(self, title: str, cells: Mapping[int, str]) -> str:
        """The text of the file with new `cells`, which go by row, in the column of this title.

        The column is added if there is none. Titles, comments and other rows stay as they are.
        """
        header, lines = self.header, [f"{line}\n" for line in self.text.split("\n")]
        names, wanted = [column_name(each) for each in header.titles], column_name(title)
        changes = {int(self.lines[row]) - 1: cell for row, cell in cells.items()}
        if wanted in names:
            place = names.index(wanted)
        else:
            place = max(at for at, name in enumerate(names) if name) + 1
            changes[header.lines - 1 - "".join(header.titles).count("\n")] = title
        for first, cell in changes.items():
            rest = (lines[at] for at in range(first, len(lines)))
            reader = csv.reader(rest, delimiter=header.separator, skipinitialspace=True)
            row, written = next(reader), io.StringIO()
            row += [""] * (place + 1 - len(row))
            row[place] = cell
            csv.writer(written, delimiter=header.separator, lineterminator="\n").writerow(row)
            lines[first : first + reader.line_num] = [""] * reader.line_num
            lines[first] = written.getvalue()
        return "".join(lines).rstrip("\n") + "\n"
