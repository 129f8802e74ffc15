"""The first rows of a configuration's sources, from which offsets are measured."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from daqmill.config.schema import Config
from daqmill.data.kernel import I64
from daqmill.modules.readers import open_source
from daqmill.rows import Rows
from daqmill.sources.counter.keys import Counter
from daqmill.sources.counter.unwrap import BREAK, CounterUnwrapper

# A live source is read for no longer than a person will wait for the answer.
_LIVE_SAMPLE_SECONDS = 5
# Reads are small, so that live sources take turns often.
_CHUNK_BYTES = 1 << 20
# So much of a file with long waveforms is read within seconds.
_MAX_SAMPLE_BYTES = 2 << 30


@dataclass(frozen=True)
class Sample:
    """The believed rows from the start of a source, sorted, and without their arrays."""

    key: I64
    data: NDArray[np.void]


def read_samples(config: Config, wanted_rows: Mapping[str, int]) -> dict[str, Sample]:
    """About so many rows of each of these sources. Live sources are read side by side."""
    counters = {name: Counter(config.sources[name], name) for name in wanted_rows}
    read: dict[str, list[Rows]] = {name: [] for name in wanted_rows}
    with ExitStack() as stack:
        readers = {n: stack.enter_context(closing(open_source(config, n))) for n in wanted_rows}
        deadline = time.monotonic() + _LIVE_SAMPLE_SECONDS
        rows_left, bytes_left = dict(wanted_rows), dict.fromkeys(wanted_rows, _MAX_SAMPLE_BYTES)
        while readers:
            for name, reader in list(readers.items()):
                chunk = reader.read(_CHUNK_BYTES)
                counted = counters[name].counted(chunk.rows)
                rows = chunk.rows if counted is None else chunk.rows[counted]
                read[name].append(Rows(rows.key, rows.data))
                rows_left[name] -= len(rows)
                bytes_left[name] -= rows.nbytes
                late = config.sources[name].live and time.monotonic() > deadline
                if chunk.last or late or min(rows_left[name], bytes_left[name]) < 0:
                    del readers[name]
        return {name: _sample(counters[name], pieces) for name, pieces in read.items()}


def _sample(counter: Counter, pieces: list[Rows]) -> Sample:
    raw = np.concatenate([rows.key for rows in pieces])
    if len(raw):
        counter.first_value(raw)
    values, verdicts = CounterUnwrapper(counter.limits).feed(raw, final=True)
    believed = np.flatnonzero(verdicts <= BREAK)
    key = counter.keys(values[believed])
    order = np.argsort(key, kind="stable")
    return Sample(key[order], np.concatenate([rows.data for rows in pieces]).take(believed[order]))
