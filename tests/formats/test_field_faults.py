"""Files with faults from the field, in the folder `faults` beside that of the real data files."""

import shutil

import awkward as ak
import pytest

import daqmill

SECOND = 10**12


@pytest.fixture
def taken(samples, tmp_path):
    def taken(name):
        if not (folder := samples.parent / "faults" / name).is_dir():
            pytest.skip(f"there is no {folder}")
        for path in folder.iterdir():
            shutil.copyfile(path, tmp_path / path.name)
        run = daqmill.run(tmp_path / "run.toml")
        assert run.summary["status"] == "complete"
        assert not any(source["damage"] for source in run.summary["sources"].values())
        return run.events

    return taken


def test_an_older_ucesb_file_header_is_no_damage(taken):
    assert taken("lmd-old-header").key.to_list() == list(range(1, 301))


def test_a_buffer_with_a_sticky_event_keeps_its_physics_events(taken):
    events = taken("lmd-sticky")
    assert (events.key.to_list(), set(events.kind.to_list())) == (list(range(1, 301)), {"physics"})


def test_the_late_carry_of_an_mdc_board_is_repaired(taken):
    events = taken("hld-late-carry")
    assert events.key.to_list() == list(range(0x2BFF00, 0x2C0100))
    assert ak.all(ak.num(events.fragments) == 2)


def test_bare_spidr_words_are_read(taken):
    times = ak.ravel(taken("tpx3-bare-spidr-words").hits.time).to_list()
    assert times == [(100 + i) * SECOND // 1000 for i in range(100)]


def test_stale_timepix3_words_are_passed_over(taken):
    times = ak.ravel(taken("tpx3-stale-start").hits.time).to_list()
    assert times == [seconds * SECOND + SECOND // 2 for seconds in (0, 20, 45, 70)]
