"""A simulated front end. Every row is a function of the seed, the source's `id` and the event."""

import math
import time
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import F64, I64, U64
from daqmill.rows import END, FRAGMENT, MAX_FRAGMENT_BYTES, PHYSICS, Kind, Rows
from daqmill.section import AnyCase, ConfigPath
from daqmill.sources.source import STREAM_BACKLOG_BYTES, Chunk, Reader, Source
from daqmill.sources.stream import WAIT_SECONDS
from daqmill.units import SECOND, Duration, Size, Time

HIT = np.dtype([("channel", "u2"), ("energy", "u2")])
# The energies are those of caesium-137. A photon is absorbed whole, or else scatters out.
PEAK_KEV, _COMPTON_EDGE_KEV, _ABSORBED_SHARE, _SCATTERED_SHARE = 662, 477, 0.4, 0.6
_MEAN_NOISE_KEV = 15
_SCALER_TRIGGER = 3
# Without `period` or `rate`, events are 10 us apart.
_DEFAULT_EVENTS_PER_SECOND = 10**5
# This many channels fill one large digitizer.
_CHANNELS = 64

# Each use of random numbers has a stream of its own.
_ORDER, _START, _DEPOSIT, _PLACE, _MISSING, _SIZE, _WORDS, _NOISE, _HIT = range(9)


def _within_limit(size: int) -> int:
    if size > MAX_FRAGMENT_BYTES:
        raise ValueError(f"is over the limit of {MAX_FRAGMENT_BYTES >> 20} MiB for a fragment")
    return size


class SimulatorSource(Source):
    """This source simulates a front end whose true events are known, for trying a configuration and
    for tests."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Sources with the same seed see the same events."""
    id: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The number that tells this front end from the others. Give each source its own."""
    events: Annotated[int, Field(ge=0)] | Annotated[Literal["endless"], AnyCase] = 100_000
    """How many events happen."""
    rate: Annotated[float, Field(ge=1e-3, le=1e9)] | None = None
    """The number of events a second by the wall clock. Setting it makes this a live source."""
    silent_after: Annotated[int, Field(ge=0)] | None = None
    """The source sends nothing more after this many events. It needs a `rate`."""
    missing: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of events that this source does not see."""
    shuffle: Annotated[int, Field(ge=1, le=10**9)] = 1
    """Events come out of order, within groups of this many."""
    first: Annotated[int, Field(ge=0, lt=2**62)] = 1
    """The first trigger number, when building by number."""
    size: Annotated[Size, AfterValidator(_within_limit)] = 64
    """The size of a fragment's payload, when building by number."""
    max_size: Annotated[Size, AfterValidator(_within_limit)] | None = None
    """When building by number, the payloads vary between `size` and this."""
    scaler_every: Annotated[int, Field(ge=1)] | None = None
    """When building by number, one event in this many is a scaler readout."""
    period: Duration | None = None
    """The mean time between events, when building by time. The default is 1 / `rate`, or 10 us
    without a rate."""
    spread: Annotated[Time, Field(ge=0)] = 20_000
    """When building by time, the hits of an event lie within this time."""
    hits: Annotated[int, Field(ge=1, le=100_000)] = 2
    """The mean number of hits in an event, when building by time."""
    noise: Annotated[float, Field(ge=0, le=100_000)] = 0
    """The mean number of noise hits for each event, when building by time. They belong to no
    event."""
    channels: Annotated[int, Field(ge=1, le=2**16)] | ConfigPath = _CHANNELS  # type: ignore[assignment]
    """The number of channels, when building by time; or a channel table, for channels 0 to 63."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.silent_after is not None and self.rate is None:
            raise ValueError("silent_after needs a rate: only a live source can fall silent")
        if self.size % 4 or (self.max_size or 0) % 4:
            raise ValueError("size and max_size must be multiples of 4 bytes")
        if self.max_size is not None and self.max_size < self.size:
            raise ValueError("max_size must not be below size")
        if not self.triggered and self.period_ticks < 1:
            raise ValueError("period must be at least one tick")
        return self

    @property
    def live(self) -> bool:
        return self.rate is not None

    @property
    def finite(self) -> bool:
        return not self.live and self.events != "endless"

    @property
    def counts_from(self) -> None:
        return None

    @property
    def triggered(self) -> bool:
        return self._by == "number"

    @property
    def channel_count(self) -> int:
        return self.channels if isinstance(self.channels, int) else _CHANNELS

    @property
    def period_ticks(self) -> int:
        return int(
            (self.period or round(SECOND / (self.rate or _DEFAULT_EVENTS_PER_SECOND))) / self.tick
        )

    @property
    def count(self) -> int:
        """The number of events. An endless run stops where keys do."""
        most = 2**62 if self.triggered else END // math.ceil(self.tick) // self.period_ticks - 1
        return most if self.events == "endless" else min(self.events, most)

    def template(self) -> Rows:
        return truth(self, 0, 0).rows

    def open(self, position: Any = None) -> Reader:
        return _SimulatorReader(
            self, position or {"sent": 0, "began": time.time() if self.live else 0}
        )


@dataclass(frozen=True)
class Truth:
    """The rows that a simulator sends, and the event that each belongs to."""

    rows: Rows  # as the source sends them, but with keys that do not wrap
    event: I64  # the event of each row, from 0; -1 for noise


def truth(source: SimulatorSource, start: int = 0, stop: int | None = None) -> Truth:
    """What `source` sends for its events from `start` up to `stop`; by default, for all."""
    events = np.arange(start, source.count if stop is None else stop)
    if source.shuffle > 1:
        first = events - events % source.shuffle
        length = np.minimum(source.shuffle, source.count - first)
        events = (
            first + (_integers_below(_own_bits(source, _ORDER, first), length) - events) % length
        )
    seen = _uniform(_own_bits(source, _MISSING, events)) >= source.missing
    return _fragments(source, events[seen]) if source.triggered else _hits(source, events, seen)


def _fragments(source: SimulatorSource, events: I64) -> Truth:
    choices = ((source.max_size or source.size) - source.size) // 4 + 1
    sizes = source.size // 4 + _integers_below(_own_bits(source, _SIZE, events), choices)
    starts = offsets_of(sizes)
    # The words of a fragment count up from a random one.
    words = np.repeat(_own_bits(source, _WORDS, events).astype(np.uint32), sizes)
    words += np.arange(len(words), dtype=np.uint32)
    words -= np.repeat(starts[:-1].astype(np.uint32), sizes)
    data = np.zeros(len(events), FRAGMENT)
    data["start"], data["size"], data["id"] = starts[:-1], sizes, source.id
    data["kind"], data["tag"] = PHYSICS, 1
    if source.scaler_every:
        scalers = (events + 1) % source.scaler_every == 0
        data["kind"][scalers], data["tag"][scalers] = Kind.SCALER, _SCALER_TRIGGER
    return Truth(Rows(events + source.first, data, words), events)


def _hits(source: SimulatorSource, events: I64, seen: Any) -> Truth:
    real = seen * (1 + _integers_below(_own_bits(source, _SIZE, events), 2 * source.hits - 1))
    noisy = (source.noise + _uniform(_own_bits(source, _NOISE, events))).astype(np.int64)
    owner = np.repeat(np.arange(len(events)), real + noisy)
    place = np.arange(len(owner)) - offsets_of(real + noisy)[owner]
    noise = place >= real[owner]
    for_time = _mix(_own_bits(source, _HIT, events)[owner] + place.view(np.uint64))
    for_energy = _mix(for_time)
    for_channel = _mix(for_energy)

    # An event starts in the first half of its period, so that events stay apart.
    period = source.period_ticks
    start = _integers_below(_shared_bits(source, _START, events), period // 2 + 1)[owner]
    delay = _integers_below(for_time, np.where(noise, period, int(source.spread / source.tick) + 1))
    key = events[owner] * period + np.where(noise, 0, start) + delay

    chance = _uniform(_shared_bits(source, _DEPOSIT, events))
    scattered = (chance - _ABSORBED_SHARE) / _SCATTERED_SHARE * _COMPTON_EDGE_KEV
    deposit = np.where(chance < _ABSORBED_SHARE, PEAK_KEV, scattered)[owner]
    # The sum of four uniform numbers is close to a Gaussian. This one has a width of 1.
    quarters = for_energy.view(np.uint16)
    gaussian = (sum(quarters[i::4] / 2**16 for i in range(4)) - 2) * 3**0.5
    pedestal = -_MEAN_NOISE_KEV * np.log1p(-_uniform(for_energy))
    data = np.empty(len(key), HIT)
    data["energy"] = (
        np.maximum(np.where(noise, pedestal, deposit + gaussian * deposit**0.5), 0) + 0.5
    )
    middle = _integers_below(_shared_bits(source, _PLACE, events), source.channel_count)[owner]
    stray = _integers_below(for_channel, source.channel_count)
    data["channel"] = np.where(noise, stray, (middle + place) % source.channel_count)
    return Truth(Rows(key, data), np.where(noise, -1, events[owner]))


def _mix(x: U64) -> U64:
    """The output function of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _shared_bits(source: SimulatorSource, stream: int, events: I64) -> U64:
    """Random bits for each event, on which all sources of one seed agree."""
    salt = _mix(_mix(np.array([source.seed], np.uint64)) + np.uint64(stream))
    return _mix(events.view(np.uint64) + salt)


def _own_bits(source: SimulatorSource, stream: int, events: I64) -> U64:
    """Random bits for each event, which differ from source to source."""
    return _shared_bits(source, (source.id + 1) << 8 | stream, events)


def _uniform(bits: U64) -> F64:
    return (bits >> np.uint64(11)) * 2.0**-53


def _integers_below(bits: U64, limit: Any) -> I64:
    values: I64 = (_uniform(bits) * limit).astype(np.int64)
    return values


class _SimulatorReader:
    """The reader of a simulator. Its position is the number of events sent, and when it began."""

    def __init__(self, source: SimulatorSource, position: Any) -> None:
        self._source, self._sent, self._began = source, position["sent"], position["began"]

    def read(self, size: int) -> Chunk:
        source = self._source
        if source.triggered:
            event_bytes = FRAGMENT.itemsize + (source.size + (source.max_size or source.size)) / 2
        else:
            event_bytes = (8 + HIT.itemsize) * (source.hits + source.noise)
        stop = min(self._sent + max(int(size / event_bytes), 1), source.count)
        backlog = 0
        if source.rate:
            if self._events_due(source.rate) < stop:
                time.sleep(WAIT_SECONDS)
            backlog = STREAM_BACKLOG_BYTES * (
                min(self._events_due(source.rate), source.count) > stop
            )
            stop = max(min(stop, self._events_due(source.rate)), self._sent)
        silent = source.count if source.silent_after is None else source.silent_after
        rows = truth(source, min(self._sent, silent), min(stop, silent)).rows
        if source.bits < 64:
            rows = replace(rows, key=rows.key & (2**source.bits - 1))
        self._sent = stop
        progress = None if source.events == "endless" else stop / max(source.count, 1)
        position = {"sent": stop, "began": self._began}
        return Chunk(rows, position, last=stop == source.count, progress=progress, backlog=backlog)

    def _events_due(self, rate: float) -> int:
        return int((time.time() - self._began) * rate)

    def close(self) -> None:
        pass
