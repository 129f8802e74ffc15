"""The copy of the user's code that is kept with the run that it ran on."""

import os
import sys
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from daqmill.components.model.user_files import imported_from
from daqmill.config.schema import Config
from daqmill.disk.durable import write_whole

NAME = "code"


def keep_code(config: Config, directory: Path) -> None:
    """Copy the files and modules that `use` names, and what those import from beside them."""
    homes = {use.rpartition(":")[0] for use in config.uses} - {"", "__main__"}
    files = {
        (config.directory / Path(h).expanduser()).resolve() for h in homes if h.endswith(".py")
    }
    beside = {path.parent for path in files}
    for entry in (entry for entry in sys.path if Path(entry).resolve() in beside):
        files |= {path.resolve() for path in imported_from(Path(entry)).values()}
    top = os.path.commonpath(beside) if beside else ""
    copies = {Path(os.path.relpath(path, top)): path for path in files if path.is_relative_to(top)}
    for home in homes:
        if not home.endswith(".py") and (spec := find_spec(home)) and spec.has_location:
            copies[Path(f"{home}{Path(str(spec.origin)).suffix}")] = Path(str(spec.origin))
    texts = {target: path.read_bytes() for target, path in copies.items() if path.is_file()}
    # A resumed run may have other code, and then keeps both.
    places = (directory / (NAME if n == 1 else f"{NAME}-{n}") for n in count(1))
    place = next(place for place in places if _has_same_code(place, texts))
    for target, text in texts.items():
        if not (copy := place / target).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_whole(copy, text)


def _has_same_code(place: Path, texts: dict[Path, bytes]) -> bool:
    """Return whether the copies that are already in `place` have these contents."""
    kept = [target for target in texts if (place / target).exists()]
    return all((place / target).read_bytes() == texts[target] for target in kept)
