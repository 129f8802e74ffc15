"""Which services share a process when there is no broker."""

import pytest

from daqmill.components.plan import compile_plan
from daqmill.config.load import load
from daqmill.launch import layout, roles
from daqmill.services.context import ServiceContext
from tools.harness.stack import USER_CODE, experiment, write_config

COMPILED = """
import daqmill

@daqmill.factory(compiled=True)
def count(hits) -> int:
    return len(hits)
"""
READERS = ["controller", "seb:a", "seb:b"]
CORES = 3


@pytest.fixture
def groups(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "usable_cores", lambda: CORES)
    (tmp_path / "compiled.py").write_text(COMPILED)

    def groups(live=False, **tables):
        sources = experiment("time", **({"events": "endless", "rate": 10} if live else {}))
        base = {key: sources[key] for key in ("build", "sources", "unfolders")}
        base["outputs"] = {"events": {"format": "arrow", "select": "all"}}
        config = load(write_config(tmp_path, base | tables))
        plan = compile_plan(config)
        found = layout.without_broker(config, plan)
        for names in found:
            replicas = roles.replica_names(names, "name")
            services = map(roles.create, names, [ServiceContext(config, plan)] * 99, replicas)
            assert [service.address for service in services] == roles.addresses(names, "name")
        return found

    return groups


def threads(*pools):
    return [pool for pool in pools for _ in range(CORES)]


@pytest.mark.parametrize("live", [False, True])
def test_built_ins_share_one_process_with_a_worker_for_each_core(groups, live):
    found = groups(live, factories={"clusters": {"use": "clusters"}})
    assert found == [[*READERS, *threads("atp", "unfolder", "mapper"), "tap"]]


def test_compiled_code_leaves_the_sebs_only_in_a_live_run(groups):
    factories = {"count": {"use": "compiled.py:count"}}
    rest = [*threads("atp", "unfolder", "mapper"), "tap"]
    assert groups(factories=factories) == [[*READERS, *rest]]
    assert groups(live=True, factories=factories) == [READERS, rest]


@pytest.mark.parametrize("live", [False, True])
def test_plain_python_gets_a_process_for_each_core(groups, live):
    found = groups(live, triggers={"several": {"use": f"{USER_CODE}:several"}})
    main = [*READERS, *threads("atp", "unfolder"), "tap", *["mapper"] * (not live)]
    assert found == [main, *[["mapper"]] * CORES]


def test_a_processor_takes_the_tap_away_from_live_sebs(groups):
    readers, main, *_ = groups(live=True, processors={"all": {"use": f"{USER_CODE}:Entries"}})
    assert (readers, main[-1]) == (READERS, "tap")


def test_replicas_and_named_pools_keep_their_sizes(groups):
    factories = {
        "first": {"use": f"{USER_CODE}:slow", "seconds": 0},
        "second": {"use": f"{USER_CODE}:slow", "seconds": 0, "pool": "gpu"},
    }
    main, first, second = groups(factories=factories, replicas={"atp": 1, "mapper": 2})
    assert main == [*READERS, "atp", *threads("unfolder"), "tap"]
    assert (sorted(first), second) == (["mapper", "mapper:gpu"], ["mapper"])
