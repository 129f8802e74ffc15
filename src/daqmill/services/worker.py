"""The one loop of ATP, unfolder, mapper and folder: run a stage on a slice, and pass it on."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from daqmill.components.execution.guard import Guard
from daqmill.components.sandbox.trials import Sandbox
from daqmill.engine.service import TAP, Outbox, Service
from daqmill.rows import START
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler, ServiceHost
from daqmill.services.protocol import HEARTBEAT_SECONDS, PROGRESS_GAUGE
from daqmill.wire import messages_pb2 as pb
from daqmill.wire.payloads import SliceContents

# A slice that was lost this often may be what kills its workers.
SANDBOX_FROM_ATTEMPT = 2


class Worker(RunHandler):
    def __init__(self, context: ServiceContext, outbox: Outbox) -> None:
        self.context, self.outbox = context, outbox
        self.committed = START
        self._working: dict[tuple[int, int], pb.Slice] = {}  # by start and stage
        self._guard = Guard(context.watch)
        self._sandbox = Sandbox(context.config, context.name, context.sandbox_server)
        self._left: float | None = None
        counted = ("slices", "events", "bytes", "busy_seconds")
        self._done = {f"{name}_total": 0.0 for name in counted}
        outbox.work("stage", self._start, self._started)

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

    def process(self, slice_: pb.Slice, stage: int, contents: Callable[[], SliceContents]) -> None:
        if slice_.start < self.committed:
            return
        earlier = self._working.get((slice_.start, stage))
        if earlier is None:
            call = partial(self._step, stage, contents, slice_.attempt >= SANDBOX_FROM_ATTEMPT)
            self.outbox.work("stage", call, partial(self._processed, slice_.start, stage))
        # Every attempt has the same result, but the latest has the route that is alive.
        if earlier is None or earlier.attempt < slice_.attempt:
            self._working[slice_.start, stage] = slice_

    def _step(
        self, stage: int, get: Callable[[], SliceContents], sandboxed: bool
    ) -> tuple[SliceContents, float]:
        began = time.perf_counter()
        contents = get()
        if sandboxed and self.context.plan.stages[stage].has_user_code:
            batch = self._sandbox.run(stage, contents.batch)
            return replace(contents, batch=batch), time.perf_counter() - began
        self._sandbox.close_if_unused()
        batch = self._run(stage, contents.batch, self._guard)
        seconds = time.perf_counter() - began
        return SliceContents(batch, contents.reports, max(contents.seconds, seconds)), seconds

    def _processed(self, start: int, stage: int, result: tuple[SliceContents, float]) -> None:
        contents, seconds = result
        self._done["slices_total"] += 1
        self._done["events_total"] += contents.batch.counts.built("event")
        self._done["busy_seconds_total"] += seconds
        slice_ = self._working.pop((start, stage))
        self._done["bytes_total"] += slice_.size
        to = slice_.route[stage + 1] if stage + 1 < len(slice_.route) else TAP
        self.outbox.send(to, contents, batch=pb.Batch(slice=slice_, stage=stage + 1))
        self.passed_on(slice_)

    def passed_on(self, slice_: pb.Slice) -> None:
        pass

    def holds(self) -> Iterable[int]:
        return [start for start, _ in self._working]

    def measure(self) -> dict[str, float]:
        calls = self._guard.calls + self._sandbox.calls
        return self._done | {"slices_waiting": len(self._working), PROGRESS_GAUGE: calls}

    def leave(self) -> bool:
        self.pool = ""
        if self._left is None or list(self.holds()):
            self._left = self.outbox.now
        # Slices that were routed here before the controller heard may still be on their way.
        return self.outbox.now - self._left > 5 * HEARTBEAT_SECONDS

    def close(self, then: Callable[[Any], None]) -> None:
        self.outbox.work("close", self._sandbox.close, then)


def create(context: ServiceContext, handler: type[Worker] = Worker) -> Service:
    return ServiceHost(f"{context.name}.{context.replica}", context, handler)
