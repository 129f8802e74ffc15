"""The service at the address `tap`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from daqmill.engine.service import Outbox
from daqmill.runs.plots.contents import RunContents
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler
from daqmill.services.protocol import PROGRESS_GAUGE
from daqmill.services.tap.coordinator import CommitCoordinator
from daqmill.services.tap.writer import TapWriter
from daqmill.wire import messages_pb2 as pb


class Tap(RunHandler):
    """The commit coordinator of a run, and its writer unless the run has several.

    The two exchange the same messages as they would from separate processes.
    """

    def __init__(self, context: ServiceContext, outbox: Outbox) -> None:
        self._coordinator = CommitCoordinator(context, outbox)
        self._writer = RunHandler()
        if not context.config.writers:
            self._writer = TapWriter(replace(context, name=""), outbox)

    def receive(self, envelope: pb.Envelope, payload: Any) -> None:
        self._coordinator.receive(envelope, payload)
        self._writer.receive(envelope, payload)

    def beat(self) -> None:
        self._coordinator.beat()
        self._writer.beat()

    def contents(self) -> RunContents | None:
        """What there is to plot, while the run is open. Any thread may ask."""
        return self._coordinator.contents()

    def holds(self) -> Iterable[int]:
        return self._writer.holds()

    def measure(self) -> dict[str, float]:
        coordinator = self._coordinator
        own = {"slices_waiting": coordinator.waiting, PROGRESS_GAUGE: coordinator.processor_calls}
        return own | self._writer.measure()

    def leave(self) -> bool:
        return self._coordinator.leave()

    def close(self, then: Callable[[Any], None]) -> None:
        still_open = [self._writer, self._coordinator]

        def closed(_: None) -> None:
            still_open.pop()
            if not still_open:
                then(None)

        self._writer.close(closed)
        self._coordinator.close(closed)
