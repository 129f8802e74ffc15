import json
import threading

import pytest

from daqmill.errors import RunError
from daqmill.runs.journal import NAME, Journal, last_record


def write(folder, *records):
    journal = Journal(folder)
    for record in records:
        journal.append(record)
    journal.close()
    return (folder / NAME).read_bytes()


def test_a_new_journal_has_no_record(tmp_path):
    assert last_record(tmp_path) is None
    assert not list(tmp_path.iterdir())
    assert Journal(tmp_path).last is None


def test_each_line_is_a_json_object(tmp_path):
    records = [{"key": 1}, {"key": 2, "record": "é\n"}]
    assert [
        json.loads(line)["record"] for line in write(tmp_path, *records).splitlines()
    ] == records
    assert last_record(tmp_path) == Journal(tmp_path).last == records[-1]


def test_a_tail_that_is_torn_or_changed_anywhere_is_cut_off(tmp_path):
    first = write(tmp_path, {"key": 1})
    both = write(tmp_path, {"key": 22})
    version = both.rindex(b'"version":') + len(b'"version":')
    for at in range(len(first), len(both)):
        changed = both[:at] + (b"x" if at == version else bytes([both[at] ^ 1])) + both[at + 1 :]
        for content in both[:at], changed:
            (tmp_path / NAME).write_bytes(content)
            assert last_record(tmp_path) == {"key": 1}
            assert write(tmp_path) == first


def test_the_journal_stays_small(tmp_path):
    content = write(tmp_path, *({"key": key, "sinks": "x" * 20_000} for key in range(300)))
    assert len(content) < 1.1 * 2**20
    assert last_record(tmp_path)["key"] == 299


def test_a_second_owner_is_refused_but_waits_for_a_dying_one(tmp_path):
    first = Journal(tmp_path)
    first.append({"key": 1})
    with pytest.raises(RunError, match="another tap"):
        Journal(tmp_path, patience=0.05)
    assert last_record(tmp_path) == {"key": 1}
    threading.Timer(0.05, first.close).start()
    assert Journal(tmp_path).last == {"key": 1}


def test_a_newer_version_is_refused_and_left_alone(tmp_path):
    content = write(tmp_path, {"key": 1}).replace(b'"version":2', b'"version":3')
    (tmp_path / NAME).write_bytes(content)
    with pytest.raises(RunError, match="version 3 is newer"):
        Journal(tmp_path)
    assert (tmp_path / NAME).read_bytes() == content


def test_a_commit_that_finds_the_disk_full_does_not_spoil_the_next(tmp_path, full_disk):
    journal = Journal(tmp_path)
    journal.append({"key": 1})
    with pytest.raises(OSError), full_disk(300):
        journal.append({"key": 2, "sinks": "x" * 1000})
    assert journal.last == last_record(tmp_path) == {"key": 1}
    journal.append({"key": 3})
    assert last_record(tmp_path) == {"key": 3}
