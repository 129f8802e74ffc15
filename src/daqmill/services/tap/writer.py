"""Encodes the slices that reach it and appends them to its files, as the coordinator orders."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

from daqmill.disk.linux import usable_cores
from daqmill.engine.service import TAP, Outbox, ignore
from daqmill.rows import START
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler
from daqmill.services.tap.writer_files import WriterFiles
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import SliceContents


@dataclass
class _HeldSlice:
    """A slice that a writer keeps until it is committed, in case it has to be written again."""

    slice_: pb.Slice
    contents: SliceContents
    events_before: dict[str, int] | None = None  # by level; set once it is to be written here
    encoding: bool = False  # its encoding has begun
    encoded: dict[str, Any] | None = None  # by output, until it is appended
    appended: bool = False


class TapWriter(RunHandler):
    """The part of the tap that writes one series of files for each output.

    It syncs its files and reports their state, and goes on appending while that state is
    committed. The coordinator can commit only a state that lies at the end of slices without a
    gap, so the writer syncs before it appends a slice that does not follow the one before. Each
    task is queued as soon as it is due, so that the disk need not wait between two of them.
    """

    pool = TAP

    def __init__(self, context: ServiceContext, outbox: Outbox) -> None:
        # A new value tells the coordinator that the files must be cut back to the last commit.
        # The name of a service would not do, since it stays the same through a restart.
        self._outbox, self._process = outbox, secrets.token_hex(8)
        self._files = WriterFiles(context, outbox.run)
        self._encoding_queues = cycle(f"encode {number}" for number in range(usable_cores()))
        # Enough to keep every core encoding, while it bounds the memory that encoded slices take.
        self._most_bytes_ahead = usable_cores() * context.config.slice_size
        # Small slices share a sync. Large ones do not wait for each other, since the SEBs cannot
        # read on until they are committed.
        self._bytes_per_sync = context.config.slice_size // 2
        self._slices: dict[int, _HeldSlice] = {}  # by start
        self._committed, self._over = START, False
        self._begin_epoch(0)
        self.beat()

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        if envelope.HasField("batch") and envelope.batch.slice.start >= self._committed:
            slice_ = envelope.batch.slice
            self._slices.setdefault(slice_.start, _HeldSlice(slice_, payload))
            self._offer([slice_.start])
        elif envelope.HasField("orders") and envelope.orders.process == self._process:
            self._on_orders(envelope.orders)
        elif envelope.state.phase == pb.State.FAILED and not self._over:
            self.close(ignore)

    def beat(self) -> None:
        if not self._over:
            self._outbox.send(TAP, written=self._written)
            self._offer(self._slices.keys() - self._known)

    def holds(self) -> Iterable[int]:
        return self._slices

    def measure(self) -> dict[str, float]:
        return {"slices_waiting": len(self._slices)}

    def close(self, then: Callable[[Any], None]) -> None:
        self._over = True
        self._outbox.work("write", self._files.close, then)

    def _begin_epoch(self, epoch: int) -> None:
        self._written = pb.Written(process=self._process, epoch=epoch)
        self._slices = {at: _HeldSlice(s.slice_, s.contents) for at, s in self._slices.items()}
        self._known: set[int] = set()  # the slices that the coordinator has heard of
        self._unsynced: pb.Slice | None = None  # the last slice appended since the last sync
        self._unsynced_bytes = 0
        self._wanted_step, self._open = pb.WRITING, False
        self._reporting = False  # a task is under way whose states are to be reported

    def _on_orders(self, orders: pb.Orders) -> None:
        if orders.epoch < self._written.epoch or self._over:
            return
        self._committed = max(self._committed, orders.committed)
        self._slices = {at: held for at, held in self._slices.items() if at >= self._committed}
        if orders.epoch > self._written.epoch:
            self._begin_epoch(orders.epoch)
            self._work("write", partial(self._files.open, orders.states), self._on_open)
            self._offer(self._slices)
        self._known = set(orders.known)
        for numbered in orders.slices:
            if held := self._slices.get(numbered.start):
                held.events_before = dict(numbered.built)
        self._wanted_step = max(self._wanted_step, orders.step)
        self._go_on()

    def _offer(self, starts: Iterable[int]) -> None:
        for start in starts if self._written.epoch else ():
            held = self._slices[start]
            offer = pb.Offer(slice=held.slice_, epoch=self._written.epoch)
            self._outbox.send(TAP, _without_events(held.contents), offer=offer)

    def _work(self, queue: str, call: Callable[[], Any], then: Callable[[Any], None]) -> None:
        written = self._written

        def done(result: Any) -> None:
            if self._written is written:  # otherwise a new epoch has begun
                then(result)
                self._go_on()

        self._outbox.work(queue, call, done)

    def _on_open(self, _: None) -> None:
        self._open = True

    def _go_on(self) -> None:
        if not self._open or self._over:
            return
        in_order = (self._slices[start] for start in sorted(self._slices))
        due = [held for held in in_order if held.events_before is not None and not held.appended]
        bytes_ahead = 0
        for held in due:
            if bytes_ahead < self._most_bytes_ahead and not held.encoding:
                self._encode(held)
            bytes_ahead += held.slice_.size
        self._write(due)

    def _encode(self, held: _HeldSlice) -> None:
        def done(encoded: dict[str, Any]) -> None:
            held.encoded = encoded

        held.encoding = True
        batch = replace(held.contents.batch, last=held.slice_.last)
        encode = partial(self._files.encode, batch, held.events_before or {})
        self._work(next(self._encoding_queues), encode, done)

    def _write(self, due: list[_HeldSlice]) -> None:
        """Queue the next tasks on the files, if there are any."""
        written = self._written
        if written.HasField("start") and written.start < self._committed:
            written.ClearField("start")
            self._work("write", self._files.settle, ignore)
        self._append(due)
        if self._reporting or written.HasField("start"):  # the last state is not committed yet
            return
        if self._unsynced is not None:
            start, self._unsynced, self._unsynced_bytes = self._unsynced.start, None, 0
            self._report(self._files.sync, start=start)
            self._append([held for held in due if not held.appended])
        elif self._wanted_step > written.step:
            call = self._files.finish if written.step == pb.WRITING else self._files.settle
            self._report(call, step=written.step + 1)

    def _append(self, due: list[_HeldSlice]) -> None:
        """Queue those of the slices that can share the next sync."""
        encoded = []
        for held in due:
            follows = self._unsynced is None or self._unsynced.end == held.slice_.start
            if held.encoded is None or not follows or self._unsynced_bytes > self._bytes_per_sync:
                break
            encoded.append(held.encoded)
            self._unsynced_bytes += held.slice_.size
            held.encoded, held.appended, self._unsynced = None, True, held.slice_
        if encoded:
            self._work("write", partial(self._files.append, encoded), ignore)

    def _report(self, call: Callable[[], str | None], **news: Any) -> None:
        """Once `call` is done, report `news` with the states that it returns."""

        def done(states: str | None) -> None:
            self._reporting = False
            self._written.MergeFrom(pb.Written(states=states, **news))
            self._outbox.send(TAP, written=self._written)

        self._reporting = True
        self._work("write", call, done)


def _without_events(contents: SliceContents) -> SliceContents:
    """What the coordinator needs of a slice: its counts, and what processors have made of it."""
    tables = {}
    for level, table in contents.batch.tables.items():
        made = {name: c for name, c in table.collections.items() if name.startswith("processors/")}
        if made:
            tables[level] = replace(table, collections=made)
    return replace(contents, batch=replace(contents.batch, tables=tables))
