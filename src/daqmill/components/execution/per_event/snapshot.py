"""A copy of a user's function and of all that it uses, with a digest of their content.

Numba builds the values of globals, and the code of helpers, into the function that it compiles. Its
own cache notices a change only in that function's file, so it cannot safely keep user code. The
digest covers everything, and so can name an entry of that cache.

Helpers are copied, and compiled afresh, for three reasons. Their indices are then checked too.
Their own cached code, which may be out of date, is not used. And their names hold the digest, so
the linker cannot confuse them with another version that the same process has loaded.
"""

import builtins
import dis
import enum
import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import awkward as ak
import llvmlite.binding
import numba
import numpy as np
import xxhash

from daqmill.components.execution.per_event.compiler import UserCodeCompiler
from daqmill.components.model.user_files import imported_from
from daqmill.data import sorting_network

# What these packages hold is known from the versions that are part of every digest.
_KNOWN_PACKAGES = {
    "awkward",
    "builtins",
    "cmath",
    "math",
    "numba",
    "numpy",
    "operator",
    "_operator",
}
# The `repr` of these shows their whole value.
_PLAIN_VALUES = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_PLAIN_TYPES = (
    numba.types.Array,
    numba.types.Boolean,
    numba.types.NoneType,
    numba.types.Number,
    numba.types.Record,
    numba.types.UnicodeType,
)


class FunctionSnapshot:
    """A function as it is now, made ready for one list of arguments.

    `function` is the copy, for Numba to compile. `digest` changes whenever its machine code would,
    unless `unknown` lists something whose content cannot be seen. `more` is text to digest too.
    """

    def __init__(self, function: FunctionType, arguments: list[Any], more: str) -> None:
        self._attributes: set[str] = set()  # the names that code may take from modules or records
        # A helper that is found late may name more of a module that was copied early.
        known = -1
        while known != len(self._attributes):
            known = len(self._attributes)
            self.unknown: list[str] = []
            self._parts = [_environment(), more]
            self._copies: dict[int, Any] = {}  # by the id of the original
            self._helpers: list[tuple[Any, list[Any]]] = []  # each with its declared signatures
            self.function = self._empty_copy(function)
            self._fill(self.function, function)
        # The files beside it may extend Numba with `@overload`, which no global would show.
        for file in sorted(imported_from(Path(function.__code__.co_filename).parent).values()):
            self._parts.append(
                xxhash.xxh3_128_hexdigest(file.read_bytes() if file.exists() else b"")
            )
        if "objmode" in self._attributes:
            self.unknown.append("object mode")
        for argument in arguments:
            self._add_argument(argument)
        self.digest = xxhash.xxh3_128_hexdigest(repr(self._parts).encode())
        for copy in self.function, *(helper.py_func for helper, _ in self._helpers):
            copy.__qualname__ = f"{self.digest}.{copy.__qualname__}"
            if self.unknown:
                # Object mode looks globals up in a function's module, or in the function if it
                # has none. Only code that is cached needs a module.
                copy.__module__ = None
        for helper, signatures in self._helpers:
            for signature in signatures:
                helper.compile(signature)
            if signatures:
                helper.disable_compile()

    def may_read(self, field: str) -> bool:
        """Whether the function can see this field of a record.

        Compiled code must name each field that it reads, but `print` shows them all.
        """
        return bool(self.unknown) or not self._attributes.isdisjoint([field, "print"])

    def _copy(self, value: Any) -> Any:
        """Add a value to the digest. Returns what the copied code should use in its place."""
        if id(value) in self._copies:
            self._parts.append(f"again {list(self._copies).index(id(value))}")
            return self._copies[id(value)]
        if _is_known(value):
            self._parts.append(
                f"{_package(value)} {getattr(value, '__qualname__', value.__name__)}"
            )
        elif isinstance(value, ModuleType):
            return self._copy_module(value)
        elif isinstance(value, numba.core.registry.CPUDispatcher):
            return self._copy_helper(value)
        else:
            self._add_value(value)
        return value

    def _copy_module(self, module: ModuleType) -> ModuleType:
        copy = self._copies[id(module)] = ModuleType(module.__name__)
        vars(copy).update(vars(module))
        if "__getattr__" in vars(module):
            self.unknown.append(f"the module {module.__name__}")
        for name in sorted(self._attributes & vars(module).keys()):
            self._parts.append(name)
            setattr(copy, name, self._copy(vars(module)[name]))
        return copy

    def _copy_helper(self, helper: Any) -> Any:
        options = {key: value for key, value in helper.targetoptions.items() if value is not None}
        options = {"boundscheck": True} | options
        signatures = _declared_signatures(helper)
        settings = {key: sorted(v) if isinstance(v, set) else v for key, v in options.items()}
        self._parts.append(repr((settings, helper.locals, signatures)))
        function = self._empty_copy(helper.py_func)
        copy = self._copies[id(helper)] = numba.jit(
            function, locals=helper.locals, pipeline_class=UserCodeCompiler, **options
        )
        self._fill(function, helper.py_func)
        self._helpers.append((copy, signatures))
        return copy

    def _empty_copy(self, function: FunctionType) -> FunctionType:
        """A copy without globals yet, so that functions can refer to each other."""
        # When Numba loads cached code it imports that code's module, so the copy is of this one.
        cells = tuple(CellType() for _ in function.__closure__ or ())
        name, defaults = function.__name__, function.__defaults__
        scope = {"__name__": __name__, "__builtins__": builtins}
        copy = FunctionType(function.__code__, scope, name, defaults, cells)
        copy.__qualname__, copy.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
        return copy

    def _fill(self, copy: FunctionType, function: FunctionType) -> None:
        self._add_value((function.__code__, function.__defaults__, function.__kwdefaults__))
        for name in dict.fromkeys(_global_names(function.__code__)):
            if name in function.__globals__:
                self._parts.append(name)
                copy.__globals__[name] = self._copy(function.__globals__[name])
        for cell, original in zip(copy.__closure__ or (), function.__closure__ or (), strict=True):
            cell.cell_contents = self._copy(original.cell_contents)

    def _add_value(self, value: Any) -> None:
        parts = self._parts
        parts.append(type(value).__qualname__)
        if isinstance(value, str):
            self._attributes.add(value)
        if isinstance(value, enum.Enum):
            parts.append(value.name)
            self._add_value(type(value))
        elif type(value) in _PLAIN_VALUES or isinstance(value, np.dtype):
            parts.append(repr(value))
        elif isinstance(value, numba.types.Number | numba.types.Boolean):
            parts.append(str(value))
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            layout = value.dtype, value.shape, value.strides
            parts.append(f"{layout!r} {xxhash.xxh3_128_hexdigest(value.tobytes())}")
        elif isinstance(value, tuple | list | dict | frozenset):
            parts.append(f"{len(value)} {getattr(value, '_fields', ())}")
            items = sorted(value, key=repr) if isinstance(value, frozenset) else value
            for item in value.items() if isinstance(value, dict) else items:
                self._add_value(item)
        elif isinstance(value, CodeType):
            self._add_code(value)
        elif isinstance(value, type):
            self._add_class(value)
        else:
            self.unknown.append(repr(value))

    def _add_code(self, code: CodeType) -> None:
        self._attributes.update(code.co_names)
        # The file and the lines are compiled into the tracebacks of exceptions.
        place = code.co_filename, code.co_qualname, code.co_firstlineno, code.co_linetable
        names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags
        self._parts.append(repr((place, names, arguments, code.co_code, code.co_exceptiontable)))
        self._add_value(code.co_consts)

    def _add_class(self, cls: type) -> None:
        self._parts.append(f"{cls.__module__} {cls.__qualname__}")
        if issubclass(cls, enum.Enum):
            self._add_value({name: member.value for name, member in cls.__members__.items()})
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            self._add_value((cls._fields, getattr(cls, "_field_defaults", {})))
        elif issubclass(cls, BaseException):
            self._parts.append(repr(cls.__mro__))
        elif not _is_known(cls):
            self.unknown.append(repr(cls))

    def _add_argument(self, argument: Any) -> None:
        """Only the type of an argument is compiled in, so a new parameter needs no new code."""
        if isinstance(argument, ak.Array | ak.Record):
            records = argument.layout if isinstance(argument, ak.Array) else argument.layout.array
            self._parts += [type(argument).__name__, records.form.to_json()]
            if argument.behavior or any("__numba_" in str(key) for key in ak.behavior):
                self.unknown.append("a behavior of Awkward arrays")
        else:
            self._add_type(numba.typeof(argument))

    def _add_type(self, numba_type: Any) -> None:
        self._parts.append(f"{numba_type} {getattr(numba_type, 'fields', '')}")
        if isinstance(numba_type, numba.types.BaseTuple):
            inner = list(numba_type)
        elif isinstance(numba_type, numba.types.DictType):
            inner = [numba_type.key_type, numba_type.value_type]
        elif isinstance(numba_type, numba.types.ListType | numba.types.List):
            inner = [numba_type.dtype]
        else:
            inner = []
            if not isinstance(numba_type, _PLAIN_TYPES):
                self.unknown.append(f"an argument of the type {numba_type}")
        for each in inner:
            self._add_type(each)


def _global_names(code: CodeType) -> Iterator[str]:
    """The globals that some code, or a function within it, reads."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _declared_signatures(helper: Any) -> list[Any]:
    """The signatures in a helper's decorator. A helper that has such refuses to compile others."""
    try:
        for signature in helper.signatures[:1]:
            helper.compile(signature)
    except RuntimeError:
        return list(helper.nopython_signatures)
    return []


def _package(value: Any) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(module).partition(".")[0]


def _is_known(value: Any) -> bool:
    """Whether it is a module, function or class that one of the known packages itself holds."""
    if isinstance(value, ModuleType):
        return _package(value) in _KNOWN_PACKAGES
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    held = getattr(sys.modules.get(module or ""), name, None) is value and value is not None
    return held and _package(value) in _KNOWN_PACKAGES


@cache
def _environment() -> str:
    """All else that decides the machine code: the packages, the processor and Numba's settings."""
    packages = [version(name) for name in ("awkward", "daqmill", "llvmlite", "numba", "numpy")]
    processor = llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    # Between releases, daqmill's own part of the code changes without a new version.
    own_files = [*sorted(Path(__file__).parent.glob("*.py")), Path(sorting_network.__file__)]
    own_code = [path.read_bytes() for path in own_files]
    return repr((sys.version, packages, processor[0], processor[1].flatten(), settings, own_code))
