"""Runs a user's Python files, which may import those beside them, and may change between runs."""

import sys
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType

import xxhash

# By directory: the modules that were run or imported from it, each with its path and text.
_loaded: dict[Path, dict[str, tuple[Path, bytes | None]]] = {}


def run_file(path: Path) -> ModuleType:
    """The module of a file. It is run again if any module from its directory has changed."""
    loaded = _loaded.setdefault(path.parent, {})
    if any(_text(file) != text for file, text in loaded.values()):
        for name in {*loaded, *imported_from(path.parent)}:
            sys.modules.pop(name, None)
        loaded.clear()
        invalidate_caches()
    name = f"daqmill_user_{xxhash.xxh3_64_hexdigest(bytes(path))}"
    if name not in loaded:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        source = path.read_bytes()
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
            loaded[name] = path, source
        finally:
            for other, file in imported_from(path.parent).items():
                loaded.setdefault(other, (file, _text(file)))
    return sys.modules[name]


def imported_from(directory: Path) -> dict[str, Path]:
    """The files of the modules that were found because `directory` is on the search path."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        stem = f"{directory}/{name.replace('.', '/')}"
        if file in (f"{stem}.py", f"{stem}/__init__.py"):
            found[name] = Path(file)
    return found


def _text(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None
