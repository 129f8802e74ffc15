"""Sources that join a format to the transport that their `url` names."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import model_validator

from daqmill.data.kernel import U8
from daqmill.disk.linux import require_linux
from daqmill.errors import ConfigError, RunError
from daqmill.rows import Rows
from daqmill.sources import files
from daqmill.sources.address import Address, module_of, parse
from daqmill.sources.connections import Connection, Device, NamedPipe, TcpClient, TcpServer
from daqmill.sources.dated import DatedSource
from daqmill.sources.decoder import MAX_WINDOW_BYTES, Datagrams, Decoded, Window, over_the_limit
from daqmill.sources.file_kinds import other_format
from daqmill.sources.holder import Session, SocketHolder
from daqmill.sources.ring import Ring, RingWindow
from daqmill.sources.source import Chunk, Reader, finish
from daqmill.sources.stream import StreamReader

_log = logging.getLogger(__name__)

# This much of a file's start holds its header and first events, and is read in no time.
HEAD_BYTES = 64 << 10
# A read may give only a header, or the end of an event from the file before.
_HEAD_READS = 4


class EncodedSource(DatedSource):
    """A format supplies `empty` and `decode`, and may add `recognise` and `decode_datagrams`.

    All four are pure. `state` is JSON: None at first, and then what the last call returned, also
    across files and connections. A decoder reports bad bytes as flaws. It raises RunError
    only if sound bytes show that all further rows would be wrong.
    """

    url: str
    """Where the bytes come from: a file, a glob, a pipe or a device; `tcp://`, `udp://` or `mbs://`
    with a host and a port; or `module://` with the name of a module."""
    listen: bool = False
    """With `tcp://`, daqmill listens at the address and waits for the front end to connect."""
    reconnect: bool | None = None
    """Whether to wait for more data after the other side has closed. By default, only sockets
    do."""
    aligned: bool = False
    """Set this if a pipe or device begins like a file whenever it is opened, and never within a
    record."""

    takes_datagrams: ClassVar[bool] = False
    # Whether the format has marks by which it finds its next record from anywhere.
    marked: ClassVar[bool] = True
    # Whether the keys in a file are the same, whichever files are read before it.
    keys_stand_alone: ClassVar[bool] = False

    def recognise(self, head: Window, state: Any) -> Any:
        """Check the start of a file before the run, and return the state that `empty` needs.

        Raises ValueError, saying what is wrong, if the file is of another format.
        """
        return state

    @abstractmethod
    def empty(self, state: Any) -> Rows:
        """No rows, but with the fields. `state` is None if there was nothing to look at."""

    @abstractmethod
    def decode(self, window: Window, state: Any) -> Decoded:
        """The rows that lie whole in a window of a file or stream; the window is not empty."""

    def stated_bytes(self, data: U8) -> int:
        """The size that a record at the start of `data` states, however large. It is 0 or less if
        no header is there. With this, a message can say that a record is too large."""
        return 0

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded:
        """The rows in one or more datagrams, if the format `takes_datagrams`."""
        raise NotImplementedError

    def schemes(self) -> dict[str, int | None]:
        """The sockets that this format comes through, with their default ports."""
        return dict.fromkeys(["tcp", "udp"] if self.takes_datagrams else ["tcp"])

    def connection_to(self, address: Address, session: Session) -> Connection:
        """The connection for one of the `schemes`, other than UDP."""
        return TcpServer(address, session) if self.listen else TcpClient(address, session)

    @model_validator(mode="after")
    def _keys_suit_the_url(self) -> Self:
        scheme = self.address.scheme if self.address else None
        if self.listen and scheme not in ("tcp", "udp"):
            raise ValueError("listen is for a url with tcp://")
        return self

    @property
    def address(self) -> Address | None:
        remote = "://" in self.url and module_of(self.url) is None
        return parse(self.url, self.schemes()) if remote else None

    @cached_property
    def _pipe(self) -> Path | None:
        path = self._directory / Path(self.url).expanduser()
        try:
            return path if not self.address and (path.is_fifo() or path.is_char_device()) else None
        except OSError:
            return None

    @property
    def live(self) -> bool:
        return "://" in self.url or self._pipe is not None

    def input_files(self) -> list[Path]:
        return [] if self.live else files.find(self._directory, self.url)

    def template(self) -> Rows:
        paths = self.input_files()
        state = self._survey(paths)
        if self.epoch:
            self._check_dates(self.epoch, paths, state)
        return self.empty(state)

    def run_numbers(self) -> dict[int, str]:
        paths = [] if self.live else files.find(self._directory, self.url)
        return {n: path.name for path in reversed(paths) for n in self.run_numbers_of(path)}

    def run_numbers_of(self, path: Path) -> list[int]:
        """Those that the start of a file states; by default, those of its first events."""
        size = HEAD_BYTES
        while self.numbers_events_by_run and size <= MAX_WINDOW_BYTES:
            head = files.head(path, size)
            # As if the file ended here, so that a buffer that is cut off still gives its events.
            rows = self.decode(replace(head, final=True), None).rows if len(head.data) else None
            if head.final or rows:
                return self.run_numbers_in(rows) if rows else []
            size *= 2
        return []

    @property
    def blank_position(self) -> Any:
        return {"state": None}

    def open(self, position: Any = None) -> Reader:
        if self.live:
            return self.open_live(position, None, None)
        try:
            paths = files.find(self._directory, self.url)
            return self._rebased(files.FileReader(paths, self, self._survey(paths), position))
        except ConfigError as error:
            raise RunError(str(error)) from None

    @property
    def is_fed_by_module(self) -> bool:
        return module_of(self.url) is not None

    def open_live(self, position: Any, ring: Ring | None, holder: SocketHolder | None) -> Reader:
        """A reader of a socket, pipe or device, which continues with what `holder` has kept open.

        The bytes of a stream go to `ring`, from which `rows_again` can decode them once more.
        """
        require_linux(f"reading {self.url}")
        if self.is_fed_by_module:
            raise TypeError(f"{self.url} needs its modules; use modules.readers.open_source")
        address, session = self.address, Session(holder, position)
        stream = partial(StreamReader, decoder=self, position=position, session=session, ring=ring)
        if address and address.scheme == "udp":
            from daqmill.sources.udp import UdpReader  # Its kernels are loaded only if it is used.

            return self._rebased(UdpReader(address, self, position, session))
        if address:
            connection, reconnect = (
                self.connection_to(address, session),
                self.reconnect is not False,
            )
            return self._rebased(stream(connection, str(address), reconnect=reconnect))
        assert self._pipe is not None
        if position and not (session.continued or self.marked or self.aligned):
            gap = (
                f"{self._pipe}: it is not read any further after its SEB restarted, since it may "
                "go on in the middle of a record; if it begins afresh when opened, set "
                "aligned = true"
            )
            _log.error("%s", gap)
            last = Chunk(self.empty(position["state"]), position, last=True, gaps=(gap,))
            return _EndedReader(last)
        connection = NamedPipe(self._pipe, session) if self._pipe.is_fifo() else Device(self._pipe)
        return self._rebased(stream(connection, str(self._pipe), reconnect=bool(self.reconnect)))

    def open_on(self, connection: Connection, where: str, position: Any) -> Reader:
        """A reader of one stream of bytes that the caller supplies, such as that of a module."""
        session = Session(None, position)
        return self._rebased(
            StreamReader(connection, where, self, position, reconnect=False, session=session)
        )

    def rows_again(self, ring: Ring, kept: RingWindow) -> Rows | None:
        """The rows that an earlier reader decoded from the ring, or None if its bytes are gone."""
        window = ring.replay(kept)
        decoded = self.decode(window, kept.state) if window else None
        if decoded is None or decoded.used != kept.used:
            return None
        return _without_ticks(decoded.rows, self.ticks_removed)

    def _rebased(self, reader: Reader) -> Reader:
        return _RebasedReader(reader, self.ticks_removed) if self.ticks_removed else reader

    def _survey(self, paths: list[Path]) -> Any:
        state = None
        for path in paths:
            head = files.head(path, HEAD_BYTES)
            try:
                state = self.recognise(head, state) if len(head.data) else state
            except ValueError as error:
                problem = other_format(head.data) or over_the_limit(self, head.data) or error
                raise ConfigError(f"{path}: {problem}") from None
        return state

    def _check_dates(self, epoch: datetime, paths: list[Path], state: Any) -> None:
        stamp = self._first_stamp(paths, state) if paths else None
        if paths and stamp is None and not self._run_origin:
            raise ConfigError(f'{self.url}: it begins without time stamps; try build.by = "number"')
        self.check_dates(self.url, epoch, stamp)

    def heads(self) -> Iterator[tuple[Path, Rows]]:
        """The first rows of each file, if their keys do not depend on the files before."""
        paths = self.input_files() if self.keys_stand_alone else []
        state = self._survey(paths) if len(paths) > 1 else None
        for path in paths if len(paths) > 1 else ():
            rows, at = self.empty(state), {"file": str(path), "offset": 0, "done": False}
            with closing(files.FileReader([path], self, state, at | {"state": state})) as reader:
                for _ in range(_HEAD_READS):
                    rows = rows if len(rows) else reader.read(HEAD_BYTES).rows
            yield path, rows

    def _first_stamp(self, paths: list[Path], state: Any) -> int | None:
        """The median of the first few, in case one is wild."""
        reader = files.FileReader(paths, self, state, None)
        keys = [
            key for _ in range(_HEAD_READS) for key in reader.read(HEAD_BYTES).rows.key[:5].tolist()
        ]
        reader.close()
        return sorted(keys)[len(keys) // 2] if keys else None


@dataclass(frozen=True)
class _EndedReader:
    """The reader of a source that cannot be read any further."""

    last: Chunk

    def read(self, size: int) -> Chunk:
        return self.last

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class _RebasedReader:
    """A reader whose time stamps count from the run's origin, since dates do not fit in keys."""

    reader: Reader
    ticks: int

    def read(self, size: int) -> Chunk:
        chunk = self.reader.read(size)
        return replace(chunk, rows=_without_ticks(chunk.rows, self.ticks))

    def finish(self) -> bool:
        return finish(self.reader)

    def close(self) -> None:
        self.reader.close()


def _without_ticks(rows: Rows, ticks: int) -> Rows:
    return replace(rows, key=rows.key - ticks) if ticks else rows
