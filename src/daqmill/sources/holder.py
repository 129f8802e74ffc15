"""How a live source's sockets stay open while its SEB is replaced."""

import array
import fcntl
import json
import os
import secrets
import socket
import termios
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

# A message is a session and a few short names, and has at most two descriptors. Both leave room.
_MESSAGE_BYTES, _MAX_DESCRIPTORS = 1024, 8


class SocketHolder:
    """A place where the descriptors of one source stay open when the process that uses them dies.

    It is a pair of local sockets, which the supervisor makes before it forks the SEB. The SEB sends
    its descriptors into the pair, and nobody takes them out. The kernel keeps them open for as long
    as the message waits, so the supervisor has nothing to do but stay alive. The newest message is
    the one that counts. Only the SEB that has the source's lock may use the holder.
    """

    def __init__(self) -> None:
        self._sender, self._receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._receiver.setblocking(False)

    def hold(self, session: str, descriptors: Mapping[str, int]) -> None:
        """Hold these in place of the earlier ones. At no moment is neither set held."""
        message = json.dumps([session, list(descriptors)]).encode()
        socket.send_fds(self._sender, [message], list(descriptors.values()))
        self._keep_newest()

    def duplicates(self, session: str) -> dict[str, int] | None:
        """New descriptors for all that is held, or None if that session holds nothing here."""
        self._keep_newest()
        if self.is_empty or json.loads(self._oldest())[0] != session:
            return None
        descriptors = array.array("i")
        room = socket.CMSG_SPACE(_MAX_DESCRIPTORS * descriptors.itemsize)
        flags = socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
        message, ancillary, _, _ = self._receiver.recvmsg(_MESSAGE_BYTES, room, flags)
        for _, _, data in ancillary:
            descriptors.frombytes(data)
        return dict(zip(json.loads(message)[1], descriptors, strict=True))

    def release(self) -> None:
        """Hold nothing. A socket then closes when its SEB closes it."""
        with suppress(BlockingIOError):
            while self._receiver.recv(_MESSAGE_BYTES):
                pass

    @property
    def is_empty(self) -> bool:
        return not self._waiting_bytes()

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()

    def _keep_newest(self) -> None:
        while not self.is_empty and len(self._oldest()) < self._waiting_bytes():
            self._receiver.recv(_MESSAGE_BYTES)

    def _oldest(self) -> bytes:
        return self._receiver.recv(_MESSAGE_BYTES, socket.MSG_PEEK)

    def _waiting_bytes(self) -> int:
        count = array.array("i", [0])
        fcntl.ioctl(self._receiver, termios.FIONREAD, count)
        return count[0]


class Session:
    """A time in which a source is read without a break, perhaps by several SEBs in turn.

    A reader puts the session's `name` into each position. A reader that is opened at such a
    position continues the session if the holder still has its descriptors. Otherwise a new session
    begins, and whatever was sent in between is lost.
    """

    def __init__(self, holder: SocketHolder | None, position: Any) -> None:
        self._holder = holder
        earlier = position.get("session", "") if position else ""
        inherited = holder.duplicates(earlier) if holder else None
        self.continued = inherited is not None
        self.name: str = earlier if self.continued else secrets.token_hex(8)
        self._inherited = inherited or {}
        if not self.continued:
            self.release()

    def inherit(self, name: str) -> int | None:
        """The descriptor that the last SEB held under that name. The caller has to close it."""
        return self._inherited.pop(name, None)

    def inherit_socket(self, name: str) -> socket.socket | None:
        if (descriptor := self.inherit(name)) is None:
            return None
        # All duplicates share this flag, and the last SEB has set it. Python has to be told too.
        inherited = socket.socket(fileno=descriptor)
        inherited.setblocking(os.get_blocking(descriptor))
        return inherited

    def hold(self, **descriptors: socket.socket | int | None) -> None:
        """Keep exactly these open for a successor. Those that are None are left out."""
        if self._holder:
            numbers = {
                name: each if isinstance(each, int) else each.fileno()
                for name, each in descriptors.items()
                if each is not None
            }
            self._holder.hold(self.name, numbers)

    def release(self) -> None:
        """Until the next `hold`, a successor cannot continue this session."""
        if self._holder:
            self._holder.release()

    @property
    def is_held(self) -> bool:
        """Whether a successor could continue this session."""
        return self._holder is not None and not self._holder.is_empty
