"""Measures how far the keys of each source lie from those of the first."""

import time
from contextlib import ExitStack, closing

import numpy as np

from daqmill.config.schema import Config
from daqmill.data.kernel import I64
from daqmill.modules.readers import open_source
from daqmill.sources.counter.keys import Counter
from daqmill.sources.counter.unwrap import BREAK, CounterUnwrapper

# So many rows of each source show even a weak peak, and are searched within seconds.
_SAMPLE_ROWS = 500_000
# A live source is read for no longer than a person will wait for the answer.
_LIVE_SAMPLE_SECONDS = 5
# Reads are small, so that live sources take turns often.
_CHUNK_BYTES = 1 << 20
# Each hit is compared with so many hits of the other source before and after it. The next number is
# tried if no peak is found.
_NEIGHBOURS = (50, 1000, 20_000)
# A search takes so many pairs at most, which keeps it to a fraction of a second.
_MAX_PAIRS = 4_000_000
# A peak needs this logarithm of its likelihood ratio, which chance does not reach in so many pairs.
_MIN_LOG_LIKELIHOOD = 25


def offset_advice(config: Config) -> list[str]:
    """A line for each source but the first. It reads the start of each, and live ones for 5 s."""
    samples, numbers = _samples(config)
    foremost = next(name for name, source in config.sources.items() if not source.follows)
    lines = []
    for name, keys in (each for each in samples.items() if each[0] != foremost):
        source, offset = config.sources[name], config.sources[name].offset
        reference, first = (
            source.follows or foremost,
            numbers if source.follows else samples[foremost],
        )
        if not len(keys) or not len(first):
            lines.append(f"{name}: no data from {reference if len(keys) else name}")
        elif not source.by_time:
            apart = int(keys[0] - first[0])
            lines.append(
                f"{name}: starts at {keys[0]}, and {reference} at {first[0]}; if that is the same "
                f"event, set sources.{name}.offset = {offset - apart}"
            )
        elif (found := peak(first, keys)) is None:
            lines.append(
                f"{name}: no peak in the time difference to {reference}, within "
                f"{_NEIGHBOURS[-1]:,} hits either way; check `tick`, or set a rough `offset` first"
            )
        else:
            centre, spread, pairs = found
            better = (offset - centre) / 1000
            lines.append(
                f"{name} - {reference}: peak at {centre / 1000:.1f} ns, +-{spread / 1000:.1f} ns, "
                f'from {pairs:,} pairs; set sources.{name}.offset = "{better:.1f} ns"'
            )
    return lines or [f"{foremost} is the only source, so there is no offset to measure"]


def peak(first: I64, second: I64) -> tuple[int, int, int] | None:
    """The median, half width and size of the strongest excess in `second - first`, both sorted."""
    for neighbours in _NEIGHBOURS:
        if found := _peak_within(first, second, neighbours):
            if neighbours == _NEIGHBOURS[0]:
                return found
            # A wide search has seen few pairs, so it only says where to look.
            if closer := _peak_within(first + found[0], second, _NEIGHBOURS[0]):
                return found[0] + closer[0], *closer[1:]
    return None


def _peak_within(first: I64, second: I64, neighbours: int) -> tuple[int, int, int] | None:
    first, most = (
        first[(first >= second[0]) & (first <= second[-1])],
        _MAX_PAIRS // (2 * neighbours),
    )
    first = first[max(len(first) - most, 0) // 2 :][:most]
    near = second.searchsorted(first)[:, None] + np.arange(-neighbours, neighbours)
    apart = np.sort(
        (second.take(near, mode="clip") - first[:, None])[(near >= 0) & (near < len(second))]
    )
    if len(apart) < 2:
        return None
    # Chance alone gives so many differences for each picosecond.
    density = len(first) * len(second) / max(int(second[-1] - second[0]), 1)
    best, found, width = float(_MIN_LOG_LIKELIHOOD), None, 1000
    while density * width < len(first) / 4:
        counts = apart.searchsorted(apart + width, "right") - np.arange(len(apart))
        count, chance = int(counts.max()), density * width
        score = count * np.log(count / chance) - (count - chance) if count > max(chance, 5) else 0
        if score > best:
            # A pulser gives equal peaks, a period apart: take the nearest.
            starts = np.flatnonzero(counts >= 0.9 * count)
            start = apart[starts[np.abs(apart[starts]).argmin()]]
            best, found = (
                score,
                apart[(apart >= start - width // 2) & (apart <= start + 3 * width // 2)],
            )
        width *= 2
    if found is None:
        return None
    low, middle, high = np.percentile(found, [16, 50, 84])
    return round(middle), round((high - low) / 2), len(found)


def _samples(config: Config) -> tuple[dict[str, I64], I64]:
    """The first keys of every source, sorted, and the first trigger numbers of the leader.

    Live sources are read side by side.
    """
    numbers = np.empty(0, np.int64)
    counters = {name: Counter(config.sources[name], name) for name in config.sources}
    raw: dict[str, list[I64]] = {name: [] for name in config.sources}
    with ExitStack() as stack:
        readers = {n: stack.enter_context(closing(open_source(config, n))) for n in config.sources}
        deadline = time.monotonic() + _LIVE_SAMPLE_SECONDS
        while readers:
            for name, reader in list(readers.items()):
                chunk = reader.read(_CHUNK_BYTES)
                raw[name].append(counters[name].readings(chunk.rows))
                if name == config.leader and not len(numbers):
                    numbers = chunk.rows.data["number"].astype(np.int64)
                late = config.sources[name].live and time.monotonic() > deadline
                if chunk.last or late or sum(map(len, raw[name])) > _SAMPLE_ROWS:
                    del readers[name]
    keys = {name: _confirmed_keys(counters[name], np.concatenate(raw[name])) for name in raw}
    return keys, numbers


def _confirmed_keys(counter: Counter, raw: I64) -> I64:
    if len(raw):
        counter.first_value(raw)
    values, verdicts = CounterUnwrapper(counter.limits).feed(raw, final=True)
    return np.sort(counter.keys(values[verdicts <= BREAK]))
