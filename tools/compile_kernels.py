"""Fill Numba's cache with the kernels of daqmill, on all cores.

A kernel is compiled when its module is first imported. Test processes that start together would
each compile all of them.
"""

from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"


def import_files(paths: list[Path]) -> None:
    for path in paths:
        import_module(".".join(path.relative_to(SOURCE).with_suffix("").parts))


def main() -> None:
    import_module("daqmill.config.schema")  # Its kernels are the ones that all packages import.
    files = [path for path in SOURCE.rglob("*.py") if "\n@kernel\n" in path.read_text()]
    files.sort(key=lambda path: path.parent)
    packages = [list(paths) for _, paths in groupby(files, lambda path: path.parent)]
    # The largest go first, so that the processes end together.
    packages.sort(key=lambda paths: -sum(path.stat().st_size for path in paths))
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        list(pool.map(import_files, packages))


if __name__ == "__main__":
    main()
