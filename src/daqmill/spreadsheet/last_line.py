"""The test that tells a half-written last line from one that only lacks its line end."""

import re

from daqmill.spreadsheet.cells import TOTAL_LABEL
from daqmill.spreadsheet.header import Header

# This is about a hundred rows, which is enough to show how a file spells its last column.
_SAMPLE_CHARACTERS = 8192


def ends_half_written(text: str, header: Header) -> bool:
    """Whether the last line has no line end, and is shorter than the rows above suggest.

    Editors also save files without a last line end, so its absence alone proves nothing.
    """
    *above, last = text[-_SAMPLE_CHARACTERS:].split("\n")
    below_header = text.count("\n") - header.lines
    if below_header < 0 or not re.match(r"[^#\w]*\w", last) or re.match(TOTAL_LABEL, last):
        return False  # It is the header, an empty row, a comment or a total.
    lines = [*filter(header.is_row, above[max(len(above) - below_header, 1) :]), last]
    *rows, cells = map(header.split, lines)
    if last.count('"') % 2 or len(cells) < min(map(len, rows or [header.titles])):
        return True
    column = [row[len(cells) - 1].strip("+- ") for row in (*rows, cells) if len(row) >= len(cells)]
    *earlier, shape = (re.sub(r"\d", "0", cell) for cell in column)
    unusual = shape not in earlier and any(other.startswith(shape) for other in earlier)
    cut = (unusual and len(earlier) > 1) or (bool(earlier) and _lacks_a_digit(*column[-2:]))
    return cut and not last.endswith('"')


def _lacks_a_digit(above: str, cell: str) -> bool:
    """Whether one more digit would bring a whole number closer to the one above it."""
    if not (cell.isdecimal() and (whole_part := re.match(r"\d+", above))):
        return False
    return abs(10 * int(cell) - int(whole_part[0])) < abs(int(cell) - int(whole_part[0]))
