"""What the first bytes of a file say about its kind, so that a refusal can say what the file is."""

import struct

from daqmill.data.kernel import U8

# These are the first bytes of files that hold tables. Arrow has a file and a stream format.
_CONTAINERS = {
    b"root\0": "ROOT",
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow stream",
    b"\x89HDF\r\n\x1a\n": "HDF5",
}
MAGIC_BYTES = max(map(len, _CONTAINERS))
# A MIDAS file begins with the id and the mask of its begin-of-run record.
_MIDAS_START = b"\x00\x80MI"
# WaveDump begins each event of a text file with this line, unless its headers are switched off.
_WAVEDUMP_TEXT_START = b"Record Length:"
# A ring item of NSCLDAQ begins with its size and its type. These are the types that it defines.
_RING_ITEM = struct.Struct("<II")
_RING_TYPES = {1, 2, 3, 4, 5, 10, 11, 12, 20, 30, 31, 40, 41, 42}
_RING_BEGIN_RUN, _RING_FORMAT, _RING_PHYSICS_EVENT = 1, 12, 30
# This many items in a row are no chance.
_CONFIRMING_RING_ITEMS = 8


def container_of(head: U8) -> str | None:
    """The name of the format, such as "ROOT", if the file is of one that holds tables."""
    start = head[:MAGIC_BYTES].tobytes()
    return next((name for magic, name in _CONTAINERS.items() if start.startswith(magic)), None)


def _is_nscldaq(head: U8) -> bool:
    at, types = 0, list[int]()
    while at + _RING_ITEM.size <= len(head) and len(types) < _CONFIRMING_RING_ITEMS:
        size, item_type = _RING_ITEM.unpack_from(head.data, at)
        if size < _RING_ITEM.size or item_type not in _RING_TYPES:
            return False
        at, types = at + size, [*types, item_type]
    begins_run = types[:1] == [_RING_BEGIN_RUN] and len(set(types)) > 1
    return len(types) > 1 and (begins_run or types[0] in (_RING_FORMAT, _RING_PHYSICS_EVENT))


def other_format(head: U8) -> str | None:
    """What a file is and what to do with it, if it is of a kind that people mistake for others."""
    # The start of an Arrow stream is also that of many a file of raw words.
    if (container := container_of(head)) not in (None, "Arrow stream"):
        return (
            f'is in the {container} format; read hits from it with format = "table", or the '
            'events of a stored run with format = "run"'
        )
    if head[:4].tobytes() == _MIDAS_START:
        return 'is a MIDAS file; read it with format = "midas"'
    return unreadable_format(head)


def unreadable_format(head: U8) -> str | None:
    """The same as `other_format`, for the kinds of file that no source reads."""
    if head[: len(_WAVEDUMP_TEXT_START)].tobytes() == _WAVEDUMP_TEXT_START:
        return (
            "is a text file of CAEN's WaveDump, which daqmill cannot read; record with "
            "OUTPUT_FILE_FORMAT BINARY and OUTPUT_FILE_HEADER YES"
        )
    if _is_nscldaq(head):
        return (
            "holds ring items of NSCLDAQ, which daqmill cannot read; unpack it to a ROOT tree "
            'with one entry for each hit, and read that with format = "table"'
        )
    return None
