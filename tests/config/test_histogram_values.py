import pytest

from daqmill.config.load import load
from daqmill.errors import ConfigError


def test_a_histogram_takes_its_values_from_the_channel_tables(tmp_path):
    (tmp_path / "a.csv").write_text("channel,detector,enabled\n4,Ge2,yes\n1,Ge1,no\n2,,no\n")
    (tmp_path / "b.csv").write_text("channel,detector\n7,Ge2\n9,Ge3\n")
    source = {"format": "records", "tick": "1 ns", "fields": {"time": "u8", "channel": "u1"}}
    sources = {n: source | {"url": n, "channels": str(tmp_path / f"{n}.csv")} for n in "ab"}

    def configured(each, **keys):
        histogram = {"x": "hits.channel", "range": [0, 1], "each": each} | keys
        return load({"build": {"by": "time"}, "sources": sources, "histograms": {"h": histogram}})

    assert configured("added.detector").histograms["h"].words == ["Ge1", "Ge2", "Ge3"]
    assert configured("hits.channel").histograms["h"].listed_values == [1, 2, 4, 7, 9]
    assert configured("b.channel").histograms["h"].listed_values == [7, 9]
    assert configured("b.channel", values=2).histograms["h"].listed_values == [0, 1]
    with pytest.raises(ConfigError, match=r"histograms.h.values: .*a.csv: .*'detector'"):
        configured("hits.detecter")
    # A run must not be resumed with other histograms than it began with.
    before = configured("hits.detector").identity
    (tmp_path / "b.csv").write_text("channel,detector\n7,Ge2\n9,Ge0\n")
    assert configured("hits.detector").identity != before
