import pytest

from daqmill.spreadsheet import cells
from daqmill.spreadsheet.columns import ColumnTypes
from daqmill.spreadsheet.header import find_header
from daqmill.spreadsheet.last_line import ends_half_written


def header_of(text):
    return find_header(text, "id", lambda names: "id" if "id" in names else None)


def read(text):
    """Each row's values, by its line."""
    header = header_of(text)
    table, lines = cells.read_cells(text.split("\n", header.lines)[-1], header, header.lines + 1)
    table = ColumnTypes(None).convert(table, lines, text_column="id").drop_columns("id")
    return dict(zip(lines.tolist(), ([*row.values()] for row in table.to_pylist()), strict=True))


def test_rows_keep_their_lines_in_every_batch(monkeypatch):
    monkeypatch.setattr(cells, "_BATCH_ROWS", 2)
    text = (
        'A "title\nid,"gain\n(V)",note\n0, 1.5, "a, ""b"""\n\n# say,"no\n1,2,"two\n\n# lines"\n'
        ',,\n2,3\n3,4,5" pipe,,\n'
    )
    assert read(text) == {
        4: [1.5, 'a, "b"'],
        7: [2, "two\n\n# lines"],
        11: [3, ""],
        12: [4, '5" pipe'],
    }


def test_spaces_separate_cells_but_not_within_quotes():
    assert read('id gain note\n0 2 c\n  1   1.5  "a  b" \n') == {2: [2, "c"], 3: [1.5, "a  b"]}


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('id,note\n0,a\n1,"b\n2,c\n3,d\n', 3),
        ('id,note\n0,a\n1,"b\n', 3),
        ('id,note\n0,"a\n1,b\n2,"c\n3,d\n', 2),
        ('id,note\n0,"a\n1,"b"\n', 2),
        ('id,note\n0,a\n1,"\n2,"\n', 3),
        ('note,id\n"a,0\nb",1\n', 2),
        ('id,gain,note\n0,"1,"a"\n', 2),
        ('id note\n0 "a\n1 b"\n', 2),
        ("id note\n0 a\n1" + " " * 99 + '"b\n', 3),
        ('id,"note\n0,a\n1,b\n', 1),
        ('"id,note\n0,a\n1,b\n', 1),
    ],
)
def test_an_unclosed_quote_is_refused_with_its_line(text, line):
    with pytest.raises(ValueError, match=f"line {line}: .*quote"):
        read(text)


@pytest.mark.parametrize("row", ["Total,,3", "SUM:,1,3", ",Grand Total,3", "Mittelwert,,1.5"])
def test_a_row_of_totals_is_left_out(row):
    assert read(f"n,id,gain\n1,0,1\n2,1,2\n{row}\n") == {2: [1, 1], 3: [2, 2]}


def test_a_value_that_reads_like_a_total_is_kept():
    assert read("mode,id\nmax,0\nmin,Mar 1\nTotal,\n") == {2: ["max"], 3: ["min"]}


@pytest.mark.parametrize("row", ["2,1500.25,ramping", "2,on,1500.25", '2,1.5,"a, b"'])
def test_a_line_cut_anywhere_is_half_written(row):
    above = f"id,a,b\n{row}\n{row}\n"
    for size in range(1, len(row) + 1):
        assert ends_half_written(above + row[:size], header_of(above)) == (size < len(row))


@pytest.mark.parametrize("last", ["3,21.6", "3,-22.25", "3,100", "# end", "Total,1", ""])
def test_a_whole_line_needs_no_line_end(last):
    text = f"id,a\n0,21.5\n1,21.75\n{last}"
    assert not ends_half_written(text, header_of(text))


@pytest.mark.parametrize(
    ("above", "last", "cut"),
    [
        (999, 100, True),
        (-99.5, -10, True),
        (1500, 14, True),
        (1000, 999, False),
        (1, 0, False),
        (5, 1, False),
        (80, 20, False),
    ],
)
def test_a_last_number_is_cut_if_a_further_digit_suits_the_one_above(above, last, cut):
    text = f"id,a\n0,{above}\n1,{last}"
    assert ends_half_written(text, header_of(text)) == cut
