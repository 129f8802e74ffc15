"""A run's histograms as they are stored: in a log while it goes on, and then in a ROOT file.

All histograms of a run lie in one flat array of *cells*, which are 64-bit integers. A histogram has
a cell for each bin, flow bins included. One with weights has two blocks of cells, for the sums of
the weights and for those of their squares, and these cells hold the bits of a float64. The log has
(cell, increment) pairs, whose sum as integers gives that array.
"""

from collections.abc import Iterator, Mapping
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


def members(sections: Mapping[str, Histogram]) -> dict[str, Histogram]:
    """The table of each histogram, by the histogram's name. A table with `each` has several."""
    return {name: section for table, section in sections.items() for name in section.names(table)}


def shape(section: Histogram) -> tuple[int, ...]:
    """The number of bins on each axis, with one for underflow and one for overflow."""
    return tuple(bins + 2 for _, bins, _, _ in section.axes)


def cells_of_member(section: Histogram) -> int:
    return prod(shape(section)) * (2 if section.weight else 1)


def first_cells(sections: Mapping[str, Histogram]) -> list[int]:
    """The number of each table's first cell, and then the number of all cells."""
    sizes = (cells_of_member(section) * section.member_count for section in sections.values())
    return [0, *accumulate(sizes)]


def placed(sections: Mapping[str, Histogram]) -> Iterator[tuple[str, Histogram, int]]:
    """The name, the table and the first cell of each histogram."""
    first = 0
    for name, section in members(sections).items():
        yield name, section, first
        first += cells_of_member(section)


def blocks(section: Histogram, cells: I64, first: int) -> Any:
    """A view of one histogram. Its first axis has the contents, and then any squared weights."""
    own = cells[first : first + cells_of_member(section)]
    return own.view(np.float64 if section.weight else np.int64).reshape(-1, *shape(section))


def by_name(sections: Mapping[str, Histogram], cells: I64) -> dict[str, Any]:
    """A view of the contents of each histogram, with flow bins."""
    return {name: blocks(section, cells, first)[0] for name, section, first in placed(sections)}


def log_path(directory: Path, generation: int) -> Path:
    return directory / f".histograms-v{_VERSION}-{generation}"


def logged_pairs(directory: Path, state: Any) -> I64:
    """The committed (cell, increment) pairs of the log."""
    if not (state and state["bytes"]):
        return np.empty((0, 2), np.int64)
    path = log_path(directory, state["generation"])
    pairs = np.fromfile(path, "<i8", state["bytes"] // 8)
    if pairs.nbytes != state["bytes"]:
        raise RunError(f"{path} is shorter than what was committed")
    return pairs.reshape(-1, 2)


def read_log(sections: Mapping[str, Histogram], directory: Path, state: Any) -> I64:
    cells, pairs = np.zeros(first_cells(sections)[-1], np.int64), logged_pairs(directory, state)
    np.add.at(cells, pairs[:, 0], pairs[:, 1])
    return cells


def read_saved(sections: Mapping[str, Histogram], directory: Path) -> I64:
    """The cells as the ROOT file has them."""
    import uproot

    cells = np.zeros(first_cells(sections)[-1], np.int64)
    with (directory / HISTOGRAMS).open("rb") as stream, uproot.open(stream) as file:
        for name, section, first in placed(sections):
            saved, own = file[name], blocks(section, cells, first)
            own[0] = saved.values(flow=True)
            if section.weight:
                own[1] = saved.variances(flow=True)
    return cells


def read_histograms(directory: Path) -> dict[str, Any]:
    import uproot

    with (directory / HISTOGRAMS).open("rb") as stream, uproot.open(stream) as file:
        return {name: histogram.to_hist() for name, histogram in file.items(cycle=False)}


def as_histograms(sections: Mapping[str, Histogram], cells: I64) -> dict[str, "hist.Hist[Any]"]:
    import hist

    found: dict[str, Any] = {}
    for name, section, first in placed(sections):
        axes = [
            hist.axis.Regular(bins, low, high, name=axis, label=quantity)
            for axis, (quantity, bins, low, high) in zip("xy", section.axes, strict=False)
        ]
        storage: Any = hist.storage.Weight() if section.weight else hist.storage.Double()
        found[name] = hist.Hist(*axes, storage=storage, name=name, label=name)
        view, own = found[name].view(flow=True), blocks(section, cells, first)
        if section.weight:
            view.value, view.variance = own
        else:
            view[...] = own[0]
    return found


def committed_counts(
    sections: Mapping[str, Histogram], directory: Path, state: Any
) -> dict[str, Any]:
    """The same as `committed_histograms`, but as the arrays of `by_name`."""
    if state and state["saved"]:
        return by_name(sections, read_saved(sections, directory))
    return by_name(sections, read_log(sections, directory, state))


def committed_histograms(
    sections: Mapping[str, Histogram], directory: Path, state: Any
) -> dict[str, "hist.Hist[Any]"]:
    """The histograms as of a journalled state of the sink "histograms".

    During a run, FileNotFoundError means that the journal has a newer state.
    """
    if state and state["saved"]:
        return read_histograms(directory)
    return as_histograms(sections, read_log(sections, directory, state))
