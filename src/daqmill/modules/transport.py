"""The built-in module `read`: the bytes of any transport, undecoded."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import ValidationError

from daqmill.config.load import describe
from daqmill.data.kernel import I64, U8
from daqmill.errors import ConfigError
from daqmill.modules.host import Host
from daqmill.rows import Rows
from daqmill.sources.decoder import Datagrams, Decoded, Window
from daqmill.sources.encoded import EncodedSource

_READ_BYTES = 1 << 20


class _Undecoded(EncodedSource):
    """Its `data` are the bytes themselves, and its keys say where each piece of them ends."""

    takes_datagrams: ClassVar[bool] = True

    def empty(self, state: Any) -> Rows:
        return _rows(np.empty(0, np.uint8), np.empty(0, np.int64))

    def decode(self, window: Window, state: Any) -> Decoded:
        return Decoded(_rows(window.data, np.array([len(window.data)])), len(window.data))

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded:
        return Decoded(_rows(datagrams.data, datagrams.bounds[1:]), len(datagrams.data))


def _rows(data: U8, ends: I64) -> Rows:
    return Rows(ends, data.view(np.dtype("V1")))


def _source(directory: Path, **keys: Any) -> _Undecoded:
    context = {"directory": directory, "by": "number"}
    return _Undecoded.model_validate({"format": "bytes", **keys}, context=context)


def read(
    host: Host,
    *,
    url: Annotated[str, "A file, glob, pipe or device; or `tcp://` or `udp://` with a port."],
    listen: Annotated[bool, "With `tcp://`: wait there for the front end to connect."] = False,
    reconnect: Annotated[bool, "Go on with the next connection, and report a gap."] = False,
) -> Iterator[Any]:
    """A module that sends the bytes of a stream, or gather lists with a piece for each datagram."""
    source = _source(host.directory, url=url, listen=listen, reconnect=reconnect)
    datagrams = source.address is not None and source.address.scheme == "udp"
    with closing(source.open()) as reader:
        heard, down = False, ""
        while not host.stopping:
            chunk = reader.read(_READ_BYTES)
            host.lost(chunk.lost)
            for reason in (*chunk.gaps, *(damage.detail for damage in chunk.damage)):
                host.gap(reason)
            if heard and down and not chunk.down:
                host.gap(down)
            heard, down = heard or len(chunk.rows) > 0, chunk.down
            if len(chunk.rows):
                data = host.buffer(len(chunk.rows.data))
                data[:] = chunk.rows.data.view(np.uint8)
                yield np.split(data, chunk.rows.key[:-1]) if datagrams else data
            if chunk.last:
                return


def check(directory: Path, where: str, values: dict[str, Any]) -> None:
    try:
        _source(directory, **values).template()
    except ValidationError as error:
        raise ConfigError(describe(error, where)) from None
    except ConfigError as error:
        raise ConfigError(f"{where}.url: {error}") from None
