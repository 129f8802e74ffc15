"""The tap's state machine for one run: it keeps one attempt of each slice, in order."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from daqmill.engine.service import CONTROLLER, Outbox
from daqmill.rows import END, START
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler
from daqmill.services.protocol import PROGRESS_GAUGE
from daqmill.services.tap.commit import Committer, PreparedSlice
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import SliceContents


class Tap(RunHandler):
    def __init__(self, context: ServiceContext, outbox: Outbox) -> None:
        self._outbox, self._committer = outbox, Committer(context, outbox.run)
        self._committed: pb.Committed | None = None  # unknown until the journal is open
        self._next = START  # where the next slice to prepare starts
        self._built: Counter[str] = Counter()  # by level, the events before that slice
        self._early: dict[int, tuple[pb.Slice, SliceContents]] = {}
        self._unwritten: list[PreparedSlice] = []
        self._ahead: dict[int, int] = {}  # by start: the sizes of numbered, uncommitted slices
        self._most_ahead = 3 * context.config.slice_size // 2
        self._viewing = False
        self._writing, self._over, self._failing = True, False, False
        outbox.work("write", self._committer.open, self._opened)

    def _opened(self, found: tuple[pb.Committed, dict[str, int]]) -> None:
        committed, built = found
        self._next, self._built = committed.key, Counter(built)
        self._early = {start: held for start, held in self._early.items() if start >= self._next}
        self._written(committed)

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        if envelope.HasField("batch") and envelope.batch.slice.start >= self._next:
            self._early.setdefault(envelope.batch.slice.start, (envelope.batch.slice, payload))
            self._prepare()
        elif envelope.state.phase == pb.State.FAILED and not self._failing:
            self._failing = self._over = True
            fail = partial(self._committer.fail, envelope.state.failure)
            self._outbox.work("write", fail, self._written)

    def _prepare(self) -> None:
        while self._committed is not None and not self._over and self._next in self._early:
            if sum(self._ahead.values()) > self._most_ahead:
                return
            self._number(*self._early.pop(self._next))

    def _number(self, slice_: pb.Slice, contents: SliceContents) -> None:
        prepare = partial(self._committer.prepare, slice_, contents, dict(self._built))
        self._outbox.work("prepare", prepare, self._prepared)
        self._ahead[slice_.start] = slice_.size
        self._next = END if slice_.last else slice_.end
        self._built.update(contents.batch.counts.built_by_level())

    def _prepared(self, prepared: PreparedSlice) -> None:
        self._unwritten.append(prepared)
        self._write()

    def _write(self) -> None:
        """All that is ready goes into one commit, so that a slow disk gets fewer of them."""
        ready = self._unwritten
        follows = ready and self._committed and ready[0].slice_.start == self._committed.key
        if follows and not self._writing and not self._over:
            self._writing, self._unwritten = True, []
            self._outbox.work("write", partial(self._committer.commit, ready, {}), self._written)

    def _written(self, committed: pb.Committed) -> None:
        self._writing, self._committed = False, committed
        self._ahead = {start: size for start, size in self._ahead.items() if start >= committed.key}
        if committed.status:
            self._view(committed)
        else:
            self._outbox.send(CONTROLLER, committed=committed)
        self._write()
        self._prepare()

    def beat(self) -> None:
        if self._committed is not None and not self._viewing:
            self._view(self._committed)

    def _view(self, committed: pb.Committed) -> None:
        """The view is no older than the commit that it travels with, which may be the last."""

        def viewed(view: dict[str, Any]) -> None:
            self._viewing = False
            self._outbox.send(CONTROLLER, view, committed=committed)

        self._viewing = True
        self._outbox.work("view", self._committer.view, viewed)

    def holds(self) -> Iterable[int]:
        return [*self._ahead, *self._early]

    def measure(self) -> dict[str, float]:
        waiting = len(self._ahead) + len(self._early)
        return {"slices_waiting": waiting, PROGRESS_GAUGE: self._committer.calls}

    def leave(self) -> bool:
        self._over = True
        return not self._writing

    def close(self, then: Callable[[Any], None]) -> None:
        self._over = True
        self._outbox.work("write", self._committer.close, then)
