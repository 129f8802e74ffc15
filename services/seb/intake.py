"""All of an SEB's I/O: the source, the spool and the checkpoint."""

import os
import shutil
import threading
import time
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeAlias

from daqmill.config.schema import Config
from daqmill.errors import RunError
from daqmill.folders import lock, run_folder, state_folder
from daqmill.rows import END, START, Rows
from daqmill.sources.input_files import InputFiles
from daqmill.sources.source import Chunk, Reader, finish
from daqmill.wire import codec, records
from daqmill.wire.messages_pb2 import Anchor

from .sorter import Sorter, Step
from .spool import Spool
from .turns import Timing

# What is asked of a live source at once; and of a file, at first and at most.
_LIVE_BYTES, _FIRST_BYTES, _MOST_BYTES = 4 << 20, 1 << 20, 16 << 20
# After this many chunks without a physics event, any event's key will do as the first.
_PATIENCE = 4
_BOOT = Path("/proc/sys/kernel/random/boot_id")
# Files read at once by the SEBs of one process. More threads would only fight for the GIL.
_READERS = threading.Semaphore(os.cpu_count() or 1)
# What the sorter is fed: a chunk, the floor and absence of an Order, and the chunk's timing.
_Record: TypeAlias = tuple[Chunk, int, bool, Timing]


@dataclass(frozen=True)
class Order:
    """What the SEB has decided since the last read."""

    anchor: Anchor | None
    floor: int = START
    absent: bool = False
    finish: bool = False  # a live source is not to be waited for any longer
    quiet: float = 0.0  # the seconds for which it has been listened to in vain
    missed: float = 0.0  # and those in which the other sources moved on


@dataclass(frozen=True)
class Reading:
    steps: list[tuple[Step, float | None]]  # each with the share of the input read by then
    first: int | None  # the first key, as its counter gave it
    keyless: bool  # the input began without one
    heard: bool  # rows came
    pending: int | None  # the key of a last row that jumped
    backlog: int  # bytes that wait for the anchor
    ended: bool
    replayed: bool = False


class Intake:
    def __init__(self, config: Config, name: str, run: int) -> None:
        self._config, self._source = config, config.sources[name]
        self._most = max(min(_MOST_BYTES, config.buffer(name) // 8), 1)
        # Rows may take several times their bytes in the file, and a few chunks must fit the buffer.
        first = min(_FIRST_BYTES, self._most // 4 + 1)
        self._size = min(_LIVE_BYTES, self._most) if self._source.live else first
        self._folder = state_folder(run_folder(config.output, run)) / f"seb-{name}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = lock(self._folder / "lock", f"another SEB reads source {name}")
        self.template, self.began = self._source.template(), time.time()
        self._checkpoint = self._folder / "checkpoint"
        self._opened = self._folder / "opened"  # has the boot in which the source first was
        saved = self._saved()
        self.recalled: list[Rows] = saved["recalled"]
        self.flushed: int = saved["flushed"]
        self._first: int | None = saved["first"]
        self._sorter = Sorter(config, name, saved["sorter"])
        position = saved["sorter"] and saved["sorter"]["position"]
        self._started = position is not None
        self._spool: Spool | None = None
        if self._source.live:
            spooled, position = position or (None, None)
            rebooted = self._opened.exists() and self._opened.read_text() != _BOOT.read_text()
            self._spool = Spool(self._folder, config.buffer(name) // 8, spooled, holes=rebooted)
            if rebooted:
                self._sorter.report = self._sorter.report | {"rebooted": True}
        elif position:
            self._size, position = position
        self._position = position
        self._reader: Reader | None = None
        self._backlog: deque[_Record] = deque()
        self._ended, self._keyless = self._sorter.watermark == END, False
        self._inputs = InputFiles(self._source.input_files(), self._folder, len(config.sources))

    def _saved(self) -> Any:
        """A checkpoint is not synced, so a power cut may tear it. A file is then read afresh."""
        try:
            with self._checkpoint.open("rb") as file:
                return records.read(file)
        except FileNotFoundError:
            pass
        except (EOFError, codec.Corrupt):
            if self._source.live:
                raise RunError(f"{self._checkpoint} is damaged; start a new run") from None
        return {"sorter": None, "recalled": [], "flushed": START, "first": None}

    def read(self, order: Order) -> Reading:
        """Take one chunk. A live source is read on even while the anchor is unknown."""
        with nullcontext() if self._source.live else _READERS:
            return self._read(order)

    def _read(self, order: Order) -> Reading:
        heard = False
        waiting = self._decided and not self._started and not self._source.live
        if not self._ended and not waiting:
            chunk, floor, absent, _ = record = self._next(order)
            heard, self._ended = len(chunk.rows) > 0, chunk.last
            if _eventful(chunk, floor):
                self._backlog.append(record)
            if not self._decided:
                insist = chunk.last or absent or len(self._backlog) >= _PATIENCE
                self._first = self._sorter.counter.first_value(chunk.rows, insist)
                self._keyless = insist and self._first is None
        counter, steps = self._sorter.counter, []
        if self._decided and not self._started and order.anchor is not None:
            self._start(order.anchor)
        while self._started and self._backlog:
            record = self._backlog.popleft()
            steps.append((self._sorter.feed(*record), record[0].progress))
            if self._sorter.watermark == END and not record[0].last:
                self._give_up()
        if self._started and self._ended and not steps:
            ending = Chunk(self.template, self._sorter.position, last=True)
            steps.append((self._sorter.feed(ending), 1.0))
        return Reading(
            steps,
            None if self._first is None else counter.first_key(self._first),
            self._keyless,
            heard,
            counter.pending,
            sum(chunk.rows.nbytes for chunk, *_ in self._backlog),
            self._ended,
            replayed=self._reader is None,
        )

    def _give_up(self) -> None:
        """The sorter has ended the source. Left open, it would hold up its front end."""
        self._ended = True
        self._backlog.clear()
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    @property
    def _decided(self) -> bool:
        return self._started or self._keyless or self._first is not None

    def _start(self, anchor: Anchor) -> None:
        counter = self._sorter.counter
        if self._first is not None:
            other = self._config.sources[anchor.source]
            tick = other.tick if self._config.build.by == "time" else Fraction(1)
            counter.start(self._first, anchor.key, 2**other.bits * tick)
        else:
            counter.start_at(anchor.key)
        self._started = True

    def _next(self, order: Order) -> _Record:
        if self._spool is None:
            return self._from_file(), START, False, Timing()
        record = None if self._reader else self._spool.replay()
        if record is None:
            chunk = self._open().read(self._size)
            if order.finish and not (len(chunk.rows) or finish(self._open())):
                chunk = replace(chunk, last=True)
            floor = order.floor if order.floor > self._sorter.watermark else START
            if order.absent and len(chunk.rows):
                floor = START
            timing = Timing(self._source.now(), order.quiet, order.missed)
            if not _eventful(chunk, floor):
                return chunk, floor, False, timing
            record = (chunk, floor, order.absent and floor > START, *timing)
            self._spool.append(record)
        chunk, floor, absent, *seconds = record
        self._position = chunk.position
        chunk = replace(chunk, position=[self._spool.position, chunk.position])
        return chunk, floor, absent, Timing(*seconds)

    def _from_file(self) -> Chunk:
        """Chunks grow while their rows fit. The position has the size, so that they repeat."""
        chunk = self._open().read(self._size)
        self._inputs.check(chunk.last)
        if 0 < 3 * chunk.rows.nbytes <= 2 * self._most:
            self._size = min(2 * self._size, self._most)
        return replace(chunk, position=[self._size, chunk.position])

    def _open(self) -> Reader:
        if self._reader is None:
            again = self._opened.exists()
            if again and self._position is None and self._source.live:
                self._position = self._source.blank_position
            self._reader = self._source.open(self._position)
            if not again:
                self._opened.write_text(_BOOT.read_text())
        return self._reader

    def save(self, checkpoint: dict[str, Any], recalled: list[Rows], flushed: int) -> None:
        saved = {"sorter": checkpoint, "recalled": recalled, "flushed": flushed}
        fresh = self._checkpoint.with_suffix(".new")
        with fresh.open("wb") as file:
            records.write(file, saved | {"first": self._first})
        fresh.replace(self._checkpoint)
        if self._spool is not None and checkpoint["position"] is not None:
            self._spool.trim(checkpoint["position"][0])

    def close(self, forget: bool) -> None:
        for resource in (self._reader, self._spool, self._inputs, self._lock):
            if resource is not None:
                resource.close()
        if forget:
            shutil.rmtree(self._folder, ignore_errors=True)


def _eventful(chunk: Chunk, floor: int) -> bool:
    news = len(chunk.rows) or chunk.last or chunk.damage or chunk.lost or chunk.gaps
    return bool(news or chunk.notes) or floor > START
