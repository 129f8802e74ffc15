"""Built events in HLD files, as DABC and the HADES and J-PET analyses read them."""

import time
from collections.abc import Sequence

import numpy as np

from daqmill.data.batch import Table
from daqmill.data.kernel import I64, U32, Bool, Out, kernel
from daqmill.formats.framing import copy_words, framed
from daqmill.formats.hld.source import (
    BROKEN_SUBEVENT,
    EVENT_DECODING,
    EVENT_ERROR,
    EVENT_HEADER_WORDS,
    STATUS_TRIGGER,
    SUBEVENT_HEADER_WORDS,
    HldSource,
    header_word,
    swap_payload,
)
from daqmill.outputs.parts import Encoder, Part
from daqmill.outputs.raw import RawFileOutput
from daqmill.outputs.sink import RunInfo
from daqmill.rows import PHYSICS, FragmentRows

_RUN_START, _RUN_STOP, _DATA = 0x00010002, 0x00010003, 0x2000
_RUN_NUMBER_ZERO = 1_200_000_000  # Unix time
_WORDS_OF_32_BITS = 0x00020001


@kernel
def _subevent(out: Out[U32], at: int, payload: int, identity: int, number: int, tag: int) -> int:
    """Write the header and padding around `payload` words. Returns where the subevent ends."""
    end = at + SUBEVENT_HEADER_WORDS + payload
    out[at], out[at + 1] = 4 * (end - at), _WORDS_OF_32_BITS | (tag & 15) << 4
    out[at + 2], out[at + 3] = identity, (number & 0xFFFFFF) << 8 | tag >> 16 & 0xFF
    out[end] = 0
    return end + (payload & 1)


@kernel
def _write(
    offsets: I64,
    rows: FragmentRows,
    starts: I64,
    words: U32,
    own: Bool,
    key: I64,
    entry: I64,
    tags: U32,
    faulty: Bool,
    header: U32,
    out: Out[U32],
) -> int:
    end = 0
    for event in range(len(key)):
        at, error = end, faulty[event]
        end = copy_words(header, 0, EVENT_HEADER_WORDS, out, at)
        dated, last = False, end
        for i in range(offsets[event], offsets[event + 1]):
            row, start, last = rows[i], starts[i], end
            payload, stop = start + row["head"], start + row["size"]
            if own[row["source"]] and row["head"] >= SUBEVENT_HEADER_WORDS:
                if row["head"] > SUBEVENT_HEADER_WORDS and not dated:
                    out[at + 4] = header_word(words, start, 4)
                    out[at + 5], dated = header_word(words, start, 5), True
                end = copy_words(words, payload - SUBEVENT_HEADER_WORDS, stop, out, end)
                swap_payload(out, last, end)
                error |= row["status"] & EVENT_ERROR != 0
            else:
                stop -= row["tail"]
                copy_words(words, payload, stop, out, end + SUBEVENT_HEADER_WORDS)
                identity = row["id"] & 0x7FFFFFFF | (row["status"] & BROKEN_SUBEVENT) << 31
                end = _subevent(out, end, stop - payload, identity, key[event], tags[event])
        if end == at + EVENT_HEADER_WORDS:
            end = _subevent(out, end, 0, 0, key[event], tags[event])  # to hold the trigger number
        out[at] = 4 * (last - at) + header_word(out, last, 0)
        out[at + 2] = _DATA | tags[event] & 15 | np.int64(error) << 31
        out[at + 3] = (entry[event] + 1) & 0xFFFFFFFF
    return end


class HldEncoder(Encoder):
    suffix = "hld"
    parallel = True

    def __init__(self, run: RunInfo) -> None:
        self._own = np.array([source.format == "hld" for source in run.sources.values()])
        self._started = int(run.started)

    def header(self, part: Part) -> bytes:
        return self._bare(_RUN_START).tobytes()

    def trailer(self, part: Part) -> bytes:
        return self._bare(_RUN_STOP).tobytes()

    def encode(self, table: Table) -> Sequence[U32]:
        found = framed(table)
        # Other formats have more trigger types than these 4 bits hold, and mean others by them.
        kinds = table.tag & np.uint32(0xFFFF)
        kinds[(kinds == 0) | (kinds > 15)] = 1
        kinds[table.kind != PHYSICS] = STATUS_TRIGGER
        added = (EVENT_HEADER_WORDS + SUBEVENT_HEADER_WORDS) * len(table)
        added += (SUBEVENT_HEADER_WORDS + 1) * len(found.rows) + 1
        out = np.empty(len(found.words) + added, np.uint32)
        end = _write(
            found.offsets,
            found.rows,
            found.at,
            found.words,
            self._own,
            np.ascontiguousarray(table.key),
            np.ascontiguousarray(table.entry),
            kinds | table.tag & np.uint32(0xFF0000),
            table.missing.any(axis=1) | (table.flags != 0),
            self._bare(_DATA),
            out,
        )
        return [out[:end]]

    def _bare(self, identity: int) -> U32:
        """An event header with the run's number and the time of its start."""
        utc = time.gmtime(self._started)
        date = (utc.tm_year - 1900) << 16 | (utc.tm_mon - 1) << 8 | utc.tm_mday
        clock = utc.tm_hour << 16 | utc.tm_min << 8 | utc.tm_sec
        run = (self._started - _RUN_NUMBER_ZERO) % 2**32
        size = 4 * EVENT_HEADER_WORDS
        return np.array([size, EVENT_DECODING, identity, 0, date, clock, run, 0], np.uint32)


class HldOutput(RawFileOutput):
    """Raw fragments in HLD files, as DABC and the HADES and J-PET analyses read them."""

    read_by = HldSource

    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        return HldEncoder(run)
