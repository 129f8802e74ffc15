"""All of a writer's I/O."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from daqmill.data.batch import Batch
from daqmill.disk.directories import lock
from daqmill.services.context import ServiceContext
from daqmill.services.tap.commit import run_info
from daqmill.services.tap.disk import writing
from daqmill.services.tap.sinks import SinkGroup
from daqmill.wire import messages_pb2 as pb


class WriterFiles:
    """One writer's files of every output.

    Their states go in and out as JSON. A state counts only once it is in the journal.
    """

    def __init__(self, context: ServiceContext, run: pb.Run) -> None:
        self._run, self._plan, self._name = run_info(context, run), context.plan, context.name
        self._sinks, self._open = SinkGroup(), ExitStack()

    def open(self, states: str) -> None:
        """Open the files, and undo all that came after `states`."""
        self.close()
        with writing(self._run.directory):
            path = self._run.directory / f".tap-{self._name or 0}.lock"
            self._open.enter_context(lock(path, "another tap is writing the same files"))
            self._sinks = SinkGroup(self._plan.outputs(self._run, json.loads(states), self._name))
        self._open.enter_context(closing(self._sinks))

    def encode(self, batch: Batch, events_before: Mapping[str, int]) -> dict[str, Any]:
        """This may run beside the other methods, and for several slices at once."""
        return self._sinks.prepare(batch.renumbered(events_before))

    def append(self, slices: Iterable[dict[str, Any]]) -> None:
        with writing(self._run.directory):
            for encoded in slices:
                self._sinks.write(encoded)

    def append_and_sync(self, slices: Iterable[dict[str, Any]]) -> str:
        self.append(slices)
        with writing(self._run.directory):
            return json.dumps(self._sinks.sync())

    def finish(self) -> str:
        with writing(self._run.directory):
            self._sinks.finish()
            return json.dumps(self._sinks.sync())

    def settle(self) -> None:
        with writing(self._run.directory):
            self._sinks.settle()

    def close(self) -> None:
        self._open.close()
