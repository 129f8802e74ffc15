import json

import awkward as ak
import pytest
import typer
from typer.testing import CliRunner

from daqmill.cli.dump import dump as command
from daqmill.data.batch import Aside
from daqmill.errors import ConfigError
from tests.formats.test_recognise import csv
from tests.outputs.tapping import Tap, events


def dump(*arguments, status=0):
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status
    return result


def records(*arguments):
    return [json.loads(line) for line in dump(*arguments, "--json").stdout.splitlines()]


@pytest.fixture
def tap(tmp_path):
    fragments = ak.Array([[{"id": 3, "words": [255, 1]}]] * 20)
    late = (Aside("late", "s0", "", ak.Array([{"key": 5}])),)
    tap = Tap(
        tmp_path / "run-000001", ["fragments"], events={"format": "parquet", "max_size": "1 B"}
    )
    tap.write(events(0, 20, collections={"fragments": fragments}))
    return tap.write(events(20, 20, collections={"fragments": fragments}), asides=late).commit()


def test_a_run_is_printed_readably(tap):
    assert dump(tap.finish(), "-n", 1, "--skip", 21).stdout.splitlines() == [
        f"{tap.folder}: complete, 40 events, 0 accepted, 0 incomplete, 0 set aside",
        "entry=21  index=21  key=210  kind=physics  tag=0",
        "  fragments (1)",
        "    id=0x00000003  words=(2)",
        "      000000ff 00000001",
    ]


def test_json_has_one_event_a_line(tap):
    assert [event["entry"] for event in records(tap.folder.parent)] == list(range(10))
    assert [event["entry"] for event in records(tap.folder, "--all")] == list(range(40))


def test_each_file_of_a_run_can_be_printed(tap, tmp_path):
    assert records(tap.folder / "events-0001.parquet.part")[0]["entry"] == 20
    folder = tap.finish()
    assert len(records(folder / "events-0001.parquet", "--all")) == 20
    assert records(folder / "set-aside.jsonl")[0]["data"] == {"key": 5}
    with pytest.raises(ConfigError, match=r"summary\.json: .*directory"):
        dump(folder / "summary.json")
    moved = (folder / "events-0001.parquet").rename(tmp_path / "copy.parquet")
    assert records(moved)[0]["entry"] == 20


def test_a_data_file_is_printed_with_its_damage(tmp_path):
    path = csv(tmp_path / "hits.csv", 1)
    path.write_text(path.read_text().replace("0x4000", "0", 1).replace("3000000", "3oooooo"))
    result = dump(path, "-n", 3, status=3)
    lines = result.stdout.splitlines()
    assert lines[1] == "key=1000000  board=0  channel=1  energy=5  energyshort=4  flags=0"
    assert lines[3].startswith("key=4000000")
    assert "hits.csv, byte " in result.stderr


def test_a_file_that_is_absent_or_unknown_is_named(tmp_path):
    with pytest.raises(ConfigError, match="notes: no such"):
        dump(tmp_path / "notes")
    (tmp_path / "notes").write_text("nothing of use\n" * 100)
    with pytest.raises(ConfigError, match=r"notes: .*format"):
        dump(tmp_path / "notes")
