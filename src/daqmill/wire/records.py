"""Values in files and pipes: each a record with its length and a checksum."""

import struct
from typing import IO, Any

from google.protobuf.message import DecodeError

from daqmill.wire import codec
from daqmill.wire.messages_pb2 import Payload

VERSION = 1
# A mark, the version, and the sizes of the description and the frames.
_HEAD = struct.Struct("<3sBIQ")
_MAX_BYTES = 1 << 32


def write(file: IO[bytes], value: Any) -> None:
    frames = codec.encode(value)
    head, body = codec.described(frames).SerializeToString(), codec.padded(frames)
    file.write(_HEAD.pack(b"DQM", VERSION, len(head), sum(map(len, body))) + head)
    file.writelines(body)
    file.flush()


def read(file: IO[bytes]) -> Any:
    """The next value. Raises EOFError at the end or in a torn record, and Corrupt in a bad one."""
    mark, version, head, size = _HEAD.unpack(_exactly(file, _HEAD.size))
    if (mark, version) != (b"DQM", VERSION) or head + size > _MAX_BYTES:
        raise codec.Corrupt(f"not a record of version {VERSION}")
    try:
        description = Payload.FromString(_exactly(file, head))
    except DecodeError as error:
        raise codec.Corrupt("a record's description does not decode") from error
    return codec.verified(description, codec.split(_exactly(file, size), description.sizes))


def _exactly(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError
    return data
