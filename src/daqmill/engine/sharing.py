"""Between processes of one host, frames that lie in an input file are mapped instead of sent.

A frame is named by device, inode and offset, and only the configuration's own input files are
ever opened. Their pages are the kernel's: nothing is recycled, and nothing is left behind.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from daqmill.config.schema import Config
from daqmill.errors import ConfigError
from daqmill.mapped import mapped, place_of
from daqmill.sources import files
from daqmill.sources.encoded import EncodedSource
from daqmill.wire.codec import Frame
from daqmill.wire.messages_pb2 import Payload

_BOOT = Path("/proc/sys/kernel/random/boot_id")
_LEAST_BYTES = 64 << 10


class Sharing:
    def __init__(self, config: Config) -> None:
        self._config = config
        shares = config.transport == "auto" and _BOOT.exists()
        self._host = _BOOT.read_text().strip() if shares else ""

    def offer(self, frames: Sequence[Frame], payload: Payload) -> None:
        payload.host = self._host
        for index, frame in enumerate(frames):
            if self._host and len(frame) >= _LEAST_BYTES and (place := place_of(frame)):
                payload.places.add(frame=index, **place._asdict())

    def take(self, payload: Payload) -> dict[int, Frame]:
        """The frames that need not be fetched, by index."""
        found: dict[int, Frame] = {}
        for place in payload.places if self._host and payload.host == self._host else ():
            with (
                suppress(KeyError, OSError),
                self._inputs[place.device, place.inode].open() as file,
            ):
                frame = mapped(
                    file.fileno(), place.offset, payload.sizes[place.frame], populate=False
                ).data
                if place_of(frame) == (place.device, place.inode, place.offset):
                    found[place.frame] = frame
        return found

    @cached_property
    def _inputs(self) -> dict[tuple[int, int], Path]:
        paths = {}
        for source in self._config.sources.values():
            if isinstance(source, EncodedSource) and not source.live:
                with suppress(ConfigError, OSError):  # only its SEB needs to see a file
                    for path in files.find(self._config.folder, source.url):
                        status = path.stat()
                        paths[status.st_dev, status.st_ino] = path
        return paths
