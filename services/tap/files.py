"""All of a writer's I/O: its own files of every output."""

import json
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from daqmill.batch import Batch
from daqmill.engine.service import Context
from daqmill.folders import lock
from daqmill.outputs.sink import Sink
from daqmill.wire import messages_pb2 as pb

from .commit import run_info
from .disk import writing


class Files:
    """The sinks' states go in and out as JSON. Only the lead's journal makes one count."""

    def __init__(self, context: Context, run: pb.Run) -> None:
        self._run, self._plan, self._name = run_info(context, run), context.plan, context.name
        self._sinks: dict[str, Sink] = {}
        self._open = ExitStack()

    def open(self, states: str) -> None:
        """Undo all that came after `states`."""
        self.close()
        with writing(self._run.folder):
            path = self._run.folder / f".tap-{self._name}.lock"
            self._open.enter_context(lock(path, f"another tap:{self._name} is writing this run"))
            self._sinks = self._plan.outputs(self._run, json.loads(states), self._name)
        for sink in self._sinks.values():
            self._open.enter_context(closing(sink))

    def prepare(self, batch: Batch, built: Mapping[str, int]) -> dict[str, Any]:
        batch = batch.renumbered(built)
        return {name: sink.prepare(batch) for name, sink in self._sinks.items()}

    def write(self, prepared: dict[str, Any]) -> str:
        with writing(self._run.folder):
            for name, sink in self._sinks.items():
                sink.write(prepared[name])
            return self._sync()

    def finish(self) -> str:
        with writing(self._run.folder):
            for sink in self._sinks.values():
                sink.finish()
            return self._sync()

    def settle(self) -> None:
        with writing(self._run.folder):
            for sink in self._sinks.values():
                sink.settle()

    def close(self) -> None:
        self._open.close()

    def _sync(self) -> str:
        return json.dumps({name: sink.sync() for name, sink in self._sinks.items()})
