from itertools import pairwise

import pytest

from daqmill.launch.scaling.governor import Governor, Policy

POLICY = Policy(least=1, most=8, up_after=10, down_after=60)


class Pool:
    """Workers that share a load, which is counted in busy workers."""

    def __init__(self, replicas=1, policy=POLICY, slice_seconds=0.25, room=99):
        self.replicas, self._room, self._slice = replicas, room, slice_seconds
        self._governor, self._now, self._worked = Governor(policy), 0, {}

    def run(self, load, seconds):
        """The number of replicas after each second."""
        sizes = []
        for _ in range(seconds):
            self._now += 1
            alive = min(self.replicas, self._room)
            self._worked = {i: self._worked.get(i, 0) + min(load / alive, 1) for i in range(alive)}
            workers = {
                f"mapper.{i}": {
                    "busy_seconds_total": worked // self._slice * self._slice,
                    "slices_waiting": int(load >= alive),
                }
                for i, worked in self._worked.items()
            }
            self.replicas = self._governor.wanted(self.replicas, workers, self._now)
            sizes.append(self.replicas)
        return sizes


@pytest.mark.parametrize("slice_seconds", [0.01, 0.25, 0.7, 3, 500])
def test_a_full_pool_doubles_up_to_its_bound(slice_seconds):
    sizes = Pool(slice_seconds=slice_seconds).run(load=20, seconds=60)
    assert list(dict.fromkeys(sizes)) == [1, 2, 4, 8]
    assert sizes[:10] == [1] * 10


@pytest.mark.parametrize("start", [1, 8])
@pytest.mark.parametrize("load", [0.3, 0.62, 0.84, 0.9, 1.2, 1.75, 2.4, 3.5, 5])
def test_a_steady_load_settles_on_enough_workers(load, start):
    pool = Pool(start)
    pool.run(load, 300)
    assert set(pool.run(load, 600)) == {pool.replicas}
    assert load / 0.9 <= pool.replicas <= load / 0.55 + 1


def test_it_shrinks_only_once_the_load_has_long_been_gone():
    pool = Pool(8, Policy(2, 8, 10, 60))
    pool.run(20, 100)
    assert set(pool.run(0, 60)) == {8}
    assert pool.run(0, 80)[-1] == 2


def test_a_short_burst_changes_nothing():
    pool = Pool()
    assert {*pool.run(0.2, 30), *pool.run(9, 5), *pool.run(0.2, 100)} == {1}


def test_spills_do_not_make_it_flap():
    pool = Pool()
    sizes = [size for _ in range(20) for size in pool.run(3, 15) + pool.run(0, 30)]
    assert sum(after < before for before, after in pairwise(sizes)) == 0
    assert sizes[-1] == 4


def test_it_asks_for_no_more_while_workers_find_no_node():
    assert Pool(room=2).run(20, 300)[-1] == 4


def test_a_fixed_pool_keeps_whatever_size_it_was_given():
    pool = Pool(3, Policy(1, 1, 10, 60))
    assert {*pool.run(20, 100), *pool.run(0, 100)} == {3}
