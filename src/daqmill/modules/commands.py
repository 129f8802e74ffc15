"""The commands of a module: how it declares them, and how their arguments are checked."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from daqmill.components.model.code import signature_of
from daqmill.components.model.path_types import takes_paths_or_code
from daqmill.config.load import describe
from daqmill.config.settings import Setting
from daqmill.errors import ConfigError, RunError, suggest

Method = TypeVar("Method", bound=Callable[..., Any])

# A result travels in a control message, and has to be as small as a request.
MAX_RESULT_BYTES = 64_000
# An argument without an annotation is checked against the type of its default.
_TYPE_OF_DEFAULT: dict[type, Any] = {bool: bool, int: int | float, float: float, str: str}


def command(method: Method) -> Method:
    """Mark a method of a module as a command, which run control can call with checked arguments."""
    vars(method)["__daqmill_command__"] = True
    return method


@dataclass(frozen=True)
class CommandArgument:
    """One argument of a command."""

    annotation: Any
    default: Any  # inspect.Parameter.empty if there is none
    adapter: TypeAdapter[Any]


@dataclass(frozen=True)
class ModuleCommand:
    """A method that is marked with `command`, and the arguments that it takes."""

    help: str
    arguments: Mapping[str, CommandArgument]

    def described(self) -> dict[str, Any]:
        """The command as the status lists it."""
        arguments = {
            name: {"type": _type_text(each.annotation)}
            | ({} if each.default is inspect.Parameter.empty else {"default": str(each.default)})
            for name, each in self.arguments.items()
        }
        return {"help": self.help, "arguments": arguments}

    def checked(self, given: Mapping[str, Any] | list[str], where: str) -> dict[str, Any]:
        """The values to call it with, from JSON values or from texts such as "volts=50".

        Raises ConfigError.
        """
        if isinstance(given, list):
            given = dict(self._parsed(text, where) for text in given)
        for name in given.keys() - self.arguments.keys():
            raise ConfigError(
                f"{where}: unknown argument {name!r}; {suggest(name, self.arguments)}"
            )
        values = {}
        for name, argument in self.arguments.items():
            if name not in given and argument.default is inspect.Parameter.empty:
                raise ConfigError(f"{where}.{name}: is missing")
            # A default such as "100 ns" is read like any value.
            if name in given or isinstance(argument.default, str):
                try:
                    values[name] = argument.adapter.validate_python(
                        given.get(name, argument.default)
                    )
                except ValidationError as error:
                    raise ConfigError(describe(error, f"{where}.{name}")) from None
        return values

    def _parsed(self, text: str, where: str) -> tuple[str, Any]:
        """A value is read as `--set` reads it, but text stays text even if it is a number."""
        name, equals, written = text.partition("=")
        if not equals:
            raise ConfigError(f"{where}: write each argument as NAME=VALUE, not {text!r}")
        argument, value = self.arguments.get(name.strip()), Setting.parse(text).value
        is_text = argument and argument.annotation in (str, str | None)
        return name.strip(), written if is_text and not isinstance(value, str) else value


def declared_commands(target: type, key: str) -> dict[str, ModuleCommand]:
    """The commands of a class, whose table has this `key`. Raises ConfigError."""
    found = {}
    for name in dir(target):
        method = getattr(target, name, None)
        if getattr(method, "__daqmill_command__", None) is True:
            arguments = {
                each.name: _argument(each, f"{key}.use: command {name}")
                for each in signature_of(method, key)[1:]
            }
            found[name] = ModuleCommand((inspect.getdoc(method) or "").split("\n")[0], arguments)
    return found


def _argument(declared: inspect.Parameter, where: str) -> CommandArgument:
    annotation = declared.annotation
    if declared.kind not in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
        raise ConfigError(f"{where}: its arguments are given by name, which {declared} cannot be")
    if takes_paths_or_code(declared):
        raise ConfigError(
            f"{where}: {declared.name!r} is a path or code, and those never come from the network; "
            "make it a parameter of the module"
        )
    if annotation is declared.empty:
        annotation = _TYPE_OF_DEFAULT.get(type(declared.default), Any)
    try:
        return CommandArgument(annotation, declared.default, TypeAdapter(annotation))
    except PydanticSchemaGenerationError:
        raise ConfigError(f"{where}: a request cannot hold a {annotation}") from None


def _type_text(annotation: Any) -> str:
    plain = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    return inspect.formatannotation(plain)


def result_as_json(result: Any, where: str) -> str:
    """Raises RunError if the result cannot be sent. A number that is not finite becomes null."""
    try:
        text = to_json(result, inf_nan_mode="null", fallback=lambda array: array.tolist())
    except (PydanticSerializationError, AttributeError):
        kind = type(result).__name__
        raise RunError(f"{where} was carried out, but JSON cannot hold its {kind}") from None
    if len(text) > MAX_RESULT_BYTES:
        raise RunError(f"{where} was carried out, but its result is over {MAX_RESULT_BYTES} bytes")
    return text.decode()
