"""Reads sources as an SEB does, and checks what every reader promises."""

import json
import time
from pathlib import Path

from daqmill.config.load import validate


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
