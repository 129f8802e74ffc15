"""The loop over the events of a batch for `per_event=True`, in plain Python."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from daqmill.components.execution.per_event import views
from daqmill.components.execution.per_event.results import ResultType
from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.fragments import offsets_of


@dataclass(frozen=True)
class PythonLoop:
    """Calls a function on each event, and stores its results in columns."""

    function: Callable[..., Any]
    result: ResultType

    def __call__(self, count: int, inputs: Mapping[str, Any], shared: Mapping[str, Any]) -> Layout:
        result, items, sizes = self.result, list[Any](), []
        columns = {name: views.events(rows) for name, rows in inputs.items()}
        for _ in range(count):
            value = self.function(**{name: next(rows) for name, rows in columns.items()}, **shared)
            if result.is_list or inspect.isgenerator(value):
                value = list(value)
                sizes.append(len(value))
            items += value if result.is_list else [value]
        if not result.dtypes:
            return arrays.of_values(items)
        fields = list(zip(*items, strict=True)) if result.fields else [tuple(items)]
        fields = fields or [()] * len(result.dtypes)
        result.refuse_fractions(map(_has_floats, fields))
        made = [
            # NumPy refuses a Python integer that does not fit, but wraps one of its own.
            np.array([*map(int, values)] if _is_narrow(of) else values, of)
            for values, of in zip(fields, result.dtypes, strict=True)
        ]
        return result.assemble(made, offsets_of(sizes))


def _is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and dtype != np.int64


def _has_floats(values: tuple[Any, ...]) -> bool:
    return any(issubclass(kind, float | np.floating) for kind in set(map(type, values)))
