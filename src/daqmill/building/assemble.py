"""The ATP's assembly step: from every source's share of a slice to its first table."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from daqmill.building import absences, comparisons
from daqmill.building.events import ROLES, build_events
from daqmill.building.followers import FollowedTriggers, with_faults
from daqmill.building.hits import merged_hits
from daqmill.building.timeslices import build_timeslices
from daqmill.config.replay import as_recorded
from daqmill.config.schema import Config
from daqmill.data.batch import Batch, Table
from daqmill.data.counts import Counts
from daqmill.data.kernel import U8
from daqmill.rows import FOLLOWS, PHYSICS, Kind, Rows
from daqmill.sources.ready import ready_table
from daqmill.wire.payloads import SliceContents, SourceRows

# Both are by the name of the source.
_Blocks: TypeAlias = Mapping[str, Sequence[Rows]]
_Reports: TypeAlias = Mapping[str, dict[str, Any]]


def assemble(
    config: Config,
    run: int | None,
    start: int,
    end: int,
    shares: Sequence[Sequence[SourceRows]],
    may_be_silent: Collection[str] = (),
) -> SliceContents:
    """`shares` has the parts of each source, in the order of the configuration.

    `may_be_silent` names the sources that have no usual rate, so that no silence is an outage.
    """
    names, counts = list(config.sources), Counts()
    blocks = {name: [rows for p in shares[i] for rows in p.blocks] for i, name in enumerate(names)}
    reports = {name: dict(shares[i][-1].report or {}) for i, name in enumerate(names)}
    for name in (name for name, source in config.sources.items() if not source.follows):
        own = [rows.key[slice(*rows.key.searchsorted((start, end)))] for rows in blocks[name]]
        counts.source(name).built = sum(map(len, own))
        if own := [keys for keys in own if len(keys)]:
            reports[name]["first"] = min(int(keys[0]) for keys in own)
            reports[name]["last"] = max(int(keys[-1]) for keys in own)
    asides = tuple(aside for parts in shares for aside in parts[-1].asides)
    batch, lacking = Batch(run, start, end, {}, counts, asides=asides), dict[str, int]()
    if config.gives_whole_events:
        table = ready_table(blocks[names[0]])
        # This run's summary has none of the sources of the recorded run.
        config = as_recorded(config).model_copy(update={"sources": {}})
    elif config.build.by == "time":
        table, batch, lacking = _by_time(config, batch, blocks, reports, may_be_silent)
    else:
        table = _by_number(config, batch, blocks, reports)
    first, stop = table.key.searchsorted((start, end))
    if first:
        table = replace(table, entry=table.entry - first, index=table.entry - first)
    _count_events(counts, config, table, slice(first, stop))
    for name, triggers in lacking.items():
        counts.source(name).missing = triggers
    return SliceContents(replace(batch, tables={config.build.level: table}), reports)


def _collections(config: Config, blocks: _Blocks) -> dict[str, list[tuple[int, Rows]]]:
    """By collection, its blocks, each with the index of its source."""
    collections: dict[str, list[tuple[int, Rows]]] = defaultdict(list)
    for index, (name, source) in enumerate(config.sources.items()):
        collections[source.collection_name] += [(index, rows) for rows in blocks[name]]
    return collections


def _by_time(
    config: Config, batch: Batch, blocks: _Blocks, reports: _Reports, may_be_silent: Collection[str]
) -> tuple[Table, Batch, dict[str, int]]:
    """Returns the timeslices, the batch with its absences, and the triggers that followers lack."""
    keys, grid, sources = (batch.start, batch.end), config.build.timeslice, len(config.sources)
    followed = (
        FollowedTriggers(config, blocks, reports, batch.counts, keys) if config.leader else None
    )
    merged = followed.collections if followed else {}
    merged = {
        name: merged.get(name) or merged_hits(members, "time")
        for name, members in _collections(config, blocks).items()
    }
    table = build_timeslices(merged, sources, grid)
    timed = {i: reports[name] for i, (name, s) in enumerate(config.sources.items()) if s.by_time}
    clocks = {name: reports[name] for name, source in config.sources.items() if source.by_time}
    comparisons.by_time(blocks, clocks, keys, config.leader)
    irregular = [index for index, name in enumerate(config.sources) if name in may_be_silent]
    if absent := absences.by_time(timed, *keys, irregular):
        batch = replace(batch, absent=tuple(absent))
        table = replace(table, missing=batch.missing_at(table.key, table.key + grid, sources))
    if followed is None:
        return table, batch, {}
    asides, faults = (*batch.asides, *followed.asides), tuple(followed.faults)
    if lacking := [fault for fault in faults if not fault.flag]:
        table = with_faults(table, lacking, config)
    return table, replace(batch, asides=asides, trigger_faults=faults), followed.lacking


def _by_number(config: Config, batch: Batch, blocks: _Blocks, reports: _Reports) -> Table:
    start, end, counts = batch.start, batch.end, batch.counts
    roles = np.array([ROLES[source.role] for source in config.sources.values()], np.uint8)
    formats = [source.format for source in config.sources.values()]
    table, unclaimed = build_events(_collections(config, blocks), roles, formats, start, end)
    for name, count in zip(config.sources, unclaimed.tolist(), strict=True):
        counts.source(name).built -= count
        counts.source(name).unclaimed = count
    comparisons.by_number(blocks, reports, (start, end))
    absences.by_number(list(reports.values()), table, slice(*table.key.searchsorted((start, end))))
    for name in config.sources if (table.kind != PHYSICS).any() else ():
        counts.source(name).kinds = _readouts_by_kind(blocks[name], start, end)
    return table


def _count_events(counts: Counts, config: Config, table: Table, own: slice) -> None:
    level, missing, kind = counts.level(config.build.level), table.missing[own], table.kind[own]
    level.built, level.incomplete, level.kinds = len(kind), 0, _by_kind(kind)
    if missing.any():
        missing = missing[missing.any(axis=1)]
        level.incomplete = len(missing)
        by_source = np.unpackbits(missing, axis=1, bitorder="little").sum(axis=0).tolist()
        for name, events in zip(config.sources, by_source, strict=False):
            counts.source(name).missing = events


def _readouts_by_kind(blocks: Sequence[Rows], start: int, end: int) -> dict[str, int]:
    blocks = [rows for rows in blocks if rows.triggered]
    own = [rows.data[slice(*rows.key.searchsorted((start, end)))] for rows in blocks]
    kinds = [data["kind"][data["mark"] & FOLLOWS == 0] for data in own]
    return _by_kind(np.concatenate(kinds)) if kinds else {}


def _by_kind(kind: U8) -> dict[str, int]:
    kinds, numbers = np.unique(kind[kind != PHYSICS], return_counts=True)
    labels = (Kind(each).label for each in kinds.tolist())
    return dict(zip(labels, numbers.tolist(), strict=True))
