"""Reads sources as an SEB does, and checks what every reader promises."""

import json
import socket
import time
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from daqmill.config.load import validate
from daqmill.sources.decoder import Window, decode_window


def sources(by, folder=".", **tables):
    return validate({"build": {"by": by}, "sources": tables}, Path(folder).absolute()).sources


def source(by, folder=".", **keys):
    return sources(by, folder, only=keys)["only"]


def chunks(source, size=4_000_000, position=None):
    reader, read = source.open(position), []
    template = source.template()
    while not (read and read[-1].last):
        read.append(reader.read(size))
        assert read[-1].rows.data.dtype == template.data.dtype
        assert json.loads(json.dumps(read[-1].position)) == read[-1].position
    reader.close()
    return read


def until(reader, enough, size=4_000_000):
    """The chunks of a live reader, up to the one with which `enough(chunks)` holds."""
    read, deadline = [], time.monotonic() + 30
    while not (read and enough(read)):
        assert time.monotonic() < deadline
        read.append(reader.read(size))
    return read


def keys(read):
    return [key for chunk in read for key in chunk.rows.key.tolist()]


def damage(read):
    return [damage for chunk in read for damage in chunk.damage]


def listed(*many):
    """Rows as plain values that do not depend on how they were chunked."""
    plain = []
    for rows in many:
        nested = [None] * len(rows) if rows.nested is None else rows.nested.to_list()
        for key, values, more in zip(rows.key.tolist(), rows.data.tolist(), nested, strict=True):
            row = {"key": key, **dict(zip(rows.data.dtype.names, values, strict=True))}
            if rows.triggered:
                start = row.pop("start")
                assert start + row["size"] <= len(rows.words)
                row["words"] = rows.words[start : start + row["size"]].tolist()
            plain.append(row | (more or {}))
    return plain


def rows_of(read):
    return listed(*(chunk.rows for chunk in read))


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@st.composite
def mangled(draw, content):
    """`content` with some bytes changed, put in or taken out."""
    data = bytearray(draw(content))
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        other = draw(st.integers(0, len(data)))
        new = draw(st.binary(max_size=12) | st.just(bytes(data[other : other + 60])))
        data[at : at + draw(st.just(len(new)) | st.integers(0, 200))] = new
    return bytes(data)


def decode_all(source, data, size):
    """The rows and flaws in `data`, without the check that would refuse a file at once."""
    data, results, offset, state, window = np.frombuffer(data, np.uint8), [], 0, None, size
    while offset < len(data):
        piece = data[offset : offset + window].copy()
        decoded = decode_window(source, Window(piece, offset, offset + window >= len(data)), state)
        if decoded is None:
            window *= 2
            continue
        assert 0 < decoded.used <= len(piece)
        assert all(0 <= flaw.start < flaw.stop <= decoded.used for flaw in decoded.flaws)
        results.append(decoded)
        offset, state, window = offset + decoded.used, json.loads(json.dumps(decoded.state)), size
    return rows_of(results), [flaw for decoded in results for flaw in decoded.flaws]
