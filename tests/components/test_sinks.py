import json
from collections import Counter, defaultdict

import numpy as np
import pytest

from daqmill.components import histograms
from daqmill.components.processors import states
from daqmill.errors import RunError
from daqmill.runs.histograms import committed_histograms
from daqmill.runs.info import run_info
from tests.components.chain import GAP, chain, hits

TIMES = np.cumsum(np.random.default_rng(0).integers(1, 30, 400))
CUTS = range(0, TIMES[-1], 700)
HISTOGRAMS = {
    "before": {"x": "hits.energy", "bins": 8, "range": [10, 90], "select": "all"},
    "after": {
        "x": "hits.energy",
        "y": "hits.channel",
        "bins": [400, 7],
        "range": [[0, 200], [0, 7]],
    },
}


def tap(run, folder, batches, name):
    """Each slice is first written by a tap that dies before the commit. Yields committed states."""
    info, committed = run_info(run.config, 1, folder, 0.0), {}
    for batch in [*batches, None]:
        for commits in False, True:
            sink = run.plan.sinks(info, committed)[name]
            sink.write(sink.prepare(batch)) if batch else sink.finish()
            state = json.loads(json.dumps(sink.sync()))
            if commits:
                committed = {name: state}
                sink.settle()
            sink.close()
        yield state


@pytest.mark.parametrize("log_bytes", [100, 10**6])
def test_histograms_are_exact_after_restarts_and_readable_meanwhile(
    tmp_path, monkeypatch, log_bytes
):
    monkeypatch.setattr(histograms.sink, "_LEAST_LOG_BYTES", log_bytes)
    triggers = {"two": {"use": "multiplicity"}}
    run = chain(tmp_path, unfolders=GAP, triggers=triggers, histograms=HISTOGRAMS)
    result = run(hits(TIMES), hits([]), cuts=CUTS, sent=True)
    seen = [
        committed_histograms(run.config.histograms, tmp_path, state)
        for state in tap(run, tmp_path, result.batches, "histograms")
    ]
    totals = [found["before"].sum(flow=True) for found in seen]
    assert totals == sorted(totals) and 0 < totals[2] < len(TIMES)
    edges = [-np.inf, *range(10, 91, 10), np.inf]
    assert (seen[-1]["before"].values(flow=True) == np.histogram(TIMES % 100 + 1, edges)[0]).all()
    kept = np.concatenate(result.times())
    expected = np.histogram2d(kept % 100 + 1, kept % 7, [400, 7], [[0, 200], [0, 7]])[0]
    assert (seen[-1]["after"].values() == expected).all() and len(kept) < len(TIMES)
    assert [path.name for path in tmp_path.glob("*histograms*")] == ["histograms.root"]


def test_a_histogram_pairs_a_number_an_event_with_each_hit_and_skips_none(tmp_path):
    run = chain(
        tmp_path,
        "def second(hits): return ak.firsts(hits.energy[:, 1:])",
        unfolders=GAP,
        factories={"second": {"use": "second"}},
        histograms={"h": {"x": "second", "y": "left.energy", "bins": 4, "range": [0, 4]}},
    )
    batches = run(hits([0, 1, 50], energy=[1, 2, 3]), hits([])).batches
    *_, state = tap(run, tmp_path, batches, "histograms")
    counts = committed_histograms(run.config.histograms, tmp_path, state)["h"].values(flow=True)
    assert (np.argwhere(counts) - 1).tolist() == [[2, 1], [2, 2]]


PROCESSORS = """
class Recorder:
    def __init__(self, *, file: str): self.file = file
    def begin(self, run): self.state = [f"run {run.number}"]
    def end(self, run): (run.folder / self.file).write_text(repr(self.state))
class Batch(Recorder):
    def parallel(self, hits): return hits.time[:, 0]
    def ordered(self, first, keys): self.state += ak.zip([keys.entry, first]).to_list()
@daqmill.processor(per_event=True)
class Single(Recorder):
    def parallel(self, hits): return hits[0].time
    def ordered(self, first, keys): self.state.append((int(keys.entry), int(first)))
"""


@pytest.mark.parametrize("style", ["Batch", "Single"])
def test_a_processor_sees_each_event_once_in_order_across_restarts(tmp_path, style):
    run = chain(
        tmp_path,
        PROCESSORS,
        unfolders=GAP,
        triggers={"two": {"use": "multiplicity"}},
        processors={"p": {"use": style, "file": "seen.txt"}},
    )
    result = run(hits(TIMES), hits([]), cuts=CUTS, sent=True)
    list(tap(run, tmp_path, result.batches, "processors/p"))
    expected = zip(result.column("entry"), result.column("key"), strict=True)
    assert (tmp_path / "seen.txt").read_text() == repr(["run 1", *expected])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "processors.p .*`ordered`"),
        ("self.never.wait(5)", r"processors.p .*`ordered`.* 0.1 s[\s\S]*user.py"),
        ("self.state = self.never", "processors.p: .*`state`.*Event"),
    ],
)
def test_a_failure_or_a_hang_in_the_ordered_part_fails_the_run(tmp_path, body, message):
    code = f"""
    import threading
    class P:
        never = threading.Event()
        def parallel(self, hits): return hits
        def ordered(self, hits, keys): {body}
    """
    timeout = "10 ms" if "wait" in body else "10 s"
    run = chain(tmp_path, code, unfolders=GAP, processors={"p": {"use": "P", "timeout": timeout}})
    with pytest.raises(RunError, match=message):
        list(tap(run, tmp_path, run(hits([0]), hits([])).batches, "processors/p"))


def test_a_state_comes_back_with_its_types_or_is_refused():
    state = {
        4: Counter({(1, 2): 3}),
        "dict": [np.arange(6, dtype="u2").reshape(2, 3), np.float32(0.1), {2**70}, float("inf")],
    }
    assert repr(states.restored(states.saved(state))) == repr(state)
    for other in defaultdict(int), np.array([None]):
        with pytest.raises(ValueError):
            states.saved([other])
