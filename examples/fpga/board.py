"""A stand-in for the board, which sends a pulse on two channels every 8 us.

Its clock and its count of datagrams both wrap during the run.
"""

import socket
import struct
import time
import zlib
from collections.abc import Iterator


def datagrams(count: int) -> Iterator[bytes]:
    for number in range(count):
        data = struct.pack(">HHH", 0xDA7A, 7, (65_500 + number) % 2**16)
        for pulse in range(100 * number, 100 * number + 100):
            clock = 1000 * (pulse - 5000) % 2**32
            data += b"".join(
                struct.pack(">BIH", channel, clock, pulse % 4096) for channel in (0, 1)
            )
        yield data + zlib.crc32(data).to_bytes(4)


if __name__ == "__main__":
    with socket.socket(type=socket.SOCK_DGRAM) as link:
        for datagram in datagrams(1000):
            link.sendto(datagram, ("127.0.0.1", 5000))
            time.sleep(0.001)
