"""The holders with which a parent keeps its live sources' sockets open for their SEBs."""

import resource
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import TypeAlias

from daqmill.config.schema import Config
from daqmill.disk.linux import require_linux
from daqmill.sources.holder import SocketHolder

SocketHolders: TypeAlias = Mapping[str, SocketHolder]

# macOS states no hard limit on open files, but may refuse a limit above this.
_MOST_FILES_ON_MACOS = 10_240


@contextmanager
def socket_holders(config: Config, sources: Iterable[str]) -> Iterator[SocketHolders]:
    """A holder for each of these sources that is live. Make them before the SEBs are forked."""
    live = [name for name in sources if config.sources[name].live]
    if live:
        require_linux(f"sources.{live[0]}: a live source")
        allow_many_files()
    with ExitStack() as stack:
        yield {name: stack.enter_context(closing(SocketHolder())) for name in live}


def allow_many_files() -> None:
    """The usual limit of 1,024 open files is too low for a few hundred sources."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most_files == resource.RLIM_INFINITY:
        most_files = _MOST_FILES_ON_MACOS
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
