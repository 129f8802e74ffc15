"""The ATP's assembly step: from every source's share of a slice to its first table."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daqmill.building import absences
from daqmill.building.events import ROLES, build_events
from daqmill.building.timeslices import build_timeslices
from daqmill.config.replay import as_recorded
from daqmill.config.schema import Config
from daqmill.data.batch import Batch, Table
from daqmill.data.kernel import U8
from daqmill.rows import FOLLOWS, PHYSICS, Kind, Rows
from daqmill.sources.ready import ready_table
from daqmill.wire.payloads import SliceContents, SourceRows


def assemble(
    config: Config, run: int | None, start: int, end: int, shares: Sequence[Sequence[SourceRows]]
) -> SliceContents:
    """`shares` has the parts of each source, in the order of the configuration."""
    collections: dict[str, list[tuple[int, Rows]]] = defaultdict(list)
    tally: Counter[str] = Counter()
    reports = {}
    for index, (name, source) in enumerate(config.sources.items()):
        blocks = [rows for part in shares[index] for rows in part.blocks]
        collections[source.collection_name] += [(index, rows) for rows in blocks]
        own = [rows.key[slice(*rows.key.searchsorted((start, end)))] for rows in blocks]
        tally[f"sources/{name}/built"] = sum(map(len, own))
        reports[name] = report = dict(shares[index][-1].report or {})
        if own := [keys for keys in own if len(keys)]:
            report["first"] = min(int(keys[0]) for keys in own)
            report["last"] = max(int(keys[-1]) for keys in own)
    batch = Batch(
        run, start, end, {}, asides=tuple(a for parts in shares for a in parts[-1].asides)
    )
    if config.gives_whole_events:
        table = ready_table([rows for part in shares[0] for rows in part.blocks])
        tally[f"levels/{config.build.level}/built"] = 0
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
            tally[f"sources/{name}/built"] -= count
            tally[f"sources/{name}/unclaimed"] = count
        absences.by_number(
            list(reports.values()), table, slice(*table.key.searchsorted((start, end)))
        )
        if (table.kind != PHYSICS).any():
            for name, parts in zip(config.sources, shares, strict=True):
                tally.update(_readouts_by_kind(f"sources/{name}", parts, start, end))
    first, stop = table.key.searchsorted((start, end))
    if first:
        table = replace(table, entry=table.entry - first, index=table.entry - first)
    tally.update(_counts(config, table, slice(first, stop)))
    return SliceContents(
        replace(batch, tables={config.build.level: table}, tally=dict(tally)), reports
    )


def _counts(config: Config, table: Table, own: slice) -> dict[str, int]:
    level, missing, kind = f"levels/{config.build.level}", table.missing[own], table.kind[own]
    counts = {f"{level}/built": len(kind), f"{level}/incomplete": 0}
    if missing.any():
        missing = missing[missing.any(axis=1)]
        counts[f"{level}/incomplete"] = len(missing)
        bits = np.unpackbits(missing, axis=1, bitorder="little").sum(axis=0).tolist()
        counts |= {f"sources/{s}/missing": n for s, n in zip(config.sources, bits, strict=False)}
    return counts | _by_kind(level, kind)


def _readouts_by_kind(
    path: str, parts: Sequence[SourceRows], start: int, end: int
) -> dict[str, int]:
    blocks = (rows for part in parts for rows in part.blocks if rows.triggered)
    own = [rows.data[slice(*rows.key.searchsorted((start, end)))] for rows in blocks]
    kinds = [data["kind"][data["mark"] & FOLLOWS == 0] for data in own]
    return _by_kind(path, np.concatenate(kinds)) if kinds else {}


def _by_kind(path: str, kind: U8) -> dict[str, int]:
    kinds, numbers = np.unique(kind[kind != PHYSICS], return_counts=True)
    labels = (f"{path}/kinds/{Kind(each).label}" for each in kinds.tolist())
    return dict(zip(labels, numbers.tolist(), strict=True))
