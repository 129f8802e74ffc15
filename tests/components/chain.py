"""Takes rows through assembly and every stage, slice by slice, without services."""

import textwrap
from dataclasses import dataclass, replace
from itertools import pairwise

import awkward as ak
import numpy as np
from hypothesis import strategies as st

from daqmill.building.assemble import assemble
from daqmill.components.execution.guard import Guard
from daqmill.components.execution.slice_state import layout_of
from daqmill.components.model.changes import changes_text
from daqmill.components.plan import compile_plan
from daqmill.config.load import validate
from daqmill.data.counts import Counts
from daqmill.rows import END, FRAGMENT, PHYSICS, START, Rows
from daqmill.wire import codec
from daqmill.wire.payloads import SourceRows

HIT = np.dtype([("channel", "u2"), ("energy", "u2")])
HEADER = """
from collections.abc import Iterator
from typing import NamedTuple
import awkward as ak
import numpy as np
import daqmill
"""
GAP = {"events": {"use": "gap", "gap": "10 ps"}}


def hits(times, **fields):
    """Unless given, `channel` and `energy` follow from the time."""
    times = np.array(times, np.int64)
    fields = {"channel": times % 7, "energy": times % 100 + 1} | fields
    data = np.zeros(len(times), [(name, "u2") for name in fields])
    for name, values in fields.items():
        data[name] = values
    return Rows(times, data)


def fragments(numbers, words, kinds=PHYSICS):
    """One word an event."""
    data = np.zeros(len(numbers), FRAGMENT)
    data["start"], data["size"], data["kind"] = np.arange(len(numbers)), 1, kinds
    return Rows(np.array(numbers, np.int64), data, np.array(words, np.uint32))


def times(steps=(0, 1, 5, 10, 11, 30, 150), most=40):
    return st.lists(st.sampled_from(steps), max_size=most).map(
        lambda taken: np.cumsum(taken, dtype=np.int64) - 50
    )


LENGTHS = st.sampled_from([3, 10, 37, 100, 10_000])
CUTS = st.lists(st.integers(-100, 1000), max_size=3)


def configure(folder, code="", by="time", timeslice=100, sources=("left", "right"), **tables):
    """`use = "name"` means a function in `code`, if it has one of that name."""
    (folder / "user.py").write_text(HEADER + textwrap.dedent(code))

    def located(table):
        own = any(f"{word} {table.get('use')}" in code for word in ("def", "class"))
        return table | {"use": f"user.py:{table['use']}"} if own else table

    tables = {
        name: {key: located(t) if isinstance(t, dict) else t for key, t in table.items()}
        if isinstance(table, dict)
        else table
        for name, table in tables.items()
    }
    keys = sources if isinstance(sources, dict) else {name: {} for name in sources}
    defaults = {
        "build": {"by": by, "timeslice": f"{timeslice} ps"},
        "sources": {name: {"format": "simulator"} | extra for name, extra in keys.items()},
        "outputs": {"events": {"format": "arrow", "select": "accepted"}},
    }
    return validate(defaults | tables, folder)


@dataclass
class Result:
    batches: list
    counts: Counts

    def column(self, name, level="event"):
        """A collection, a column or the entries of a parent level, as Python lists."""
        values = []
        for table in (batch.tables[level] for batch in self.batches):
            if name in table.collections:
                values += ak.to_list(layout_of(table.collections[name]))
            else:
                values += (table.parents | vars(table))[name].tolist()
        return values

    def times(self, name="hits", level="event"):
        return [[hit["time"] for hit in event] for event in self.column(name, level)]

    @property
    def asides(self):
        return [aside for batch in self.batches for aside in batch.asides]


class Chain:
    def __init__(self, config):
        self.config, self.plan = config, compile_plan(config)
        pools = {stage.pool for stage in self.plan.stages}
        self.runners = {pool: self.plan.start(pool) for pool in pools}

    def __call__(self, *sources, cuts=(), run=1, sent=False):
        """With `sent`, batches go through the codec between stages. Counts must balance."""
        grid, result = self.config.build.grid, Result([], Counts())
        for start, end in pairwise([START, *sorted({cut // grid * grid for cut in cuts}), END]):
            named = zip(self.config.sources, sources, strict=True)
            shares = [[SourceRows((self._share(*each, start, end),))] for each in named]
            batch = assemble(self.config, run, start, end, shares).batch
            batch = replace(batch, changes=changes_text(self.plan.changes))
            for index, stage in enumerate(self.plan.stages):
                batch = self.runners[stage.pool](index, batch, Guard())
                batch = codec.decode(codec.encode(batch)) if sent else batch
            result.batches.append(batch.renumbered(result.counts.built_by_level()))
            result.counts += batch.counts
        for level in result.counts.levels.values():
            assert level.accepted + level.rejected + level.failed == level.built
        return result

    def _share(self, name, rows, start, end):
        low = max(start - self.plan.reach, START)
        wanted = (rows.key >= low) & (rows.key < min(end + self.plan.reach, END))
        if self.plan.needs_earlier_events:
            for kind in set(rows.data["kind"].tolist()) - {PHYSICS}:
                wanted[np.flatnonzero((rows.data["kind"] == kind) & (rows.key < low))[-1:]] = True
        elif self.plan.signal_finders(name):
            wanted[np.flatnonzero(rows.key < low)[-1:]] = True
        return rows[np.flatnonzero(wanted)]


def chain(folder, code="", **tables):
    return Chain(configure(folder, code, **tables))


def output(level, select="all"):
    return {level: {"format": "arrow", "level": level, "select": select}}
