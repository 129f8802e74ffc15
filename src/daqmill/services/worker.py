"""The worker: what the ATP, the unfolder, the mapper and the folder all do with a slice."""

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

# A slice that was lost twice may be what kills its workers, so it is next run in a sandbox.
SANDBOX_FROM_ATTEMPT = 2
# A worker that leaves waits this long for slices that were routed to it before the controller knew.
_LEAVE_AFTER_SECONDS = 5 * HEARTBEAT_SECONDS


class StageWorker(RunHandler):
    """A service that runs a stage on each slice that it gets, and sends it to the next stop."""

    def __init__(self, context: ServiceContext, outbox: Outbox) -> None:
        self.context, self.outbox = context, outbox
        self.committed = START
        self._in_hand: dict[tuple[int, int], pb.Slice] = {}  # by start and stage
        self._guard = Guard(context.watch)
        self.abandoned_components = self._guard.abandoned_components
        self._sandbox = Sandbox(context.config, context.name, context.sandbox_server)
        self._leaving_since: float | None = None
        counted = ("slices", "events", "bytes", "busy_seconds")
        self._totals = {f"{name}_total": 0.0 for name in counted}
        outbox.work("stage", self._start, self._started)

    def _start(self) -> None:
        self._run = self.context.plan.start(self.context.name)

    def _started(self, _: None) -> None:
        if self._leaving_since is None:
            self.pool = self.context.name

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        if envelope.HasField("flush"):
            self.committed = max(self.committed, envelope.flush.committed)
        elif envelope.HasField("batch"):
            self.process(envelope.batch.slice, envelope.batch.stage, lambda: payload)

    def process(self, slice_: pb.Slice, stage: int, contents: Callable[[], SliceContents]) -> None:
        """Run a stage on a slice. `contents` is called on the stage's thread."""
        if slice_.start < self.committed:
            return
        self._guard.abandoned_components.update(slice_.abandoned_components)
        earlier = self._in_hand.get((slice_.start, stage))
        if earlier is None:
            call = partial(self._run_stage, stage, contents, slice_.attempt >= SANDBOX_FROM_ATTEMPT)
            self.outbox.work("stage", call, partial(self._processed, slice_.start, stage))
        # Every attempt has the same result, but the latest has the route that is alive.
        if earlier is None or earlier.attempt < slice_.attempt:
            self._in_hand[slice_.start, stage] = slice_

    def _run_stage(
        self, stage: int, get: Callable[[], SliceContents], sandboxed: bool
    ) -> tuple[SliceContents, float]:
        began = time.perf_counter()
        contents = get()
        if sandboxed and (planned := self.context.plan.stages[stage]).has_user_code:
            optional = [node.name for node in planned.components if node.only_for_histograms]
            batch = self._sandbox.run(
                stage, contents.batch, optional, self._guard.abandoned_components
            )
            return replace(contents, batch=batch), time.perf_counter() - began
        self._sandbox.close_if_unused()
        batch = self._run(stage, contents.batch, self._guard)
        seconds = time.perf_counter() - began
        return SliceContents(batch, contents.reports, max(contents.seconds, seconds)), seconds

    def _processed(self, start: int, stage: int, result: tuple[SliceContents, float]) -> None:
        contents, seconds = result
        self._totals["slices_total"] += 1
        self._totals["events_total"] += contents.batch.counts.built("event")
        self._totals["busy_seconds_total"] += seconds
        slice_ = self._in_hand.pop((start, stage))
        self._totals["bytes_total"] += slice_.size
        to = slice_.route[stage + 1] if stage + 1 < len(slice_.route) else TAP
        self.outbox.send(to, contents, batch=pb.Batch(slice=slice_, stage=stage + 1))
        self.passed_on(slice_)

    def passed_on(self, slice_: pb.Slice) -> None:
        """This is called when a slice has been sent on."""

    def holds(self) -> Iterable[int]:
        return [start for start, _ in self._in_hand]

    def measure(self) -> dict[str, float]:
        calls = self._guard.calls + self._sandbox.calls
        return self._totals | {"slices_waiting": len(self._in_hand), PROGRESS_GAUGE: calls}

    def leave(self) -> bool:
        self.pool = ""
        if self._leaving_since is None or list(self.holds()):
            self._leaving_since = self.outbox.now
        return self.outbox.now - self._leaving_since > _LEAVE_AFTER_SECONDS

    def close(self, then: Callable[[Any], None]) -> None:
        self.outbox.work("close", self._sandbox.close, then)


def create(context: ServiceContext, handler: type[StageWorker] = StageWorker) -> Service:
    return ServiceHost(f"{context.name}.{context.replica}", context, handler)
