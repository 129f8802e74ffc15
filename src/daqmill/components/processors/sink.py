"""The sink through which the tap calls a processor's `begin`, `ordered` and `end`."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any

import awkward as ak
from awkward.errors import FieldNotFoundError

from daqmill.components.execution.guard import Guard
from daqmill.components.execution.inputs import picked, run_field
from daqmill.components.execution.slice_state import layout_of
from daqmill.components.model.nodes import (
    ProcessorNode,
)
from daqmill.components.model.run_number import REMEDY, UNCLEAR
from daqmill.components.processors import states
from daqmill.config.schema import Config
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.batch import Batch
from daqmill.errors import RunError, user_traceback
from daqmill.outputs.selection import selected
from daqmill.outputs.sink import RunInfo
from daqmill.rows import PHYSICS
from daqmill.units import SECOND

log = logging.getLogger(__name__)

# `ordered` fails the run only after this many timeouts. No event can be set aside here, so a
# passing stall must not count as a hang.
_TIMEOUTS_TO_FAIL = 10


class _ProcessorThread:
    """The thread that calls all methods of one processor. It is left behind if it hangs."""

    def __init__(self, where: str, timeout: float) -> None:
        self._where, self._timeout = where, timeout
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=where, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        for call, result in iter(self._calls.get, None):
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)

    def __call__(self, method: str, call: Callable[[], Any]) -> Any:
        """Only `ordered` has a deadline: the others may load a model, or make a fit."""
        self._calls.put((call, result := Future[Any]()))
        for timeouts in count(1):
            if wait([result], self._timeout).done:
                break
            stuck = f"{self._where} has been in `{method}` for {timeouts * self._timeout:g} s"
            if method == "ordered" and timeouts == _TIMEOUTS_TO_FAIL:
                raise RunError(f"{stuck}; mend it, or raise its `timeout`:\n{self._stack()}")
            log.warning("%s; nothing is written meanwhile", stuck)
        if (error := result.exception()) is not None:
            # The state may be half changed by now, so the run cannot go on without the event.
            raise RunError(f"{self._where} failed in `{method}`:\n{user_traceback(error)}")
        return result.result()

    def _stack(self) -> str:
        # Despite its underscore, this is the documented way to see the stack of another thread.
        frames = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])
        theirs = [frame for frame in frames if frame.filename not in (__file__, threading.__file__)]
        return "".join(traceback.format_list(theirs))

    def close(self) -> None:
        self._calls.put(None)


class _ProcessorRun:
    """The argument `run` of a processor's `begin` and `end`."""

    def __init__(self, config: Config, run: RunInfo) -> None:
        self.folder, self.config, self.started = run.directory, config, run.started
        self._numbers = run.data_runs or (run.number,)

    @property
    def number(self) -> int:
        if len(self._numbers) > 1:
            raise RunError(f"it reads `run.number`, but {UNCLEAR}; {REMEDY}")
        return self._numbers[0]


class ProcessorSink:
    """The sink of one processor. Its `state` is committed and restored with the outputs."""

    def __init__(self, node: ProcessorNode, config: Config, run: RunInfo, state: Any) -> None:
        self._config = config
        self._node, self._run, self._timeout = node, run, node.section.timeout / SECOND
        self._per_event = node.code.is_for_one_event
        self._ended = bool(state and state["ended"])
        self._call, self._guard = _ProcessorThread(node.where, self._timeout), Guard()
        try:
            self._processor = self._call("__init__", partial(node.code.target, **node.code.values))
            if state:
                self._processor.state = states.restored(state["state"])
            else:
                self._hook("begin")
        except RunError:
            self.close()
            raise

    @property
    def calls(self) -> int:
        """The number of calls of `ordered` that have ended."""
        return self._guard.calls

    def _hook(self, method: str) -> None:
        if hasattr(self._processor, method):
            self._call(
                method,
                partial(getattr(self._processor, method), _ProcessorRun(self._config, self._run)),
            )

    def prepare(self, batch: Batch) -> tuple[Layout, Layout] | None:
        node, config = self._node, self._config
        table = batch.tables[node.level]
        chosen = selected(table, node.section.select, list(config.triggers))
        chosen = chosen & ((table.kind == PHYSICS) | (node.level in config.conditions))
        if not chosen.any():
            return None
        rows = picked(chosen)
        results = arrays.take(layout_of(table.collections[node.outputs[node.name]]), rows)
        key = table.key[rows]
        run = run_field(batch, len(key))
        keys = arrays.records(**run, entry=table.entry[rows], index=table.index[rows], key=key)
        return arrays.without_option(results), keys

    def write(self, prepared: tuple[Layout, Layout] | None) -> None:
        def piece(first: int, stop: int) -> None:
            if prepared and stop > first:
                parts = [ak.Array(arrays.take(rows, slice(first, stop))) for rows in prepared]
                self._call("ordered", partial(self._ordered, *parts))

        self._ended = False
        if prepared:
            self._guard.run(self._node.name, prepared[1].length, piece, self._timeout)

    def _ordered(self, results: ak.Array, keys: ak.Array) -> None:
        pairs = zip(results, keys, strict=True) if self._per_event else [(results, keys)]
        try:
            for pair in pairs:
                self._processor.ordered(*pair)
        except (AttributeError, FieldNotFoundError) as error:
            if "run" not in keys.fields:
                error.add_note(f"There is no `keys.run`, because {UNCLEAR}; {REMEDY}.")
            raise

    def finish(self) -> None:
        if not self._ended:
            self._hook("end")
            self._ended = True

    def sync(self) -> Any:
        try:
            text = states.saved(getattr(self._processor, "state", None))
        except (ValueError, RecursionError) as error:
            raise RunError(f"{self._node.where}: its `state` cannot be saved: {error}") from None
        return {"state": text, "ended": self._ended}

    def settle(self) -> None:
        pass

    def close(self) -> None:
        self._call.close()
