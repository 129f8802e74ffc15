"""Stores small runs made by a release: `python -m tests.released.make DAQMILL ARCHIVE`.

DAQMILL is that release's command. The archive of a release is made once, and never changed.
"""

import os
import signal
import socket
import struct
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.released import inputs
from tests.released.inputs import EVENTS, HERE, SOURCES
from tools.harness.stack import wait_for, write_config

COMMAND = [sys.argv[1], "run", f"{HERE}/run.toml"]
BITS = {"number": inputs.NUMBER_BITS, "time": inputs.CLOCK_BITS}
TOTAL = {"factories": {"total": {"use": "analysis.py:total"}}}
HISTOGRAM = {"histograms": {"adc": {"x": "hits.adc", "bins": 40, "range": [0, 40_000]}}}
ROWS_A_SEND = 10


def experiment(by, urls, **keys):
    source = {"format": "records", "fields": {by: "<u4", "adc": "<u2"}} | keys
    tables = {"build": {"by": by}, "outputs": {"events": {"format": "parquet"}}}
    if by == "time":
        source["tick"] = "100 ns"
        tables["unfolders"] = {"events": {"use": "gap", "gap": "1 us"}}
    return tables | {"sources": {name: source | {"url": urls[name]} for name in SOURCES}}


def finished(folder, tables, status):
    write_config(folder, tables)
    assert subprocess.run(COMMAND, cwd=folder).returncode == status


@contextmanager
def killed(folder, tables):
    write_config(folder, tables)
    process = subprocess.Popen(COMMAND, cwd=folder, start_new_session=True)
    try:
        yield
        assert process.poll() is None
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert has_checkpoints(folder)


def has_checkpoints(folder):
    return len(list(folder.glob("out/*/.state/seb-*/checkpoint"))) == len(SOURCES)


def formats(folder):
    """Two runs, with one tap and with two."""
    outputs = {name: {"format": name} for name in ("arrow", "parquet", "lmd", "hld", "prdf")}
    outputs |= {name: {"format": "root", "container": name} for name in ("ttree", "rntuple")}
    tables = {
        "build": {"by": "number", "slice_size": "10 kB"},
        "sources": {name: {"format": "lmd", "url": f"{name}.lmd"} for name in SOURCES},
        "outputs": outputs,
    }
    for count, taps in (EVENTS["formats"], 1), (EVENTS["taps"], 2):
        for name in SOURCES:
            (folder / f"{name}.lmd").write_bytes(inputs.lmd(name, count))
        finished(folder, tables | {"replicas": {"tap": taps}}, 0)
        tables["outputs"] = {name: outputs[name] for name in ("parquet", "lmd")}


def aside(folder):
    a, b = (inputs.records(name, range(EVENTS["aside"]), "number") for name in SOURCES)
    a["key"][inputs.WILD] = inputs.WILD_KEY
    (folder / "a.dat").write_bytes(a.tobytes() + inputs.CUT_RECORD)
    (folder / "b.dat").write_bytes(b.tobytes())
    (folder / "analysis.py").write_text(inputs.ANALYSIS)
    finished(folder, experiment("number", {"a": "a.dat", "b": "b.dat"}) | TOTAL | HISTOGRAM, 3)


def from_files(folder, by, taps):
    """Each source has two files. User code is slow for as long as the file `slow` exists."""
    half = EVENTS["file"] // 2
    for name in SOURCES:
        for part in 0, 1:
            rows = range(part * half, (part + 1) * half)
            inputs.records(name, rows, by, BITS[by]).tofile(folder / f"{name}_{part}.dat")
    (folder / "analysis.py").write_text(inputs.ANALYSIS)
    (folder / "slow").touch()
    urls = {name: f"{name}_*.dat" for name in SOURCES}
    tables = experiment(by, urls, bits=BITS[by], buffer="40 kB") | TOTAL | HISTOGRAM
    tables["build"]["slice_size"] = "4 kB"
    tables["outputs"]["events"]["max_size"] = "100 kB"
    with killed(folder, tables | {"replicas": {"tap": taps}}):
        wait_for(lambda: has_checkpoints(folder))
        time.sleep(1)
    (folder / "slow").unlink()


def send_at_the_pace_of_the_clock(send):
    period_seconds, began = inputs.PERIOD_TICKS * inputs.TICK_PS / 1e12, time.monotonic()
    for first in range(0, EVENTS["live"], ROWS_A_SEND):
        time.sleep(max(began + first * period_seconds - time.monotonic(), 0))
        for name in SOURCES:
            send(name, range(first, first + ROWS_A_SEND))
    time.sleep(0.3)  # the last rows are spooled by then, and are held for 1 s


def from_pipes(folder, bits, absent=()):
    urls = {name: f"{name}.pipe" for name in SOURCES}
    for url in urls.values():
        os.mkfifo(folder / url)
    tables = experiment("number", urls, bits=bits, timeout="500 ms")
    with ExitStack() as stack, killed(folder, tables):
        pipes = {name: stack.enter_context((folder / urls[name]).open("wb", 0)) for name in urls}

        def send(name, rows):
            if name == "a" or rows[0] not in absent:
                pipes[name].write(inputs.records(name, rows, "number", bits).tobytes())

        send_at_the_pace_of_the_clock(send)


def from_datagrams(folder):
    ports = {"a": 47101, "b": 47102}
    urls = {name: f"udp://127.0.0.1:{port}" for name, port in ports.items()}
    tables = experiment("time", urls, bits=BITS["time"], header={"sequence": "<u2"})
    with socket.socket(type=socket.SOCK_DGRAM) as sender, killed(folder, tables):
        wait_for(lambda: len(list(folder.glob("out/*/.state/seb-*/opened"))) == len(SOURCES))

        def send(name, rows):
            data = inputs.records(name, rows, "time", BITS["time"]).tobytes()
            sequence = struct.pack("<H", rows[0] // ROWS_A_SEND)
            sender.sendto(sequence + data, ("127.0.0.1", ports[name]))

        send_at_the_pace_of_the_clock(send)


MAKERS = {
    "formats": formats,
    "aside": aside,
    "file-number": lambda folder: from_files(folder, "number", taps=1),
    "file-time": lambda folder: from_files(folder, "time", taps=2),
    "live-number": lambda folder: from_pipes(folder, BITS["number"]),
    "live-absent": lambda folder: from_pipes(folder, 16, inputs.ABSENT),
    "live-time": from_datagrams,
}


def stored(member):
    if member.isfifo() or member.name.endswith(("__pycache__", "-shm")):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


with TemporaryDirectory() as top, tarfile.open(sys.argv[2], "w:xz") as archive:
    for name, make in MAKERS.items():
        (folder := Path(top, name)).mkdir()
        make(folder)
        for boot_id in folder.glob("out/*/.state/seb-*/opened"):
            boot_id.write_text("00000000-0000-0000-0000-000000000000\n")
        archive.add(folder, name, filter=stored)
