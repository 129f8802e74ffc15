"""The sizes of slices."""

from daqmill.config.load import load
from daqmill.rows import END
from daqmill.services.controller.cutter import SliceCutter
from tools.harness.stack import experiment

KIB = 1024
EVENTS = 100_000


def cutter_with_a_backlog(has_user_code):
    """A cutter that knows of many events of 1 KiB each."""
    tables = experiment("number")
    tables["build"]["slice_size"] = "32 MiB"
    cutter = SliceCutter(load(tables), 0, has_user_code)
    cutter.skip_to(0, last=False)
    cutter.add(next(iter(tables["sources"])), [(key, KIB) for key in range(EVENTS)])
    return cutter


def size_of_next(cutter, now):
    cut = cutter.cut(EVENTS, END, now)
    return cut and (cut.end - cut.start) * KIB


def test_without_user_code_the_slices_are_large_from_the_start():
    cutter = cutter_with_a_backlog(has_user_code=False)
    assert [size_of_next(cutter, 0) for _ in range(3)] == [16_385 * KIB] * 3


def test_quick_user_code_gets_only_one_small_slice():
    cutter = cutter_with_a_backlog(has_user_code=True)
    assert [size_of_next(cutter, 0) for _ in range(2)] == [256 * KIB, None]
    cutter.took(256 * KIB, 0.001)
    assert [size_of_next(cutter, 0.001) for _ in range(2)] == [16_384 * KIB] * 2


def test_slow_user_code_is_spread_over_workers_before_it_has_been_timed():
    cutter = cutter_with_a_backlog(has_user_code=True)
    assert [size_of_next(cutter, now) for now in (0, 0.1, 0.2)] == [256 * KIB] * 3
    cutter.took(256 * KIB, 4)
    assert size_of_next(cutter, 4) == 16 * KIB


def test_a_source_that_has_all_the_data_gets_slices_of_which_its_buffer_holds_three():
    tables = experiment("number")
    tables["build"]["slice_size"] = "256 MiB"
    for source in tables["sources"].values():
        source["buffer"] = "120 MiB"
    busy, other, *_ = tables["sources"]
    sizes = []
    for names in [busy], [busy, other]:
        cutter = SliceCutter(load(tables), 0, has_user_code=False)
        cutter.skip_to(0, last=False)
        for name in names:
            cutter.add(name, [(key, KIB) for key in range(EVENTS)])
        sizes.append([cutter.cut(EVENTS, END, 0).size // KIB**2 for _ in range(2)])
    assert sizes == [[20, 20], [40, 40]]
