"""The sizes of an SEB's reads from files."""

from contextlib import closing

from daqmill.config.load import validate
from daqmill.rows import START
from daqmill.services.seb.file_input import FileInput
from daqmill.services.seb.reads import DecisionsSinceRead
from tests.formats.lmd_bytes import packed, plain, simple


def test_small_files_do_not_leave_the_reads_too_large_for_the_files_after_them(tmp_path):
    for number, events in enumerate([10, 10, 10, 40_000]):
        (tmp_path / f"{number}.lmd").write_bytes(packed(plain(simple(events))))
    keys = {"format": "lmd", "url": "*.lmd", "buffer": "2 MB"}
    config = validate({"build": {"by": "number"}, "sources": {"a": keys}}, tmp_path)
    chunks = []
    with closing(FileInput(config, "a", tmp_path, None)) as files:
        while not (chunks and chunks[-1].last):
            chunks.append(files.read(DecisionsSinceRead(None, START)).chunk)
    assert sum(len(chunk.rows) for chunk in chunks) == 40_030
    sizes = [chunk.rows.nbytes for chunk in chunks if len(chunk.rows) > 10]
    an_eighth_of_the_buffer = 250_000
    assert len(sizes) > 5
    assert all(0.99 < size / an_eighth_of_the_buffer < 1.01 for size in sizes[1:-1])
