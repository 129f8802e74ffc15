"""The output `hld`, which writes built events as DABC and the HADES and J-PET analyses read
them."""

import time
from collections.abc import Sequence

import numpy as np

from daqmill.data.batch import Table
from daqmill.data.kernel import I64, U32, Bool, Out, kernel
from daqmill.formats.framing import copy_words, framed
from daqmill.formats.hld.events import (
    BROKEN_SUBEVENT,
    DATE_WORD,
    DECODING_WORD,
    EVENT_DECODING,
    EVENT_ERROR,
    EVENT_HEADER_WORDS,
    ID_MASK,
    ID_WORD,
    SEQUENCE_WORD,
    SIZE_WORD,
    STATUS_TRIGGER,
    SUBEVENT_HEADER_WORDS,
    TIME_WORD,
    TRIGGER_WORD,
    TYPE_MASK,
    header_word,
    swap_payload,
)
from daqmill.formats.hld.source import HldSource
from daqmill.outputs.parts import Encoder, Part
from daqmill.outputs.raw import RawFileOutput
from daqmill.outputs.sink import RunInfo
from daqmill.rows import PHYSICS, FragmentRows

# These are the ids of the events that open and close a file, and of all others.
_RUN_START_ID, _RUN_STOP_ID, _DATA_EVENT_ID = 0x00010002, 0x00010003, 0x2000
# A HADES run number counts the seconds from this time to the start of the run.
_RUN_EPOCH_UNIX_SECONDS = 1_200_000_000
# This decoding word says that a subevent's payload has 32-bit items.
_WORDS_OF_32_BITS = 0x00020001


@kernel
def _frame_subevent(
    out: Out[U32], at: int, payload: int, identity: int, number: int, tag: int
) -> int:
    """Write the header and padding around `payload` words. Returns where the subevent ends."""
    end = at + SUBEVENT_HEADER_WORDS + payload
    out[at + SIZE_WORD], out[at + ID_WORD] = 4 * (end - at), identity
    out[at + DECODING_WORD] = _WORDS_OF_32_BITS | (tag & TYPE_MASK) << 4
    out[at + TRIGGER_WORD] = (number & 0xFFFFFF) << 8 | tag >> 16 & 0xFF
    out[end] = 0
    return end + (payload & 1)


@kernel
def _write_events(
    offsets: I64,
    rows: FragmentRows,
    starts: I64,
    words: U32,
    is_hld: Bool,
    key: I64,
    entry: I64,
    tags: U32,
    faulty: Bool,
    header: U32,
    out: Out[U32],
) -> int:
    """Write the events end to end. Returns the number of words written."""
    end = 0
    for event in range(len(key)):
        at, error = end, faulty[event]
        end = copy_words(header, 0, EVENT_HEADER_WORDS, out, at)
        dated, last = False, end
        for i in range(offsets[event], offsets[event + 1]):
            row, start, last = rows[i], starts[i], end
            payload, stop = start + row["head"], start + row["size"]
            if is_hld[row["source"]] and row["head"] >= SUBEVENT_HEADER_WORDS:
                if row["head"] > SUBEVENT_HEADER_WORDS and not dated:
                    out[at + DATE_WORD] = header_word(words, start, DATE_WORD)
                    out[at + TIME_WORD], dated = header_word(words, start, TIME_WORD), True
                end = copy_words(words, payload - SUBEVENT_HEADER_WORDS, stop, out, end)
                swap_payload(out, last, end)
                error |= row["status"] & EVENT_ERROR != 0
            else:
                stop -= row["tail"]
                copy_words(words, payload, stop, out, end + SUBEVENT_HEADER_WORDS)
                identity = row["id"] & ID_MASK | (row["status"] & BROKEN_SUBEVENT) << 31
                end = _frame_subevent(out, end, stop - payload, identity, key[event], tags[event])
        if end == at + EVENT_HEADER_WORDS:  # Only a subevent can hold the trigger number.
            end = _frame_subevent(out, end, 0, 0, key[event], tags[event])
        out[at + SIZE_WORD] = 4 * (last - at) + header_word(out, last, SIZE_WORD)
        out[at + ID_WORD] = _DATA_EVENT_ID | tags[event] & TYPE_MASK | np.int64(error) << 31
        out[at + SEQUENCE_WORD] = (entry[event] + 1) & 0xFFFFFFFF
    return end


class HldEncoder(Encoder):
    """The encoder of built events as HLD events, with a subevent for each fragment."""

    suffix = "hld"
    parallel = True

    def __init__(self, run: RunInfo) -> None:
        self._is_hld = np.array([source.format == "hld" for source in run.sources.values()])
        self._started = int(run.started)

    def header(self, part: Part) -> bytes:
        return self._event_header(_RUN_START_ID).tobytes()

    def trailer(self, part: Part) -> bytes:
        return self._event_header(_RUN_STOP_ID).tobytes()

    def encode(self, table: Table) -> Sequence[U32]:
        found = framed(table)
        # Other formats have more trigger types than HLD can hold, and give them other meanings.
        types = table.tag & np.uint32(0xFFFF)
        types[(types == 0) | (types > TYPE_MASK)] = 1
        types[table.kind != PHYSICS] = STATUS_TRIGGER
        added = (EVENT_HEADER_WORDS + SUBEVENT_HEADER_WORDS) * len(table)
        added += (SUBEVENT_HEADER_WORDS + 1) * len(found.rows) + 1
        out = np.empty(len(found.words) + added, np.uint32)
        end = _write_events(
            found.offsets,
            found.rows,
            found.at,
            found.words,
            self._is_hld,
            np.ascontiguousarray(table.key),
            np.ascontiguousarray(table.entry),
            types | table.tag & np.uint32(0xFF0000),
            table.missing.any(axis=1) | (table.flags != 0),
            self._event_header(_DATA_EVENT_ID),
            out,
        )
        return [out[:end]]

    def _event_header(self, identity: int) -> U32:
        """An event header with the run's number and the time of its start."""
        utc = time.gmtime(self._started)
        date = (utc.tm_year - 1900) << 16 | (utc.tm_mon - 1) << 8 | utc.tm_mday
        clock = utc.tm_hour << 16 | utc.tm_min << 8 | utc.tm_sec
        run = (self._started - _RUN_EPOCH_UNIX_SECONDS) % 2**32
        size = 4 * EVENT_HEADER_WORDS
        return np.array([size, EVENT_DECODING, identity, 0, date, clock, run, 0], np.uint32)


class HldOutput(RawFileOutput):
    """This output writes raw fragments to HLD files, which DABC and the HADES and J-PET analyses
    read."""

    read_by = HldSource

    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        return HldEncoder(run)
