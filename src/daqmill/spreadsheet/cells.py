"""The rows below a header, as a table of text with the line of each row."""

import re
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from daqmill.data.kernel import I64, Bool
from daqmill.spreadsheet.header import Header, column_name

# This matches a spreadsheet's error values, such as #DIV/0!, which do not begin a comment.
ERROR_CELL = r"#n/a|#[a-z/0]+[!?]"
# Rows are parsed in batches, so that each copy made on the way takes only a few MB.
_BATCH_ROWS = 1 << 16
# A spreadsheet's cell holds no more than this, so a longer row has a quote that is not closed.
_MAX_ROW_CHARACTERS = 1 << 15
_QUOTED_CELL = r'"(?:[^"]|"")*"'
# This matches the label of a row of totals, in the languages that such files commonly have.
TOTAL_LABEL = (
    r"(?i)^((grand|sub)[ -]?)?(total[es]?|sum|summe|summary|somme|som|suma|gesamt\w*|ergebnis|"
    r"totaal|average|avg|mean|median|mittelwert|moyenne|min(imum)?|max(imum)?|count|st\w* ?dev)\b"
)


@dataclass(frozen=True)
class Cells:
    """A column of text, with the line number of each cell."""

    text: pa.ChunkedArray
    lines: I64

    def fault(self, row: Any, problem: str) -> ValueError:
        """The error for one cell, which names its line and its text."""
        return ValueError(f"line {self.lines[row]}: {self.text[row].as_py()!r} {problem}")


def matches(text: Any, pattern: str) -> Bool:
    """For each text in an Arrow array, whether it matches the pattern."""
    return np.asarray(pc.match_substring_regex(text, pattern))


def read_cells(text: str, header: Header, first_line: int) -> tuple[pa.Table, I64]:
    """The named columns, and each row's line. Comments, totals and empty rows are left out."""
    rows, lines = _split_rows(text, header, first_line)
    names = [column_name(title) for title in header.titles]
    width = max(place for place, name in enumerate(names) if name) + 1
    places = [str(place) for place in range(width)]
    tables = [pa.schema(dict.fromkeys(places, pa.string())).empty_table()]
    for start in range(0, len(rows), _BATCH_ROWS):
        batch = slice(start, start + _BATCH_ROWS)
        regular = _padded_to_width(rows[batch], lines[batch], header.separator, width)
        table = csv.read_csv(
            pa.BufferReader(regular.buffers()[2]),
            csv.ReadOptions(column_names=places, use_threads=False),
            csv.ParseOptions(delimiter=header.separator, newlines_in_values=True),
            csv.ConvertOptions(column_types=tables[0].schema),
        )
        tables.append(pa.table([*map(pc.utf8_trim_whitespace, table.columns)], places))
    columns = pa.concat_tables(tables).columns
    kept = _are_data(columns, header)
    named = {name: column for name, column in zip(names, columns, strict=False) if name}
    return pa.table(named).filter(kept), lines[kept]


def _split_rows(text: str, header: Header, first_line: int) -> tuple[pa.Array, I64]:
    """The text of each row and its line number. A quoted cell may span several lines.

    Arrow's reader cannot do this: it knows no comments or line numbers, and it lets an unclosed
    quote swallow the rows below.
    """
    lines = pc.split_pattern(pa.array([text]), "\n").flatten()
    comment = matches(lines, r'^ *"?#') & ~matches(lines, f'(?i)^ *"?({ERROR_CELL})')
    separator = re.escape(header.separator)
    cell = rf' *(?:{_QUOTED_CELL}[^"{separator}]*|[^" {separator}][^{separator}]*)?'
    whole_row = rf"^{cell}(?:{separator}{cell})*$"
    kept, is_open = ~comment, ~comment & ~matches(lines, whole_row)
    odd = np.flatnonzero(np.asarray(pc.count_substring(lines, '"')) % 2)
    joined = []
    for first in np.flatnonzero(is_open):
        if not kept[first]:
            is_open[first] = False  # It belongs to the row above.
            continue
        last = next(iter(odd[np.searchsorted(odd, first, "right") :]), first)
        row = "\n".join(lines[first : last + 1][:_MAX_ROW_CHARACTERS].to_pylist())
        closed = len(row) < _MAX_ROW_CHARACTERS and matches([row], whole_row)[0]
        if not closed or _hides_rows(row, header):
            raise ValueError(f"line {first_line + first}: a quote is not closed in its cell")
        joined.append(row)
        kept[first + 1 : last + 1] = False
    if joined:
        lines = pc.replace_with_mask(lines, is_open, pa.array(joined))
    return lines.filter(kept), np.flatnonzero(kept) + first_line


def _hides_rows(row: str, header: Header) -> bool:
    """Whether a quoted cell holds what looks like other rows.

    A quoted cell may hold line ends, but two stray quotes enclose whole rows in the same way.
    """
    return any(
        header.separator in line and header.is_row(line)
        for place, cell in enumerate(header.split(row))
        if "\n" in cell
        for line in (header.separator * place + cell).split("\n")[place > header.key :]
    )


def _padded_to_width(rows: pa.Array, lines: I64, separator: str, width: int) -> pa.Array:
    """The rows as Arrow's reader needs them: all of one width, and with no space before a quote."""
    mark = re.escape(separator)
    spaced = rf"(^|{mark}) *({_QUOTED_CELL})|({mark}) +"
    rows = pc.replace_substring_regex(pc.utf8_ltrim(rows, " "), spaced, r"\1\2\3")
    rows = pc.utf8_rtrim(rows, f"{separator} \t")
    unquoted = pc.replace_substring_regex(rows, rf"(^|{mark}){_QUOTED_CELL}", r"\1")
    missing = width - 1 - np.asarray(pc.count_substring(unquoted, separator))
    if (missing < 0).any():
        raise ValueError(
            f"line {lines[(missing < 0).argmax()]} has more cells than the header; "
            f"is {separator!r} in a value?"
        )
    return pc.binary_join_element_wise(rows, pc.binary_repeat(separator, missing), "\n", "")


def _are_data(columns: list[pa.ChunkedArray], header: Header) -> Bool:
    """For each row, whether it is data and not an empty row, a repeated header or a row of
    totals."""
    key = columns[header.key]
    first = reduce(lambda left, right: pc.if_else(pc.equal(left, ""), right, left), columns)
    total = matches(key, TOTAL_LABEL) | ~matches(key, r"\d")
    # Beside a key, "max" is a label only if it stands in a first column of numbers.
    if matches(columns[0], r"^\d[\d.,/-]*$").any():
        total |= matches(columns[0], TOTAL_LABEL)
    total &= matches(first, TOTAL_LABEL)
    repeated = np.asarray(pc.equal(key, header.titles[header.key].strip()))
    kept: Bool = matches(first, ".") & ~repeated & ~total
    return kept
