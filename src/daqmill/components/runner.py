"""Runs the nodes of a stage on a batch."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from daqmill.components import histograms
from daqmill.components.conditions.intervals import Intervals
from daqmill.components.execution import (
    calls,
    empty_timeslices,
    inputs,
    stepwise,
    unclaimed,
    unfolding,
)
from daqmill.components.execution.guard import Guard
from daqmill.components.execution.slice_state import SliceState
from daqmill.components.model import run_number
from daqmill.components.model.graph import Graph, Node
from daqmill.components.model.randomness import Random, seeds
from daqmill.components.model.run_number import REMEDY, UNCLEAR
from daqmill.components.model.stage import Stage
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.batch import Batch
from daqmill.data.kernel import Bool
from daqmill.errors import RunError, user_traceback
from daqmill.rows import PHYSICS
from daqmill.units import SECOND


@contextmanager
def starting(where: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        raise RunError(f"{where} failed to start:\n{user_traceback(error)}") from None


class Runner:
    """The components of one pool, ready to run."""

    def __init__(self, graph: Graph, stages: list[Stage], reach: int, pool: str) -> None:
        self._graph, self._stages = graph, stages
        self._functions: dict[Node, calls.Function] = {}
        self._intervals: dict[Node, Intervals] = {}
        self._resources: dict[str, tuple[int | None, Any]] = {}
        self._identify = any(
            getattr(node.section, "prescale", 1) > 1
            or any(wanted.name == "random" for wanted in node.inputs.values())
            for node in graph.nodes
        )
        for node in (node for stage in stages if stage.pool == pool for node in stage.nodes):
            if node.kind == "condition":
                self._intervals[node] = Intervals(node, graph.config, reach)
            elif node.code:
                with starting(node.where):
                    if node.kind == "join":
                        self._functions[node] = stepwise.joiner(*node.code.start())
                    else:
                        self._functions[node] = calls.start(node.code, list(node.outputs))
                self._shared(node, None)

    def __call__(self, index: int, batch: Batch, guard: Guard) -> Batch:
        stage, work = self._stages[index], SliceState(self._graph, batch)
        if index == 0:
            work.count_flags(self._graph.config.build.level)
        for node in stage.nodes:
            began = time.perf_counter()
            try:
                self._step(node, work, guard)
            except RunError as error:
                if str(error).startswith((node.where, f"{node.name} failed on")):
                    raise
                raise RunError(f"{node.where}: {error}") from None
            if node.code:
                work.counts.component(node.name).seconds += time.perf_counter() - began
            if node.kind in ("decision", "unfolder") or node.sees_rejected:
                for level in node.frees:
                    if level in work.tables:
                        work.drop_rejected(level)
        last = index == len(self._stages) - 1
        work.keep(stage.keeps, last)
        if last:
            work.close()
        return work.done()

    def _step(self, node: Node, work: SliceState, guard: Guard) -> None:
        if node.kind == "condition":
            self._intervals[node].add(work)
        elif node.kind == "decision":
            _decide(node, work)
        elif node.kind == "histogram":
            histograms.fill(node, work)
        elif node.kind == "trigger":
            made, called = self._apply(node, work, guard)
            _fire(node, work, made.get(""), called)
        elif node.kind == "unfolder":
            made, called = self._apply(node, work, guard)
            unfolding.adopt(work, node, made, called, self._identify)
            unclaimed.count(work, node)
        else:
            before = SliceState(self._graph, work.done()) if node.moves_hits else None
            made, called = self._apply(node, work, guard)
            layouts = {to: made.get(of, arrays.joined([])) for of, to in node.outputs.items()}
            if node.kind == "join":
                layouts = {to: stepwise.links(layout, called) for to, layout in layouts.items()}
            elif not called.all():
                layouts = {to: arrays.padded(layout, called) for to, layout in layouts.items()}
            work.add(node.level, layouts)
            if before and any(map(empty_timeslices.may_hold_hits, layouts.values())):
                self._fill_empty(node, before, work, guard)

    def _fill_empty(self, node: Node, before: SliceState, work: SliceState, guard: Guard) -> None:
        """Call a factory on the empty timeslices within its reach, and add those that get a hit.

        `before` is a copy of the slice as the factory first saw it.
        """
        rows = empty_timeslices.add_stand_ins(before, node)
        if not len(rows):
            return
        keys, call = before.tables[node.level].key[rows], self._bound(node, before, rows, False)
        name, timeout = f"{node.name}, on empty timeslices,", node.section.timeout / SECOND
        outcome = guard.run(name, len(rows), call, timeout)
        if outcome.failures:
            failed = empty_timeslices.insert(work, node, keys[list(outcome.failures)], {})
            traces = zip(np.flatnonzero(failed).tolist(), outcome.failures.values(), strict=True)
            work.fail(node, dict(traces))
            keys = np.delete(keys, list(outcome.failures))
        made = {
            to: arrays.joined([piece[of] for piece in outcome.results])
            for of, to in node.outputs.items()
        }
        kept = np.flatnonzero(
            empty_timeslices.holding_hits(made, keys, self._graph.config.build.timeslice)
        )
        if len(kept):
            made = {name: arrays.take(layout, kept) for name, layout in made.items()}
            new = empty_timeslices.insert(work, node, keys[kept], made)
            work.counts.component(node.name).events += int(new[work.own(node.level)].sum())

    def _shared(self, node: Node, run: int | None) -> dict[str, Any]:
        """The node's resources. Those that take `run` are made again when it changes."""
        shared = {}
        for argument, wanted in node.inputs.items():
            if wanted.relation != "resource":
                continue
            code = self._graph.resources[wanted.name]
            if code.arguments and run is None:
                continue
            valid = run if code.arguments else None
            if self._resources.get(wanted.name, (-1,))[0] != valid:
                with starting(f"resources.{wanted.name}"):
                    made = code.target(**dict.fromkeys(code.arguments, run), **code.values)
                self._resources[wanted.name] = valid, made
            shared[argument] = self._resources[wanted.name][1]
        return shared

    def _apply(self, node: Node, work: SliceState, guard: Guard) -> tuple[dict[str, Layout], Bool]:
        """Call a component. Returns its results, and which events of its level they are of."""
        try:
            return self._call(node, work, guard)
        except RunError as error:
            if not node.serves_plots:
                raise
            own = work.own(node.level)
            histograms.skip_failed(node, work, str(error), own.stop - own.start)
            return {}, np.zeros(len(work.tables[node.level]), np.bool_)

    def _call(self, node: Node, work: SliceState, guard: Guard) -> tuple[dict[str, Layout], Bool]:
        table, own = work.tables[node.level], work.own(node.level)
        intervals = self._graph.levels[node.level].intervals
        called = np.ones(len(table), np.bool_) if intervals else table.kind == PHYSICS
        if not node.sees_rejected:
            called &= table.accepted
        if self._lacks_run(node, work):
            has_events = len(work.tables[self._graph.config.build.level]) > 0
            if not (has_events or (called.any() and self._graph.levels[node.level].counted)):
                return {}, np.zeros_like(called)  # the first event may yet state the number
            if run_number.takes_run(self._graph, node):
                raise RunError(f"a resource takes `run`, but {UNCLEAR}; {REMEDY}")
        alone = not (node.margin or intervals or node.shares_hits)
        if alone:
            called[: own.start] = called[own.stop :] = False
        rows = inputs.picked(called)
        call = self._bound(node, work, rows, alone)
        if alone:
            work.drop_neighbours()
            called = called[own]
        count = int(np.count_nonzero(called))
        outcome = guard.run(node.name, count, call, node.section.timeout / SECOND)
        if outcome.failures:
            failed = np.flatnonzero(called)[list(outcome.failures)]
            traces = dict(zip(failed.tolist(), outcome.failures.values(), strict=True))
            if node.serves_plots:
                called[failed], own = False, work.own(node.level)
                for row, trace in traces.items():
                    histograms.skip_failed(node, work, trace, own.start <= row < own.stop)
            else:
                work.fail(node, traces)
                called = np.delete(called, failed)
        work.counts.component(node.name).events += int(
            np.count_nonzero(called[work.own(node.level)])
        )
        pieces = outcome.results
        names = pieces[0] if pieces else ()
        return {name: arrays.joined([piece[name] for piece in pieces]) for name in names}, called

    def _lacks_run(self, node: Node, work: SliceState) -> bool:
        return work.batch.run is None and run_number.sees_run(self._graph, node)

    def _bound(
        self, node: Node, work: SliceState, rows: inputs.Picked, alone: bool
    ) -> Callable[[int, int], dict[str, Layout]]:
        assert node.code
        function, names = self._functions[node], list(node.outputs)
        shared, table = self._shared(node, work.batch.run), work.tables[node.level]
        key, end = table.key[rows], inputs.bounds(work, node.level, rows)[1]
        gathered: dict[str, Any] = {}
        for argument, wanted in node.inputs.items():
            if wanted.name == "random":
                gathered[argument] = seeds(inputs.identity(table)[rows], node.name)
            elif wanted.relation != "resource" and node.kind != "join":
                alike = (node.level, node.sees_rejected, alone, node.code.declared.native)
                which = (wanted, alike if wanted.relation in ("own", "parent") else node)
                if which not in work.gathered:
                    work.gathered[which] = inputs.gather(work, node, wanted, rows)
                gathered[argument] = work.gathered[which]
        if node.kind == "join":
            gathered = stepwise.offers(work, node, rows)
        elif node.code.stepwise:
            gathered["/keys"] = arrays.records(key=key, end=end)

        def call(first: int, stop: int) -> dict[str, Layout]:
            part, count = slice(first, stop), stop - first
            result = function(count, _parts(gathered, part), shared)
            if node.kind == "trigger":
                return {"": calls.verdicts(result, count)}
            if node.kind == "unfolder":
                made = unfolding.children(result, names, count)
                return unfolding.placed(node, made, key[part], end[part], table)
            return calls.collections(result, names, count)

        def tolerant(first: int, stop: int) -> dict[str, Layout]:
            try:
                with run_number.explained() if self._lacks_run(node, work) else nullcontext():
                    return call(first, stop)
            except RunError as error:
                # Without events, an input may have no type yet, which proves nothing wrong.
                raise error if stop > first else ValueError(error) from None

        return tolerant


def _parts(gathered: Mapping[str, Any], part: slice) -> dict[str, Any]:
    return {
        name: Random(rows[part])
        if isinstance(rows, np.ndarray)
        else ak.Array(arrays.take(rows, part))
        for name, rows in gathered.items()
    }


def _fire(node: Node, work: SliceState, verdicts: Layout | None, called: Bool) -> None:
    table, own = work.tables[node.level], work.own(node.level)
    fired = np.zeros(len(table), np.bool_)
    if verdicts is not None and verdicts.length:
        fired[inputs.picked(called)] = verdicts.data
    work.counts.trigger(node.name).fired += int(np.count_nonzero(fired[own]))
    if node.section.prescale > 1:
        fired &= seeds(inputs.identity(table), node.where) % np.uint64(node.section.prescale) == 0
    work.counts.trigger(node.name).prescaled += int(np.count_nonzero(fired[own]))
    bit = np.uint64(list(work.graph.config.triggers).index(node.name))
    bits = table.fired | (fired & table.accepted).astype(np.uint64) << bit
    work.tables[node.level] = replace(table, fired=bits)


def _decide(node: Node, work: SliceState) -> None:
    """An event is accepted if a trigger of its level fired, and its parents are accepted."""
    table = work.tables[node.level]
    accepted = table.accepted & ((table.fired != 0) | (table.kind != PHYSICS))
    work.put(node.level, replace(table, accepted=accepted))
    for name in work.below(node.level):
        below = work.tables[name]
        keep = below.accepted & np.isin(below.parents[node.level], table.entry[accepted])
        work.put(name, replace(below, accepted=keep, fired=below.fired * keep))
