"""All of a writer's I/O: its own files of every output."""

import json
from collections.abc import Mapping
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
    """The sinks' states go in and out as JSON. Only the lead's journal makes one count."""

    def __init__(self, context: ServiceContext, run: pb.Run) -> None:
        self._run, self._plan, self._name = run_info(context, run), context.plan, context.name
        self._sinks, self._open = SinkGroup(), ExitStack()

    def open(self, states: str) -> None:
        """Undo all that came after `states`."""
        self.close()
        with writing(self._run.directory):
            path = self._run.directory / f".tap-{self._name}.lock"
            self._open.enter_context(lock(path, f"another tap:{self._name} is writing this run"))
            self._sinks = SinkGroup(self._plan.outputs(self._run, json.loads(states), self._name))
        self._open.enter_context(closing(self._sinks))

    def prepare(self, batch: Batch, built: Mapping[str, int]) -> dict[str, Any]:
        return self._sinks.prepare(batch.renumbered(built))

    def write(self, prepared: dict[str, Any]) -> str:
        with writing(self._run.directory):
            self._sinks.write(prepared)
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
