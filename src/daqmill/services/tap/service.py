"""The tap's state machine for one run: it keeps one attempt of each slice, in order."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from daqmill.engine.service import CONTROLLER, Post
from daqmill.rows import END, START
from daqmill.services.context import Context
from daqmill.services.host import Duty
from daqmill.services.protocol import PROGRESS
from daqmill.services.tap.commit import Committer, Prepared
from daqmill.services.tap.summary import built_by_level
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import Parcel


class Tap(Duty):
    def __init__(self, context: Context, post: Post) -> None:
        self._post, self._committer = post, Committer(context, post.run)
        self._committed: pb.Committed | None = None  # unknown until the journal is open
        self._next = START  # where the next slice to prepare starts
        self._built: Counter[str] = Counter()  # by level, the events before that slice
        self._early: dict[int, tuple[pb.Slice, Parcel]] = {}
        self._unwritten: list[Prepared] = []
        self._ahead: dict[int, int] = {}  # by start: the sizes of numbered, uncommitted slices
        self._most_ahead = 3 * context.config.slice_size // 2
        self._viewing = False
        self._writing, self._over, self._failing = True, False, False
        post.work("write", self._committer.open, self._opened)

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
            self._post.work("write", fail, self._written)

    def _prepare(self) -> None:
        while self._committed is not None and not self._over and self._next in self._early:
            if sum(self._ahead.values()) > self._most_ahead:
                return
            self._number(*self._early.pop(self._next))

    def _number(self, piece: pb.Slice, parcel: Parcel) -> None:
        prepare = partial(self._committer.prepare, piece, parcel, dict(self._built))
        self._post.work("prepare", prepare, self._prepared)
        self._ahead[piece.start] = piece.size
        self._next = END if piece.last else piece.end
        self._built.update(built_by_level(parcel.batch.tally))

    def _prepared(self, prepared: Prepared) -> None:
        self._unwritten.append(prepared)
        self._write()

    def _write(self) -> None:
        """All that is ready goes into one commit, so that a slow disk gets fewer of them."""
        ready = self._unwritten
        follows = ready and self._committed and ready[0].piece.start == self._committed.key
        if follows and not self._writing and not self._over:
            self._writing, self._unwritten = True, []
            self._post.work("write", partial(self._committer.commit, ready, {}), self._written)

    def _written(self, committed: pb.Committed) -> None:
        self._writing, self._committed = False, committed
        self._ahead = {start: size for start, size in self._ahead.items() if start >= committed.key}
        if committed.status:
            self._view(committed)
        else:
            self._post.send(CONTROLLER, committed=committed)
        self._write()
        self._prepare()

    def beat(self) -> None:
        if self._committed is not None and not self._viewing:
            self._view(self._committed)

    def _view(self, committed: pb.Committed) -> None:
        """The view is no older than the commit that it travels with, which may be the last."""

        def viewed(view: dict[str, Any]) -> None:
            self._viewing = False
            self._post.send(CONTROLLER, view, committed=committed)

        self._viewing = True
        self._post.work("view", self._committer.view, viewed)

    def holds(self) -> Iterable[int]:
        return [*self._ahead, *self._early]

    def measure(self) -> dict[str, float]:
        waiting = len(self._ahead) + len(self._early)
        return {"slices_waiting": waiting, PROGRESS: self._committer.calls}

    def leave(self) -> bool:
        self._over = True
        return not self._writing

    def close(self, then: Callable[[Any], None]) -> None:
        self._over = True
        self._post.work("write", self._committer.close, then)
