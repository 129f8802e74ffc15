"""A run's histograms as they are stored: in a log while it goes on, and then in a ROOT file.

The log has (bin, count) pairs. The bins of all histograms are numbered through, with their flow
bins.
"""

from collections.abc import Mapping
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from daqmill.config.components import Histogram
from daqmill.data.kernel import I64
from daqmill.errors import RunError

if TYPE_CHECKING:
    import hist

HISTOGRAMS = "histograms.root"
# The version of the log's format, which is part of its name.
_VERSION = 1


def shape(section: Histogram) -> tuple[int, ...]:
    """The number of bins on each axis, with one for underflow and one for overflow."""
    return tuple(bins + 2 for _, bins, _, _ in section.axes)


def read_histograms(directory: Path) -> dict[str, Any]:
    import uproot

    with (directory / HISTOGRAMS).open("rb") as stream, uproot.open(stream) as file:
        return {name: histogram.to_hist() for name, histogram in file.items(cycle=False)}


def log_path(directory: Path, generation: int) -> Path:
    return directory / f".histograms-v{_VERSION}-{generation}"


def first_bins(sections: Mapping[str, Histogram]) -> list[int]:
    """The number of each histogram's first bin, and then the number of all bins."""
    return [0, *accumulate(prod(shape(section)) for section in sections.values())]


def read_log(sections: Mapping[str, Histogram], directory: Path, state: Any) -> I64:
    counts = np.zeros(first_bins(sections)[-1], np.int64)
    if state and state["bytes"]:
        pairs = np.fromfile(log_path(directory, state["generation"]), "<i8", state["bytes"] // 8)
        if pairs.nbytes != state["bytes"]:
            raise RunError(
                f"{log_path(directory, state['generation'])} is shorter than what was committed"
            )
        np.add.at(counts, pairs[::2], pairs[1::2])
    return counts


def by_name(sections: Mapping[str, Histogram], counts: I64) -> dict[str, I64]:
    parts = zip(sections.items(), np.split(counts, first_bins(sections)[1:]), strict=False)
    return {name: part.reshape(shape(section)) for (name, section), part in parts}


def as_histograms(sections: Mapping[str, Histogram], counts: I64) -> dict[str, "hist.Hist[Any]"]:
    import hist

    found: dict[str, Any] = {}
    for name, values in by_name(sections, counts).items():
        section = sections[name]
        axes = [
            hist.axis.Regular(bins, low, high, name=axis, label=quantity)
            for axis, (quantity, bins, low, high) in zip("xy", section.axes, strict=False)
        ]
        found[name] = hist.Hist(*axes, name=name, label=name)
        found[name].view(flow=True)[...] = values
    return found


def committed_histograms(
    sections: Mapping[str, Histogram], directory: Path, state: Any
) -> dict[str, "hist.Hist[Any]"]:
    """The histograms as of a journalled state of the sink "histograms".

    During a run, FileNotFoundError means that the journal has a newer state.
    """
    if state and state["saved"]:
        return read_histograms(directory)
    return as_histograms(sections, read_log(sections, directory, state))
