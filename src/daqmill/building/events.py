"""Building by number: rows with equal keys become one event."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from daqmill.batch import Collection, Flag, Table
from daqmill.building.hits import in_lists, merged_hits
from daqmill.building.order import merge
from daqmill.fragments import Fragments
from daqmill.kernel import I64, U8, U32, Out, kernel
from daqmill.rows import EMPTY, FOLLOWS, FRAGMENT, PHYSICS, FragmentRows, Rows

_REPEATED, _MISMATCH = int(Flag.REPEATED), int(Flag.MISMATCH)
# Marks the stand-in for a hit: several of them may share a key, and they have no tag.
_HIT = 4
REQUIRED, LEVEL1, OPTIONAL = range(3)
ROLES = {"required": REQUIRED, "level1": LEVEL1, "optional": OPTIONAL}


@kernel
def _place(rows: FragmentRows, source: int, block: int, out: Out[FragmentRows]) -> bool:
    """Copy a run's rows, stamped. Returns whether all are physics."""
    plain = True
    for i in range(len(rows)):
        out[i] = rows[i]
        out[i]["source"], out[i]["block"] = source, block
        plain &= rows[i]["kind"] == PHYSICS
    return plain


@kernel
def _match(
    key: I64,
    rows: FragmentRows,
    order: I64,
    roles: U8,
    own: I64,
    out: Out[FragmentRows],
    unclaimed: Out[I64],
) -> tuple[I64, U8, U8, U32, U8, I64]:
    """Group rows, taken in `order`, by key and kind, and copy the fragments of events to `out`.

    Returns the events' keys, kinds, flags, tags and missing bits, and their offsets in `out`.
    """
    count, width = 0, (len(roles) + 7) // 8
    for i in range(len(order)):
        a, b = order[i], order[i - 1]
        count += i == 0 or key[a] != key[b] or rows[a]["kind"] != rows[b]["kind"]
    keys, offsets = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    kinds, flags = np.empty(count, np.uint8), np.empty(count, np.uint8)
    tags, missing = np.empty(count, np.uint32), np.empty(count * width, np.uint8)
    expected, gated = np.zeros(width, np.uint8), False
    for source, role in enumerate(roles):
        expected[source >> 3] |= (role != OPTIONAL) << (source & 7)
        gated |= role == LEVEL1
    event = start = filled = 0
    while start < len(order):
        number, kind = key[order[start]], rows[order[start]]["kind"]
        for byte in range(width):
            missing[event * width + byte] = expected[byte] if kind == PHYSICS else 0
        stop, previous, flag, tag, exists = start, -1, 0, -1, kind != PHYSICS or not gated
        while stop < len(order):
            row = rows[order[stop]]
            if key[order[stop]] != number or row["kind"] != kind:
                break
            source, mark = int(row["source"]), row["mark"]
            if not mark & _HIT:
                tag = int(row["tag"]) if tag < 0 else tag
                flag |= _REPEATED * (source == previous and not mark & FOLLOWS)
                flag |= _MISMATCH * (row["tag"] != tag)
            if not mark & EMPTY:
                out[filled] = row
                filled += 1
            missing[event * width + (source >> 3)] &= ~(1 << (source & 7))
            exists |= roles[source] == LEVEL1
            previous, stop = source, stop + 1
        if exists:
            keys[event], kinds[event], flags[event], tags[event] = number, kind, flag, max(tag, 0)
            event += 1
            offsets[event] = filled
        else:
            for i in range(start, stop):
                unclaimed[rows[order[i]]["source"]] += own[0] <= number < own[1]
            filled = offsets[event]
        start = stop
    return (
        keys[:event],
        kinds[:event],
        flags[:event],
        tags[:event],
        missing[: event * width],
        offsets[: event + 1],
    )


def build_events(
    collections: Mapping[str, Sequence[tuple[int, Rows]]], roles: U8, start: int, end: int
) -> tuple[Table, I64]:
    """The events, and by source how many rows from `start` to `end` no level-1 trigger claimed."""
    runs = sorted((run for runs in collections.values() for run in runs), key=lambda run: run[0])
    key, order = merge([rows.key for _, rows in runs])
    rows, plain, at = np.empty(len(key), FRAGMENT), True, 0
    for block, (source, run) in enumerate(runs):
        data = np.ascontiguousarray(run.data) if run.triggered else _stand_ins(len(run))
        plain &= _place(data, source, block, rows[at : at + len(run)])
        at += len(run)
    if not plain:
        order = np.lexsort((rows["kind"], key))
    out, unclaimed = np.empty_like(rows), np.zeros(len(roles), np.int64)
    order = np.arange(len(key)) if order is None else order
    own = np.array([start, end])
    keys, kind, flags, tag, missing, offsets = _match(key, rows, order, roles, own, out, unclaimed)
    fragments = Fragments(offsets, out[: offsets[-1]], tuple(run.words for _, run in runs))
    triggered = {source for source, run in runs if run.triggered}
    built: dict[str, Collection] = {}
    for name, members in collections.items():
        sources = {source for source, _ in members}
        if sources == triggered:
            built[name] = fragments
        elif sources < triggered:
            built[name] = fragments.where(np.isin(fragments.rows["source"], list(sources)))
        else:
            built[name] = _hits_by_event(members, keys, kind)
    missing = missing.reshape(len(keys), (len(roles) + 7) // 8)
    columns: dict[str, Any] = {"kind": kind, "flags": flags, "tag": tag, "missing": missing}
    return Table.of(keys, len(roles), collections=built, **columns), unclaimed


def _stand_ins(count: int) -> FragmentRows:
    rows = np.zeros(count, FRAGMENT)
    rows["kind"], rows["mark"] = PHYSICS, _HIT | EMPTY
    return rows


def _hits_by_event(runs: Sequence[tuple[int, Rows]], keys: I64, kind: U8) -> Collection:
    key, hits = merged_hits(runs, None)
    starts = key.searchsorted(keys)
    sizes = np.where(kind == PHYSICS, key.searchsorted(keys, "right") - starts, 0)
    if sizes.sum() < len(key):
        hits = hits[np.flatnonzero(np.isin(key, keys[kind == PHYSICS]))]
    return in_lists(hits, np.append(0, sizes.cumsum()))
