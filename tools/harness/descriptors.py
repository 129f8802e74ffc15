"""The open descriptors of this process."""

from contextlib import suppress
from pathlib import Path


def descriptors():
    """Each number with what it refers to. A count would change with what earlier tests left."""
    found = set()
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):
            found.add((link.name, str(link.readlink())))
    return found
