"""The ordered part of a processor, and its hooks, as a sink of the tap."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import awkward as ak
import numpy as np

from daqmill import arrays
from daqmill.batch import Batch
from daqmill.components.graph import Node
from daqmill.components.inputs import picked
from daqmill.components.work import layout_of
from daqmill.errors import RunError
from daqmill.outputs.selection import selected
from daqmill.outputs.sink import RunInfo
from daqmill.rows import PHYSICS


class ProcessorSink:
    """The processor's `state` attribute is committed with the outputs, and restored with them."""

    def __init__(self, node: Node, run: RunInfo, state: Any) -> None:
        assert node.code
        self._node, self._run = node, run
        self._per_event = node.code.declared.per_event or node.code.declared.compiled
        self._ended = bool(state and state["ended"])
        with self._calling("__init__"):
            self._processor = node.code.target(**node.code.values)
        if state:
            self._processor.state = json.loads(state["state"])
        else:
            self._hook("begin")

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        """The state may be half changed by now, so the run cannot go on without the event."""
        try:
            yield
        except (Exception, SystemExit):
            where = self._node.where
            raise RunError(f"{where} failed in `{method}`:\n{traceback.format_exc()}") from None

    def _hook(self, method: str) -> None:
        if hasattr(self._processor, method):
            with self._calling(method):
                getattr(self._processor, method)(self._run)

    def prepare(self, batch: Batch) -> tuple[ak.Array, ak.Array] | None:
        node, config = self._node, self._run.config
        table = batch.tables[node.level]
        chosen = selected(table, node.section.select, list(config.triggers))
        chosen = chosen & ((table.kind == PHYSICS) | (node.level in config.conditions))
        if not chosen.any():
            return None
        rows = picked(chosen)
        results = arrays.take(layout_of(table.collections[node.outputs[node.name]]), rows)
        key = table.key[rows]
        run = np.full(len(key), batch.run)
        keys = arrays.records(run=run, entry=table.entry[rows], index=table.index[rows], key=key)
        return ak.Array(arrays.certain(results)), ak.Array(keys)

    def write(self, prepared: tuple[ak.Array, ak.Array] | None) -> None:
        if prepared is not None:
            with self._calling("ordered"):
                for results, keys in zip(*prepared, strict=True) if self._per_event else [prepared]:
                    self._processor.ordered(results, keys)

    def finish(self) -> None:
        if not self._ended:
            self._hook("end")
            self._ended = True

    def sync(self) -> Any:
        try:
            text = json.dumps(getattr(self._processor, "state", None), default=lambda a: a.tolist())
        except (AttributeError, TypeError, ValueError):
            raise RunError(
                f"{self._node.where}: its `state` must be JSON: numbers, text, lists and dicts"
            ) from None
        return {"state": text, "ended": self._ended}

    def settle(self) -> None:
        pass

    def close(self) -> None:
        pass
