"""The types of columns that were read as text. An ambiguous cell is refused, with its line."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daqmill.data.kernel import I64
from daqmill.spreadsheet.cells import ERROR_CELL, Cells, matches

NO_VALUE = rf"(?i)^(-*|ol|n/?a|nan|null|none|{ERROR_CELL})$"
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*( ?[°%][A-Za-z]*| [^\W\d]\S*)")
# One of these may stand between groups of three digits.
_DIGIT_GROUP_SEPARATOR = "[ '\N{RIGHT SINGLE QUOTATION MARK}]"
_OTHER_MARK = {".": ",", ",": "."}


def _number_pattern(mark: str) -> str:
    """The pattern of a number with this decimal mark."""
    digits = rf"\d+({_DIGIT_GROUP_SEPARATOR}\d{{3}})*"
    whole = rf"({digits}|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}]\d{{3}})+)"
    return rf"(?i)^[-+]?(({whole}([{mark}]({digits})?)?|[{mark}]{digits})(e[-+]?\d{{1,3}})?|inf)$"


class ColumnTypes:
    """The types of one file's columns. What its first rows prove holds for rows added later."""

    def __init__(
        self, decimal: str | None, advice: str = 'set decimal = "," or decimal = "."'
    ) -> None:
        """`advice` says what to do about a number whose decimal mark is ambiguous."""
        self._mark, self._advice = decimal, advice
        self._is_number: dict[str, bool] = {}
        self._units: dict[str, str] = {}  # by column, what follows each of its numbers

    @property
    def mark(self) -> str:
        """The decimal mark of the numbers so far."""
        return self._mark or "."

    def convert(self, table: pa.Table, lines: I64, text_column: str) -> pa.Table:
        """Make each column of numbers float64, with NaN for no value. Others, and `text_column`,
        stay text."""
        names = sorted(table.column_names, key=lambda name: name == text_column)
        cells = {name: Cells(self.without_unit(name, table[name]), lines) for name in names}
        self._mark = self._mark or _decimal_mark(cells.values(), self._advice)
        return pa.table(
            {n: table[n] if n == text_column else self._typed(n, cells[n]) for n in names}
        )

    def numbers(self, text: pa.ChunkedArray) -> pa.ChunkedArray:
        """The cells in the spelling that Arrow can cast, with null for a cell that is not a
        number. Until a number has proved the decimal mark, one such as "1,234" is none."""
        mark = self.mark
        if self._mark is None:
            text = pc.if_else(pc.match_substring_regex(text, "^[^.]*,[^.]*$"), None, text)
        text = pc.if_else(pc.match_substring_regex(text, _number_pattern(mark)), text, None)
        text = pc.replace_substring_regex(
            text, f"{_DIGIT_GROUP_SEPARATOR}|[{_OTHER_MARK[mark]}]", ""
        )
        return pc.replace_substring(text, mark, ".")

    def without_unit(self, name: str, text: pa.ChunkedArray) -> pa.ChunkedArray:
        """Remove the unit from a column in which every value has the same one, like "22.5 °C"."""
        if name not in self._units and len(values := text.filter(~matches(text, NO_VALUE))):
            first = _WITH_UNIT.fullmatch(values[0].as_py())
            is_shared = first and matches(values, rf"^[-+]?\d[\d.,]*\Q{first[1]}\E$").all()
            self._units[name] = first[1] if first and is_shared else ""
        return pc.replace_substring(text, unit, "") if (unit := self._units.get(name)) else text

    def _typed(self, name: str, cells: Cells) -> pa.ChunkedArray:
        numbers = self.numbers(cells.text)
        is_text = np.asarray(numbers.is_null()) & ~matches(cells.text, NO_VALUE)
        if (has_numbers := numbers.null_count < len(numbers)) or is_text.any():
            self._is_number.setdefault(name, has_numbers)
        if not self._is_number.get(name, True):
            return cells.text
        if is_text.any():
            problem = "is not a number, unlike others in its column; correct or empty it"
            raise cells.fault(is_text.argmax(), problem)
        return numbers.cast(pa.float64()).fill_null(float("nan"))


def _decimal_mark(columns: Iterable[Cells], advice: str) -> str | None:
    """The decimal mark that some number proves, or None if no number does.

    The caller then takes a point, so an ambiguous number such as "1,234" is refused here.
    """
    ambiguity = None
    for cells in columns:
        point, comma = (matches(cells.text, _number_pattern(mark)) for mark in ".,")
        if (proof := point != comma).any():
            return "." if point[proof.argmax()] else ","
        if not ambiguity and (either := point & matches(cells.text, ",")).any():
            ambiguity = cells.fault(either.argmax(), f"is ambiguous; {advice}")
    if ambiguity:
        raise ambiguity
    return None
