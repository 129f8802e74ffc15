"""The made-up inputs of the stored runs. Every value follows from the number of its row."""

import numpy as np

from tests.formats import lmd_bytes

# The runs were made with their configuration under this name. So the paths that they hold lead to
# the working directory, wherever they are unpacked.
HERE = "/proc/self/cwd"
SOURCES = ("a", "b")
EVENTS = {"formats": 200, "taps": 2000, "aside": 500, "file": 12_000, "live": 1200}
# The trigger number has 8 bits. The clock has 24, and wraps every 1.7 s.
NUMBER_BITS, CLOCK_BITS, TICK_PS = 8, 24, 100_000
# Live senders keep this pace, so their clocks agree with the wall clock.
PERIOD_TICKS = 40_000
# The triggers in which source b of the run `live-absent` sends nothing.
ABSENT = range(300, 900)
# In runs with set-aside records: the event on which user code raises, the row of source a whose
# key is wild, and the bytes behind its last record.
FAILING, WILD, WILD_KEY, CUT_RECORD = 77, 300, 10**9, b"\x01\x02\x03"

ANALYSIS = f"""
import time
from pathlib import Path

import awkward as ak

import daqmill


@daqmill.factory
def total(hits: ak.Array) -> ak.Array:
    if Path("slow").exists():
        time.sleep(0.15)
    if ak.any(hits.adc == {FAILING}):
        raise ValueError("no good")
    return ak.sum(hits.adc, axis=1)
"""


def adc(source, row):
    return row + 20_000 * SOURCES.index(source)


def ticks(source, row):
    """The two hits of an event are one tick apart."""
    return (row + 1) * PERIOD_TICKS + SOURCES.index(source)


def words(source, row):
    return [adc(source, row)] * (1 + row % 3)


def records(source, rows, by, bits=32):
    rows = np.asarray(rows)
    table = np.empty(len(rows), [("key", "<u4"), ("adc", "<u2")])
    table["key"] = (rows if by == "number" else ticks(source, rows)) % 2**bits
    table["adc"] = adc(source, rows)
    return table


def lmd(source, count):
    id = SOURCES.index(source) + 1
    events = [lmd_bytes.event(n, [lmd_bytes.subevent(id, words(source, n))]) for n in range(count)]
    return lmd_bytes.packed(lmd_bytes.plain(events))
