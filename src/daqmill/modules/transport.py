"""The built-in module `read`, which sends the bytes of a file, pipe or socket as they are."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import PrivateAttr, ValidationError

from daqmill.config.load import describe
from daqmill.errors import ConfigError
from daqmill.modules.buffers import unchanging
from daqmill.modules.host import Host
from daqmill.rows import Rows
from daqmill.sources.decoder import Datagrams, Decoded, Window
from daqmill.sources.encoded import EncodedSource

# At this size, the Python work for an item is small beside that of moving its bytes.
_ITEM_BYTES = 1 << 20
_NO_ROWS = Rows(np.empty(0, np.int64), np.empty(0, []))


class _Transport(EncodedSource):
    """The transport of a `url`. It makes no rows, and keeps its bytes as items for a port."""

    takes_datagrams: ClassVar[bool] = True
    _items: list[Any] = PrivateAttr(default_factory=list)

    def empty(self, state: Any) -> Rows:
        return _NO_ROWS

    def decode(self, window: Window, state: Any) -> Decoded:
        self._items.append(unchanging(window.data))
        return Decoded(_NO_ROWS, len(window.data))

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded:
        self._items.append(np.split(unchanging(datagrams.data), datagrams.bounds[1:-1]))
        return Decoded(_NO_ROWS, len(datagrams.data))

    def take_items(self) -> list[Any]:
        items, self._items = self._items, []
        return items


def read(
    host: Host,
    *,
    url: Annotated[str, "A file, glob, pipe or device; or `tcp://` or `udp://` with a port."],
    listen: Annotated[bool, "With `tcp://`: wait there for the front end to connect."] = False,
    reconnect: Annotated[bool, "Go on with the next connection, and report a gap."] = False,
) -> Iterator[Any]:
    """A module that sends the bytes of a stream, or gather lists with a piece for each datagram."""
    transport = _transport(host.directory, url=url, listen=listen, reconnect=reconnect)
    with closing(transport.open()) as reader:
        has_sent, down = False, ""
        while not host.stopping:
            chunk, items = reader.read(_ITEM_BYTES), transport.take_items()
            host.lost(chunk.lost)
            for reason in (*chunk.gaps, *(damage.detail for damage in chunk.damage)):
                host.gap(reason)
            if has_sent and down and not chunk.down:  # The stream has come back after a break.
                host.gap(down)
            has_sent, down = has_sent or bool(items), chunk.down
            yield from items
            if chunk.last:
                return


def check(directory: Path, key: str, parameters: Mapping[str, Any]) -> None:
    """Check the parameters of `read`, without opening a connection. Raises ConfigError."""
    try:
        _transport(directory, **parameters).template()
    except ValidationError as error:
        raise ConfigError(describe(error, key)) from None
    except ConfigError as error:
        raise ConfigError(f"{key}.url: {error}") from None


def _transport(directory: Path, **keys: Any) -> _Transport:
    context = {"directory": directory, "by": "number"}
    return _Transport.model_validate({"format": "bytes", **keys}, context=context)
