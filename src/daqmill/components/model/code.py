"""Finds the code that a `use` key names, and checks its parameters against its annotations."""

import inspect
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from daqmill import plugins
from daqmill.components.model.declare import Declaration
from daqmill.components.model.user_files import run_file
from daqmill.config.load import describe
from daqmill.errors import ConfigError, one_line, suggest
from daqmill.section import absolute

# Services that share a process start on several threads, and must run a file only once.
_IMPORT_LOCK = threading.RLock()
_STEPWISE_ARGUMENTS = ["parent", "child", "index"]


@dataclass(frozen=True)
class Parameter:
    """One parameter of a component, after it has been checked."""

    value: Any  # as the code gets it
    shown: Any  # as a configuration spells it
    default: Any  # inspect.Parameter.empty if there is none


@dataclass(frozen=True)
class Code:
    """A function or class, and the values of its parameters."""

    target: Any
    declared: Declaration
    arguments: Mapping[str, Any]  # its inputs, each with its default or inspect.Parameter.empty
    takes_any_inputs: bool  # whether it takes further inputs, as `**collections`
    parameters: Mapping[str, Parameter]

    @property
    def is_stepwise(self) -> bool:
        """Whether it is an `unfold(parent, child, index)`, which makes one child in each call."""
        return self.declared.kind == "unfolder" and list(self.arguments) == _STEPWISE_ARGUMENTS

    @property
    def is_for_one_event(self) -> bool:
        return self.declared.per_event or self.declared.compiled

    @property
    def is_user_code(self) -> bool:
        """Whether it is not daqmill's own."""
        return not self.target.__module__.startswith("daqmill.")

    @property
    def function(self) -> Any:
        """What takes the inputs: the function, or the method of the class."""
        target = self.target
        return getattr(target, _method(self.declared.kind)) if inspect.isclass(target) else target

    @property
    def values(self) -> dict[str, Any]:
        return {name: parameter.value for name, parameter in self.parameters.items()}

    @property
    def links(self) -> Mapping[str, str]:
        """By field of its results, the input or output whose items that field refers to."""
        links = self.declared.links
        return links(**self.values) if callable(links) else links or {}

    def start(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Return what to call with the inputs, and the keywords to add. This constructs a class."""
        if not inspect.isclass(self.target):
            return self.target, self.values
        return getattr(self.target(**self.values), _method(self.declared.kind)), {}


def _method(kind: str) -> str:
    return "parallel" if kind == "processor" else "__call__"


def find(use: str, directory: Path, where: str) -> Any:
    """The object that `use` names. `where` is the table's key, for messages."""
    home, colon, name = use.rpartition(":")
    if not colon:
        try:
            return plugins.load("components", use.lower())
        except ValueError as error:
            raise ConfigError(f'{where}.use: {error} (for your own, "file.py:name")') from None
    path = absolute(home, directory)
    if home.endswith(".py") and not path.is_file():
        raise ConfigError(f"{where}.use: there is no file {path}")
    try:
        with _IMPORT_LOCK:
            module = run_file(path) if home.endswith(".py") else import_module(home)
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise ConfigError(f"{where}.use: {home}{''.join(lines[-1:])}: {one_line(error)}") from None
    if not callable(getattr(module, name, None)):
        names = [name for name, value in vars(module).items() if callable(value)]
        raise ConfigError(f"{where}.use: {home} has no {name!r}; {suggest(name, names)}")
    return getattr(module, name)


def bind(
    target: Any,
    kind: str,
    given: Mapping[str, Any],
    directory: Path,
    where: str,
    own_keys: Iterable[str] = (),
) -> Code:
    """Check that `target` is a `kind`, and that `given` are its parameters.

    `own_keys` are the other keys of its table, of which a wrong one may be a misspelling.
    """
    declared = getattr(target, "__daqmill__", Declaration(kind))
    if declared.kind != kind:
        raise ConfigError(f"{where}.use: that is a {declared.kind}, not a {kind}")
    if kind == "processor" and not (inspect.isclass(target) and hasattr(target, "ordered")):
        raise ConfigError(f"{where}.use: a processor is a class with `parallel` and `ordered`")
    settable = called = signature_of(target, where)
    if kind == "hook":  # It has no inputs, so all the arguments of its class are parameters.
        settable = [p for p in settable if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)]
        called = []
    elif inspect.isclass(target) and kind != "resource":
        method = _method(kind)
        if not any(method in vars(base) for base in target.__mro__):
            raise ConfigError(f"{where}.use: class {target.__name__} has no method `{method}`")
        static = isinstance(inspect.getattr_static(target, method), staticmethod)
        called = signature_of(getattr(target, method), where)[0 if static else 1 :]
        if declared.compiled and not static:
            raise ConfigError(f"{where}.use: only a function or a static method can be compiled")
        settable = [p for p in settable if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)]
    else:
        settable = [p for p in settable if p.kind == p.KEYWORD_ONLY]
    arguments = {p.name: p.default for p in called if p.kind == p.POSITIONAL_OR_KEYWORD}
    names = [p.name for p in settable]
    values = {key if key in names else key.lower(): value for key, value in given.items()}
    for key in values:
        if key in arguments:
            raise ConfigError(
                f"{where}.{key}: is an input, so it belongs in `inputs`; "
                "parameters are the arguments after `*`"
            )
        if key not in names:
            raise ConfigError(f"{where}: unknown key {key!r}; {suggest(key, [*names, *own_keys])}")
    parameters = {p.name: _parameter(p, values, directory, f"{where}.{p.name}") for p in settable}
    takes_any_inputs = any(p.kind == p.VAR_KEYWORD for p in called)
    code = Code(target, declared, arguments, takes_any_inputs, parameters)
    if kind == "factory" and not code.is_user_code:
        try:
            code.start()  # A built-in class checks whether its parameters fit together.
        except ValueError as error:
            raise ConfigError(f"{where}: {error}") from None
    return code


def signature_of(target: Any, where: str) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(target, eval_str=True).parameters.values())
    except (NameError, AttributeError, ValueError) as error:
        raise ConfigError(f"{where}.use: its signature cannot be read: {error}") from None


def _parameter(
    declared: inspect.Parameter, given: Mapping[str, Any], directory: Path, key: str
) -> Parameter:
    default, hint = declared.default, declared.annotation
    if declared.name not in given:
        if default is declared.empty:
            raise ConfigError(f"{key}: is missing")
        if not isinstance(default, str):  # A default such as "100 ns" is read like any value.
            return Parameter(_with_absolute_paths(default, directory), default, default)
    if hint is declared.empty:
        hint = {bool: bool, int: int | float, float: float, str: str}.get(type(default), Any)
    value = given.get(declared.name, default)
    try:
        return Parameter(
            _with_absolute_paths(TypeAdapter(hint).validate_python(value), directory),
            value,
            default,
        )
    except ValidationError as error:
        raise ConfigError(describe(error, key)) from None
    except PydanticSchemaGenerationError:
        raise ConfigError(f"{key}: a configuration cannot hold a {hint}") from None


def _with_absolute_paths(value: Any, directory: Path) -> Any:
    """The value, with every relative path in it starting from `directory`."""
    if type(value) in (list, tuple):
        return type(value)(_with_absolute_paths(item, directory) for item in value)
    if type(value) is dict:
        return {key: _with_absolute_paths(item, directory) for key, item in value.items()}
    return absolute(value, directory) if isinstance(value, Path) else value
