"""The decorators that mark user code. They leave it as it is, so that tests can call it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypedDict, TypeVar, Unpack, overload

T = TypeVar("T")


class Next(Enum):
    """What `unfold(parent, child, index)` returns."""

    CHILD_AND_PARENT = "next child, next parent"
    CHILD = "next child, keep parent"
    PARENT = "keep child, next parent"


@dataclass(frozen=True)
class Declaration:
    """What a decorator says about a component."""

    kind: str  # "factory", "trigger", "unfolder", "folder" or "processor", for example
    per_event: bool = False  # it is written for one event, rather than for a batch
    compiled: bool = False  # it is written for one event, and Numba compiles it
    inputs: Sequence[str] | None = None  # the inputs of an `unfold(parent, child, index)`
    outputs: Sequence[str] | None = None
    reach: str | int | Callable[..., int] | None = None  # a function is given the parameters
    fields: Sequence[str] = ()  # the parameters that name a field of its first input
    # The fields of its items, from those of its first input's items and from the parameters.
    item_fields: Callable[..., Sequence[str]] | None = None
    spans: str | None = None  # the parameter that says how far apart hits may belong together
    native: bool = False  # it takes unsigned and strided fields as they are, without a copy
    fallible: bool = True  # it may fail on an event, whose raw data must then be at hand
    exhaustive: bool = False  # it is an unfolder that puts every item of its inputs into a child
    # By field, the input or output that its indices lead into. A function is given the parameters.
    links: Mapping[str, str] | Callable[..., Mapping[str, str]] | None = None


class Options(TypedDict, total=False):
    """The keywords of a decorator. `Declaration` explains them."""

    per_event: bool
    compiled: bool
    inputs: Sequence[str]
    outputs: Sequence[str]
    reach: str | int | Callable[..., int]
    fields: Sequence[str]
    item_fields: Callable[..., Sequence[str]]
    spans: str
    native: bool
    fallible: bool
    exhaustive: bool
    links: Mapping[str, str] | Callable[..., Mapping[str, str]]


def same_fields(fields: Sequence[str], **_: Any) -> Sequence[str]:
    """The `item_fields` of a factory whose items have the fields of those that it is given."""
    return fields


@dataclass(frozen=True)
class Decorator:
    """A decorator for one kind of component, which can be used with or without options."""

    kind: str

    @overload
    def __call__(self, target: T, /) -> T: ...
    @overload
    def __call__(self, /, **options: Unpack[Options]) -> Callable[[T], T]: ...
    def __call__(self, target: Any = None, /, **options: Unpack[Options]) -> Any:
        for key in "inputs", "outputs", "fields":
            if isinstance(name := options.get(key), str):
                options[key] = (name,)
        declaration = Declaration(self.kind, **options)

        def mark(target: Any) -> Any:
            target.__daqmill__ = declaration
            return target

        return mark if target is None else mark(target)


factory = Decorator("factory")
trigger = Decorator("trigger")
unfolder = Decorator("unfolder")
folder = Decorator("folder")
processor = Decorator("processor")
hook = Decorator("hook")
