"""All of a writer's I/O."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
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
        self._failure: BaseException | None = None

    def open(self, states: str) -> None:
        """Open the files, and undo all that came after `states`."""
        self.close()
        self._failure = None
        with writing(self._run.directory):
            path = self._run.directory / f".tap-{self._name or 0}.lock"
            self._open.enter_context(lock(path, "another tap is writing the same files"))
            self._sinks = SinkGroup(self._plan.outputs(self._run, json.loads(states), self._name))
        self._open.enter_context(closing(self._sinks))

    def encode(self, batch: Batch, events_before: Mapping[str, int]) -> dict[str, Any]:
        """This may run beside the other methods, and for several slices at once."""
        return self._sinks.prepare(batch.renumbered(events_before))

    def append(self, slices: Iterable[dict[str, Any]]) -> None:
        with self._writing():
            for encoded in slices:
                self._sinks.write(encoded)

    def sync(self) -> str:
        with self._writing():
            return json.dumps(self._sinks.sync())

    def finish(self) -> str:
        with self._writing():
            self._sinks.finish()
            return json.dumps(self._sinks.sync())

    def settle(self) -> None:
        with self._writing():
            self._sinks.settle()

    def close(self) -> None:
        self._open.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After one failure all calls fail, since a later state would lack what was not written."""
        if self._failure:
            raise self._failure
        try:
            with writing(self._run.directory):
                yield
        except BaseException as error:
            self._failure = error
            raise
