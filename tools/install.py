"""Install programs from conda-forge into a directory, without root: install.py DIRECTORY SPEC..."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def main(directory: Path, specs: list[str]) -> None:
    cache = directory.parent / "cache"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, directory, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
    # The threads of py-rattler can abort the interpreter while it shuts down, so that is skipped.
    os._exit(0)
