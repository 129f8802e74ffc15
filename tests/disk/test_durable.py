import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.disk import durable
from daqmill.disk.durable import GrowingFile


@given(st.lists(st.integers(0, 9)), st.integers(1, 50), st.integers(1, 5), st.integers(1, 50))
def test_pieces_are_appended_whole_however_the_writes_are_cut(
    tmp_path_factory, words, step_bytes, most_buffers, most_written
):
    pieces = [np.arange(count, dtype=np.uint32) + 100 * at for at, count in enumerate(words)]
    path = tmp_path_factory.getbasetemp() / "growing"

    def short_write(descriptor, buffers, at):
        assert len(buffers) <= most_buffers
        return os.pwrite(descriptor, b"".join(buffers)[:most_written], at)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(durable, "_STEP_BYTES", step_bytes)
        patch.setattr(durable, "_IOV_MAX", most_buffers)
        patch.setattr(os, "pwritev", short_write)
        file = GrowingFile(path, 0)
        file.append(b"head")
        file.append(*pieces)
    file.sync()
    file.close()
    assert path.read_bytes() == b"".join([b"head", *pieces])


def test_an_append_that_fails_after_some_steps_leaves_nothing(tmp_path, monkeypatch, full_disk):
    monkeypatch.setattr(durable, "_STEP_BYTES", 100)
    file = GrowingFile(tmp_path / "file", 0)
    file.append(b"head")
    with pytest.raises(OSError), full_disk(1000):
        file.append(bytes(2000))
    file.append(b"tail")
    file.sync()
    file.close()
    assert (tmp_path / "file").read_bytes() == b"headtail"
