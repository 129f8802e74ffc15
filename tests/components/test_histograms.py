from daqmill.components import histograms
from tests.components.chain import GAP, chain, hits


def test_the_hits_of_two_sources_are_counted_in_all_pairs(tmp_path):
    matrix = {"x": "left.energy", "y": "right.energy", "bins": 3, "range": [0, 3]}
    run = chain(tmp_path, unfolders=GAP, histograms={"matrix": matrix})
    (batch,) = run(hits([0, 1, 50], energy=[0, 1, 2]), hits([2], energy=[2])).batches
    sink = histograms.HistogramSink(run.config.histograms, tmp_path, None)
    sink.write(sink.prepare(batch))
    assert sink.counts["matrix"][1:-1, 1:-1].tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0]]
