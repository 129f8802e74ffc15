"""PRDF made and taken apart in plain Python. All but buffers are lists of words."""

import bz2
import struct
import zlib

import numpy as np

from daqmill.formats.prdf.lzo import pack_1x

MARK, PHENIX, ONCS = 0xFFFFFF00, 0xFFFFFFC0, 0xFFFFC0C0
TIME = 1_700_000_000
PACKERS = {
    "zlib": (0xFFFFFAFE, zlib.compress),
    "bzip2": (0xFFFFBEFA, bz2.compress),
    "lzo": (0xFFFFBBFE, lambda data: pack_1x(np.frombuffer(data, np.uint8)).tobytes()),
}


def packet(id, values=(1, 2, 3), debug=(), error=(), status=0):
    padding = len(values) % 2
    body = [*values, *[0] * padding, *debug, *error]
    blocks = len(debug) << 16 | len(error)
    return [6 + len(body), 0x1060000 | status, id, blocks, 0x10100 | padding, 0x47536, *body]


def frame(*packets, history=(), error=(), source=7, status=0):
    body = [*(word for each in packets for word in each), *history, *error]
    padding = len(body) % 2
    header = [8 + len(body) + padding, MARK, 0x1080000 | status, source, 0x1010000 | len(error)]
    return [*header, len(history) << 16 | 0x200 | padding, 0, 0, *body, *[0] * padding]


def subevent(id, items=(1, 2, 3), width=4, order="<"):
    payload = np.array(items, f"{order}u{width}").tobytes()
    padding = -len(payload) % 4
    size = 4 + (len(payload) + padding) // 4
    header = struct.pack(f"{order}I6H", size, id, width, 4 + width // 2, padding // width, 0, 0)
    return np.frombuffer(header + payload + bytes(padding), f"{order}u4").tolist()


def event(number, *parts, type=1, run=42):
    body = [word for part in parts for word in part]
    time = [TIME, 0xFFFFFFFF] if body[1:2] == [MARK] else [0, TIME]
    return [8 + len(body), type, number, run, *time, 0, 0, *body]


def buffer(*events, marker=PHENIX, order="<", compression=None, padding=b"\0"):
    words = [word for each in events for word in each]
    data = np.array([4 * len(words) + 24, marker, 1, 42, *words, 2, 0], f"{order}u4").tobytes()
    if compression:
        marker, compress = PACKERS[compression]
        stream = compress(data)
        data = struct.pack(f"{order}4I", 16 + len(stream), marker, 1, len(data)) + stream
    return data + (padding * 8192)[: -len(data) % 8192]


def events_in(*paths):
    """The events of plain little-endian files."""
    found = []
    for path in paths:
        words, start = np.fromfile(path, "<u4").tolist(), 0
        assert len(words) % 2048 == 0
        while start < len(words):
            at = start + 4
            while words[at : at + 2] != [2, 0]:
                found.append(words[at : at + words[at]])
                at += words[at]
            assert 4 * (at + 2 - start) == words[start]
            start += -(-words[start] // 8192) * 2048
    return found


def frames_in(event):
    """The header, the packets, the history and the error block of each."""
    found, rest = [], event[8:]
    while rest:
        end = rest[0] - (rest[5] & 0xFF)
        error = end - (rest[4] & 0xFFFF)
        history = error - (rest[5] >> 16)
        found.append((rest[:8], rest[8:history], rest[history:error], rest[error:end]))
        rest = rest[rest[0] :]
    return found
