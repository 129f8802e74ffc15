"""The search for a table's header below any titles, and for the separator that it uses."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from unicodedata import normalize

from daqmill.errors import suggest

# Instruments put dozens of lines of settings above a table, but not this much.
_MAX_TITLE_CHARACTERS = 1 << 20
_MAX_TITLE_LINES = 100
# This matches the start of a number or of a date.
_KEY_START = re.compile(
    r"(?i)[-+\[]?[.,]?\d|(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? \d|"
    r"([a-z]+,? )?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -]+\d\d?\b"
)


@dataclass(frozen=True)
class Header:
    """The line that names the columns of a table."""

    lines: int  # how many lines stand above the rows
    separator: str
    titles: list[str]  # as the file spells them
    key: int  # the place of the column that every row has a value in

    def split(self, line: str) -> list[str]:
        return next(csv.reader([line], delimiter=self.separator, skipinitialspace=True), [])

    def is_row(self, line: str) -> bool:
        """Whether a line has a number or a date where a row has its key."""
        return bool(_KEY_START.match(" ".join(self.split(line)[self.key :]).lstrip()))


def column_name(title: str) -> str:
    """The name of the column with this title. For example, "HV (V)" gives `hv`."""
    without_unit = re.sub(r"(?s)[(\[].*[)\]]", "", normalize("NFKC", title))
    return re.sub(r"\W+", "_", without_unit.lower()).strip("_")


def find_header(
    text: str,
    key: str,
    choose_key: Callable[[list[str]], str | None],
    advice: str = "name the column of keys with `column`",
) -> Header:
    """Find the last line above the rows that names a column of keys.

    It is the last such line because a title above it may read "Date, 18 March". `choose_key` picks
    the column of keys from the names in a line, and `key` is its name in messages.
    `advice` says what to do if no line has that name.
    """
    if not text or text.isspace():
        raise ValueError("is empty; it needs at least a header")
    lines = [f"{line}\n" for line in text[:_MAX_TITLE_CHARACTERS].split("\n")[:_MAX_TITLE_LINES]]
    found, seen = None, list[str]()
    for number, line in enumerate(lines):
        if found and found.is_row(line):
            break
        below = next((other for other in lines[number + 1 :] if other.strip()), line)
        rest = [re.sub(r"^[# ]+(?=\w)", "", line), *lines[number + 1 :]]
        for separator in "\t;,| ":
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True)
            titles = next(reader)
            names = [column_name(title) for title in titles]
            if separator == " " and (len(below.split()) != len(names) or set(line) & set("\t;,|")):
                continue
            if sum(map(bool, names)) > 1 and (chosen := choose_key(names)):
                found = Header(number + reader.line_num, separator, titles, names.index(chosen))
                if any(map(found.is_row, rest[1 : reader.line_num])):
                    raise ValueError(f"line {number + 1}: a quote is not closed")
                break
            seen = max(seen, [n for n in names if n.isidentifier() and len(names) > 1], key=len)
    if not found and (odd := [n for n, line in enumerate(lines, 1) if line.count('"') % 2]):
        raise ValueError(f"line {odd[0]}: a quote is not closed, and no header names {key!r}")
    if not found:
        raise ValueError(
            f"no header names a column {key!r} and one more; {advice}: {suggest(key, seen)}"
        )
    names = [column_name(title) for title in found.titles]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"line {found.lines}: two columns are named {twice[0]!r}; rename one")
    return found
