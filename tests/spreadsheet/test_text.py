import pytest

from daqmill.spreadsheet.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"])
def test_even_the_shortest_files_are_decoded_rightly(tmp_path, encoding):
    for header in "Time;T (°C)", "time,I (µA)", "Zeit;Höhe;Größe", "time,état", "time,Ø", "time,€":
        for rows in "", "\r\n0;21,5 °C\r\n", "\r\n0;1\r\n1;2\r\n":
            (tmp_path / "a.csv").write_bytes((header + rows).encode(encoding))
            assert read_text(tmp_path / "a.csv", 1) == header + rows.replace("\r", "")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(("time,note\n" + "0,a\n" * 80_000 + "1,Tür").encode(encoding))
    assert read_text(tmp_path / "a.csv", 1).endswith("Tür")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(b"PK\3\4\0\0" * 9, "not plain text", id="binary"),
        pytest.param(b"0,1\n" * 300_000, "limit of 1 MiB", id="large"),
    ],
)
def test_other_files_are_refused(tmp_path, data, cause):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read_text(tmp_path / "a.csv", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("padding", ["\x1a", "\x1a\r\n", "\0", "\0" * 501])
def test_padding_is_left_out_at_the_end_and_refused_elsewhere(tmp_path, encoding, padding):
    path, text = tmp_path / "a.csv", "time,T (°C)\n0,21\n"
    path.write_bytes((text + padding).encode(encoding))
    assert read_text(path, 1) == text
    path.write_bytes((text + padding + "1,22\n").encode(encoding))
    with pytest.raises(ValueError, match="line 3 has NUL or Ctrl-Z"):
        read_text(path, 1)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_may_begin_with_other_letters_than_latin(tmp_path, encoding):
    text = "\u0394\u03b5,gain\n" + "".join(f"{row},0.5\n" for row in range(20))
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.csv", 1) == text
