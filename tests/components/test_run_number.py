import json
import struct

import awkward as ak
import pytest
import uproot

import daqmill
from daqmill.components.model.run_number import RunNumbers, stated
from daqmill.config.load import validate
from daqmill.errors import ConfigError, RunError
from daqmill.launch.check import preflight
from daqmill.sources.decoder import Window
from tests.components.chain import GAP, chain, hits
from tests.formats import lmd_bytes
from tests.formats.hld import test_source_and_output as hld
from tests.formats.prdf_bytes import buffer, event, frame, packet

CODE = """
import json

def gains(run): return 10 * run
def seen(keys, gains): return keys.run * 1000 + gains
def run_of(keys): return keys.run
def key_of(keys): return keys.key

class Numbers:
    def begin(self, run): self.state = [run.number]
    def parallel(self, keys): return keys.key
    def ordered(self, _, keys): self.state = sorted({*self.state, *keys.run.to_list()})
    def end(self, run): (run.folder / "numbers").write_text(json.dumps(self.state))
"""


def prdf(run, numbers=(1, 2, 3), **keys):
    return buffer(*(event(n, frame(packet(1), packet(2)), run=run) for n in numbers), **keys)


def tables(folder, sources, use="seen", **more):
    (folder / "user.py").write_text(CODE)
    return {
        "output": folder / "out",
        "build": {"by": "number"},
        "sources": sources,
        "resources": {"gains": {"use": f"{folder}/user.py:gains"}},
        "factories": {"value": {"use": f"{folder}/user.py:{use}"}},
        "outputs": {"events": {"format": "arrow"}},
    } | more


def files(folder, format, **contents):
    for name, content in contents.items():
        (folder / f"{name}.{format}").write_bytes(content)
    return {"crate": {"format": format, "url": f"{folder}/*.{format}"}}


def numbers(folder, sources):
    return sorted(stated(validate({"build": {"by": "number"}, "sources": sources}, folder)))


def test_components_get_the_number_of_the_data_and_so_do_those_of_a_replay(tmp_path):
    processors = {"numbers": {"use": f"{tmp_path}/user.py:Numbers"}}
    sources = files(tmp_path, "prdf", a=prdf(42))
    for folder in 1, 2:
        run = daqmill.run(tables(tmp_path, sources, processors=processors))
        assert (run.summary["run"], run.events.value.to_list()) == (folder, [42_420] * 3)
        assert json.loads((run.folder / "numbers").read_text()) == [42]
        sources = {"replay": {"format": "run", "url": str(run.folder)}}


def test_the_users_number_goes_before_those_of_the_data(tmp_path):
    sources = files(tmp_path, "prdf", a=prdf(42), b=prdf(43, [4]))
    run = daqmill.run(tables(tmp_path, sources, run_number=7))
    assert run.events.value.to_list() == [7070] * 4
    assert numbers(tmp_path, {"replay": {"format": "run", "url": str(run.folder)}}) == [7]


def test_several_numbers_are_refused_only_if_one_is_asked_for(tmp_path):
    sources = files(tmp_path, "prdf", a=prdf(42), b=prdf(43, [4]))
    with pytest.raises(ConfigError, match=r"42 in crate, a.prdf; 43 in crate, b.prdf.*run_number"):
        preflight.check(validate(tables(tmp_path, sources), tmp_path))
    with pytest.raises(RunError, match=r"`keys.run`.*`run_number`"):
        daqmill.run(tables(tmp_path, sources, "run_of"))
    run = daqmill.run(tables(tmp_path, sources, "key_of"))
    assert (run.summary["status"], run.events.value.to_list()) == ("complete", [1, 2, 3, 4])
    assert numbers(tmp_path, {"replay": {"format": "run", "url": str(run.folder)}}) == [42, 43]


@pytest.mark.parametrize("style", ["", "per_event=True", "compiled=True"])
def test_code_that_reads_an_unclear_number_is_told_from_code_that_is_wrong(tmp_path, style):
    code = f"""
    @daqmill.factory({style})
    def reads(keys) -> int: return keys["run"]
    def wrong(keys): return keys.rnu
    """

    def run(use):
        started = chain(tmp_path, code, unfolders=GAP, factories={"f": {"use": use}})
        return started(hits([0]), hits([]), run=None)

    with pytest.raises(RunError, match=r"^factories.f: .*`run_number`"):
        run("reads")
    assert "rnu" in run("wrong").asides[0].detail


@pytest.mark.parametrize("keys", ["child.keys", "parent.keys"])
def test_a_join_that_reads_an_unclear_number_is_told_so(tmp_path, keys):
    code = f"""
    @daqmill.unfolder(inputs=("{"keys" if keys == "child.keys" else "slow.keys"}",))
    def reads(parent, child, index):
        return daqmill.Next.CHILD if {keys}.run else daqmill.Next.PARENT
    def seen(hv): return hv
    """
    (tmp_path / "hv.csv").write_text("time,hv\n0,1\n")
    started = chain(
        tmp_path,
        code,
        unfolders=GAP | {"join": {"use": "reads", "parent": "slow"}},
        conditions={"slow": {"url": "hv.csv"}},
        factories={"seen": {"use": "seen", "inputs": ["slow.hv"]}},
    )
    assert started(hits([0]), hits([])).column("seen") == [1]
    with pytest.raises(RunError, match=r"^unfolders.join: .*`run_number`"):
        started(hits([0]), hits([]), run=None)


def test_a_stream_has_the_number_that_its_events_state_for_as_long_as_they_agree(tmp_path):
    source = {"format": "prdf", "url": "tcp://127.0.0.1:1"}
    config = validate({"build": {"by": "number"}, "sources": {"crate": source}}, tmp_path)
    seen, found = RunNumbers(config, 1), []
    for data in b"", prdf(42), b"", prdf(43):
        window = Window(ak.to_numpy(list(data)).astype("u1"), 0, True)
        found.append(seen.of({"crate": [config.sources["crate"].decode(window, None).rows]}))
    assert found == [None, 42, 42, None]


def test_a_long_compressed_prdf_buffer_states_its_run(tmp_path):
    content = prdf(42, range(50_000), compression="bzip2", order=">")
    assert numbers(tmp_path, files(tmp_path, "prdf", a=content, empty=b"")) == [42]


@pytest.mark.parametrize("order", "<>")
def test_hld_events_state_their_run(tmp_path, order):
    content = hld.event(hld.subevent(1), hld.subevent(1, id=2), order=order)
    assert numbers(tmp_path, files(tmp_path, "hld", a=content)) == [5]


@pytest.mark.parametrize(("text", "found"), [(b"42", [42]), (b"Run 0042 ", [42]), (b"Li8", [])])
def test_a_classic_lmd_header_may_state_its_run(tmp_path, text, found):
    content = bytearray(lmd_bytes.packed(lmd_bytes.classic(lmd_bytes.simple(3))))
    struct.pack_into("<H66s", content, 224, len(text), text)
    assert numbers(tmp_path, files(tmp_path, "lmd", a=content)) == found


def test_podio_events_state_their_runs(tmp_path):
    with uproot.create(tmp_path / "a.podio") as file:
        file["events"] = {"EventHeader": ak.Array([[{"runNumber": n}] for n in (8, -1, 9)])}
        info = [[{"name": "EventHeader", "collectionID": 1}]]
        file["podio_metadata"] = {"events___CollectionTypeInfo": ak.Array(info)}
    assert numbers(tmp_path, files(tmp_path, "podio")) == [8, 9]


@pytest.mark.parametrize(
    ("format", "url", "found"),
    [
        ("prdf", "prdf/*", [42]),
        ("hld", "mbs/*.hld", [197035951]),
        ("lmd", "mbs/*.lmd", []),
        ("podio", "edm4hep/edm4hep_example.root", [43]),
        ("podio", "edm4hep/edm4hep_example_rntuple.root", [43]),
        ("podio", "edm4hep/edm4hep.root", [43]),
    ],
)
def test_real_files_state_their_runs(samples, format, url, found):
    assert numbers(samples, {"crate": {"format": format, "url": url}}) == found
