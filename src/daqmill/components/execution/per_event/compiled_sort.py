"""Gives compiled user code a quick `array.sort()` and `np.sort(array)`.

Numba's own sort branches on every comparison, and would take most of the time of a typical loop.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import ir, ir_utils, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.untyped_passes import InlineInlinables

from daqmill.data.sorting_network import LANES, sort_range


def _sort(values: Any) -> None:
    """In compiled code, this stands for `values.sort()`."""


def _sorted(values: Any) -> Any:
    """In compiled code, this stands for `np.sort(values)`."""


def _holds_numbers(kind: Any) -> bool:
    is_row = isinstance(kind, types.Array) and kind.ndim == 1
    return is_row and isinstance(kind.dtype, types.Integer | types.Float)


@numba.extending.overload(_sort, strict=False)  # type: ignore[untyped-decorator]
def _compiled_sort(values: Any) -> Any:
    if not (_holds_numbers(values) and values.mutable):
        return lambda values: values.sort()
    size = values.dtype.bitwidth // 8
    own_type, key_type = np.dtype(str(values.dtype)), np.uint64 if size == 8 else np.uint32
    number, bits = own_type.type, np.dtype(f"u{size}").type
    sign = bits(0 if own_type.kind == "u" else 1 << 8 * size - 1)
    # The bits of negative floats are in the reverse order. Below them lie the NaNs that have a
    # sign, which a subtraction takes round to the top.
    is_float = own_type.kind == "f"
    reverse = bits(sign - 1 if is_float else 0)
    nans = bits(2 ** np.finfo(number).nmant - 1 if is_float else 0)

    def sort(values: Any) -> None:
        keys = np.empty(len(values) + LANES, key_type)
        for at in range(len(values)):
            key = number(values[at]).view(bits)
            keys[at] = bits((key ^ sign ^ (reverse if key & sign else bits(0))) - nans)
        sort_range(keys, keys, 0, len(values))
        for at in range(len(values)):
            key = bits(keys[at] + nans) ^ sign
            values[at] = bits(key ^ (reverse if key & sign else bits(0))).view(number)

    return sort


@numba.extending.overload(_sorted, strict=False)  # type: ignore[untyped-decorator]
def _compiled_sorted(values: Any) -> Any:
    if not _holds_numbers(values):
        return lambda values: np.sort(values)

    def sorted_copy(values: Any) -> Any:
        copy = values.copy()
        _sort(copy)
        return copy

    return sorted_copy


@register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceSorts(FunctionPass):  # type: ignore[misc]
    """Replaces the calls in Numba's form of a function, before their types are known."""

    _name = "daqmill_replace_sorts"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        code, changed = state.func_ir, False
        code._definitions = ir_utils.build_definitions(code.blocks)
        for block in code.blocks.values():
            for call in list(block.find_exprs("call")):
                if found := ir_utils.guard(_replacement, code, call):
                    function, call.args = found
                    call.func = block.scope.redefine("$sort", call.loc)
                    constant = ir.Global(function.__name__, function, call.loc)
                    block.prepend(ir.Assign(constant, call.func, call.loc))
                    changed = True
        code._definitions = ir_utils.build_definitions(code.blocks)
        return changed


def _replacement(code: Any, call: Any) -> tuple[Callable[..., Any], list[Any]] | None:
    """If a call is a plain sort, the function that takes its place, and the arguments of that."""
    if call.kws or call.vararg or call.varkwarg:
        return None
    called = ir_utils.get_definition(code, call.func)
    if not call.args and getattr(called, "op", "") == "getattr" and called.attr == "sort":
        return _sort, [called.value]
    if len(call.args) == 1 and ir_utils.find_callname(code, call) == ("sort", "numpy"):
        return _sorted, call.args
    return None


class UserCodeCompiler(CompilerBase):  # type: ignore[misc]
    """Numba's compiler, with the quick sorts."""

    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_ReplaceSorts, InlineInlinables)
        passes.finalize()
        return [passes]
