import awkward as ak
import pytest

import daqmill
from tools.harness.stack import USER_CODE, Stack, write_config

OUTPUTS = {
    **{name: {"format": name} for name in ("parquet", "arrow", "root", "lmd", "hld", "prdf")},
    "gzipped": {"format": "lmd", "compression": "gzip"},
}


def tables(outputs, **source):
    return {
        "build": {"by": "number"},
        "sources": {"a": {"format": "simulator", "events": "endless", "rate": 2000} | source},
        "outputs": {name: OUTPUTS[name] | {"max_time": "200 ms"} for name in outputs},
        "histograms": {"ids": {"x": "fragments.id", "bins": 4, "range": [0, 4]}},
    }


class Followers:
    """One feed for each output. They take turns, so each is often several commits behind."""

    def __init__(self, path, names):
        self._feeds = {name: daqmill.follow(path, name, timeout=60) for name in names}
        self.batches = {name: [] for name in names}

    def take(self, rounds):
        for _ in range(rounds):
            for name, feed in self._feeds.items():
                self.batches[name].append(next(feed))

    def check_against(self, run):
        for name, feed in self._feeds.items():
            followed, stored = [*self.batches[name], *feed], run.arrays(name)
            for column in (lambda e: e.key, lambda e: ak.ravel(e.fragments.words)):
                assert ak.array_equal(ak.concatenate([*map(column, followed)]), column(stored))


def test_each_event_comes_once_through_closed_parts_a_kill_and_a_resume(tmp_path):
    config, followers = (
        write_config(tmp_path, tables(OUTPUTS)),
        Followers(tmp_path / "out", OUTPUTS),
    )
    with Stack(config) as stack:
        followers.take(5)
        live = daqmill.open(stack.folder)
        assert live.histograms["ids"].sum() >= live.summary["events"] > 0
    killed = daqmill.open(stack.folder)
    assert daqmill.open(stack.folder).histograms["ids"].sum() == killed.summary["events"]
    with Stack(config, "--resume") as stack:
        followers.take(5)
        assert stack.stop() in (0, 3)
    run = daqmill.open(stack.folder)
    assert len(run.parts("parquet")) > 1
    followers.check_against(run)
    # The log that `killed` knows is gone by now, so it takes the final histograms.
    assert killed.histograms["ids"].sum() == run.summary["events"]


def test_several_taps_are_merged_and_earlier_events_can_be_left_out(tmp_path):
    # At this rate, slices are large enough to be stored as row groups.
    config = tables(["parquet", "lmd"], rate=400_000) | {"replicas": {"tap": 2}}
    with Stack(write_config(tmp_path, config)) as stack:
        stack.wait_for_commits()
        before = stack.events()
        feed = daqmill.follow(stack.folder, "parquet", ["entry"], from_now=True, timeout=60)
        batches = [next(feed) for _ in range(8)]
        with pytest.raises(daqmill.ConfigError, match="lmd"):
            next(daqmill.follow(stack.folder, "lmd"))
        assert stack.stop() == 0
    entries = ak.concatenate([*batches, *feed]).entry.tolist()
    assert entries[0] >= before
    assert entries == list(range(entries[0], daqmill.open(stack.folder).summary["events"]))


def test_what_was_read_is_not_read_again(tmp_path):
    config = tables(["arrow", "lmd"])
    config["outputs"] = {name: OUTPUTS[name] for name in config["outputs"]}
    with Stack(write_config(tmp_path, config)) as stack:
        followers = Followers(stack.folder, ["arrow", "lmd"])
        followers.take(1)
        start = {path: path.stat().st_size for path in stack.folder.glob("*.part")}
        followers.take(4)
        stop = {path: path.stat().st_size for path in start}
        followers.take(4)
        for path in start:
            with path.open("r+b") as file:
                file.seek(start[path])
                file.write(bytes(stop[path] - start[path]))
        followers.take(2)
    for name, batches in followers.batches.items():
        keys = ak.concatenate([each.key[each.kind == "physics"] for each in batches]).tolist()
        assert keys == list(range(keys[0], keys[-1] + 1))
        with pytest.raises(daqmill.RunError):
            daqmill.open(stack.folder).table(name)


def test_a_feed_says_why_it_ends_early(tmp_path):
    with pytest.raises(TimeoutError, match="out"):
        next(daqmill.follow(tmp_path / "out", timeout=0))
    config = tables(["arrow"], events=1000, rate=None) | {"output": tmp_path}
    config["factories"] = {"f": {"use": f"{USER_CODE}:faulty", "inputs": ["keys"], "how": "raise"}}
    with pytest.raises(daqmill.RunError):
        daqmill.run(config)
    with pytest.raises(daqmill.RunError, match="no good"):
        list(daqmill.follow(tmp_path))
