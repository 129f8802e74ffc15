"""Building by number: rows with equal keys become one event."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daqmill.building.hits import in_lists, merged_hits
from daqmill.building.order import ranks
from daqmill.data.batch import Collection, Flag, Table
from daqmill.data.fragments import Fragments
from daqmill.data.kernel import I64, U8, U32, Out, kernel
from daqmill.rows import EMPTY, FOLLOWS, FRAGMENT, PHYSICS, FragmentRows, Kind, Rows

_REPEATED, _MISMATCH = int(Flag.REPEATED), int(Flag.MISMATCH)
# Marks the stand-in for a hit: several of them may share a key, and they have no tag.
_HIT = 4
REQUIRED, LEVEL1, OPTIONAL = range(3)
ROLES = {"required": REQUIRED, "level1": LEVEL1, "optional": OPTIONAL}


@kernel
def _count(cell: I64, lowest: int, counts: Out[I64]) -> None:
    for value in cell:
        counts[np.uint64(value - lowest)] += 1


@kernel
def _scatter(
    rows: FragmentRows,
    cell: I64,
    lowest: int,
    source: int,
    block: int,
    ends: Out[I64],
    out: Out[FragmentRows],
) -> tuple[bool, bool]:
    """Copy a block's rows to their cells. Returns whether all are physics, and any is bare."""
    plain, bare = True, False
    for i in range(np.uint64(len(rows))):
        row, which = rows[i], np.uint64(cell[i] - lowest)
        at = np.uint64(ends[which])
        ends[which] += 1
        out[at] = row
        out[at]["source"], out[at]["block"] = source, block
        plain &= row["kind"] == PHYSICS
        bare |= (row["mark"] & EMPTY != 0) & (row["size"] > 0)
    return plain, bare


@kernel
def _match(
    key: I64,
    ends: I64,
    rows: Out[FragmentRows],
    roles: U8,
    formats: I64,
    own: I64,
    unclaimed: Out[I64],
) -> tuple[I64, U8, U8, U32, U8, I64]:
    """Make an event of each cell that has rows, and leave only the events' fragments in `rows`.

    Returns the events' keys, kinds, flags, tags and missing bits, and their offsets in `rows`.
    """
    count, width = min(len(key), len(rows)), (len(roles) + 7) // 8
    keys, offsets = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    kinds, flags = np.empty(count, np.uint8), np.empty(count, np.uint8)
    tags, missing = np.empty(count, np.uint32), np.empty(count * width, np.uint8)
    expected, gated = np.zeros(width, np.uint8), False
    for source, role in enumerate(roles):
        expected[source >> 3] |= (role != OPTIONAL) << (source & 7)
        gated |= role == LEVEL1
    # By format: the tag of its first row in an event, and where that event starts.
    agreed, agreed_at = np.zeros(len(roles), np.uint32), np.full(len(roles), -1, np.int64)
    event = stop = filled = 0
    for cell in range(np.uint64(len(key))):
        start, stop, number, now = stop, ends[cell], key[cell], np.uint64(event)
        if start == stop:
            continue
        head = rows[np.uint64(start)]
        kind, tag, usual = head["kind"], int(np.int64(head["tag"])), stop - start == len(roles)
        if usual:  # one unmarked row from each source, and all with one tag
            for i in range(np.uint64(len(roles))):
                row = rows[np.uint64(start) + i]
                usual &= (row["source"] == i) & (row["mark"] == 0) & (row["tag"] == tag)
        for byte in range(width):
            missing[np.uint64(event * width + byte)] = (
                expected[byte] if kind == PHYSICS and not usual else 0
            )
        flag, exists = 0, kind != PHYSICS or not gated
        if usual and filled == start:
            filled, exists = stop, True
        else:
            previous = tag = -1
            for i in range(np.uint64(start), np.uint64(stop)):
                row = rows[i]
                source, mark = int(np.int64(row["source"])), row["mark"]
                if not mark & _HIT:
                    format = np.uint64(formats[np.uint64(source)])
                    if agreed_at[format] != start:
                        agreed[format], agreed_at[format] = row["tag"], start
                        if tag <= 0xFFFF:  # the type is the first source's, but it may have no more
                            tag = int(row["tag"]) if tag < 0 else tag | row["tag"] & 0xFFFF0000
                    flag |= _REPEATED * (
                        source == previous and not mark & FOLLOWS and kind == PHYSICS
                    )
                    flag |= _MISMATCH * (row["tag"] != agreed[format])
                missing[np.uint64(event * width + (source >> 3))] &= ~(1 << (source & 7))
                exists, previous = exists or roles[np.uint64(source)] == LEVEL1, source
            for i in range(np.uint64(start), np.uint64(stop)):
                row = rows[i]
                if not exists:
                    unclaimed[row["source"]] += own[0] <= number < own[1]
                elif not row["mark"] & EMPTY or row["size"]:
                    rows[np.uint64(filled)] = row
                    filled += 1
        if exists:
            keys[now], kinds[now], flags[now], tags[now] = number, kind, flag, max(tag, 0)
            event += 1
            offsets[np.uint64(event)] = filled
    return (
        keys[:event],
        kinds[:event],
        flags[:event],
        tags[:event],
        missing[: event * width],
        offsets[: event + 1],
    )


def _grouped(blocks: Sequence[tuple[int, Rows]]) -> tuple[I64, I64, FragmentRows, bool]:
    """The rows in cells, one for each key and kind, and within a cell in the order of `blocks`.

    Returns each cell's key and where it ends, the rows, and whether any of them is bare.
    """
    key, cells, lowest = ranks([block.key for _, block in blocks])
    data = [np.ascontiguousarray(r.data) if r.triggered else _stand_ins(len(r)) for _, r in blocks]
    out = np.empty(sum(map(len, data)), FRAGMENT)

    def fill() -> tuple[I64, bool, bool]:
        ends = np.zeros(len(key) + 1, np.int64)
        for cell in cells:
            _count(cell, lowest, ends[1:])
        np.cumsum(ends, out=ends)
        found = [
            _scatter(data[block], cells[block], lowest, source, block, ends, out)
            for block, (source, _) in enumerate(blocks)
        ]
        return ends, all(plain for plain, _ in found), any(bare for _, bare in found)

    ends, plain, bare = fill()
    if not plain:
        cells = [(c - lowest) * len(Kind) + d["kind"] for c, d in zip(cells, data, strict=True)]
        key, lowest = key.repeat(len(Kind)), 0
        ends, *_ = fill()
    return key, ends, out, bare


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
    blocks = sorted(
        (block for blocks in collections.values() for block in blocks), key=lambda block: block[0]
    )
    key, ends, out, bare = _grouped(blocks)
    own, alike = np.array([start, end]), np.array([formats.index(each) for each in formats])
    unclaimed = np.zeros(len(roles), np.int64)
    keys, kind, flags, tag, missing, offsets = _match(key, ends, out, roles, alike, own, unclaimed)
    fragments = Fragments(offsets, out[: offsets[-1]], tuple(block.words for _, block in blocks))
    triggered = {source for source, block in blocks if block.triggered}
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


def _hits_by_event(blocks: Sequence[tuple[int, Rows]], keys: I64, kind: U8) -> Collection:
    key, hits = merged_hits(blocks, None)
    starts = key.searchsorted(keys)
    sizes = np.where(kind == PHYSICS, key.searchsorted(keys, "right") - starts, 0)
    if sizes.sum() < len(key):
        hits = hits[np.flatnonzero(np.isin(key, keys[kind == PHYSICS]))]
    return in_lists(hits, np.append(0, sizes.cumsum()))
