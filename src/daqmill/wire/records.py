"""Values in files and pipes: each a record with its length and a checksum."""

import struct
from typing import IO, Any

from google.protobuf.message import DecodeError

from daqmill.wire import codec
from daqmill.wire.messages_pb2 import Payload

VERSION = 2
# A mark, the version, and the sizes of the description and the frames.
_HEAD = struct.Struct("<3sBIQ")
# No record is this long, so a longer one is damage and is not read into memory.
_MAX_BYTES = 1 << 32
END_MARK = bytes(_HEAD.size)


def pieces(value: Any) -> list[codec.Frame]:
    """A value as a record. Its first piece is as long as END_MARK, which ends a file."""
    frames = codec.encode(value)
    head, body = codec.described(frames).SerializeToString(), codec.padded(frames)
    return [_HEAD.pack(b"DQM", VERSION, len(head), sum(map(len, body))), head, *body]


def write(file: IO[bytes], value: Any) -> None:
    file.writelines(pieces(value))
    file.flush()


def read(file: IO[bytes]) -> Any:
    """The next value. Raises EOFError at the end or in a torn record, and Corrupt in a bad one."""
    if (start := _exactly(file, _HEAD.size)) == END_MARK:
        raise EOFError
    mark, version, head, size = _HEAD.unpack(start)
    if mark != b"DQM" or not 1 <= version <= VERSION or head + size > _MAX_BYTES:
        raise codec.Corrupt(f"not a record of version {VERSION} or earlier")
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
