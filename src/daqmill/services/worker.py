"""The one loop of ATP, unfolder, mapper and folder: run a stage on a slice, and pass it on."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from daqmill.components.execution.guard import Guard
from daqmill.components.sandbox.trials import Sandbox
from daqmill.engine.service import TAP, Post, Service
from daqmill.rows import START
from daqmill.services.context import Context
from daqmill.services.host import Duty, Follower
from daqmill.services.protocol import BEAT, PROGRESS
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import Parcel

# A slice that was lost this often may be what kills its workers.
SANDBOX_FROM_ATTEMPT = 2


class Worker(Duty):
    def __init__(self, context: Context, post: Post) -> None:
        self.context, self.post = context, post
        self.committed = START
        self._working: dict[tuple[int, int], pb.Slice] = {}  # by start and stage
        self._guard = Guard(context.watch)
        self._sandbox = Sandbox(context.config, context.name, context.keepers)
        self._left: float | None = None
        counted = ("slices", "events", "bytes", "busy_seconds")
        self._done = {f"{name}_total": 0.0 for name in counted}
        post.work("stage", self._start, self._started)

    def _start(self) -> None:
        self._run = self.context.plan.start(self.context.name)

    def _started(self, _: None) -> None:
        if self._left is None:
            self.pool = self.context.name

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        if envelope.HasField("flush"):
            self.committed = max(self.committed, envelope.flush.committed)
        elif envelope.HasField("batch"):
            self.process(envelope.batch.slice, envelope.batch.stage, lambda: payload)

    def process(self, piece: pb.Slice, stage: int, parcel: Callable[[], Parcel]) -> None:
        if piece.start < self.committed:
            return
        earlier = self._working.get((piece.start, stage))
        if earlier is None:
            call = partial(self._step, stage, parcel, piece.attempt >= SANDBOX_FROM_ATTEMPT)
            self.post.work("stage", call, partial(self._processed, piece.start, stage))
        # Every attempt has the same result, but the latest has the route that is alive.
        if earlier is None or earlier.attempt < piece.attempt:
            self._working[piece.start, stage] = piece

    def _step(self, stage: int, get: Callable[[], Parcel], sandboxed: bool) -> tuple[Parcel, float]:
        began = time.perf_counter()
        parcel = get()
        if sandboxed and self.context.plan.stages[stage].foreign:
            batch = self._sandbox.run(stage, parcel.batch)
            return replace(parcel, batch=batch), time.perf_counter() - began
        self._sandbox.close_if_unused()
        batch = self._run(stage, parcel.batch, self._guard)
        seconds = time.perf_counter() - began
        return Parcel(batch, parcel.reports, max(parcel.seconds, seconds)), seconds

    def _processed(self, start: int, stage: int, result: tuple[Parcel, float]) -> None:
        parcel, seconds = result
        self._done["slices_total"] += 1
        self._done["events_total"] += parcel.batch.tally.get("levels/event/built", 0)
        self._done["busy_seconds_total"] += seconds
        piece = self._working.pop((start, stage))
        self._done["bytes_total"] += piece.size
        to = piece.route[stage + 1] if stage + 1 < len(piece.route) else TAP
        self.post.send(to, parcel, batch=pb.Batch(slice=piece, stage=stage + 1))
        self.passed_on(piece)

    def passed_on(self, piece: pb.Slice) -> None:
        pass

    def holds(self) -> Iterable[int]:
        return [start for start, _ in self._working]

    def measure(self) -> dict[str, float]:
        calls = self._guard.calls + self._sandbox.calls
        return self._done | {"slices_waiting": len(self._working), PROGRESS: calls}

    def leave(self) -> bool:
        self.pool = ""
        if self._left is None or list(self.holds()):
            self._left = self.post.now
        # Slices that were routed here before the controller heard may still be on their way.
        return self.post.now - self._left > 5 * BEAT

    def close(self, then: Callable[[Any], None]) -> None:
        self.post.work("close", self._sandbox.close, then)


def create(context: Context, duty: type[Worker] = Worker) -> Service:
    return Follower(f"{context.name}.{context.replica}", context, duty)
