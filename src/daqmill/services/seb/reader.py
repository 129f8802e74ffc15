"""All of an SEB's I/O: the source, the spool and the checkpoint."""

import math
import os
import shutil
import threading
import time
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from daqmill.config.schema import Config
from daqmill.disk.directories import lock, run_directory, state_directory
from daqmill.disk.durable import write_whole
from daqmill.modules.readers import open_source
from daqmill.rows import END, START, Rows
from daqmill.runs.input_files import InputFiles
from daqmill.services.seb import checkpoint
from daqmill.services.seb.arrival import Arrival
from daqmill.services.seb.sorter import ReceivedChunk, SortedChunk, Sorter
from daqmill.services.seb.spool import Spool
from daqmill.sources.confirm import FIRST_ROWS
from daqmill.sources.counter import Counter
from daqmill.sources.source import Chunk, Reader, finish
from daqmill.wire.messages_pb2 import Anchor

# What is asked of a live source at once; and of a file, at first and at most.
_LIVE_BYTES, _FIRST_BYTES, _MOST_BYTES = 4 << 20, 1 << 20, 16 << 20
# After this many chunks, a source's first key is taken from whatever rows it has given.
_FIRST_CHUNKS = 4
_BOOT = Path("/proc/sys/kernel/random/boot_id")
# Files read at once by the SEBs of one process. More threads would only fight for the GIL.
_READERS = threading.Semaphore(os.cpu_count() or 1)


@dataclass(frozen=True)
class ReadRequest:
    """What the SEB has decided since the last read."""

    anchor: Anchor | None
    flushed: int
    floor: int = START
    arrival: Arrival = field(default_factory=Arrival)  # but for its time
    stopping: bool = False
    settle: bool = False  # no row is to wait for later ones
    finish: bool = False  # a live source is not to be waited for any longer
    replay_only: bool = False  # the run has all that it needs, but for what is in the spool


@dataclass(frozen=True)
class ReadResult:
    steps: list[SortedChunk]
    first: int | None  # the first key, as its counter gave it
    keyless: bool  # the input began without one
    heard: bool  # rows came
    backlog: int  # as the chunk says
    unsorted: int  # bytes that wait for the anchor
    ended: bool
    replayed: bool  # it came from the spool, which may have more


class SourceReader:
    def __init__(self, config: Config, name: str, run: int, reach: int) -> None:
        self._config, self._name, self._source = config, name, config.sources[name]
        self._most = max(min(_MOST_BYTES, config.buffer(name) // 8), 1)
        # Rows may take several times their bytes in the file, and a few chunks must fit the buffer.
        first = min(_FIRST_BYTES, self._most // 4 + 1)
        self.size = min(_LIVE_BYTES, self._most) if self._source.live else first
        self._directory = state_directory(run_directory(config.output, run)) / f"seb-{name}"
        self._directory.mkdir(parents=True, exist_ok=True)
        self._lock = lock(self._directory / "lock", f"another SEB reads source {name}")
        self._saving = threading.Lock()
        self.template, self.began = self._source.template(), time.time()
        self._checkpoint = self._directory / "checkpoint"
        self._opened = self._directory / "opened"  # has the boot in which the source first was
        self._counter = Counter(config.sources[name], name)
        saved = checkpoint.load(self._checkpoint, self._counter, self._source.live)
        self.recalled: list[Rows] = saved["recalled"]
        self.flushed: int = saved["flushed"]
        self._first: int | None = saved["first"]
        self._sorter = Sorter(config, name, reach, saved["sorter"])
        position = self._sorter.position
        self._started = position is not None
        self._spool: Spool | None = None
        if self._source.live:
            spooled, position = position or (None, None)
            rebooted = self._opened.exists() and self._opened.read_text() != _BOOT.read_text()
            self._spool = Spool(self._directory, config.buffer(name) // 8, spooled, holes=rebooted)
            if rebooted:
                self._sorter.report = self._sorter.report | {"rebooted": True}
        elif position:
            self.size, position = position
        self._position = position
        self._reader: Reader | None = None
        self._unsorted: deque[ReceivedChunk] = deque()
        self._ended, self._keyless = self._sorter.watermark == END, False
        self._replaying, self._read_at = self._source.live, -math.inf
        self._link: tuple[str, bool] | None = None  # as last spooled: why it is down, and if behind
        self._inputs = InputFiles(self._source.input_files(), self._directory, len(config.sources))

    def read(self, request: ReadRequest) -> ReadResult:
        """Take one chunk. A live source is read on even while the anchor is unknown."""
        with nullcontext() if self._source.live else _READERS:
            return self._read(request)

    def _read(self, request: ReadRequest) -> ReadResult:
        chunk, steps = Chunk(self.template, None), []
        self._sorter.forget(request.flushed)
        waiting = self._decided and not self._started and not self._source.live
        if not self._ended and not waiting:
            if given := self._live(self._spool, request) if self._spool else self._from_file():
                chunk, self._ended = given.chunk, given.chunk.last
                self._unsorted.append(given)
            if not self._decided:
                self._find_first(given is not None, request.stopping)
        if self._decided and not self._started and request.anchor is not None:
            self._start(request.anchor)
        while self._started and self._unsorted:
            steps.append(self._sorter.feed(self._unsorted.popleft()))
        if self._started and self._ended and not steps:
            ending = Chunk(self.template, self._sorter.position, last=True, progress=1.0)
            steps.append(self._sorter.feed(ReceivedChunk(ending)))
        elif self._started and not steps and not self._replaying and request.replay_only:
            steps.append(
                self._sorter.feed(ReceivedChunk(Chunk(self.template, self._sorter.position)))
            )
        return ReadResult(
            steps,
            None if self._first is None else self._counter.key(self._first),
            self._keyless,
            len(chunk.rows) > 0,
            chunk.backlog,
            sum(given.chunk.rows.nbytes for given in self._unsorted),
            self._ended,
            self._replaying and not self._ended,
        )

    @property
    def _decided(self) -> bool:
        return self._started or self._keyless or self._first is not None

    def _find_first(self, patient: bool, stopping: bool) -> None:
        """One or two readings cannot show that the first is wild, so a few more are waited for."""
        rows = [self.template, *(given.chunk.rows for given in self._unsorted)]
        readings = np.concatenate([self._counter.readings(each)[:FIRST_ROWS] for each in rows])
        enough = self._ended or sum(len(each) > 0 for each in rows) >= _FIRST_CHUNKS
        if len(readings) >= FIRST_ROWS or (len(readings) and (enough or not patient)):
            self._first = self._counter.first_value(readings)
        elif (
            enough
            or any(given.floor > START for given in self._unsorted)
            or (stopping and any(len(each) for each in rows) and not patient)
        ):
            others = np.concatenate([each.key[:FIRST_ROWS] for each in rows])
            self._first = self._counter.first_value(others) if len(others) else None
            self._keyless = self._first is None

    def _start(self, anchor: Anchor) -> None:
        wrap = Counter(self._config.sources[anchor.source], anchor.source).wrap_keys
        self._sorter.start(self._first, anchor.key, wrap)
        self._started = True

    def _live(self, spool: Spool, request: ReadRequest) -> ReceivedChunk | None:
        """From the spool while that has more, and then from the source."""
        record = spool.replay() if self._replaying else None
        if record is not None:
            given = checkpoint.spooled_input(record)
        elif request.replay_only:
            self._replaying = False
            return None
        elif self._is_news(given := self._from_source(request)):
            spool.append(tuple(given))
        else:
            return None
        self._position = given.chunk.position
        self._link = (given.chunk.down, given.chunk.backlog > 0)
        return given._replace(chunk=replace(given.chunk, position=[spool.position, self._position]))

    def _from_source(self, request: ReadRequest) -> ReceivedChunk:
        restarted, self._replaying = self._reader is None and self._opened.exists(), False
        chunk = self._open().read(self.size)
        if request.finish and not (chunk.backlog or finish(self._open())):
            chunk = replace(chunk, last=True)
        if request.stopping and not (self._link and self._link[0]):
            chunk = replace(chunk, down="")  # a front end may close once the run is stopped
        floor = request.floor if request.floor > self._sorter.watermark else START
        before, self._read_at = self._read_at, self._source.now()
        arrival = request.arrival._replace(at=self._read_at, away=self._read_at - before)
        return ReceivedChunk(chunk, floor, arrival, restarted, request.settle)

    def _is_news(self, given: ReceivedChunk) -> bool:
        chunk = given.chunk
        found = len(chunk.rows) or chunk.last or chunk.damage or chunk.lost or chunk.gaps
        changed = (chunk.down, chunk.backlog > 0) != (
            self._link or (None if given.restarted else ("", False))
        )
        return (
            bool(found or chunk.notes or changed)
            or given.floor > START
            or self._sorter.waits(given)
        )

    def _from_file(self) -> ReceivedChunk:
        """Chunks grow while their rows fit. The position has the size, so that they repeat."""
        chunk = self._open().read(self.size)
        self._inputs.check(chunk.last)
        if 0 < 3 * chunk.rows.nbytes <= 2 * self._most:
            self.size = min(2 * self.size, self._most)
        return ReceivedChunk(replace(chunk, position=[self.size, chunk.position]))

    def _open(self) -> Reader:
        if self._reader is None:
            again = self._opened.exists()
            if again and self._position is None and self._source.live:
                self._position = self._source.blank_position
            self._reader = open_source(self._config, self._name, self._position)
            if self._source.live and not again:
                write_whole(self._opened, _BOOT.read_bytes())
        return self._reader

    def save(self, sorter: dict[str, Any], recalled: list[Rows], flushed: int) -> None:
        """It may wait for the disk, and so is called beside the other methods."""
        saved = {"sorter": sorter, "recalled": recalled, "flushed": flushed, "first": self._first}
        with self._saving:
            if not self._lock.closed:
                checkpoint.save(self._checkpoint, saved, self._source.live)

    def trim(self, sorter: dict[str, Any]) -> None:
        """Once this checkpoint is saved, the spool before it is not needed."""
        if self._spool is not None and sorter["position"] is not None:
            self._spool.trim(sorter["position"][0])

    def close(self, forget: bool) -> None:
        with self._saving:
            for resource in (self._reader, self._spool, self._inputs, self._lock):
                if resource is not None:
                    resource.close()
        if forget:
            shutil.rmtree(self._directory, ignore_errors=True)
