import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.components.execution.guard import Guard
from daqmill.data import arrays
from daqmill.errors import RunError


def failing_on(bad):
    def call(start, stop):
        if bad & set(range(start, stop)):
            raise ValueError("bad row")
        return list(range(start, stop))

    return call


@given(st.integers(0, 500), st.sets(st.integers(0, 500), max_size=20))
def test_each_row_either_gives_its_result_or_its_traceback(rows, bad):
    outcome = Guard().run("it", rows, failing_on(bad), 10)
    assert [row for part in outcome.results for row in part] == sorted(set(range(rows)) - bad)
    assert set(outcome.failures) == bad & set(range(rows))
    assert all("ValueError: bad row" in each.detail for each in outcome.failures.values())
    assert not any("daqmill/guard.py" in each.detail for each in outcome.failures.values())


def test_many_failures_in_a_row_fail_the_run():
    with pytest.raises(RunError, match=r"^it .* 100 events"):
        Guard().run("it", 10**6, failing_on(set(range(50, 200))), 10)


def test_a_failure_names_the_error_that_was_raised_and_not_the_one_that_caused_it():
    def call(first, stop):
        raise ValueError("no gain\nfor channel 3") from KeyError(3)

    assert Guard().run("it", 1, call, 1).failures[0].error == "ValueError: no gain"


def _doubled(values):
    return 2 * values


def test_a_kernel_that_meets_new_types_compiles_without_a_timeout(monkeypatch):
    monkeypatch.setattr(arrays, "cached_njit", numba.njit)
    kernel, timeouts = arrays.for_any_type(_doubled), []

    def call(first, stop):
        return kernel(np.arange(stop, dtype=np.uint64 if stop else np.uint32)), timeouts[-1]

    guard = Guard(lambda _call, seconds: timeouts.append(seconds))
    compile_ = numba.core.registry.CPUDispatcher.compile
    while_compiling = []
    monkeypatch.setattr(
        numba.core.registry.CPUDispatcher,
        "compile",
        lambda *arguments: while_compiling.append(timeouts[-1]) or compile_(*arguments),
    )
    [(values, afterwards)] = guard.run("it", 3, call, 10).results
    assert set(while_compiling) == {None}
    assert (values.tolist(), afterwards) == ([0, 2, 4], 10)
