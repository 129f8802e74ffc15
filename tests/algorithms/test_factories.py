import itertools

import awkward as ak
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daqmill
from daqmill.errors import ConfigError
from tests.components.chain import CUTS, GAP, LENGTHS, chain, hits, output, times


def plain_clusters(event):
    groups = []
    for source, channel, energy in sorted(event):
        if not groups or groups[-1][-1][0] != source or channel - groups[-1][-1][1] > 1:
            groups.append([])
        groups[-1].append((source, channel, energy))
    clusters = []
    for group in groups:
        total, moment = sum(e for *_, e in group), sum(c * e for _, c, e in group)
        centroid = moment / total if total else group[-1][1] - (len(group) - 1) / 2
        clusters.append((group[0][0], total, centroid, len(group)))
    return clusters


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([0, 1, 2, 8, 8, 127, 128, 900, 1500]), min_size=1, max_size=12),
    st.sampled_from([3, 300, 100_000]),
    st.integers(0, 99),
)
def test_clusters_are_the_runs_of_adjacent_channels_of_each_source(sizes, channels, seed):
    random = np.random.default_rng(seed)
    limits = {"source": (0, 2), "channel": (-2, channels), "energy": (1, 4096)}
    columns = {name: random.integers(*limit, sum(sizes)) for name, limit in limits.items()}
    events = ak.unflatten(ak.zip(columns), sizes)
    found = daqmill.call("clusters", hits=events)
    expected = [plain_clusters(tuple(h.values()) for h in event) for event in events.to_list()]
    assert [[tuple(c.values()) for c in event] for event in found.to_list()] == expected


def test_a_cluster_without_energy_or_with_nan_spoils_no_other():
    event = {"channel": [[1, 2, 5, 8]], "energy": [[0.0, 0.0, np.nan, 2.5]]}
    found = daqmill.call("clusters", hits=ak.zip(event))[0]
    assert found.centroid[[0, 2]].to_list() == [1.5, 8]
    assert found.energy[2] == 2.5


def plain_pixel_sizes(event, window):
    clusters = []
    for hit in event:
        touched = [
            cluster
            for cluster in clusters
            if hit["time"] - min(other["time"] for other in cluster) <= window
            and any(
                other["chip"] == hit["chip"] and all(abs(other[a] - hit[a]) <= 1 for a in "xy")
                for other in cluster
            )
        ]
        clusters = [c for c in clusters if not any(c is t for t in touched)]
        clusters.append([*itertools.chain(*touched), hit])
    return sorted((min(h["time"] for h in c), len(c), sum(h["tot"] for h in c)) for c in clusters)


@settings(max_examples=30)
@given(st.integers(0, 999))
def test_pixel_clusters_are_anchored_at_their_first_hit(seed):
    random = np.random.default_rng(seed)
    limits = {"chip": 2, "x": 5, "y": 5, "tot": 9}
    columns = {name: random.integers(0, limit, 60) for name, limit in limits.items()}
    events = ak.unflatten(
        ak.zip(columns | {"time": random.integers(0, 3, 60).cumsum()}), [40, 0, 20]
    )
    found = daqmill.call("pixel_clusters", hits=events, window="9 ps")
    assert [sorted((c["time"], c["size"], c["tot"]) for c in e) for e in found.to_list()] == [
        plain_pixel_sizes(event, 9) for event in events.to_list()
    ]


def test_tantalum_gives_the_published_pixel_clusters(samples, tmp_path):
    words = np.fromfile(samples / "tpx3/Tantalum_IronPowder.tpx3", "<u8")
    words = words[words >> 60 == 0xB].view(np.int64)
    ticks = 16 * ((words & 0xFFFF) << 14 | words >> 30 & 0x3FFF) - (words >> 16 & 15)
    order = np.argsort(ticks, kind="stable")
    address, tot = words[order] >> 44 & 0xFFFF, words[order] >> 20 & 0x3FF
    x, y = 2 * (address >> 9) + (address >> 2 & 1), 4 * (address >> 3 & 63) + (address & 3)
    result = chain(
        tmp_path,
        timeslice=10**10,
        sources=["camera"],
        unfolders={"events": {"use": "gap", "gap": "200 ns"}},
        factories={"clusters": {"use": "pixel_clusters", "window": "200 ns"}},
    )(hits(ticks[order] * 3125 // 2, x=x, y=y, tot=tot), cuts=[10**12])
    tables = [batch.tables["event"] for batch in result.batches]
    sizes = np.concatenate([ak.flatten(table.collections["clusters"]["size"]) for table in tables])
    assert (len(sizes), np.sum(sizes == 1), np.sum(sizes)) == (108_990, 8_377, 505_721)


@pytest.mark.parametrize(
    ("unfolder", "level"),
    [
        ({"use": "gap", "gap": "100 ns"}, "event"),
        ({"use": "chunks", "size": 9}, "event"),
        ({"use": "gap", "gap": "1 us"}, "timeslice"),
    ],
)
def test_events_that_would_cut_pixel_clusters_are_refused(tmp_path, unfolder, level):
    clusters = {"use": "pixel_clusters", "window": "200 ns", "level": level}
    with pytest.raises(ConfigError, match=r"factories\.clusters\.window: "):
        chain(tmp_path, unfolders={"events": unfolder}, factories={"clusters": clusters})


def test_a_pixel_cluster_lies_at_the_weighted_mean_of_its_hits():
    event = ak.zip({"time": [[0, 1]], "x": [[0, 1]], "y": [[7, 7]], "tot": [[1, 3]]})
    found = daqmill.call("pixel_clusters", hits=event, window="1 ns")[0, 0]
    assert (found.x, found.y) == (0.75, 7)


def test_linear_calibrates_by_channel_and_refuses_a_channel_that_it_does_not_know():
    events = ak.zip({"channel": [[4], [5, 4]], "energy": [[10], [10, 0]]})
    found = daqmill.call("linear", hits=events, gain={"5": 3, "4": 2}, offset=-1)
    assert found.energy.to_list() == [[19], [29, -1]]
    with pytest.raises(ValueError, match=r"`gain` .*channel 5"):
        daqmill.call("linear", hits=events, gain={"4": 2})


def test_multiplicity_counts_hits_or_distinct_values():
    events = ak.zip({"source": [[], [0], [0, 0], [1, 0, 1]]})
    assert daqmill.call("multiplicity", hits=events).to_list() == [0, 0, 1, 1]
    assert daqmill.call("multiplicity", hits=events, at_most=2).to_list() == [0, 0, 1, 0]
    assert daqmill.call("multiplicity", hits=events, distinct="source").to_list() == [0, 0, 0, 1]


def test_sum_counts_and_adds_and_gives_zeros_without_children():
    found = daqmill.call("sum", hits=[[[{"e": 1}, {"e": 2}], []], []], weight=[[0.5, None], []])
    assert found.to_list() == [
        {"events": 2, "hits": 2, "hits_e": 3, "weight": 0.5},
        {"events": 0, "hits": 0, "hits_e": 0, "weight": 0},
    ]


@settings(max_examples=25)
@given(times(), times(), LENGTHS, CUTS)
def test_built_ins_give_the_same_however_the_run_is_cut(tmp_path, left, right, length, cuts):
    def run(length, cuts):
        return chain(
            tmp_path,
            timeslice=length,
            unfolders=GAP,
            factories={
                "calibrated": {"use": "linear", "gain": 0.3},
                "strips": {"use": "clusters", "inputs": ["calibrated"]},
                "pixels": {"use": "pixel_clusters", "window": "8 ps", "weight": "energy"},
            },
            triggers={"both": {"use": "multiplicity", "distinct": "source", "prescale": 2}},
            folders={"totals": {"use": "sum", "inputs": ["strips"], "select": "all"}},
            outputs=output("event") | output("timeslice"),
        )(*(hits(t, x=t % 3, y=t % 4) for t in (left, right)), cuts=cuts, sent=True)

    whole, cut = run(10_000, []), run(length, cuts)
    for name in "calibrated", "strips", "pixels", "accepted", "entry":
        assert cut.column(name) == whole.column(name)
    strips = (
        np.bincount(
            cut.column("timeslice"),
            [len(event) for event in cut.column("strips")],
            cut.counts.level("timeslice").built,
        )
        if len(left) + len(right)
        else []
    )
    assert [totals["strips"] for totals in cut.column("totals", "timeslice")] == list(strips)
