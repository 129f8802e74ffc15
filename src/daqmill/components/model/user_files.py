"""Runs a user's Python files, which may import those beside them, and may change between runs."""

import sys
from importlib import invalidate_caches
from importlib.util import find_spec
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
    # Two directories may hold files of the same name, so each file also has a name of its own.
    unique_name = f"daqmill_user_{xxhash.xxh3_64_hexdigest(bytes(path))}"
    if unique_name not in loaded:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        source = path.read_bytes()
        # Numba's cache records the module's name, and imports it wherever the code is used again.
        name = path.stem if _is_free(path.stem) else unique_name
        imported = sys.modules.get(name) if name in imported_from(path.parent) else None
        module = sys.modules[name] = sys.modules[unique_name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
            loaded[unique_name] = path, source
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            if imported:  # Whoever has imported the file as usual keeps that module.
                sys.modules[name] = imported
            for other, file in imported_from(path.parent).items():
                loaded.setdefault(other, (file, _text(file)))
    return sys.modules[unique_name]


def _is_free(name: str) -> bool:
    """Whether a user's file can be the module of this name, without hiding a library."""
    if "." in name:
        return False
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    elif spec := find_spec(name):
        file = spec.origin
    else:
        return True
    return file is not None and Path(file).parent in _loaded


def imported_from(directory: Path) -> dict[str, Path]:
    """The files of the modules that were found because `directory` is on the search path."""
    found = {}
    # Other threads import meanwhile. Unlike a list of the items, a copy is made in one step.
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        stem = f"{directory}/{name.replace('.', '/')}"
        if file in (f"{stem}.py", f"{stem}/__init__.py"):
            found[name] = Path(file)
    return found


def _text(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None
