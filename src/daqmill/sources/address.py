"""The address of a socket, as a source's or an output's `url` gives it."""

import errno
import os
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from daqmill.errors import RunError, suggest

# What the user can do about the usual reasons why an address cannot be bound.
_BIND_ADVICE = {
    errno.EADDRINUSE: "; end the program or run that has this port, or choose another",
    errno.EADDRNOTAVAIL: "; give an address of this host, not the sender's, or 0.0.0.0 for all",
    errno.EACCES: "; choose a port from 1024 on",
}


class Address(NamedTuple):
    """The parts of a url such as tcp://host:5000."""

    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    def resolve(self, kind: socket.SocketKind) -> list[tuple[socket.AddressFamily, Any]]:
        """The host's socket addresses, each with its family. Those of IPv4 come first."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=kind)
        except (OSError, UnicodeError) as error:
            raise RunError(f"{self}: the host is unknown ({error})") from None
        return sorted((family, place) for family, _, _, _, place in found)

    def bind(self, kind: socket.SocketKind) -> socket.socket:
        """A socket that is bound to this address. A TCP socket also listens."""
        family, place = self.resolve(kind)[0]
        try:
            if kind == socket.SOCK_STREAM:
                return socket.create_server(place, family=family)
            with socket.socket(family, kind) as bound:
                bound.bind(place)
                return bound.dup()
        except OSError as error:
            code = error.errno or 0
            reason = os.strerror(code) + _BIND_ADVICE.get(code, "")
            raise RunError(f"{self}: cannot be bound: {reason}") from None


def module_of(url: str) -> str | None:
    """The module that a url with module:// names, or None for any other url."""
    scheme, found, reference = url.partition("://")
    return reference if found and scheme.lower() == "module" else None


def parse(url: str, ports: Mapping[str, int | None]) -> Address:
    """Raises ValueError for a bad url. Without a host, the address is loopback.

    `ports` has the schemes that are allowed, each with its default port if it has one.
    """
    parts = urlsplit(url)
    if parts.scheme not in ports:
        raise ValueError(
            f"url: this format has no transport {parts.scheme!r}; {suggest(parts.scheme, ports)}"
        )
    try:
        port = ports[parts.scheme] if parts.port is None else parts.port
    except ValueError:
        port = None
    if not port or parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc:
        raise ValueError(f'url: write it like "{parts.scheme}://host:5000"')
    return Address(parts.scheme, parts.hostname or "127.0.0.1", port)
