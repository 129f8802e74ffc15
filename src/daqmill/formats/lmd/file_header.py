"""The two headers of the LMD files that daqmill writes. Neither states an index or a count.

GSI's event API takes a header's first word for the size of the largest event, and allocates that
much. DABC takes the same word for the size of the header, and refuses one of over 32 KiB, except
for one value of its own. So only a file of small events can have a header that suits both.
"""

import struct

from daqmill.formats.lmd.events import FILE_HEADER, HEADER_BYTES

# This is the largest header that DABC passes over.
_COMMON_HEADER_BYTES = 32 << 10
# Under that header, GSI's event API has room for an event of this size.
COMMON_EVENT_BYTES = _COMMON_HEADER_BYTES - 8
# This is DABC's own value, for which GSI's event API allocates 4 GiB.
_DABC_LENGTH = 0x7FFFFFF4


def _header(length: int, padding_bytes: int) -> bytes:
    words = (length, FILE_HEADER, 0, 0, 0xFFFFFFFF, 8, 0, 0, 1, 0, padding_bytes // 2, 0)
    return struct.pack("=12I", *words) + bytes(padding_bytes)


COMMON_HEADER = _header(COMMON_EVENT_BYTES // 2, _COMMON_HEADER_BYTES - HEADER_BYTES)
DABC_HEADER = _header(_DABC_LENGTH, 0)
