"""The type of what a function for one event returns, as its annotation declares it."""

import collections.abc
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from daqmill.components.model.code import Code
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.errors import ConfigError, RunError

# Messages list the annotations that are understood in these words.
RESULT_TYPES = "`-> float`, int, bool, a NamedTuple of those, `-> Iterator[...]` of any of these"
_LIST_TYPES = (list, collections.abc.Iterator, collections.abc.Iterable, collections.abc.Generator)


@dataclass(frozen=True)
class ResultType:
    """The type of what a function gives for one event."""

    is_list: bool  # whether it gives a list of items, rather than one
    dtypes: tuple[np.dtype[Any], ...]  # of an item's fields; none if they are not declared
    fields: tuple[str, ...] = ()  # none if an item is a number

    def assemble(self, columns: list[Any], offsets: Any) -> Layout:
        """The results of a batch, from a column for each field and the offsets of the lists."""
        items = (
            arrays.records(**dict(zip(self.fields, columns, strict=True)))
            if self.fields
            else columns[0]
        )
        return arrays.listed(offsets, items) if self.is_list else items

    def refuse_fractions(self, floats: Iterable[bool]) -> None:
        """`floats` says of each field whether it was given floats, which storing would cut off."""
        for name, dtype, found in zip(self.fields or ["result"], self.dtypes, floats, strict=False):
            if found and dtype.kind in "iu":
                raise RunError(
                    f"its {name} is declared an integer, but is a float; declare it float, "
                    "or use round()"
                )


def result_type(code: Code, where: str) -> ResultType:
    """Raises ConfigError if compiled code does not declare a type that daqmill can store."""
    kind = code.declared.kind
    if kind == "trigger":
        return ResultType(False, (np.dtype(bool),))
    if kind == "unfolder":
        return ResultType(True, (np.dtype(np.int64),) * 2, ("start", "stop"))
    hint = inspect.signature(code.function, eval_str=True).return_annotation
    is_list = get_origin(hint) in _LIST_TYPES and bool(get_args(hint))
    item = get_args(hint)[0] if is_list else hint
    fields = {}
    if get_origin(item) is tuple:
        fields = dict(zip(code.declared.outputs or (), get_args(item), strict=False))
    elif hasattr(item, "_fields"):
        fields = get_type_hints(item)
    types = list(fields.values()) or [item]
    if not all(t in (bool, int, float) or t in np.sctypeDict.values() for t in types):
        if not code.declared.compiled:
            return ResultType(False, ())
        raise ConfigError(
            f"{where}.use: to be compiled, it must say what it returns: {RESULT_TYPES}"
        )
    return ResultType(is_list, tuple(map(np.dtype, types)), tuple(fields))


def has_unknown_fields(code: Code) -> bool:
    """Whether its result would have no fields in a slice in which all of its lists are empty."""
    if not code.declared.per_event or code.is_stepwise or result_type(code, "").dtypes:
        return False
    hint = inspect.signature(code.function, eval_str=True).return_annotation
    return hint is inspect.Signature.empty or (get_origin(hint) or hint) in _LIST_TYPES
