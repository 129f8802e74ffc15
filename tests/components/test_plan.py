import pytest

from daqmill.components.plan import compile_plan
from daqmill.errors import ConfigError
from tests.components.chain import GAP, chain, configure, hits, output

CODE = """
def a(hits, *, threshold: int = 20): return hits
def b(a): return a
def c(b): return b
def t(a): return ak.num(a) > 1
@daqmill.trigger
def marked(hits): ...
"""
A, B = {"a": {"use": "a"}}, {"b": {"use": "b"}}


def stages(folder, **tables):
    plan = compile_plan(configure(folder, CODE, **tables))
    return [(stage.role, stage.pool, stage.description) for stage in plan.stages]


def test_only_needed_stages_exist_and_neighbours_of_one_pool_are_merged(tmp_path):
    assert stages(tmp_path, by="number") == [("atp", "atp", "build events")]
    factories = A | B | {"c": {"use": "c", "pool": "gpu"}, "d": {"use": "a"}}
    assert stages(tmp_path, unfolders=GAP, factories=factories, replicas={"gpu": 2}) == [
        ("atp", "atp", "build timeslices"),
        ("unfolder", "unfolder", "events"),
        ("mapper", "mapper", "a, b, d"),
        ("mapper", "gpu", "c"),
    ]


def test_a_trigger_that_needs_a_pool_leaves_the_atp(tmp_path):
    tables = {"factories": {"a": {"use": "a", "pool": "gpu"}}, "triggers": {"t": {"use": "t"}}}
    assert [
        stage[1:]
        for stage in stages(tmp_path, by="number", sources={"s": {"collection": "hits"}}, **tables)
    ] == [
        ("atp", "build events"),
        ("gpu", "a"),
        ("mapper", "t"),
    ]


def test_an_explicit_stage_list_overrides(tmp_path):
    stops = [{"pool": "atp", "run": ["events", "a", "t"]}, {"pool": "far", "run": ["b"]}]
    run = chain(
        tmp_path, CODE, unfolders=GAP, factories=A | B, triggers={"t": {"use": "t"}}, stages=stops
    )
    assert [stage.pool for stage in run.plan.stages] == ["atp", "far"]
    assert run(hits([0, 50, 99]), hits([101]), cuts=[100]).times("b") == [[99, 101]]


def test_the_same_analysis_is_wired_for_timeslices_or_for_events(tmp_path):
    tables = {
        "unfolders": GAP,
        "factories": A | {"whole": {"use": "a", "level": "timeslice", "reach": "1 ns"}},
        "folders": {"totals": {"use": "sum"}},
        "sources": {"left": {"collection": "hits"}},
    }
    assert [role for role, *_ in stages(tmp_path, **tables)] == ["atp", "unfolder", "mapper"]
    assert [role for role, *_ in stages(tmp_path, by="number", **tables)] == ["atp", "mapper"]


def factory(**keys):
    return {"factories": {"a": {"use": "a"} | keys}}


def histogram(**keys):
    return {"histograms": {"h": {"x": "hits.energy", "range": [0, 1]} | keys}}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (factory(treshold=1), "factories.a: .*'treshold'.*'threshold'"),
        (factory(threshold="abc"), "factories.a.threshold: .*integer"),
        (factory(prescale=2), "factories.a: .*'prescale'.*inputs, level"),
        (factory(reach=1.5), "factories.a.reach: .*time"),
        (factory(inputs="hist"), "'event'.*'hist'"),
        (factory(outputs="timeslice"), "factories.a: 'timeslice'"),
        (factory(levl="event"), "'levl'.*'level'"),
        (
            factory(level="evnt"),
            "factories.a.level: .*'evnt'.*'event'",
        ),
        (factory(hits="left"), "factories.a.hits: .*`inputs`"),
        (factory(inputs=["hist"]), "factories.a.inputs.hits: .*'hist'.*'hits'"),
        (factory(inputs={"hit": "left"}), "inputs: .*'hit'.*'hits'"),
        (factory(inputs=["a"]), "cycle: factories.a needs factories.a"),
        (factory(inputs=["event.hits"], level="timeslice"), "'event'.*parent.*'timeslice'"),
        (factory(outputs=["hits"]), "factories.a: unfolders.events .*'hits'"),
        (factory(outputs=["key"]), "factories.a: 'key'"),
        (factory(reach=5), "factories.a.reach: 5 .*time"),
        (factory(pool="tap"), "pool: 'tap'"),
        (factory(use="clustres"), "'clusters'"),
        (factory(use="user.py:mark"), "user.py .*'mark'.*'marked'"),
        (factory(use="none.py:a"), "factories.a.use: .*none.py"),
        (factory(use="marked"), "use: .*trigger.*factory"),
        ({"factories": {"a": {"use": "c"}} | B}, "factories.a needs factories.b needs factories.a"),
        (
            {"factories": {"a": {"use": "a", "level": "timeslice"}} | B},
            '"timeslice.a".*level = "event" in factories.a.*level = "timeslice" in factories.b',
        ),
        (
            {"factories": A, "unfolders": {"events": GAP["events"] | {"inputs": {"hits": "a"}}}},
            'unfolders.events.inputs.hits: .*level = "timeslice" in factories.a$',
        ),
        (
            {"factories": {"left": {"use": "a"}, "b": {"use": "b", "inputs": ["left"]}}},
            "'left' is ambiguous",
        ),
        ({"factories": A, "triggers": {"a": {"use": "t"}}}, "triggers.a: factories.a"),
        ({"unfolders": {}}, "'event'.*unfolders"),
        ({"unfolders": {"events": {"use": "gap"}}}, "unfolders.events.gap: is missing"),
        ({"unfolders": {"e": {"use": "gap", "gap": 100}}}, "unfolders.e.gap: 100 .*time"),
        ({"unfolders": GAP | {"more": GAP["events"]}}, "unfolders.more.child: .*unfolders.events"),
        ({"folders": {"f": {"use": "sum", "parent": "run"}}}, "folders.f: .*processor"),
        ({"replicas": {"maper": 2}}, "replicas: .*'maper'.*'mapper'"),
        (
            {"triggers": {"m": {"use": "marked"}}, "outputs": {"o": {"format": "arrow"}}},
            "outputs.o.select: is missing",
        ),
        ({"outputs": output("event", "acepted")}, "'accepted'"),
        ({"outputs": {"o": {"format": "arrow", "collections": ["hit"]}}}, "'hits'"),
        ({"outputs": output("run")}, "outputs.run.level: 'run'"),
        (histogram(x="hit.energy"), "histograms.h.x: .*'hit'"),
        (histogram(select="scaler"), "select: .*'scaler'"),
        ({"outputs": output("event", ["scalar"])}, "'scaler'"),
        (histogram(range=[1, 1]), "`range`"),
        (histogram(y="hits.time", bins=10**5), "70,000,000 bins"),
        ({"stages": []}, "stages: unfolders.events"),
        (
            {"factories": A, "stages": [{"pool": "mapper", "run": ["a", "events"]}]},
            "stages.0.run: .*'events'.*'a'",
        ),
    ],
)
def test_a_wrong_configuration_is_refused_in_one_line(tmp_path, tables, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        stages(tmp_path, **{"unfolders": GAP} | tables)
    assert "\n" not in str(refusal.value)


def test_a_file_that_fails_to_import_is_named_with_the_line(tmp_path):
    with pytest.raises(ConfigError, match=r"user.py, line 8: NameError: name 'oops'"):
        chain(tmp_path, "def a(hits): ...\noops", unfolders=GAP, factories=A)


def test_paths_among_parameters_start_from_the_folder_of_the_configuration(tmp_path):
    code = """
    from pathlib import Path
    def a(hits, *, many: list[Path], one: Path = Path("c")): return [str([*many, one])] * len(hits)
    """
    run = chain(tmp_path, code, unfolders=GAP, **factory(many=["a", "b"]))
    assert run(hits([0]), hits([])).column("a") == [str([tmp_path / name for name in "abc"])]


def test_a_change_in_a_file_beside_the_one_that_is_used_counts_at_the_next_start(tmp_path):
    code = "import our_gains\ndef a(hits): return hits.energy * our_gains.GAIN"
    for gain in 2, 30:
        (tmp_path / "our_gains.py").write_text(f"GAIN = {gain}")
        run = chain(tmp_path, code, unfolders=GAP, factories=A)
        assert run(hits([0]), hits([])).column("a") == [[gain]]


def test_a_result_keeps_all_its_fields_if_one_is_named_like_the_factory(tmp_path):
    code = "def a(hits): return {'a': ak.num(hits), 'b': ak.num(hits)}"
    run = chain(tmp_path, code, unfolders=GAP, factories=A)
    assert run(hits([0]), hits([])).column("a") == [{"a": 1, "b": 1}]


def test_another_package_adds_a_component_through_an_entry_point(tmp_path, monkeypatch):
    from daqmill import plugins

    (tmp_path / "ours.py").write_text("def doubled(hits): return hits.energy * 2")
    (info := tmp_path / "ours-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: ours\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[daqmill.components]\ndoubled = ours:doubled\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "installed", plugins.installed.__wrapped__)
    factories = {"a": {"use": "doubled"}, "b": {"use": "ours:doubled"}}
    result = chain(tmp_path, unfolders=GAP, factories=factories)(hits([4]), hits([]))
    assert result.column("a") == result.column("b") == [[10]]
