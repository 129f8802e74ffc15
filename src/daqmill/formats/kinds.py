"""The key `kinds`, which says what kind of event each trigger type of a format stands for."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from daqmill.data.kernel import U8
from daqmill.errors import suggest
from daqmill.rows import PHYSICS, Kind
from daqmill.section import fold_case

_LABELS = {kind.label: kind for kind in Kind}


def _label(text: str) -> str:
    label: str = fold_case(text).replace("_", " ")
    if label not in _LABELS:
        raise ValueError(f"{text!r} is not a kind of event; {suggest(label, _LABELS)}")
    return label


Label = Annotated[str, AfterValidator(_label)]


def kinds_by_type(types: int, usual: Mapping[int, Kind], given: Mapping[int, str]) -> U8:
    """The kind of each trigger type: the one that the user has `given`, else the format's `usual`
    one, else physics."""
    kinds = np.full(types, PHYSICS, np.uint8)
    for trigger, kind in {**usual, **{t: _LABELS[label] for t, label in given.items()}}.items():
        kinds[trigger] = kind
    return kinds
