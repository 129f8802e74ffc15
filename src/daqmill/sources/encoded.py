"""Sources that join a format to the transport that their `url` names."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from daqmill.errors import ConfigError, RunError
from daqmill.rows import Rows
from daqmill.sources import files
from daqmill.sources.decoder import Datagrams, Decoded, Window
from daqmill.sources.source import Reader, Source

HEAD_BYTES = 64 << 10


class EncodedSource(Source):
    """A format supplies `empty` and `decode`, and may add `recognise` and `decode_datagrams`.

    All four are pure. `state` is JSON: None at first, and then what the last call returned, also
    across files and connections. A decoder never raises on bad bytes: it reports flaws.
    """

    url: str
    """A file, a glob, a pipe or a device; or tcp://, tcp-listen://, udp://, mbs://."""

    takes_datagrams: ClassVar[bool] = False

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

    def decode_datagrams(self, datagrams: Datagrams, state: Any) -> Decoded:
        """The rows in one or more datagrams, if the format `takes_datagrams`."""
        raise NotImplementedError

    def template(self) -> Rows:
        return self.empty(self._survey(files.find(self._folder, self.url)))

    def open(self, position: Any = None) -> Reader:
        try:
            paths = files.find(self._folder, self.url)
            return files.FileReader(paths, self, self._survey(paths), position)
        except ConfigError as error:
            raise RunError(str(error)) from None

    def _survey(self, paths: list[Path]) -> Any:
        state = None
        for path in paths:
            head = files.head(path, HEAD_BYTES)
            try:
                state = self.recognise(head, state) if len(head.data) else state
            except ValueError as error:
                raise ConfigError(f"{path}: {error}") from None
        return state
