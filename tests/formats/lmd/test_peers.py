"""Tests against GSI's event API, and against a command `ucesb` that runs its unpacker `empty`."""

import shutil
import subprocess
import sys
from contextlib import closing, suppress
from ctypes.util import find_library

import pytest

from tests.formats.lmd.test_output import offer, opened, written
from tests.formats.lmd_bytes import simple
from tests.sources.reading import free_port

# It prints the numbers of the first 20 events of a file, or of a stream server with its port.
EVENT_API = """
import sys
from ctypes import *
api, event, port = CDLL(sys.argv[1]), POINTER(c_uint32)(), int(sys.argv[3])
api.f_evt_control.restype = c_void_p
channel = c_void_p(api.f_evt_control())
api.f_evt_source_port(port)
assert api.f_evt_get_open(2 if port else 1, sys.argv[2].encode(), channel, None, 1, 0) == 0
numbers = [api.f_evt_get_event(channel, byref(event), None) or event[3] for _ in range(20)]
print("numbers", numbers)
"""
LIBRARY = find_library("DabcOlmd")
needs_event_api = pytest.mark.skipif(not LIBRARY, reason="DABC's libDabcOlmd is not found")


def watched(folder, port, command):
    """What a client prints of slices of 10 events, each of which comes after a pause."""
    with (
        closing(opened(folder, format="mbs", url=f"mbs://127.0.0.1:{port}")) as sink,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as peer,
    ):
        for _ in range(20):
            with suppress(subprocess.TimeoutExpired):
                peer.wait(1.5)
                break
            offer(sink, simple(10))
        peer.kill()
        return peer.stdout.read().decode()


@needs_event_api
def test_gsis_event_api_reads_our_stream_server_through_pauses(tmp_path):
    port = free_port()
    command = [sys.executable, "-c", EVENT_API, LIBRARY, "127.0.0.1", str(port)]
    assert f"numbers {list(range(10)) * 2}" in watched(tmp_path, port, command)


@needs_event_api
def test_gsis_event_api_reads_the_largest_events_that_the_common_header_allows(tmp_path):
    path = written(tmp_path, simple(20, 32760 // 4 - 7))
    command = [sys.executable, "-c", EVENT_API, LIBRARY, path, "0"]
    printed = subprocess.check_output(command, text=True)
    assert f"numbers {list(range(20))}" in printed and "words 16380" in printed


@pytest.mark.skipif(not shutil.which("ucesb"), reason="ucesb is not on the PATH")
def test_ucesb_reads_our_stream_server_through_pauses(tmp_path):
    port = free_port()
    printed = watched(tmp_path, port, ["ucesb", f"--stream=127.0.0.1:{port}", "--max-events=15"])
    assert "Events: 15 15 (0 errors)" in " ".join(printed.split())
