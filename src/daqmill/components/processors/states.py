"""A processor's state as text, from which it comes back with the same types."""

import base64
import io
import json
from collections import Counter
from typing import Any

import numpy as np

# JSON keeps these types as they are. Each of the others is stored under a tag that names it.
_PLAIN = {type(None), bool, int, float, str}
_SEQUENCES = {"tuple": tuple, "set": set}
_MAPPINGS = {"dict": dict, "Counter": Counter}


def saved(state: Any) -> str:
    """The state as JSON. Raises ValueError for a value that would not come back as it is."""
    return json.dumps(_tagged(state))


def restored(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return [*map(_tagged, value)]
    if kind in _SEQUENCES.values():
        return {kind.__name__: [*map(_tagged, value)]}
    if kind in _MAPPINGS.values():
        return {kind.__name__: [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if kind is np.ndarray or isinstance(value, np.generic):
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return {
            "array" if kind is np.ndarray else "scalar": base64.b64encode(file.getvalue()).decode()
        }
    raise ValueError(
        f"it holds a {kind.__name__}; keep to numbers, text, lists, tuples, sets, dicts, Counters "
        "and NumPy arrays"
    )


def _untagged(tagged: dict[str, Any]) -> Any:
    [(tag, content)] = tagged.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    array = np.load(io.BytesIO(base64.b64decode(content)), allow_pickle=False)
    return array if tag == "array" else array[()]
