"""The key `kinds`: which of a format's trigger types stand for events that are not physics."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from daqmill.data.kernel import U8
from daqmill.errors import suggest
from daqmill.rows import PHYSICS, Kind

_LABELS = {kind.label: kind for kind in Kind}


def _label(text: str) -> str:
    label = text.lower().replace("_", " ")
    if label not in _LABELS:
        raise ValueError(f"{text!r} is no kind of event; {suggest(label, _LABELS)}")
    return label


Label = Annotated[str, AfterValidator(_label)]


def kinds_by_type(types: int, usual: Mapping[int, Kind], given: Mapping[int, str]) -> U8:
    kinds = np.full(types, PHYSICS, np.uint8)
    for trigger, kind in {**usual, **{t: _LABELS[label] for t, label in given.items()}}.items():
        kinds[trigger] = kind
    return kinds
