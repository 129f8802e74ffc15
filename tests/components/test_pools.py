import awkward as ak
import pytest

import daqmill
from tests.components.chain import HEADER

CONFIG = """
build = { by = "time", timeslice = "1 ms", slice_size = "20 kB" }
sources.left = { format = "simulator", events = 2000 }
unfolders.events = { use = "gap", gap = "100 ns" }
factories.made = { use = "user.py:made" }
outputs.events = { format = "arrow" }
"""


def experiment(folder, code):
    (folder / "user.py").write_text(f"{HEADER}\n{code}")
    (folder / "experiment.toml").write_text(CONFIG)
    return folder / "experiment.toml"


def test_random_numbers_are_the_same_for_any_replicas_of_a_pool(tmp_path, broker):
    config = experiment(tmp_path, "def made(hits, random): return random.normal(like=hits)")
    alone = daqmill.run(config).events.made
    settings = ["factories.made.pool=gpu", "replicas.gpu=2", "build.slice_size=5kB"]
    assert ak.array_equal(daqmill.run(config, settings=settings, broker=broker).events.made, alone)
    assert ak.std(alone) == pytest.approx(1, abs=0.05)
