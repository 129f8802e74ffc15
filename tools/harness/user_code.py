import ctypes
import json
import os
import re
import time
from pathlib import Path

import awkward as ak

import daqmill


@daqmill.trigger
def odd_word(fragments):
    return ak.any(fragments.words[:, :, 0] % 2 == 1, axis=1)


@daqmill.factory
def size(fragments):
    return ak.num(fragments.words, axis=2)


@daqmill.factory
def marked(keys, *, mark: int = 0):
    return keys.key * 0 + mark


@daqmill.trigger
def several(hits):
    return ak.num(hits) > 2


@daqmill.factory
def faulty(keys, *, how: str, at: int = -1, stalled: str = ""):
    """Fails on the event `at`, or on all. With `stalled`, it also stalls once on a good event."""
    if stalled and len(keys) == 1 and keys.key[0] == at + 1 and not Path(stalled).exists():
        Path(stalled).touch()
        time.sleep(60)
    if len(keys) and (at < 0 or ak.any(keys.key == at)):
        if how == "raise":
            raise ValueError("no good")
        if how == "crash":
            ctypes.string_at(0)
        if how == "exit":
            os._exit(7)
        if how == "hang":
            re.match("(a+)+$", "a" * 99 + "b")  # and keeps the GIL
    return keys.key + 1


@daqmill.factory
def slow(keys, *, seconds: float):
    time.sleep(seconds * len(keys))
    return keys.key


@daqmill.factory
class Gated:
    """Starts only once a file exists."""

    def __init__(self, *, gate: str):
        while not Path(gate).exists():
            time.sleep(0.05)

    def __call__(self, keys):
        return keys.key


@daqmill.processor
class Entries:
    def begin(self, run):
        self.state = []

    def parallel(self, keys):
        return keys.key

    def ordered(self, results, keys):
        self.state += keys.entry.tolist()

    def end(self, run):
        (run.folder / "entries.json").write_text(json.dumps(self.state))
