"""A source that gives the readouts that a test lists, at times of the simulation's clock."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from daqmill.config.load import load
from daqmill.rows import EMPTY, FOLLOWS, FRAGMENT, Kind, Rows
from daqmill.sources.source import Chunk, Source


@dataclass(frozen=True)
class Readout:
    key: int  # raw
    payloads: tuple = ((1,),)  # by number: the words of each fragment
    kind: Kind = Kind.PHYSICS
    tag: int = 1
    energy: int = 1  # by time
    number: int = 0  # by time, of a leader
    at: float = 0  # live: when it arrives


class Clock:
    now = 0.0


class Scripted(Source):
    script: Any = Field((), exclude=True)
    clock: Any = Field(None, exclude=True)  # makes it live
    endless: bool = False
    numbered: bool = False  # by time: its rows have the field `number`
    socket: bool = False  # it reports a gap when it is opened again

    @property
    def live(self):
        return self.clock is not None

    def now(self):
        return self.clock.now

    @property
    def triggered(self):
        return self._by == "number"

    def template(self):
        return self.rows([])

    def open(self, position=None):
        return Reader(self, position or 0)

    def rows(self, readouts):
        if self.numbered:
            data = np.array([(r.number,) for r in readouts], [("number", "u4")])
            return Rows(np.array([r.key for r in readouts], np.int64), data)
        if not self.triggered:
            data = np.array([(r.energy,) for r in readouts], [("energy", "u2")])
            return Rows(np.array([r.key for r in readouts], np.int64), data)
        keys, data, words = [], [], []
        for readout in readouts:
            for index, payload in enumerate(readout.payloads or [()]):
                mark = (FOLLOWS if index else 0) | (0 if readout.payloads else EMPTY)
                keys.append(readout.key)
                row = (
                    len(words),
                    len(payload),
                    index,
                    0,
                    readout.tag,
                    0,
                    0,
                    0,
                    0,
                    readout.kind,
                    mark,
                )
                data.append(row)
                words += payload
        return Rows(np.array(keys, np.int64), np.array(data, FRAGMENT), np.array(words, np.uint32))


class Reader:
    def __init__(self, source, position):
        self.source, self.position = source, position
        self.gaps = ("restarted",) if source.socket and position else ()

    def read(self, size):
        source, start = self.source, self.position
        stop = min(start + max(size // 64, 1), len(source.script))
        sent = stop
        if source.live:
            sent = bisect_right(source.script, source.clock.now, start, key=lambda r: r.at)
        stop = min(stop, sent)
        self.position = stop
        last = stop == len(source.script) and not source.endless
        gaps, self.gaps = self.gaps, ()
        rows = source.rows(source.script[start:stop])
        return Chunk(rows, stop, last, gaps=gaps, backlog=64 * (sent - stop))

    def close(self):
        pass


def configure(folder, by, sources, **tables):
    """`sources` has each source's keys, or just its script. The events go to an Arrow file."""
    build = {"by": by} | tables.pop("build", {})
    sources = {
        n: keys if isinstance(keys, dict) else {"script": keys} for n, keys in sources.items()
    }
    follows = {name: {"follows": keys.get("follows")} for name, keys in sources.items()}
    config = load(
        {
            "output": str(folder),
            "build": build,
            "sources": {name: {"format": "simulator"} | follows[name] for name in sources},
            "outputs": {"events": {"format": "arrow"}},
        }
        | tables
    )
    for name, keys in sources.items():
        context = {"directory": folder, "by": "number" if keys.get("follows") else by}
        config.sources[name] = Scripted.model_validate(
            {"format": "scripted"} | keys, context=context
        )
    return config
