"""How often pages are told to ask, and how many pictures that makes. The clock is made up."""

import heapq
import json
from types import SimpleNamespace

import numpy as np
import pytest

from daqmill.config.components import Histogram
from daqmill.runs.plots import answers
from daqmill.runs.plots.contents import RunContents, StoredRuns
from daqmill.runs.plots.queries import HistogramQuery, PlotQueries


@pytest.mark.parametrize(("viewers", "wait"), [(1, 0.45), (5, 1), (20, 1)])
def test_one_viewer_is_served_often_and_many_share_one_picture(
    monkeypatch, tmp_path, viewers, wait
):
    now, made = 0.0, []
    clock = SimpleNamespace(monotonic=lambda: now, time=lambda: now, thread_time=lambda: 0)
    monkeypatch.setattr(answers, "time", clock)
    served, sections = (
        answers.PlotAnswers(StoredRuns(tmp_path)),
        {"e": Histogram(x="e", range=[0, 1])},
    )
    asked = PlotQueries(queries=[HistogramQuery(name="e", axes=((None, 8),))])

    def counts(_):
        made.append(now)
        return np.zeros(sections["e"].axes[0][1] + 2, int)

    due = [viewer / viewers for viewer in range(viewers)]
    while (now := heapq.heappop(due)) < 30:
        run = RunContents(tmp_path, {"run": 1}, None, sections, counts, now, is_open=True)
        reply = json.loads(served.answer(asked, 1, run))
        assert reply["answers"][0]["age"] <= reply["wait"]
        heapq.heappush(due, now + reply["wait"] + 0.001)
    assert reply["wait"] == pytest.approx(wait, rel=0.1)
    assert np.diff(made)[-10:].mean() == pytest.approx(wait, rel=0.15)
