"""Numbers the events that the writers hold, and commits what they have written, in key order.

An epoch begins whenever the coordinator or a writer starts again. All that is not committed is
then forgotten, and the writers cut their files back to the states in the journal.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from daqmill.engine.service import CONTROLLER, Outbox
from daqmill.rows import END, START
from daqmill.runs.plots.contents import RunContents
from daqmill.services.context import ServiceContext
from daqmill.services.protocol import taps
from daqmill.services.tap.commit import JournalCommitter, PreparedSlice
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import SliceContents


@dataclass
class _OfferedSlice:
    """A slice that a writer holds, and that is not committed yet."""

    slice_: pb.Slice
    contents: SliceContents  # without the events
    writer: str
    events_before: dict[str, int] | None = None  # by level; set when the slice is numbered
    prepared: PreparedSlice | None = None  # for the coordinator's own sinks
    states: str | None = None  # of the writer's files, if it synced them just after this slice

    @property
    def next_start(self) -> int:
        return END if self.slice_.last else self.slice_.end


class CommitCoordinator:
    """The part of the tap that keeps the order of the slices and decides what is committed."""

    def __init__(self, context: ServiceContext, outbox: Outbox) -> None:
        self._outbox, self._committer = outbox, JournalCommitter(context, outbox.run)
        addresses = taps(context.config)
        self._writers = addresses[1:] or addresses
        self._processes: dict[str, str] = {}  # by address, the writers that have been heard
        self._committed: pb.Committed | None = None  # unknown until the journal is open
        self._next_start = START  # of the next slice to number
        self._events_before: Counter[str] = Counter()  # by level, the events before that slice
        self._epochs_begun = 0
        self._committing, self._viewing = True, False
        self._over = self._failing = False
        outbox.work("commit", self._committer.open, self._on_commit)
        self._begin_epoch()

    @property
    def waiting(self) -> int:
        """The number of slices that are offered and not committed."""
        return len(self._slices)

    @property
    def processor_calls(self) -> int:
        return self._committer.calls

    def contents(self) -> RunContents | None:
        return self._committer.contents()

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        if envelope.HasField("written") and not self._over:
            self._on_written(envelope.sender, envelope.written)
        elif envelope.HasField("offer"):
            self._on_offer(envelope.sender, envelope.offer, payload)
        elif envelope.state.phase == pb.State.FAILED and not self._failing:
            self._failing = self._over = True
            fail = partial(self._committer.fail, envelope.state.failure)
            self._outbox.work("commit", fail, self._on_commit)

    def beat(self) -> None:
        if self._committed is not None and not self._viewing:
            self._send_view(self._committed)
        self._send_orders(self._writers)

    def leave(self) -> bool:
        """Commit no more. Returns whether the last commit has ended."""
        self._over = True
        return not self._committing

    def close(self, then: Callable[[Any], None]) -> None:
        self._over = True
        self._outbox.work("commit", self._committer.close, then)

    def _begin_epoch(self) -> None:
        self._epoch, self._states, self._step = 0, "", pb.WRITING  # 0 until it is in the journal
        self._slices: dict[int, _OfferedSlice] = {}  # by start
        self._steps: dict[str, pb.Written] = {}  # how far each writer is with the end of the run
        self._epochs_begun += 1
        then = partial(self._on_epoch, self._epochs_begun)
        self._outbox.work("commit", self._committer.begin_epoch, then)

    def _on_epoch(self, count: int, found: tuple[int, dict[str, Any], dict[str, int]]) -> None:
        if count == self._epochs_begun and self._committed is not None:
            self._epoch, states, events = found
            self._states, self._events_before = json.dumps(states), Counter(events)
            self._next_start = self._committed.key
            self._send_orders(self._writers)

    def _on_offer(self, writer: str, offer: pb.Offer, contents: SliceContents) -> None:
        """The first attempt at a slice that is offered is the one that is written."""
        if offer.epoch != self._epoch or offer.slice.start < self._next_start or self._over:
            return
        self._slices.setdefault(offer.slice.start, _OfferedSlice(offer.slice, contents, writer))
        writers = set()
        while offered := self._slices.get(self._next_start):
            offered.events_before = before = dict(self._events_before)
            self._events_before.update(offered.contents.batch.counts.built_by_level())
            self._next_start = offered.next_start
            prepare = partial(self._committer.prepare, offered.slice_, offered.contents, before)
            self._outbox.work("commit", prepare, partial(self._on_prepared, offered))
            writers.add(offered.writer)
        self._send_orders(sorted(writers))

    def _on_prepared(self, offered: _OfferedSlice, prepared: PreparedSlice) -> None:
        offered.prepared = prepared
        self._commit_what_is_ready()

    def _on_written(self, writer: str, written: pb.Written) -> None:
        known, self._processes[writer] = self._processes.get(writer), written.process
        if known is None:
            self._send_orders([writer])
        elif known != written.process:
            self._begin_epoch()
        elif written.epoch == self._epoch > 0:
            if written.HasField("start") and written.start in self._slices:
                self._slices[written.start].states = written.states
            if written.step > self._steps.get(writer, pb.Written()).step:
                self._steps[writer] = written
            self._commit_what_is_ready()

    def _commit_what_is_ready(self) -> None:
        if self._committing or self._over or not self._epoch or self._committed is None:
            return
        ready, states = self._synced_slices(self._committed.key)
        reached = [each for each in self._steps.values() if each.step == self._step]
        if ready:
            self._commit(partial(self._committer.commit, ready, states))
        elif len(reached) < len(self._writers) or self._committed.status:
            return
        elif self._step == pb.FINISHED:
            for written in reached:
                states |= json.loads(written.states)
            self._commit(partial(self._committer.commit, [], states), pb.SETTLED)
        else:
            self._commit(self._committer.conclude)

    def _synced_slices(self, start: int) -> tuple[list[PreparedSlice], dict[str, Any]]:
        """The slices from `start` on that are on disk, and the writers' states after them.

        A writer that has several slices in a row reports a state only after the last of them.
        """
        ready, states = list[PreparedSlice](), dict[str, Any]()
        in_a_row, writer = list[PreparedSlice](), ""
        while (offered := self._slices.get(start)) and offered.prepared:
            if in_a_row and offered.writer != writer:
                break
            in_a_row.append(offered.prepared)
            start, writer = offered.next_start, offered.writer
            if offered.states is not None:
                ready, in_a_row = ready + in_a_row, []
                states |= json.loads(offered.states)
        return ready, states

    def _commit(self, call: Callable[[], pb.Committed], next_step: "pb.Step" = pb.WRITING) -> None:
        epoch = self._epoch

        def done(committed: pb.Committed) -> None:
            if epoch == self._epoch:
                self._step = max(self._step, next_step)
            self._on_commit(committed)

        self._committing = True
        self._outbox.work("commit", call, done)

    def _on_commit(self, committed: pb.Committed) -> None:
        self._committing, self._committed = False, committed
        done = [self._slices.pop(start) for start in list(self._slices) if start < committed.key]
        if committed.status:
            self._send_view(committed)
        else:
            self._outbox.send(CONTROLLER, committed=committed)
        writers = sorted({offered.writer for offered in done})
        self._send_orders(self._writers if committed.key == END else writers)
        self._commit_what_is_ready()

    def _send_view(self, committed: pb.Committed) -> None:
        """Send a commit with a view of the run that is no older than it, as it may be the last."""

        def viewed(view: dict[str, Any]) -> None:
            self._viewing = False
            self._outbox.send(CONTROLLER, view, committed=committed)

        self._viewing = True
        self._outbox.work("view", self._committer.view, viewed)

    def _send_orders(self, writers: Iterable[str]) -> None:
        if not self._epoch or self._over or self._committed is None:
            return
        if self._committed.key == END:
            self._step = max(self._step, pb.FINISHED)
        for writer in filter(self._processes.__contains__, writers):
            orders = pb.Orders(
                process=self._processes[writer],
                epoch=self._epoch,
                states=self._states,
                committed=self._committed.key,
                known=self._slices,
                step=self._step,
            )
            for start, offered in self._slices.items():
                if offered.writer == writer and offered.events_before is not None:
                    orders.slices.add(start=start, built=offered.events_before)
            self._outbox.send(writer, orders=orders)
