"""The tap that leads several: it numbers and commits as one alone does, and they write the outputs.

An epoch fences the writers. Whenever the lead or a writer starts again, all that is not committed
is forgotten, and the writers go back to the states in the journal.
"""

import json
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from daqmill.engine.service import Outbox
from daqmill.rows import END
from daqmill.services.context import ServiceContext
from daqmill.services.protocol import taps
from daqmill.services.tap.commit import PreparedSlice
from daqmill.services.tap.service import Tap
from daqmill.wire import messages_pb2 as pb


class CommitCoordinator(Tap):
    def __init__(self, context: ServiceContext, outbox: Outbox) -> None:
        super().__init__(context, outbox)
        self._writers = taps(context.config)[1:]
        self._most_ahead *= 2 * len(self._writers)
        self._processes: dict[str, str] = {}  # by address, the writers that have been heard
        self._fences = 0
        self._fence()

    def _fence(self) -> None:
        self._epoch, self._states, self._step = 0, "", pb.WRITING
        self._early, self._ahead, self._unwritten = {}, {}, []
        # By the start of a slice: who has it, the events before it, and the states after it.
        self._owners: dict[int, str] = {}
        self._numbered: dict[int, tuple[Any, dict[str, int]]] = {}
        self._synced: dict[int, str] = {}
        self._steps: dict[str, pb.Written] = {}
        self._fences += 1
        self._outbox.work("write", self._committer.fence, partial(self._fenced, self._fences))

    def _fenced(self, count: int, found: tuple[int, dict[str, Any], dict[str, int]]) -> None:
        if count == self._fences and self._committed is not None:
            self._epoch, self._states = found[0], json.dumps(found[1])
            self._next, self._built = self._committed.key, Counter(found[2])
            self._order(self._writers)

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        sender, offer = envelope.sender, envelope.offer
        if envelope.HasField("written") and not self._over:
            self._hear(sender, envelope.written)
        elif not envelope.HasField("offer"):
            super().receive(envelope, payload)
        elif offer.epoch == self._epoch and offer.slice.start >= self._next:
            self._owners.setdefault(offer.slice.start, sender)
            self._early.setdefault(offer.slice.start, (offer.slice, payload))
            self._prepare()

    def _hear(self, writer: str, written: pb.Written) -> None:
        before, self._processes[writer] = self._processes.get(writer), written.process
        if before is None:
            self._order([writer])
        elif before != written.process:
            self._fence()
        elif written.epoch == self._epoch > 0:
            if written.HasField("start") and written.start in self._numbered:
                self._synced[written.start] = written.states
            if written.step:
                self._steps[writer] = max(
                    written, self._steps.get(writer, written), key=lambda each: each.step
                )
            self._write()

    def _number(self, slice_: pb.Slice, contents: Any) -> None:
        self._numbered[slice_.start] = (contents, dict(self._built))
        super()._number(slice_, contents)
        self._order([self._owners[slice_.start]])

    def _prepared(self, prepared: PreparedSlice) -> None:
        if self._numbered.get(prepared.slice_.start, (None,))[0] is prepared.contents:
            super()._prepared(prepared)

    def _write(self) -> None:
        if self._writing or self._over or not self._epoch or self._committed is None:
            return
        ready, states = list[PreparedSlice](), dict[str, Any]()
        while self._unwritten and self._unwritten[0].slice_.start in self._synced:
            ready.append(self._unwritten.pop(0))
            states |= json.loads(self._synced[ready[-1].slice_.start])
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

    def _commit(self, call: Any, step: "pb.Step" = pb.WRITING) -> None:
        epoch = self._epoch

        def done(committed: pb.Committed) -> None:
            if epoch == self._epoch:
                self._step = max(self._step, step)
            self._written(committed)

        self._writing = True
        self._outbox.work("write", call, done)

    def _written(self, committed: pb.Committed) -> None:
        writers = {writer for start, writer in self._owners.items() if start < committed.key}
        for by_start in (self._owners, self._numbered, self._synced):
            for start in [start for start in by_start if start < committed.key]:
                del by_start[start]
        super()._written(committed)
        self._order(self._writers if committed.key == END else sorted(writers))

    def beat(self) -> None:
        super().beat()
        self._order(self._writers)

    def _order(self, writers: Iterable[str]) -> None:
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
                known=self._owners,
                step=self._step,
            )
            for start, (_, built) in self._numbered.items():
                if self._owners[start] == writer:
                    orders.slices.add(start=start, built=built)
            self._outbox.send(writer, orders=orders)

    def holds(self) -> Iterable[int]:
        """The writers do."""
        return ()
