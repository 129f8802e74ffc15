"""The ATP's assembly step: from every source's share of a slice to its first table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daqmill.building import absences
from daqmill.building.events import ROLES, build_events
from daqmill.building.timeslices import build_timeslices
from daqmill.config.replay import as_recorded
from daqmill.config.schema import Config
from daqmill.data.batch import Batch, Table
from daqmill.data.counts import Counts
from daqmill.data.kernel import U8
from daqmill.rows import FOLLOWS, PHYSICS, Kind, Rows
from daqmill.sources.ready import ready_table
from daqmill.wire.payloads import SliceContents, SourceRows


def assemble(
    config: Config, run: int | None, start: int, end: int, shares: Sequence[Sequence[SourceRows]]
) -> SliceContents:
    """`shares` has the parts of each source, in the order of the configuration."""
    collections: dict[str, list[tuple[int, Rows]]] = defaultdict(list)
    counts = Counts()
    reports = {}
    for index, (name, source) in enumerate(config.sources.items()):
        blocks = [rows for part in shares[index] for rows in part.blocks]
        collections[source.collection_name] += [(index, rows) for rows in blocks]
        own = [rows.key[slice(*rows.key.searchsorted((start, end)))] for rows in blocks]
        counts.source(name).built = sum(map(len, own))
        reports[name] = report = dict(shares[index][-1].report or {})
        if own := [keys for keys in own if len(keys)]:
            report["first"] = min(int(keys[0]) for keys in own)
            report["last"] = max(int(keys[-1]) for keys in own)
    batch = Batch(
        run, start, end, {}, asides=tuple(a for parts in shares for a in parts[-1].asides)
    )
    if config.gives_whole_events:
        table = ready_table([rows for part in shares[0] for rows in part.blocks])
        config = as_recorded(config).model_copy(
            update={"sources": {}}
        )  # this run's summary has none of them
    elif config.build.by == "time":
        table = build_timeslices(collections, len(reports), config.build.timeslice)
        if absent := absences.by_time(list(reports.values()), start, end):
            batch, ends = replace(batch, absent=tuple(absent)), table.key + config.build.timeslice
            table = replace(table, missing=batch.missing_at(table.key, ends, len(reports)))
    else:
        roles = np.array([ROLES[source.role] for source in config.sources.values()], np.uint8)
        formats = [source.format for source in config.sources.values()]
        table, unclaimed = build_events(collections, roles, formats, start, end)
        for name, count in zip(config.sources, unclaimed.tolist(), strict=True):
            counts.source(name).built -= count
            counts.source(name).unclaimed = count
        absences.by_number(
            list(reports.values()), table, slice(*table.key.searchsorted((start, end)))
        )
        if (table.kind != PHYSICS).any():
            for name, parts in zip(config.sources, shares, strict=True):
                counts.source(name).kinds = _readouts_by_kind(parts, start, end)
    first, stop = table.key.searchsorted((start, end))
    if first:
        table = replace(table, entry=table.entry - first, index=table.entry - first)
    _count_events(counts, config, table, slice(first, stop))
    return SliceContents(replace(batch, tables={config.build.level: table}, counts=counts), reports)


def _count_events(counts: Counts, config: Config, table: Table, own: slice) -> None:
    level, missing, kind = counts.level(config.build.level), table.missing[own], table.kind[own]
    level.built, level.incomplete, level.kinds = len(kind), 0, _by_kind(kind)
    if missing.any():
        missing = missing[missing.any(axis=1)]
        level.incomplete = len(missing)
        by_source = np.unpackbits(missing, axis=1, bitorder="little").sum(axis=0).tolist()
        for name, events in zip(config.sources, by_source, strict=False):
            counts.source(name).missing = events


def _readouts_by_kind(parts: Sequence[SourceRows], start: int, end: int) -> dict[str, int]:
    blocks = (rows for part in parts for rows in part.blocks if rows.triggered)
    own = [rows.data[slice(*rows.key.searchsorted((start, end)))] for rows in blocks]
    kinds = [data["kind"][data["mark"] & FOLLOWS == 0] for data in own]
    return _by_kind(np.concatenate(kinds)) if kinds else {}


def _by_kind(kind: U8) -> dict[str, int]:
    kinds, numbers = np.unique(kind[kind != PHYSICS], return_counts=True)
    labels = (Kind(each).label for each in kinds.tolist())
    return dict(zip(labels, numbers.tolist(), strict=True))
