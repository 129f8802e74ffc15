"""The part of an SEB that does I/O: it reads and sorts the source, and saves the checkpoint."""

import json
import shutil
import threading
import time
from collections import deque
from contextlib import nullcontext
from fractions import Fraction
from typing import Any

import numpy as np

from daqmill.config.schema import Config
from daqmill.disk.directories import lock, run_directory
from daqmill.disk.durable import write_whole
from daqmill.modules.transitions import RunTransitions
from daqmill.rows import END, START, Rows
from daqmill.services.seb import checkpoint
from daqmill.services.seb.channels import table_of_the_run
from daqmill.services.seb.device_watch import ExcusedSilences
from daqmill.services.seb.file_input import READING_SLOTS, FileInput
from daqmill.services.seb.live_input import LiveInput
from daqmill.services.seb.numbering import TriggerNumbering, first_state
from daqmill.services.seb.reads import DecisionsSinceRead, ReadResult
from daqmill.services.seb.sorter import OVERHEAD_BYTES, ChunkPipeline, ReceivedChunk, SortedChunk
from daqmill.sources.counter.keys import Counter
from daqmill.sources.counter.unwrap import FIRST_ROWS
from daqmill.sources.holder import SocketHolder
from daqmill.sources.source import Chunk
from daqmill.wire.messages_pb2 import Anchor

# After this many chunks, a source's first key is taken from whatever rows it has given. Waiting
# for more would hold up the start of the run for a source that has few physics events.
_FIRST_KEY_CHUNKS = 4


class SourceReader:
    """The reader of one source in one run. It owns the SEB's directory in the run's state.

    Chunks wait unsorted until the source's first key is known and the controller has answered
    with the anchor. From then on each chunk goes through the sorter as it is read.
    """

    def __init__(
        self,
        config: Config,
        name: str,
        run: int,
        reach: int,
        holder: SocketHolder | None = None,
        transitions: RunTransitions | None = None,
    ) -> None:
        self._holder = holder
        self._config, self._source = config, config.sources[name]
        self._checkpoint = checkpoint.path_of(run_directory(config.output, run), name)
        self._directory = self._checkpoint.parent
        self._directory.mkdir(parents=True, exist_ok=True)
        self._lock = lock(self._directory / "lock", f"another SEB reads source {name}")
        self._saving = threading.Lock()
        self.template, self.began = self._source.template(), time.time()
        self._excused_file, self.excused = self._directory / "excused", None
        if self._excused_file.exists():
            started, starting, stopping = json.loads(self._excused_file.read_text())
            self.excused = ExcusedSilences(started, starting and tuple(starting), stopping)
        self._counter = Counter(self._source, name)
        saved = checkpoint.load(self._checkpoint, self._counter, self._source.live)
        self.recalled: list[Rows] = saved["recalled"]
        self.flushed: int = saved["flushed"]
        self._first: int | None = saved["first"]
        table = table_of_the_run(self._source, name, self._directory)
        self.template = table.template(self.template) if table else self.template
        self._sorter = ChunkPipeline(config, name, reach, saved["sorter"], table)
        self.numbering_state: dict[str, Any] = saved.get("numbering") or first_state()
        # The rows may have both a number and a time. This is the width of the one that is no key.
        field = "number" if self._source.by_time else "time"
        has_field = field in (self.template.data.dtype.names or ())
        self.field_bits = bits = self._source.field_bits(field) if has_field else None
        leads = name == config.leader
        self._numbering = TriggerNumbering(bits, self.numbering_state) if bits and leads else None
        self._started = self._sorter.position is not None
        self._unsorted: deque[ReceivedChunk] = deque()
        self._ended, self._keyless = self._sorter.watermark == END, False
        self._down = ""
        self._input: FileInput | LiveInput
        if self._source.live:
            self._input = LiveInput(
                config, name, self._directory, self._sorter, holder, transitions
            )
            if self._input.rebooted:
                self._sorter.report = self._sorter.report | {"rebooted": True}
        else:
            self._input = FileInput(config, name, self._directory, self._sorter.position)

    @property
    def size(self) -> int:
        """How many bytes of input the next read asks for."""
        return self._input.read_bytes

    def read(self, request: DecisionsSinceRead) -> ReadResult:
        """Take one chunk, and sort all that can be sorted."""
        with nullcontext() if self._source.live else READING_SLOTS:
            self._sorter.forget(request.flushed)
            received = self._next_chunk(request)
            steps = self._sort(request)
            triggers = None
            if self._numbering and steps:
                blocks = [block for step in steps for block in step.blocks]
                triggers = self._numbering.feed(blocks, steps[-1].watermark)
        return ReadResult(
            steps,
            first=None if self._first is None else self._counter.key(self._first),
            keyless=self._keyless,
            heard=received is not None and len(received.chunk.rows) > 0,
            backlog=received.chunk.backlog if received else 0,
            unsorted=sum(
                each.chunk.rows.nbytes + OVERHEAD_BYTES * bool(len(each.chunk.rows))
                for each in self._unsorted
            ),
            ended=self._ended,
            down=self._down,
            replayed=self._replaying and not self._ended,
            triggers=triggers,
            opened=isinstance(self._input, LiveInput) and self._input.opened,
            listening=isinstance(self._input, LiveInput) and self._input.listening,
        )

    def _next_chunk(self, request: DecisionsSinceRead) -> ReceivedChunk | None:
        """A file waits for the anchor once its first key is known. A live source cannot wait."""
        waits_for_anchor = self._first_is_decided and not self._started and not self._source.live
        if self._ended or waits_for_anchor:
            return None
        received = self._input.read(request)
        if received is not None:
            self._ended, self._down = received.chunk.last, received.chunk.down
            self._unsorted.append(received)
        if not self._first_is_decided:
            self._find_first(more_may_come=received is not None, stopping=request.stopping)
        return received

    def _sort(self, request: DecisionsSinceRead) -> list[SortedChunk]:
        """Once the source has ended, or is no longer read, every call still gives a step."""
        if self._first_is_decided and not self._started and request.anchor is not None:
            self._start(request.anchor)
        if not self._started:
            return []
        steps = []
        while self._unsorted:
            steps.append(self._sorter.feed(self._unsorted.popleft()))
        if not steps and (self._ended or (request.replay_only and not self._replaying)):
            progress = 1.0 if self._ended else None
            empty = Chunk(self.template, self._sorter.position, self._ended, progress)
            steps.append(self._sorter.feed(ReceivedChunk(empty)))
        return steps

    @property
    def _replaying(self) -> bool:
        return isinstance(self._input, LiveInput) and self._input.replaying

    @property
    def _first_is_decided(self) -> bool:
        return self._started or self._keyless or self._first is not None

    def _find_first(self, more_may_come: bool, stopping: bool) -> None:
        """Decide the first key. One or two rows cannot show that it is wild, so wait for more."""
        rows = [self.template, *(each.chunk.rows for each in self._unsorted)]
        readings = np.concatenate([self._counter.readings(each)[:FIRST_ROWS] for each in rows])
        enough = self._ended or sum(len(each) > 0 for each in rows) >= _FIRST_KEY_CHUNKS
        if len(readings) >= FIRST_ROWS or (len(readings) and (enough or not more_may_come)):
            self._first = self._counter.first_value(readings)
        elif (
            enough
            or any(each.floor > START for each in self._unsorted)
            or (stopping and any(len(each) for each in rows) and not more_may_come)
        ):
            # The counter has numbered no row, so the keys of the other kinds of event must serve.
            others = np.concatenate([each.key[:FIRST_ROWS] for each in rows])
            self._first = self._counter.first_value(others) if len(others) else None
            self._keyless = self._first is None

    def _start(self, anchor: Anchor) -> None:
        source = self._config.sources[anchor.source]
        wrap = source.wrap_keys
        if self._source.follows:
            wrap = Fraction(1 << (source.field_bits("number") or 0))
        self._sorter.start(self._first, anchor.key, wrap)
        self._started = True

    def save(self, saved: dict[str, Any]) -> None:
        """Write a checkpoint. This may wait for the disk, so it runs on a thread of its own."""
        saved = saved | {"first": self._first}
        with self._saving:
            if not self._lock.closed:
                checkpoint.save(self._checkpoint, saved, self._source.live)

    def save_excused(self, excused: ExcusedSilences) -> None:
        """This is apart from the checkpoint, since it must not wait for the next commit."""
        with self._saving:
            if not self._lock.closed:
                write_whole(self._excused_file, json.dumps(excused).encode())

    def trim(self, sorter: dict[str, Any]) -> None:
        """Free the spool before a checkpoint that has been saved."""
        if isinstance(self._input, LiveInput) and sorter["position"] is not None:
            self._input.trim(sorter["position"])

    def close(self, forget: bool, hand_over: bool = False) -> None:
        """Close the source. With `hand_over`, its sockets stay open for a successor in this run.

        With `forget`, the directory is removed too, because all rows are committed.
        """
        with self._saving:
            if self._holder and not hand_over:
                self._holder.release()
            self._input.close()
            self._lock.close()
        if forget:
            shutil.rmtree(self._directory, ignore_errors=True)
