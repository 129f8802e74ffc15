"""Clusters of hits on adjacent channels."""

from typing import Any

import awkward as ak
import numpy as np

from daqmill.components import arrays
from daqmill.components.declare import factory
from daqmill.errors import RunError
from daqmill.kernel import I64, U64, inline

_FEW = 40
_ONE, _BYTE, _EIGHT = np.uint64(1), np.uint64(255), np.uint64(8)


@factory(native=True)
def clusters(hits: ak.Array, *, channel: str = "channel", energy: str = "energy") -> ak.Array:
    """`source`, `energy`, `centroid` and `size` of each run of channels, by source and channel."""
    starts, stops, items = arrays.spans(hits.layout)
    channels, energies = arrays.column(items, channel), arrays.column(items, energy)
    if channels.dtype.kind not in "iu":
        raise RunError(f"the field {channel!r} must hold integers")
    sources = np.broadcast_to(np.uint16(0), len(channels))
    if "source" in items.fields:
        sources = arrays.column(items, "source")
    if energies.dtype == np.uint64:
        energies = energies.view(np.int64)
    zero = 0.0 if energies.dtype.kind == "f" else 0
    offsets, *columns = _clusters(starts, stops, sources, channels, energies, zero)
    fields = dict(zip(("source", "energy", "centroid", "size"), columns, strict=True))
    return ak.Array(arrays.listed(offsets, arrays.records(**fields)))


@inline
def _rank_sort(keys: U64, out: U64, count: Any) -> None:
    """For a few distinct keys, counting the smaller ones beats any sort that branches."""
    for i in range(count):
        key, rank = keys[i], np.uint64(0)
        for j in range(count):
            rank += np.uint64(keys[j] < key)
        out[rank] = key


@inline
def _radix_pass(keys: U64, out: U64, count: Any, shift: Any, places: U64) -> None:
    for digit in range(256):
        places[digit] = 0
    for i in range(count):
        places[keys[i] >> shift & _BYTE] += _ONE
    total = np.uint64(0)
    for digit in range(256):
        total, places[digit] = total + places[digit], total
    for i in range(count):
        digit_of = keys[i] >> shift & _BYTE
        out[places[digit_of]] = keys[i]
        places[digit_of] += _ONE


@arrays.for_any_type
def _clusters(starts: I64, stops: I64, source: Any, channel: Any, energy: Any, zero: Any) -> Any:
    room, longest = 0, 0
    for row in range(len(starts)):
        room += stops[row] - starts[row]
        longest = max(longest, stops[row] - starts[row])
    offsets = np.zeros(len(starts) + 1, np.int64)
    sources, sizes = np.empty(room, np.uint16), np.empty(room, np.int32)
    energies, centroids = np.empty(room, type(zero)), np.empty(room, np.float64)
    keys, ordered = np.empty(longest, np.uint64), np.empty(longest, np.uint64)
    places = np.empty(256, np.uint64)
    # A key is the hit's place on a line of all sources' channels, above its place in the event.
    shift = np.uint64(0)
    while longest >> np.int64(shift):
        shift += _ONE
    mask = (_ONE << shift) - _ONE
    made = np.uint64(0)
    for row in range(len(starts)):
        first, count = np.uint64(starts[row]), np.uint64(stops[row] - starts[row])
        if count:
            low = high = np.int64(channel[first])
            least = most = np.int64(source[first])
            for i in range(first, first + count):
                low, high = min(low, np.int64(channel[i])), max(high, np.int64(channel[i]))
                least, most = min(least, np.int64(source[i])), max(most, np.int64(source[i]))
            width = high - low + 2
            if (float(high) - float(low) + 2) * (most - least + 1) * float(mask + _ONE) >= 2.0**63:
                raise ValueError("the channel numbers lie too far apart")
            for i in range(count):
                place = (np.int64(source[first + i]) - least) * width
                keys[i] = np.uint64(place + np.int64(channel[first + i]) - low) << shift | i
            if count <= _FEW:
                _rank_sort(keys, ordered, count)
            else:
                left, bits = (most - least + 1) * width - 2, shift
                while True:  # in pairs of passes, so that the arrays never trade places
                    _radix_pass(keys, ordered, count, bits, places)
                    if left < 256:
                        break
                    _radix_pass(ordered, keys, count, bits + _EIGHT, places)
                    left, bits = left >> 16, bits + _EIGHT + _EIGHT
                    if not left:
                        for i in range(count):
                            ordered[i] = keys[i]
                        break
            # Each hit overwrites its cluster, as a branch here could not be predicted.
            before, total, moment, size = ordered[0] >> shift, zero, zero, np.int64(0)
            for i in range(count):
                at, line = first + (ordered[i] & mask), ordered[i] >> shift
                same = np.int64(line - before <= _ONE)
                before = line
                made += np.uint64(1 - same)
                here = np.int64(channel[at])
                total = (total if same else zero) + energy[at]
                moment = (moment if same else zero) + energy[at] * here
                size = size * same + 1
                sources[made], energies[made], sizes[made] = source[at], total, size
                centroids[made] = moment / total if total != 0 else here - (size - 1) / 2
            made += _ONE
        offsets[row + 1] = made
    return offsets, sources[:made], energies[:made], centroids[:made], sizes[:made]
