"""Building by number: rows with equal keys become one event."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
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
def _place(
    rows: FragmentRows, source: int, block: int, out: Out[FragmentRows]
) -> tuple[bool, bool]:
    """Copy a run's rows, stamped. Returns whether all are physics, and whether any is bare."""
    plain, bare = True, False
    for i in range(len(rows)):
        out[i] = rows[i]
        out[i]["source"], out[i]["block"] = source, block
        plain &= rows[i]["kind"] == PHYSICS
        bare |= rows[i]["mark"] & EMPTY != 0 and rows[i]["size"] > 0
    return plain, bare


@kernel
def _match(
    key: I64,
    rows: FragmentRows,
    order: I64,
    roles: U8,
    formats: I64,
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
    # By format: the tag of its first row in an event, and where that event starts.
    agreed, agreed_at = np.zeros(len(roles), np.uint32), np.full(len(roles), -1, np.int64)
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
                format = np.uint64(formats[source])
                if agreed_at[format] != start:
                    agreed[format], agreed_at[format] = row["tag"], start
                    if tag <= 0xFFFF:  # the type is the first source's, but it may have no more
                        tag = int(row["tag"]) if tag < 0 else tag | row["tag"] & 0xFFFF0000
                flag |= _REPEATED * (source == previous and not mark & FOLLOWS)
                flag |= _MISMATCH * (row["tag"] != agreed[format])
            if not mark & EMPTY or row["size"]:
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
    collections: Mapping[str, Sequence[tuple[int, Rows]]],
    roles: U8,
    formats: Sequence[str],
    start: int,
    end: int,
) -> tuple[Table, I64]:
    """The events, and by source how many rows from `start` to `end` no level-1 trigger claimed.

    Each format has its own meaning for a tag, so only sources of one format have to agree on it.
    """
    runs = sorted((run for runs in collections.values() for run in runs), key=lambda run: run[0])
    key, order = merge([rows.key for _, rows in runs])
    rows, plain, bare, at = np.empty(len(key), FRAGMENT), True, False, 0
    for block, (source, run) in enumerate(runs):
        data = np.ascontiguousarray(run.data) if run.triggered else _stand_ins(len(run))
        physics, some_bare = _place(data, source, block, rows[at : at + len(run)])
        plain, bare, at = plain and physics, bare or some_bare, at + len(run)
    if not plain:
        order = np.lexsort((rows["kind"], key))
    out, unclaimed = np.empty_like(rows), np.zeros(len(roles), np.int64)
    order = np.arange(len(key)) if order is None else order
    own, alike = np.array([start, end]), np.array([formats.index(each) for each in formats])
    matched = _match(key, rows, order, roles, alike, own, out, unclaimed)
    keys, kind, flags, tag, missing, offsets = matched
    fragments = Fragments(offsets, out[: offsets[-1]], tuple(run.words for _, run in runs))
    triggered = {source for source, run in runs if run.triggered}
    built: dict[str, Collection] = {}
    for name, members in collections.items():
        sources = {source for source, _ in members}
        if sources <= triggered:
            found = fragments
            if sources < triggered:
                found = found.where(np.isin(found.rows["source"], list(sources)))
            built[name] = _bare_apart(found) if bare else found
        else:
            built[name] = _hits_by_event(members, keys, kind)
    missing = missing.reshape(len(keys), (len(roles) + 7) // 8)
    columns: dict[str, Any] = {"kind": kind, "flags": flags, "tag": tag, "missing": missing}
    return Table.of(keys, len(roles), collections=built, **columns), unclaimed


def _bare_apart(fragments: Fragments) -> Fragments:
    empty = fragments.rows["mark"] & EMPTY != 0
    return replace(fragments.where(~empty), bare=fragments.where(empty).compacted())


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
