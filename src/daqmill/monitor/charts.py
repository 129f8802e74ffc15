"""Histograms and rates as SVG, for both the page and the report."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, inf, log10
from typing import Any

import numpy as np

from daqmill.data.kernel import I64
from daqmill.monitor.markup import Html, join, static, tag
from daqmill.runs.formatting import quantity_text

# A chart's size and the edges of its plot, in SVG units. The margins leave room for the labels.
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 250, 58, 496, 22, 210
# An axis has at most this many steps between ticks, so that their labels do not overlap.
_MOST_TICK_STEPS = 6
# The colours of a two-dimensional histogram, from few entries to many.
_SHADES = ("#3b2f80", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#fde725")


@dataclass(frozen=True)
class _Axis:
    """An axis of a chart, which maps values to places."""

    label: str
    low: float
    high: float
    log: bool = False

    @property
    def divisible(self) -> bool:
        """Whether the range is neither empty, nor too narrow or too wide for a float."""
        return sys.float_info.min <= self.high - self.low < inf

    def fraction(self, values: Any) -> Any:
        """How far along the axis `values` lie, from 0 to 1."""
        if not self.divisible:
            return np.zeros_like(values, float)
        if self.log:
            return np.log(np.maximum(values, self.low) / self.low) / np.log(self.high / self.low)
        return (values - self.low) / (self.high - self.low)

    def x(self, values: Any) -> Any:
        return np.round(_LEFT + (_RIGHT - _LEFT) * self.fraction(values), 1)

    def y(self, values: Any) -> Any:
        return np.round(_BOTTOM - (_BOTTOM - _TOP) * self.fraction(values), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """The value and label of each tick. An axis that cannot be divided has one."""
        if not self.divisible:
            return [(self.low, f"{self.low:.10g}")]
        if self.log:
            powers = range(0, floor(log10(self.high)) + 1, 1 + int(log10(self.high) // 8))
            return [(10.0**power, quantity_text(10**power, "")) for power in powers]
        rough = (self.high - self.low) / _MOST_TICK_STEPS
        unit = 10.0 ** floor(log10(rough))
        step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough)
        places = [
            n * step for n in range(ceil(self.low / step), floor(self.high / step + 1e-9) + 1)
        ]
        short = step >= 1000 and max(-self.low, self.high) < min(100 * step, 1e15)
        return [(at, quantity_text(at, "") if short else f"{at:.10g}") for at in places]


def _plot(x: _Axis, y: _Axis, *marks: Html) -> Html:
    rules = "".join(f"M{_LEFT} {y.y(at)}H{_RIGHT}" for at, _ in y.ticks())
    notches = "".join(f"M{x.x(at)} {_BOTTOM}v4" for at, _ in x.ticks())
    return tag(
        "svg",
        tag("path", d=rules, class_="rule"),
        *marks,
        tag("path", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}{notches}", class_="axis"),
        *(_text(text, x.x(at), _BOTTOM + 17, "middle") for at, text in x.ticks()),
        *(_text(text, _LEFT - 6, y.y(at) + 4, "end") for at, text in y.ticks()),
        _text(x.label, (_LEFT + _RIGHT) / 2, _HEIGHT - 5, "middle"),
        _text(y.label, 4, 12, "start"),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{y.label} against {x.label}",
    )


def _text(text: str, x: float, y: float, anchor: str, kind: str = "") -> Html:
    return tag("text", text, x=x, y=y, text_anchor=anchor, class_=kind)


def _steps(xs: Any, ys: Any) -> str:
    """The SVG path of a step line with the heights `ys` between the edges `xs`."""
    return "".join(f"V{y}H{x}" for y, x in zip(ys.tolist(), xs[1:].tolist(), strict=True))


def _count_axis(label: str, top: float, log: bool) -> _Axis:
    if log:
        return _Axis(f"{label}, log scale", 0.5, max(2 * top, 10), log=True)
    return _Axis(label, 0, max(1.08 * top, 5))


def _bars(x: _Axis, counts: I64, log: bool) -> Html:
    width = (x.high - x.low) / len(counts)
    y = _count_axis(f"entries per bin of {width:.4g}", int(counts.max()), log)
    steps = _steps(np.linspace(_LEFT, _RIGHT, len(counts) + 1).round(1), y.y(counts))
    return _plot(x, y, tag("path", d=f"M{_LEFT} {_BOTTOM}{steps}V{_BOTTOM}z", class_="bars"))


def _cells(x: _Axis, y: _Axis, counts: I64, log: bool) -> Html:
    """A two-dimensional histogram, with one path for each shade. Empty bins are left blank."""
    top = max(int(counts.max()), 2)
    shades = np.minimum(_Axis("", 1, top, log).fraction(counts) * len(_SHADES), len(_SHADES) - 1)
    width, height = (_RIGHT - _LEFT) / counts.shape[0], (_BOTTOM - _TOP) / counts.shape[1]
    lefts = [f"M{_LEFT + i * width:.2f} " for i in range(counts.shape[0])]
    cell = f"h{width:.2f}v-{height:.2f}h-{width:.2f}z"
    rests = [f"{_BOTTOM - j * height:.2f}{cell}" for j in range(counts.shape[1])]
    marks, key = [], _RIGHT - 50 - 12 * len(_SHADES)
    for shade, colour in enumerate(_SHADES):
        bins = np.argwhere((counts > 0) & (shades.astype(int) == shade)).tolist()
        moves = "".join([lefts[i] + rests[j] for i, j in bins])
        marks.append(
            tag("path", d=f"{moves}M{key + 12 * shade} 3h12v10h-12z", fill=colour, class_="cells")
        )
    low = f"entries{', log scale' * log}: 1"
    ends = _text(low, key - 4, 12, "end"), _text(quantity_text(top, ""), _RIGHT - 46, 12, "start")
    return _plot(x, y, *marks, *ends)


def histograms(pictures: Mapping[str, Any], log: bool) -> Iterable[Html]:
    """A figure for each histogram. With `log`, its counts are on a logarithmic scale."""
    for name, found in pictures.items():
        axes = [_Axis(*axis) for axis in found["axes"]]
        counts = found["counts"].reshape(found["shape"])
        x, y = axes[0], axes[-1]
        plot = _bars(x, counts, log) if counts.ndim == 1 else _cells(x, y, counts, log)
        outside = found["entries"] - int(counts.sum())
        note = f"{found['entries']:,} entries" + f", {outside:,} out of range" * bool(outside)
        caption = tag("figcaption", tag("b", name), " ", tag("span", note))
        yield tag("figure", caption, plot, data_histogram=name)


def rates(history: Sequence[Sequence[float]], level: str) -> Html:
    """The rate chart. Each row of `history` has seconds, events built and events accepted."""
    points = np.array([(0, 0, 0), *history], float)
    points = points[np.diff(points[:, 0], prepend=-1) > 0]
    end = max(points[-1, 0], 0.001)
    unit, seconds = next(
        (u, s) for u, s in (("h", 3600), ("min", 60), ("s", 1)) if end > 3 * s or s == 1
    )
    found = np.diff(points[:, 1:], axis=0) / np.diff(points[:, :1], axis=0)
    x = _Axis(f"time in the run ({unit})", 0, end / seconds)
    y, edges = (
        _count_axis(f"{level}s a second", found.max(initial=0), False),
        x.x(points[:, 0] / seconds),
    )
    marks = []
    for column, (kind, at) in enumerate((("built", _RIGHT - 120), ("accepted", _RIGHT))):
        steps = _steps(edges, y.y(found[:, column]))
        marks.append(tag("path", d=f"M{_LEFT} {_BOTTOM}{steps}", class_=f"line {kind}"))
        marks.append(_text(f"\N{EM DASH} {kind}", at, 12, "end", kind))
    return tag("figure", tag("figcaption", tag("b", f"{level} rate")), _plot(x, y, *marks))


def report_policy() -> Html:
    """The element that lets a report load nothing from elsewhere."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return tag("meta", http_equiv="Content-Security-Policy", content=policy)


def in_report(pictures: Any) -> Html:
    """The plots of a report."""
    figures = rates(*pictures["rates"]), *histograms(pictures["histograms"], False)
    return join([tag("style", static("plots/plots.css")), tag("div", *figures, class_="figures")])
