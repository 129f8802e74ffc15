"""Payloads as frames of bytes, and back. Arrays are referred to, not copied."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any, TypeAlias

import awkward as ak
import numpy as np
import xxhash
from google.protobuf.message import DecodeError

from daqmill.data import counts
from daqmill.data.batch import Aside, Batch, Table, TriggerFault
from daqmill.data.fragments import Fragments, trimmed
from daqmill.data.number_lists import packed
from daqmill.rows import Rows
from daqmill.sources.source import Chunk, Damage
from daqmill.wire.messages_pb2 import Payload
from daqmill.wire.payloads import SliceContents, SourceRows
from daqmill.wire.values_pb2 import Group, Value

Frame: TypeAlias = bytes | memoryview

_RECORDS: dict[str, Any] = {
    record.__name__: record for record in (*counts.RECORDS, TriggerFault)
} | {
    record.__name__: record
    for record in (Aside, Batch, Chunk, Damage, Fragments, SliceContents, SourceRows, Rows, Table)
}
_FIELDS = {name: [field.name for field in fields(record)] for name, record in _RECORDS.items()}
_SCALARS = {bool: "boolean", int: "integer", float: "real", str: "text", bytes: "raw"}


class Corrupt(ValueError):
    """The bytes are not what was sent or stored."""


class Undecodable(Corrupt):
    """If the bytes are what was sent, sending them again cannot help."""


def encode(value: Any) -> list[Frame]:
    tree, frames = Value(), list[Frame]([b""])
    _put(value, tree, frames)
    frames[0] = tree.SerializeToString()
    return frames


def decode(frames: Sequence[Frame]) -> Any:
    """The value, whose arrays refer to `frames`. Raises Undecodable."""
    try:
        return _get(Value.FromString(bytes(frames[0])), frames)
    except (
        DecodeError,
        LookupError,
        OverflowError,
        RecursionError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise Undecodable(f"a payload does not decode: {error!r}") from error


def described(frames: Sequence[Frame]) -> Payload:
    return Payload(sizes=[len(frame) for frame in frames], checksum=checksum(frames))


def verified(description: Payload, frames: Sequence[Frame]) -> Any:
    """Decode, if `frames` are those described. Raises Corrupt."""
    found = described(frames)
    if (found.sizes, found.checksum) != (description.sizes, description.checksum):
        raise Corrupt("a payload does not match its checksum")
    return decode(frames)


def checksum(frames: Sequence[Frame]) -> int:
    digest = xxhash.xxh3_64()
    for frame in frames:
        digest.update(frame)
    return digest.intdigest()


def padded(frames: Sequence[Frame]) -> list[Frame]:
    """Pieces that, end to end, keep every frame aligned. `split` takes them apart again."""
    return [piece for frame in frames for piece in (frame, bytes(-len(frame) % 8)) if len(piece)]


def split(joined: Frame, sizes: Sequence[int]) -> list[Frame]:
    view, at, frames = memoryview(joined), 0, list[Frame]()
    for size in sizes:
        frames.append(view[at : at + size])
        at += size + -size % 8
    return frames


def _put(value: Any, node: Value, frames: list[Frame]) -> None:
    if value is None:
        return
    if type(value) in _SCALARS:
        setattr(node, _SCALARS[type(value)], value)
    elif isinstance(value, list | tuple):
        _put_all(value, node.list if isinstance(value, list) else node.tuple, frames)
    elif type(value) is _RECORDS.get(type(value).__name__):
        node.record.type, value = type(value).__name__, lean(value)
        _put_all([getattr(value, name) for name in _FIELDS[node.record.type]], node.record, frames)
    elif isinstance(value, np.generic):
        _put(value.item(), node, frames)
    elif isinstance(value, np.ndarray):
        node.array.dtype = _dtype_text(value.dtype, value.dtype.isalignedstruct)
        node.array.buffer = len(frames)
        node.array.shape.extend(value.shape)
        frames.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif isinstance(value, ak.Array):
        form, length, buffers = ak.to_buffers(packed(value))
        node.nested.type = form.to_json()
        _put_all((length, buffers), node.nested, frames)
    elif isinstance(value, Mapping):
        node.dict.names.extend(value)
        _put_all(value.values(), node.dict, frames)
    else:
        raise TypeError(f"a {type(value).__name__} cannot be sent to another process")


def _put_all(values: Any, group: Group, frames: list[Frame]) -> None:
    group.SetInParent()
    for value in values:
        _put(value, group.values.add(), frames)


def lean(record: Any) -> Any:
    """Rows or Fragments without the bulk of the words that they do not point to."""
    if isinstance(record, Rows) and record.triggered:
        data, first, stop = trimmed(np.ascontiguousarray(record.data))
        return Rows(record.key, data, record.words[first:stop], record.nested)
    if isinstance(record, Fragments):
        sparse = 2 * record.rows["size"].sum() < sum(len(block) for block in record.blocks)
        return record.compacted() if sparse else record
    return record


def _get(node: Value, frames: Sequence[Frame]) -> Any:
    kind = node.WhichOneof("kind")
    if kind is None or kind in _SCALARS.values():
        return kind and getattr(node, kind)
    if kind == "array":
        dtype = _dtype(node.array.dtype)
        if not dtype.itemsize:  # hits that have nothing but their key
            return np.empty(node.array.shape, dtype)
        array = np.frombuffer(frames[node.array.buffer], dtype)
        return np.require(array.reshape(node.array.shape), requirements="A")
    group = getattr(node, kind)
    values = [_get(value, frames) for value in group.values]
    if kind == "nested":
        return ak.from_buffers(_form(group.type), *values)
    if kind == "record":
        return _RECORDS[group.type](*values)
    if kind == "dict":
        return dict(zip(group.names, values, strict=True))
    return values if kind == "list" else tuple(values)


def _describe(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return f"{dtype.shape}{dtype.base.str}"
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    return {
        "names": dtype.names,
        "formats": [_describe(dtype[name]) for name in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


@lru_cache(maxsize=256)
def _dtype_text(dtype: np.dtype[Any], _is_aligned: bool) -> str:
    """The second argument is for the cache, since dtypes that differ only in it are equal."""
    return json.dumps(_describe(dtype))


@lru_cache(maxsize=256)
def _dtype(text: str) -> Any:
    return np.dtype(json.loads(text))


@lru_cache(maxsize=256)
def _form(text: str) -> Any:
    return ak.forms.from_json(text)
