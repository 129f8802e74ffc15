"""An SEB's input from a source that can be read again, such as a file."""

import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from daqmill.config.schema import Config
from daqmill.modules.readers import open_source
from daqmill.runs.input_files import InputFiles
from daqmill.services.seb.reads import DecisionsSinceRead
from daqmill.services.seb.sorter import ReceivedChunk
from daqmill.sources.source import Reader

# The first read is small, because rows may take several times their bytes in the file.
_FIRST_READ_BYTES = 1 << 20
# Reads grow by at most this factor at a time, since the first bytes may not be like the rest.
_GROWTH_FACTOR = 4
# A larger read is no quicker, since the fixed cost of a read no longer shows at this size.
_LARGEST_READ_BYTES = 64 << 20
# A read is at most this share of the buffer, so that the buffer holds several chunks.
_READS_PER_BUFFER = 8

# The SEBs of one process read one file per core at a time. More would only compete for the GIL.
READING_SLOTS = threading.Semaphore(os.cpu_count() or 1)


class FileInput:
    """The chunks of a file source, which are the same every time that it is read.

    Each read is sized by the rows of the one before. That size is part of each chunk's position,
    so that a restarted SEB cuts the input at the same places.
    """

    def __init__(self, config: Config, name: str, directory: Path, position: Any) -> None:
        self._config, self._name = config, name
        self._largest_bytes = max(
            min(_LARGEST_READ_BYTES, config.buffer(name) // _READS_PER_BUFFER), 1
        )
        self._first_bytes = min(_FIRST_READ_BYTES, self._largest_bytes // 4 + 1)
        self.read_bytes: int = position[0] if position else self._first_bytes
        self._position: Any = position[1] if position else None
        self._reader: Reader | None = None
        self._files = InputFiles(config.sources[name].input_files(), directory, len(config.sources))

    def read(self, request: DecisionsSinceRead) -> ReceivedChunk:
        """The next chunk. Nothing in `request` bears on it."""
        if self._reader is None:
            self._reader = open_source(self._config, self._name, self._position)
        chunk = self._reader.read(self.read_bytes)
        self._files.check(chunk.last)
        if chunk.rows.nbytes:
            fit = self.read_bytes * self._largest_bytes // chunk.rows.nbytes
            most = min(_GROWTH_FACTOR * self.read_bytes, self._largest_bytes)
            self.read_bytes = max(self._first_bytes, min(fit, most))
        return ReceivedChunk(replace(chunk, position=[self.read_bytes, chunk.position]))

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._files.close()
