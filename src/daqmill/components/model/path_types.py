"""Tells which arguments of user code take a path or code, and so never come from the network."""

import inspect
from dataclasses import is_dataclass
from os import PathLike
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

from pydantic import BaseModel, ImportString


def takes_paths_or_code(argument: inspect.Parameter) -> bool:
    """Whether its annotation or its default has a path or an import, however deep inside."""
    return _mentions_them(argument.annotation, set()) or _mentions_them(argument.default, set())


def _mentions_them(hint: Any, seen: set[type]) -> bool:
    """`hint` is an annotation, a part of one, or a default value."""
    kind = get_origin(hint) or hint
    kind = kind if isinstance(kind, type) else type(kind)
    if issubclass(kind, PathLike) or kind is ImportString:
        return True
    parts = list(get_args(hint))
    if isinstance(hint, list | tuple | dict):
        parts += hint.values() if isinstance(hint, dict) else hint
    elif kind not in seen:
        seen.add(kind)
        if issubclass(kind, BaseModel):
            parts += [field.rebuild_annotation() for field in kind.model_fields.values()]
        elif is_dataclass(kind) or is_typeddict(kind) or issubclass(kind, tuple):
            parts += get_type_hints(kind, include_extras=True).values()
    return any(_mentions_them(part, seen) for part in parts)
