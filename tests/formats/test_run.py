import shutil

import awkward as ak
import pytest

import daqmill
from daqmill.config.load import load
from daqmill.errors import ConfigError
from daqmill.launch.check.preflight import check

ANALYSIS = """
import awkward as ak
import daqmill

@daqmill.trigger
def pair(left, right):
    return (ak.num(left) > 0) & (ak.num(right) > 0)

@daqmill.factory
def seen(keys, missing):
    return ak.zip({"run": keys.run, "right": missing.right})
"""
LASTING = ["key", "kind", "missing", "flags"]


def simulated(**keys):
    left = {"format": "simulator", "events": 3000} | keys
    return {"left": left, "right": left | {"id": 1, "missing": 0.2}}


def replay(config, run, **changes):
    return config | {"sources": {"old": {"format": "run", "url": str(run.folder)}}} | changes


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "analysis.py"
    path.write_text(ANALYSIS)
    return path


@pytest.fixture(scope="module")
def by_time(analysis):
    config = {
        "output": str(analysis.parent / "time"),
        "build": {"by": "time", "timeslice": "100 us", "slice_size": "30 kB"},
        "sources": simulated(offset="-7 ms", period="1 us"),
        "unfolders": {"events": {"use": "gap", "gap": "100 ns"}},
        "triggers": {"pair": {"use": f"{analysis}:pair", "prescale": 3}},
        "outputs": {
            "events": {"format": "parquet", "select": "accepted", "max_size": "20 kB"},
            "raw": {"format": "arrow", "select": "all", "level": "timeslice"},
        },
    }
    return config, daqmill.run(config)


@pytest.fixture(scope="module")
def by_number(analysis):
    config = {
        "output": str(analysis.parent / "number"),
        "build": {"by": "number"},
        "sources": simulated(offset=1000, scaler_every=100, size="8 B", max_size="20 B"),
        "factories": {"seen": {"use": f"{analysis}:seen"}},
        "outputs": {"events": {"format": "root"}, "raw": {"format": "lmd"}},
    }
    return config, daqmill.run(config)


@pytest.mark.parametrize("by", ["time", "number"])
def test_neither_offset_nor_prescale_is_applied_twice(by_time, by):
    config, first = by_time
    outputs = {"events": config["outputs"]["events"]}
    again = daqmill.run(replay(config, first, outputs=outputs, build={"by": by}))
    assert again.summary["status"] == "complete"
    assert again.summary["events"] == again.summary["accepted"] == first.summary["accepted"] > 500
    columns = [*LASTING, "triggers", "hits"]
    assert again.arrays(columns=columns).to_list() == first.arrays(columns=columns).to_list()


def test_timeslices_are_split_again_into_the_same_events(by_time):
    config, first = by_time
    again = replay(config, first)
    again["sources"]["old"] |= {"output": "raw", "buffer": "100 kB"}
    again = daqmill.run(again)
    assert again.summary["events"] == first.summary["events"]
    assert again.events.to_list() == first.events.to_list()


def test_components_see_the_run_number_and_sources_of_the_recording(by_number):
    config, first = by_number
    again = daqmill.run(replay(config, first))
    assert again.folder.name != first.folder.name == "run-000001"
    assert again.events.to_list() == first.events.to_list()
    assert set(ak.drop_none(again.events.seen.run).to_list()) == {1}
    assert again.summary["incomplete"] == first.summary["incomplete"] > 0
    assert list(again.summary["sources"]) == ["old"]
    raw = [(run.folder / "raw-0000.lmd").read_bytes() for run in (first, again)]
    assert raw[0] == raw[1]


def test_raw_outputs_are_read_back_through_their_source(by_number):
    _, run = by_number
    assert run.arrays("raw").key.to_list() == run.events.key.to_list()
    assert run.arrays("raw").fragments.words.to_list() == run.events.fragments.words.to_list()


def test_a_reader_goes_on_from_any_position(by_time):
    config, first = by_time
    source = load(replay(config, first)).sources["old"]
    reader, chunks = source.open(), []
    while not (chunks and chunks[-1].last):
        chunks.append(reader.read(9000))
    assert [key for chunk in chunks for key in chunk.rows.key] == first.events.key.to_list()
    assert len(chunks) > len(first.parts("events")) > 1
    for before, chunk in zip(chunks, chunks[1:], strict=False):  # noqa: RUF007
        assert source.open(before.position).read(9000).rows.key.tolist() == chunk.rows.key.tolist()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sources.old.offset=5", "'offset'"),
        ("sources.old.output=raw", 'format = "lmd"'),
        ("sources.old.output=evnts", "'events'"),
        ("sources.old.url={folder}/..", "run-000001"),
        ("sources.old.url={folder}/summary.json", "summary.json"),
        ("build.by=time", "by number"),
    ],
)
def test_what_cannot_be_replayed_is_refused(by_number, setting, message):
    config, first = by_number
    with pytest.raises(ConfigError, match=message):
        check(load(replay(config, first), [setting.format(folder=first.folder)]))


def test_a_replay_does_not_mix_old_results_with_new_parameters(by_time):
    def linear(of):
        return {"use": "linear", "inputs": [of]}

    config = by_time[0] | {"outputs": {"events": {"format": "arrow", "select": "all"}}}
    factories = {"adc": linear("hits"), "kev": linear("adc"), "mev": linear("kev")}
    first = daqmill.run(config | {"factories": factories})
    again = replay(config, daqmill.run(replay(config, first)), factories=factories)
    check(load(again))
    with pytest.raises(ConfigError, match=r"unfolders.events.gap: "):
        check(load(again, ["unfolders.events.gap=20 ns"]))
    again["factories"] = {name: factories[name] for name in ("adc", "kev")}
    with pytest.raises(ConfigError, match=r"factories.adc: .*'mev'"):
        check(load(again))
    check(load(again, ['outputs.events.collections=["kev"]']))


def test_it_must_be_the_only_source(by_number):
    config = replay(*by_number)
    config["sources"] |= simulated()
    with pytest.raises(ConfigError, match=r"sources\.old"):
        check(load(config))


def test_files_of_different_runs_are_not_mixed(by_time, tmp_path):
    config, first = by_time
    shutil.copy(first.folder / "events-0000.parquet", tmp_path)
    shutil.copy(first.folder / "raw-0000.arrow", tmp_path)
    with pytest.raises(ConfigError, match="different runs"):
        check(load(replay(config, first), [f"sources.old.url={tmp_path}/*"]))
