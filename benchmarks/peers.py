"""Timed runs of DABC and JANA2, which need those programs on the PATH."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from daqmill.launch.broker import free_ports

DABC, JANA2 = shutil.which("dabc_exe"), shutil.which("timeslices")
ROOT = shutil.which("fill_tree")
# Timing ends at this share of the output. From TCP it ends while the servers still send: once they
# fall silent, daqmill waits a second for late fragments before it builds what is left to sort.
LAST_SHARE_FROM_FILES, LAST_SHARE_FROM_TCP = 0.9, 0.7
# These are the fastest settings that were found for one and for two threads.
_JANA2_SETTINGS = (
    ["nthreads=1", "jana:max_inflight_events=8"],
    ["nthreads=2", "jana:max_inflight_events=64"],
)


@contextmanager
def _dabc(directory, name, layout, modules):
    (directory / f"{name}.xml").write_text(
        f"""<?xml version="1.0"?>
<dabc version="2"><Context name="{name}" host="localhost">
<Run><lib value="libDabcMbs.so"/><control value="false"/><debuglevel value="0"/>
<threads_layout value="{layout}"/><runtime value="300"/></Run>
<MemoryPool name="Pool"><BufferSize value="1048576"/><NumBuffers value="200"/></MemoryPool>
{modules}</Context></dabc>"""
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([DABC, f"{name}.xml"], cwd=directory, **quiet)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def servers(crates):
    """Start one of DABC's transport servers for each file, and yield their URLs."""
    urls = [f"mbst://127.0.0.1:{port}" for port in free_ports(crates.sources)]
    modules = "".join(
        f"""<Module name="Server{index}" class="dabc::RepeaterModule"><autostop value="false"/>
<InputPort name="Input0" url="lmd://{file.name}" queue="4"/>
<OutputPort name="Output0" url="{url}" queue="4"/></Module>"""
        for index, (file, url) in enumerate(zip(crates.files, urls, strict=True))
    )
    with _dabc(crates.directory, "Servers", "permodule", modules) as process:
        while sum(c.status == "LISTEN" for c in process.net_connections()) < len(urls):
            assert process.poll() is None, "DABC has exited; does it find libDabcMbs.so?"
            time.sleep(0.05)
        yield urls


def growth_rate(crates, outputs, last_share):
    """The events a second while the files that `outputs()` lists grow from 10% to `last_share`."""
    marks, deadline = [], time.monotonic() + 120
    for share in (0.1, last_share):
        size = 0
        while size < share * crates.events * crates.event_bytes:
            assert time.monotonic() < deadline, "the output has stopped growing"
            time.sleep(0.005)
            with suppress(FileNotFoundError):
                size = sum(path.stat().st_size for path in outputs())
        marks.append((size / crates.event_bytes, time.perf_counter()))
    return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])


def dabc_rate(crates, urls=None):
    """DABC does not exit by itself, so its rate is that at which its output grows."""
    ports = "".join(
        f'<InputPort name="Input{index}" url="{url}"/>'
        for index, url in enumerate(urls or [f"lmd://{file.name}" for file in crates.files])
    )
    combiner = f"""<Module name="Combiner" class="mbs::CombinerModule">
<NumInputs value="{crates.sources}"/><NumOutputs value="1"/><BuildCompleteEvents value="true"/>
<CheckSubIds value="false"/><FlushTimeout value="0.2"/><ExcludeTime value="1000"/>{ports}
<InputPort name="Input*" queue="4" whiterabbit="false" optional="false" onerror="none" loop="1000"/>
<OutputPort name="Output0" url="lmd://dabc.lmd" queue="4"/></Module>"""

    def outputs():
        return sorted(crates.directory.glob("dabc*.lmd"))

    share = LAST_SHARE_FROM_TCP if urls else LAST_SHARE_FROM_FILES
    with crates.warm_memory(), _dabc(crates.directory, "Builder", "balanced", combiner):
        rate = growth_rate(crates, outputs, share)
    crates.verify(outputs(), count=int((share - 0.01) * crates.events))
    for path in outputs():
        path.unlink()
    return rate


def jana2_rates(path, totals):
    """Return, for each of JANA2's settings, a function that measures its rate."""

    def rate(settings):
        command = [JANA2, path.name, *settings, "jana:max_inflight_timeslices=2"]
        result = subprocess.run(command, cwd=path.parent, capture_output=True, check=True)
        found = json.loads(result.stdout.splitlines()[-1])
        assert {name: found[name] for name in totals} == totals
        return found["events_per_s"]

    return [lambda settings=settings: rate(settings) for settings in _JANA2_SETTINGS]


def root_rate(path, totals):
    """The rate of a C++ program that splits the same hits, and writes them with `TTree::Fill`."""
    target = path.with_name("filled.root")
    result = subprocess.run([ROOT, path, target], capture_output=True, check=True)
    found = json.loads(result.stdout.splitlines()[-1])
    assert (found["events"], found["energy"]) == (totals["events"], totals["energy"])
    target.unlink()
    return found["events_per_s"]
