import pytest

from daqmill.errors import ConfigError
from daqmill.launch.scaling.autoscaler import Autoscaler
from daqmill.launch.scaling.governor import Policy


class Deployment:
    """tests/cluster has the same against Kubernetes."""

    names = {"mapper": "daq-mapper"}

    def __init__(self, least, most, uid="first"):
        self.uid = uid
        self.replicas, self.policy = 1, Policy(least, most, 10, 60)

    def read(self, pool):
        return self.replicas, self.policy, self.uid

    def resize(self, pool, replicas):
        self.replicas = replicas


def test_scaling_by_hand_lasts_until_the_chart_gives_another_number(tmp_path):
    mappers = Deployment(2, 2)
    scaler = Autoscaler(mappers, tmp_path, dict)
    scaler.adjust("mapper", 1)
    assert mappers.replicas == 2
    scaler.scale("mapper", 5)
    restarted = Autoscaler(mappers, tmp_path, dict)
    restarted.adjust("mapper", 1)
    assert mappers.replicas == 5
    mappers.policy = Policy(3, 3, 10, 60)
    restarted.adjust("mapper", 2)
    assert mappers.replicas == 3


def test_a_new_release_on_an_old_volume_gets_its_workers(tmp_path):
    for mappers in Deployment(3, 3), Deployment(3, 3, uid="second"):
        Autoscaler(mappers, tmp_path, dict).adjust("mapper", 1)
        assert mappers.replicas == 3


def test_a_pool_that_scales_by_itself_refuses_a_size_beyond_its_bounds(tmp_path):
    mappers = Deployment(1, 4)
    scaler = Autoscaler(mappers, tmp_path, dict)
    scaler.scale("mapper", 3)
    with pytest.raises(ConfigError, match=r"1 to 4.*workers\.mapper\.autoscale"):
        scaler.scale("mapper", 5)
    assert mappers.replicas == 3
