"""Numba's compiler, with two passes that make typical user code quicker.

Both change Numba's form of a function before its types are known.
"""

from typing import Any

import numpy as np
from numba.core import ir, ir_utils
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.untyped_passes import InlineInlinables, TranslateByteCode

from daqmill.components.execution.per_event import compiled_sort

# A generator that has a function under this name among its globals becomes a plain function. Its
# first argument is then a pair `(out, argument)`, and `yield item` calls `function(out, item)`.
IN_PLACE_OF_YIELD = "<yield>"


def _constant(block: Any, function: Any, place: Any) -> Any:
    """A variable that holds `function` throughout a block."""
    variable = block.scope.redefine("$function", place)
    block.prepend(ir.Assign(ir.Global(function.__name__, function, place), variable, place))
    return variable


class _Pass(FunctionPass):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        code = state.func_ir
        code._definitions = ir_utils.build_definitions(code.blocks)
        self.change(code)
        code._definitions = ir_utils.build_definitions(code.blocks)
        return True

    def change(self, code: Any) -> None:
        raise NotImplementedError


@register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceYields(_Pass):
    """A generator would save and restore all of its variables for each item."""

    _name = "daqmill_replace_yields"

    def change(self, code: Any) -> None:
        if (function := code.func_id.func.__globals__.get(IN_PLACE_OF_YIELD)) is None:
            return
        code.is_generator, entry = False, code.blocks[min(code.blocks)]
        first = next(each for each in entry.body if isinstance(each.value, ir.Arg))
        pair, out = (entry.scope.redefine(name, first.loc) for name in ("$pair", "$out"))
        first.value, argument = ir.Expr.static_getitem(pair, 1, None, first.loc), first.value
        entry.prepend(ir.Assign(ir.Expr.static_getitem(pair, 0, None, first.loc), out, first.loc))
        entry.prepend(ir.Assign(argument, pair, first.loc))
        for block in code.blocks.values():
            for each in list(block.find_insts(ir.Assign)):
                if isinstance(each.value, ir.Yield):
                    called = _constant(block, function, each.loc)
                    each.value = ir.Expr.call(called, [out, each.value.value], (), each.loc)


@register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceSorts(_Pass):
    """Replaces `values.sort()` and `np.sort(values)`, unless they have further arguments."""

    _name = "daqmill_replace_sorts"

    def change(self, code: Any) -> None:
        for block in code.blocks.values():
            for call in list(block.find_exprs("call")):
                called = ir_utils.guard(ir_utils.get_definition, code, call.func)
                if call.kws or call.vararg or call.varkwarg:
                    continue
                if (
                    not call.args
                    and getattr(called, "op", "") == "getattr"
                    and called.attr == "sort"
                ):
                    call.func = _constant(block, compiled_sort.sort_in_place, call.loc)
                    call.args = [called.value]
                elif len(call.args) == 1 and _value_of(code, call.func) is np.sort:
                    call.func = _constant(block, compiled_sort.sorted_copy, call.loc)


def _value_of(code: Any, variable: Any) -> Any:
    """What a global, or an attribute of one, holds. The result is None for other variables."""
    found = ir_utils.guard(ir_utils.get_definition, code, variable)
    if getattr(found, "op", "") == "getattr":
        return getattr(_value_of(code, found.value), found.attr, None)
    return found.value if isinstance(found, ir.Global | ir.FreeVar) else None


class UserCodeCompiler(CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        if self.state.func_ir is None:  # Otherwise Numba compiles a part of a function again.
            passes.add_pass_after(_ReplaceYields, TranslateByteCode)
        passes.add_pass_after(_ReplaceSorts, InlineInlinables)
        passes.finalize()
        return [passes]
