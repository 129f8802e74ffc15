"""Changing a parameter during a run, on real services, and repeating that in a replay."""

import json
import socket

import numpy as np
import pytest

import daqmill
from tools.harness.shifts import Up, crates, fetch
from tools.harness.stack import USER_CODE, wait_for

MARK = "factories.marked.mark"


def test_changes_hold_from_their_keys_through_a_kill_and_in_replays(tmp_path):
    tables = crates(timeout="1 h")
    tables["factories"]["marked"] = {"use": f"{USER_CODE}:marked"}
    tables["triggers"]["odd"]["prescale"] = 1
    tables["outputs"]["events"]["select"] = "all"
    tables["outputs"]["raw"] = {"format": "prdf", "select": "all", "collections": ["fragments"]}
    keys = []

    def go_past(key):
        keys.append(key)
        wait_for(lambda: up.events() > key + 20)

    with Up(tmp_path, tables) as up:
        with pytest.raises(daqmill.RunError, match="state"):
            up.control.change({MARK: 1})
        up.start()
        wait_for(up.events)
        for setting, cause in ("mark=x", "integer"), ("inputs=keys", "planned"), ("mrak=1", "mark"):
            with pytest.raises(daqmill.ConfigError, match=cause):
                up.control.change(f"factories.marked.{setting}")
        go_past(up.control.change({MARK: 1, "triggers.odd.prescale": 5}))
        go_past(int(up.command("change", f"{MARK}=2").stdout.split()[-2]))
        headers = {"Authorization": f"Bearer {up.token}", "Content_Type": "application/json"}
        body = json.dumps({"settings": [f"{MARK}=3"]})
        assert fetch(up.url, "/api/change", "POST", body)[0] == 401
        keys.append(json.loads(fetch(up.url, "/api/change", "POST", body, **headers)[1])["key"])
    with Up(tmp_path, tables) as up:  # Leaving the block above has killed every process.
        up.when(lambda status: status["state"] == "running")
        wait_for(lambda: up.events() > keys[-1] + 20)
        run = up.finish()
    assert [change["key"] for change in run.summary["changes"]] == keys
    events = run.arrays("events")
    assert events.marked.tolist() == np.searchsorted(keys, events.key, "right").tolist()
    assert set(events.marked.tolist()) == {0, 1, 2, 3}

    replay = {name: tables[name] for name in ("build", "triggers", "factories")}
    replay |= {"output": tmp_path / "replays", "outputs": {"events": tables["outputs"]["events"]}}
    stored = {"format": "run", "url": str(run.folder), "output": "events"}
    with pytest.raises(daqmill.ConfigError, match=f"changes.*{MARK}"):
        daqmill.run(replay | {"sources": {"old": stored}})
    for source in stored, {"format": "prdf", "url": str(run.folder / "raw-*.prdf")}:
        again = daqmill.run(replay | {"sources": {"old": source}, "changes": str(run.folder)})
        found = again.events[again.events.kind == "physics"]
        for column in "key", "marked", "triggers":
            assert found[column].tolist() == events[column].tolist()
        assert again.summary["changes"] == run.summary["changes"]


def test_changes_and_live_conditions_do_not_wait_for_the_first_data(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as front_end, socket.socket() as no_broker:
        no_broker.bind(("127.0.0.1", 0))
        source = {"format": "records", "url": f"tcp://127.0.0.1:{front_end.getsockname()[1]}"}
        hall = {"mqtt": {"t": "t"}, "broker": f"mqtt://127.0.0.1:{no_broker.getsockname()[1]}"}
        tables = {
            "build": {"by": "number"},
            "sources": {"a": source | {"fields": {"number": "<u8"}}},
            "conditions": {"hall": hall | {"timeout": "1 h"}},
            "factories": {"marked": {"use": f"{USER_CODE}:marked"}},
            "outputs": {"events": {"format": "arrow"}},
        }
        with Up(tmp_path, tables) as up:
            up.start()
            assert up.control.change({MARK: 1}) < 0
            status = up.when(lambda status: status["conditions"])
            assert [*status["conditions"]["hall"]["lacking"]] == ["t"]
            with front_end.accept()[0] as connection:
                connection.sendall(np.arange(100, dtype="<u8").tobytes())
                wait_for(up.events)
                run = up.finish()
    assert run.events.marked.tolist() == [1] * 100
    assert run.events.hall.t.tolist() == [None] * 100
