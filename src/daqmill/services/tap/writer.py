"""One of several taps: it writes the slices that reach it, when and as their lead says."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from daqmill.engine.service import TAP, Outbox, ignore
from daqmill.rows import START
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler
from daqmill.services.tap.writer_files import WriterFiles
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import SliceContents

_PREPARED_AHEAD = 2


class TapWriter(RunHandler):
    """It has at most one slice written and not committed, so each of its states can be the last."""

    pool = TAP

    def __init__(self, context: ServiceContext, outbox: Outbox) -> None:
        self._outbox, self._files, self._process = (
            outbox,
            WriterFiles(context, outbox.run),
            context.replica,
        )
        self._held: dict[
            int, tuple[pb.Slice, SliceContents]
        ] = {}  # by start, until they are committed
        self._committed, self._over = START, False
        self._begin(0)

    def _begin(self, epoch: int) -> None:
        self._written = pb.Written(process=self._process, epoch=epoch)
        self._known: set[int] = set()  # the slices that the lead has heard of
        self._built: dict[int, dict[str, int]] = {}  # those to write, with the events before each
        self._prepared: dict[int, dict[str, Any] | None] = {}
        self._wanted, self._open, self._busy = pb.WRITING, False, False

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        if envelope.HasField("batch") and envelope.batch.slice.start >= self._committed:
            self._held.setdefault(envelope.batch.slice.start, (envelope.batch.slice, payload))
            self._offer([envelope.batch.slice.start])
        elif envelope.HasField("orders") and envelope.orders.process == self._process:
            self._obey(envelope.orders)
        elif envelope.state.phase == pb.State.FAILED and not self._over:
            self.close(ignore)

    def _obey(self, orders: pb.Orders) -> None:
        if orders.epoch < self._written.epoch or self._over:
            return
        self._committed = max(self._committed, orders.committed)
        self._held = {at: held for at, held in self._held.items() if at >= self._committed}
        if orders.epoch > self._written.epoch:
            self._begin(orders.epoch)
            self._work("write", partial(self._files.open, orders.states), self._opened)
            self._offer(self._held)
        self._known = set(orders.known)
        self._built |= {slice_.start: dict(slice_.built) for slice_ in orders.slices}
        self._built = {at: built for at, built in self._built.items() if at >= self._committed}
        self._wanted = max(self._wanted, orders.step)
        self._go_on()

    def _offer(self, starts: Iterable[int]) -> None:
        for start in starts if self._written.epoch else ():
            slice_, contents = self._held[start]
            offer = pb.Offer(slice=slice_, epoch=self._written.epoch)
            self._outbox.send(TAP, _for_the_lead(contents), offer=offer)

    def _work(self, lane: str, call: Callable[[], Any], then: Callable[[Any], None]) -> None:
        written = self._written

        def done(result: Any) -> None:
            if self._written is written:  # else a new epoch has begun
                then(result)
                self._go_on()

        self._outbox.work(lane, call, done)

    def _opened(self, _: None) -> None:
        self._open = True

    def _go_on(self) -> None:
        if not self._open or self._over:
            return
        written, starts = self._written, sorted(self._built)
        uncommitted = written.HasField("start") and written.start >= self._committed
        starts = starts[uncommitted:]
        for start in starts[:_PREPARED_AHEAD]:
            if start not in self._prepared:
                self._prepared[start], batch = None, self._held[start][1].batch
                prepare = partial(self._files.prepare, batch, self._built[start])
                self._work("prepare", prepare, partial(self._prepared.__setitem__, start))
        if self._busy or uncommitted:
            return
        if written.HasField("start"):
            written.ClearField("start")
            self._work("write", self._files.settle, ignore)
        if starts and (prepared := self._prepared[starts[0]]) is not None:
            self._step(partial(self._files.write, prepared), start=starts[0])
        elif self._wanted > written.step:
            call = self._files.finish if written.step == pb.WRITING else self._files.settle
            self._step(call, step=written.step + 1)

    def _step(self, call: Callable[[], str | None], **news: Any) -> None:
        def done(states: str | None) -> None:
            self._busy = False
            self._prepared.pop(news.get("start", START), None)
            self._written.MergeFrom(pb.Written(states=states, **news))
            self._outbox.send(TAP, written=self._written)

        self._busy = True
        self._work("write", call, done)

    def beat(self) -> None:
        if not self._over:
            self._outbox.send(TAP, written=self._written)
            self._offer(self._held.keys() - self._known)

    def holds(self) -> Iterable[int]:
        return self._held

    def measure(self) -> dict[str, float]:
        return {"slices_waiting": len(self._held)}

    def close(self, then: Callable[[Any], None]) -> None:
        self._over = True
        self._outbox.work("write", self._files.close, then)


def _for_the_lead(contents: SliceContents) -> SliceContents:
    """Without the events, but for what processors have made of them."""
    tables = {}
    for level, table in contents.batch.tables.items():
        made = {name: c for name, c in table.collections.items() if name.startswith("processors/")}
        if made:
            tables[level] = replace(table, collections=made)
    return replace(contents, batch=replace(contents.batch, tables=tables))
