"""Makes forked processes end with their parent, however that dies."""

import os
import threading


class ParentWatch:
    """A pipe whose only writer is the parent, so that its children read its end when it dies."""

    def __init__(self) -> None:
        self._read, self._write = os.pipe()

    def exit_with_parent(self) -> None:
        """Call this first in the child."""
        os.close(self._write)
        threading.Thread(target=self._wait, name="parent watch", daemon=True).start()

    def close(self) -> None:
        os.close(self._read)
        os.close(self._write)

    def _wait(self) -> None:
        os.read(self._read, 1)
        os._exit(1)
