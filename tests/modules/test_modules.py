import shutil
import socket
import threading
import time
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import daqmill
from daqmill import ConfigError, RunError
from daqmill.config.load import validate
from daqmill.launch.check import preflight
from daqmill.modules.buffers import BufferPool, read_only
from daqmill.modules.readers import open_source
from daqmill.sources import files
from daqmill.sources.source import finish
from tests.modules.user_modules import seen
from tests.sources.reading import free_port, keys, rows_of, until

FIELDS = {"number": "u4", "value": "u4"}
DOUBLES = [{"key": n, "value": 2 * n} for n in range(100)]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    seen.clear()
    yield
    assert not [t.name for t in threading.enumerate() if t.name.startswith("module")]


def use(code, **keys):
    return {"use": f"tests.modules.user_modules:{code}", **keys}


def tables(source=None, **modules):
    source = source or {"format": "records", "url": f"module://{list(modules)[-1]}"}
    sources = {"only": {"fields": FIELDS} | source}
    return {"build": {"by": "number"}, "sources": sources, "modules": modules}


def alone(code, **keys):
    return tables({"format": "module", **use(code, **keys)})


def opened(tables, position=None):
    config = validate(tables, Path.cwd())
    preflight.check(config)
    return closing(open_source(config, "only", position))


def read(tables):
    with opened(tables) as reader:
        return until(reader, lambda chunks: chunks[-1].last)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("bus", ["memory", "rabbitmq"])
def test_a_generator_of_ten_lines_is_a_complete_source(tmp_path, request, bus):
    shutil.copytree(Path(__file__).parents[2] / "examples/generator", tmp_path / "example")
    lines = (tmp_path / "example/pulser.py").read_text().splitlines()
    assert sum(map(bool, lines)) <= 10
    broker = request.getfixturevalue("broker") if bus == "rabbitmq" else None
    config, settings = tmp_path / "example/experiment.toml", ["sources.pulser.energy=700"]
    run = daqmill.run(config, settings=settings, broker=broker)
    assert run.summary["status"] == "complete"
    assert np.array_equal(run.events.key, np.arange(100_000) * 10**6)
    assert np.mean(run.events.hits.energy) == pytest.approx(700, abs=0.2)


def test_a_generator_may_refill_the_array_that_it_yielded():
    assert rows_of(read(alone("count"))) == DOUBLES
    chain = {"a": use("count"), "b": use("Pass", inputs={"items": "a"})}
    assert rows_of(read(tables(**chain))) == DOUBLES
    assert rows_of(read(tables({"format": "module", "url": "module://b"}, **chain))) == DOUBLES


def test_pooled_buffers_pass_by_reference_in_gather_lists_and_are_used_again():
    chunks = read(tables(a=use("pooled", queue=2), b=use("relay", inputs={"items": "a"}, queue=2)))
    assert rows_of(chunks) == DOUBLES
    assert seen["received"] == seen["sent"]
    assert len(set(seen["sent"])) < 30


def test_a_buffer_is_not_used_again_while_any_part_of_it_is_held():
    pool = BufferPool()
    buffer = pool.take(64)
    address, part = buffer.ctypes.data, read_only(memoryview(buffer[8:].view("u4")[1:]))
    assert np.shares_memory(buffer, part)
    del buffer
    other = pool.take(64)
    assert other.ctypes.data != address
    del part
    assert pool.take(60).ctypes.data == address


def test_a_module_stands_between_a_file_and_a_decoder(tmp_path):
    (tmp_path / "z").write_bytes(zlib.compress(np.outer(range(100), [1, 2]).astype("u4").tobytes()))
    file = {"use": "read", "url": str(tmp_path / "z")}
    assert rows_of(read(tables(a=file, b=use("inflate", inputs={"packed": "a"})))) == DOUBLES


def test_read_sends_the_bytes_that_its_transport_received_without_a_copy(tmp_path, monkeypatch):
    np.outer(range(100_000), [1, 2]).astype("u4").tofile(tmp_path / "rows")
    windows, decode = [], files.decode_window

    def watched(decoder, window, state):
        windows.append(window.data)
        return decode(decoder, window, state)

    monkeypatch.setattr(files, "decode_window", watched)
    file = {"use": "read", "url": str(tmp_path / "rows")}
    assert keys(read(tables(a=file, b=use("hoard", inputs={"items": "a"})))) == [*range(100_000)]
    assert [item.ctypes.data for item in seen["held"]] == [data.ctypes.data for data in windows]
    assert not any(item.flags.writeable for item in seen["held"])


def test_what_read_sent_from_a_socket_never_changes_while_a_module_holds_it():
    records = np.arange(3_000_000, dtype="u4").repeat(2)  # several times the transport's ring
    with socket.create_server(("127.0.0.1", 0)) as server:
        link = {"use": "read", "url": f"tcp://127.0.0.1:{server.getsockname()[1]}"}
        with opened(tables(a=link, b=use("hoard", inputs={"items": "a"}))) as reader:
            with server.accept()[0] as connection:
                connection.sendall(records)
            chunks = until(reader, lambda chunks: chunks[-1].last)
    assert np.array_equal(np.concatenate([chunk.rows.key for chunk in chunks]), records[::2])


def test_read_reports_a_gap_between_two_connections():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        with opened(tables(a={"use": "read", "url": url, "reconnect": True})) as reader:
            chunks = []
            for number in 1, 2:
                with server.accept()[0] as connection:
                    connection.sendall(np.array([number, 0], "u4"))
                    chunks += until(reader, keys)
    assert keys(chunks) == [1, 2]
    [gap] = [gap for chunk in chunks for gap in chunk.gaps]
    assert url in gap


def test_a_module_gets_datagrams_one_to_a_piece():
    port = free_port(socket.SOCK_DGRAM)
    udp = {"use": "read", "url": f"udp://127.0.0.1:{port}"}
    config = tables(a=udp, b=use("unwrap", inputs={"datagrams": "a"}))
    with opened(config) as reader, socket.socket(type=socket.SOCK_DGRAM) as sender:

        def enough(chunks):
            for _ in range(3):
                sender.sendto(b"hi" + np.array([7, 14], "u4").tobytes(), ("127.0.0.1", port))
            return len(keys(chunks)) >= 6

        assert rows_of(until(reader, enough))[:6] == [DOUBLES[7]] * 6


def test_full_queues_hold_up_the_first_module_and_lose_nothing():
    config = tables(
        a=use("count", name="a", queue=3), b=use("Pass", inputs={"items": "a"}, queue=2)
    )
    with opened(config) as reader:
        wait_for(lambda: len(seen["a"]) >= 6)
        time.sleep(0.12)  # nothing must happen, even when modules are polled
        assert len(seen["a"]) == 3 + 2 + 1
        assert rows_of(until(reader, lambda chunks: chunks[-1].last)) == DOUBLES


@pytest.mark.parametrize(("timed", "most"), [(True, 5), (False, 4)])
def test_timers_and_output_ready_drive_a_module_until_its_queue_is_full(timed, most):
    with opened(tables(a=use("Clock", timed=timed, queue=4))) as reader:
        wait_for(lambda: len(seen["ticks"]) >= most)
        time.sleep(0.12)
        assert len(seen["ticks"]) == most
        assert rows_of(until(reader, lambda chunks: chunks[-1].last)) == DOUBLES


def test_a_timer_that_was_set_once_fires_once():
    assert keys(read(tables(a=use("Delayed")))) == [1, 2]


def test_a_module_without_timers_is_polled_through_on_ready():
    assert keys(read(tables(a=use("Polled")))) == [3]


def test_a_busy_module_does_not_starve_another_on_its_thread():
    config = tables(
        a=use("Clock", timed=False, stop=10**9),
        b=use("Delayed", thread="a"),
        c=use("FirstOnly", inputs={"wanted": "b", "other": "a"}, thread="a"),
    )
    assert keys(read(config)) == [1, 2]


def test_the_configuration_assigns_modules_to_threads():
    config = tables(
        a=use("count"),
        b=use("Pass", name="b", inputs={"items": "a"}, queue=1),
        c=use("Pass", name="c", inputs={"items": "b"}, queue=1, thread="b"),
        d=use("Pass", name="d", inputs={"items": "c"}),
    )
    assert rows_of(read(config)) == DOUBLES
    assert set(seen["b"]) == set(seen["c"]) != set(seen["d"])


def test_streams_split_and_merge_by_named_ports():
    config = tables(
        a=use("count"),
        tee=use("Tee", inputs={"items": "a"}),
        monitor=use("record", inputs={"items": "tee.copy"}),
        b=use("count", stop=50),
        merge=use("Merge", inputs={"left": "tee.main", "right": "b"}, queue=1),
    )
    assert sorted(keys(read(config))) == sorted([*range(100), *range(50), 1000])
    assert seen["copies"] == list(range(100))
    assert sorted(seen["ended"]) == ["left", "right"]


def test_closing_unwinds_modules_wherever_they_wait():
    config = tables(
        a=use("count", name="a", stop=10**9),
        b=use("idle"),
        merge=use("Merge", inputs={"left": "a", "right": "b"}),
    )
    with opened(config) as reader:
        until(reader, keys)
    assert seen["a"][-1] == "closed"


@pytest.mark.parametrize("format", ["records", "module"])
def test_at_a_stop_what_modules_hold_is_delivered(format):
    chain = {"a": use("then_idle"), "b": use("hoard", inputs={"items": "a"})}
    with opened(tables({"format": format, "url": "module://b"}, **chain)) as reader:
        wait_for(lambda: len(seen["held"]) == 100)
        assert (
            rows_of(until(reader, lambda chunks: not (len(chunks[-1].rows) or finish(reader))))
            == DOUBLES
        )


def test_at_a_stop_the_item_that_a_module_has_in_hand_is_delivered():
    with opened(tables(a=use("send_at_the_end"))) as reader:
        wait_for(lambda: seen["waiting"])
        finish(reader)
        assert keys(until(reader, lambda chunks: chunks[-1].last)) == [5]


def test_losses_that_a_module_reports_reach_the_seb():
    chunks = read(alone("lossy"))
    assert sum(chunk.lost for chunk in chunks) == 3
    assert [gap for chunk in chunks for gap in chunk.gaps] == ["module only: the cable was out"]


def test_after_a_restart_there_is_a_gap_and_rows_are_not_repeated():
    position = read(alone("count"))[-1].position
    with opened(alone("give", rows={"number": [200], "value": [0]}), position) as reader:
        assert "restart" in until(reader, keys)[0].gaps[0]
    with opened(alone("count"), position) as reader, pytest.raises(RunError, match="key 0"):
        until(reader, keys)


@pytest.mark.parametrize("given", [alone("count"), tables(a=use("count"))])
def test_there_is_a_gap_even_if_nothing_was_kept_before_the_restart(given):
    position = validate(given, Path.cwd()).sources["only"].blank_position
    with opened(given, position) as reader:
        assert "restart" in reader.read(1000).gaps[0]


def test_what_was_sent_before_a_failure_is_delivered():
    with opened(tables(a=use("count"), b=use("broken", inputs={"items": "a"}))) as reader:
        assert keys(until(reader, keys)) == [0]
        with pytest.raises(RunError, match=r"(?s)module b.*KeyError"):
            until(reader, keys)


def test_an_exception_fails_the_run_with_the_name_and_traceback(tmp_path):
    config = tables(a=use("count"), unpack=use("broken", inputs={"items": "a"}))
    with pytest.raises(RunError, match=r"(?s)module unpack.*in broken.*no such channel"):
        daqmill.run(config | {"output": str(tmp_path)})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (alone("cancelled", error="cancel"), "(?s)only failed.*CancelledError"),
        (alone("cancelled", error="close"), "(?s)only failed.*GeneratorExit"),
        (alone("give", rows={"number": [1], "valeu": [1]}), "valeu.*value"),
        (alone("give", rows={"number": [1], "value": [-1]}), "value = -1.*u4"),
        (alone("give", rows={"number": [1.5], "value": [1]}), "number = 1.5"),
        (alone("give", rows={"number": [1, 2], "value": [1]}), "value.*shape"),
        (tables(a=use("give", rows={"number": [1]})), 'format = "module"'),
        (tables(a=use("overwrite")), "read-only"),
        (tables(a=use("count"), b=use("Waits", inputs={"items": "a"})), "on_input"),
    ],
)
def test_misuse_fails_instead_of_giving_wrong_rows(config, message):
    with pytest.raises(RunError, match=message):
        read(config)


def after_count(code="Pass", **keys):
    return tables(first=use("count"), b=use(code, **{"inputs": {"items": "first"}} | keys))


def two_sources():
    config = tables(a=use("count"))
    config["sources"]["other"] = config["sources"]["only"]
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (after_count(inputs={"itmes": "first"}), "modules.b.inputs.itmes: .*'items'"),
        (after_count(inputs={"items": "frist"}), "inputs.items: .*'frist'.*'first'"),
        (after_count(inputs={"items": "first.uot"}), "'first.uot'.*'first.out'"),
        (after_count(inputs={}), "modules.b.inputs.items: "),
        (after_count(nmae="x"), "modules.b: .*'nmae'.*'name'"),
        (after_count(thraed="b"), "'thraed'.*'thread'"),
        (
            tables(clock=use("Clock"), b=use("Pass", inputs={"items": "clock"}, thread="clokc")),
            "modules.b.thread: 'clokc' .*'clock'",
        ),
        (after_count(thread="first"), "modules.b.thread: 'first'"),
        (after_count("relay", thread="b"), "modules.b.thread: .*synchronous"),
        (after_count("Misspelt"), "'on_reddy'.*'on_ready'"),
        (after_count(queue=0), "modules.b.queue"),
        (after_count("Tee"), "b.copy, b.main"),
        (
            after_count("Merge", inputs={"left": "first", "right": "first"}),
            "inputs.right: .*inputs.left",
        ),
        (tables(a=use("count"), b=use("count")), "modules.a: .*module://a"),
        (
            tables(
                a=use("count"),
                t=use("Tee", inputs={"items": "a"}),
                b=use("Pass", inputs={"items": "t.main"}),
            ),
            "modules.t: .*'copy'",
        ),
        (
            tables(
                t=use("Tee", inputs={"items": "t.copy"}), b=use("Pass", inputs={"items": "t.main"})
            ),
            "t -> t",
        ),
        (two_sources(), "sources.other.url: modules.a .*only"),
        (tables(a={"use": "read", "url": "absent.bin"}), "modules.a.url: .*absent.bin"),
        (tables(a={"use": "gap"}), "modules.a.use: .*InPort"),
        (alone("count", stop="many"), "sources.only.stop: "),
        (alone("count", tik="1 ns"), "'tik'.*'tick'"),
        (alone("shadowed"), "sources.only.use: .*'timeout'"),
        (alone("relay"), "sources.only.use: .*input"),
        (tables({"format": "module"}), "sources.only: .*use.*url"),
    ],
)
def test_wrong_wiring_is_refused_before_the_run(config, message):
    with pytest.raises(ConfigError, match=message):
        preflight.check(validate(config, Path.cwd()))


def test_the_asynchronous_module_of_the_manual_works(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/writing/modules.md").read_text()
    (tmp_path / "bundle.py").write_text(manual.split("```python")[-1].split("```")[0])
    bundle = {"use": f"{tmp_path}/bundle.py:Bundle", "inputs": {"items": "a"}, "most": 7}
    assert rows_of(read(tables(a=use("count"), b=bundle))) == DOUBLES
