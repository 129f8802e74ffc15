from types import SimpleNamespace

from daqmill.services.seb.stop import BacklogAtStop


def test_one_stalled_read_does_not_show_that_nothing_is_on_its_way():
    stop, dry = BacklogAtStop(), SimpleNamespace(replayed=False, backlog=0, unsorted=0)
    stop.note(dry, None, seconds=5.0, size=1000)
    assert not stop.emptied
    for _ in range(10):
        stop.note(dry, None, seconds=0.025, size=1000)
    assert stop.emptied
