"""The factory `pulses`, which takes the energy, time and charges of each hit from its waveform."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import awkward as ak
import numpy as np
from pydantic import AfterValidator, Field, PositiveFloat

from daqmill.components.model.declare import factory
from daqmill.data import arrays
from daqmill.data.kernel import F64, I64, inline
from daqmill.errors import RunError
from daqmill.section import AnyCase, Name

# No waveform is longer, since a fragment has at most 64 MiB.
Samples = Annotated[int, Field(ge=0, le=1 << 26)]
SomeSamples = Annotated[Samples, Field(gt=0)]
# The kernel gives these for each waveform, and then its charges.
_RESULTS = ("baseline", "amplitude", "energy", "cfd")


def _usable(charges: dict[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    for name, (first, stop) in charges.items():
        if name in (*_RESULTS, "time", "source"):
            raise ValueError(f"{name!r} cannot name a charge, since the hits get such a field")
        if first >= stop:
            raise ValueError(f"{name} must be [first, stop], with first below stop")
    return charges


def _item_fields(fields: Sequence[str], **settings: Any) -> list[str]:
    pulses = Pulses(**settings)
    return [*pulses.kept_fields(fields), *pulses.made_fields]


@factory(native=True, fields=("field",), item_fields=_item_fields)
@dataclass(frozen=True, kw_only=True)
class Pulses:
    """The hits, with the baseline, energy, time and charges that their waveforms give."""

    field: Annotated[str, "The field that holds the waveform."] = "samples"
    polarity: Annotated[
        Literal["positive", "negative"], AnyCase, "The direction of the pulses."
    ] = "positive"
    baseline: Annotated[SomeSamples, "The baseline is the mean of so many first samples."]
    rise: Annotated[
        SomeSamples | None, "The trapezoid's rise, in samples. Without it there is no `energy`."
    ] = None
    flat: Annotated[Samples, "The length of the trapezoid's flat top, in samples."] = 0
    decay: Annotated[
        PositiveFloat | None, "The pulses' decay time, in samples, for the pole-zero correction."
    ] = None
    pick_off: Annotated[
        Samples | None, "The sample at which the trapezoid is read. By default, its highest."
    ] = None
    fraction: Annotated[
        Annotated[float, Field(gt=0, lt=1)] | None,
        "The constant fraction. Without it there is no `cfd`.",
    ] = None
    delay: Annotated[
        SomeSamples | None, "The discriminator's delay, in samples. By default, it needs none."
    ] = None
    charges: Annotated[
        dict[Name, tuple[Samples, Samples]] | None,
        AfterValidator(lambda given: given and _usable(given)),
        "The charge gates, in samples, such as `{ short = [20, 30], long = [20, 60] }`.",
    ] = None
    keep_samples: Annotated[bool, "Whether the hits keep their waveforms."] = False

    def __post_init__(self) -> None:
        if not self.rise and (self.flat or self.decay or self.pick_off is not None):
            raise ValueError("`flat`, `decay` and `pick_off` are of the trapezoid, so give `rise`")
        if self.delay and not self.fraction:
            raise ValueError("`delay` is of the discriminator, so give `fraction`")

    @property
    def made_fields(self) -> list[str]:
        absent = {"energy": not self.rise, "cfd": not self.fraction}
        return [name for name in (*_RESULTS, *(self.charges or ())) if not absent.get(name)]

    def kept_fields(self, fields: Sequence[str]) -> list[str]:
        return [name for name in fields if self.keep_samples or name != self.field]

    def __call__(self, hits: ak.Array) -> ak.Array:
        offsets, items = arrays.flat(hits.layout)
        if self.field not in items.fields or items[self.field].purelist_depth != 2:
            raise RunError(f"the hits have no field {self.field!r} with a waveform")
        starts, stops, samples = arrays.spans(items[self.field])
        gates = np.array([*(self.charges or {}).values()], np.int64).ravel()
        self._check_lengths(stops - starts, gates)
        results = _process(
            np.empty(0) if samples.is_unknown else samples.data,
            starts,
            stops,
            int((stops - starts).max(initial=0)),
            1.0 if self.polarity == "positive" else -1.0,
            self.baseline,
            self.rise or 0,
            self.flat,
            float(-np.expm1(-1 / self.decay)) if self.decay else 0.0,
            -1 if self.pick_off is None else self.pick_off,
            self.fraction or 0.0,
            self.delay or 0,
            gates,
        )
        made = dict(zip((*_RESULTS, *(self.charges or ())), results, strict=True))
        fields = {name: items[name] for name in self.kept_fields(items.fields)}
        fields |= {name: made[name] for name in self.made_fields}
        return ak.Array(arrays.listed(offsets, arrays.records(**fields)))

    def _check_lengths(self, lengths: I64, gates: I64) -> None:
        """A hit may have no waveform at all, but one that is too short would give wrong results."""
        shortest = lengths.min(where=lengths > 0, initial=np.iinfo(np.int64).max)
        needs = {
            "`baseline`": self.baseline,
            "the trapezoid": self.baseline + self.rise + self.flat if self.rise else 0,
            "`pick_off`": (self.pick_off or 0) + 1,
            "`charges`": gates.max(initial=0),
        }
        for what, needed in needs.items():
            if shortest < needed:
                raise ValueError(f"a waveform has {shortest} samples, but {what} needs {needed}")


@inline
def _trapezoid(pulse: F64, sums: F64, rise: int, flat: int, loss: float, pick_off: int) -> float:
    """The height of the trapezoid. `loss` is the share of a pulse that decays in one sample.

    Adding back what has decayed turns a pulse into a step. The trapezoid is the difference of two
    moving means of that, which follow from its running sum. `sums` begins with zeros for the time
    before the waveform.
    """
    span, charge, total = 2 * rise + flat, 0.0, 0.0
    now, late, early = sums[span:], sums[rise + flat :], sums[rise:]
    for at in range(len(pulse)):
        total += pulse[at] + loss * charge
        charge += pulse[at]
        now[at] = total
    if pick_off >= 0:
        return float(now[pick_off] - late[pick_off] - early[pick_off] + sums[pick_off]) / rise
    height = -np.inf
    for at in range(len(pulse)):
        height = max(height, (now[at] - late[at]) - (early[at] - sums[at]))
    return height / rise


@inline
def _crossing(pulse: F64, signal: F64, peak: int, fraction: float, delay: int) -> float:
    """Where the discriminator's `signal` rises through zero on the leading edge, in samples."""
    level, start = fraction * pulse[peak], 0
    for at in range(len(pulse)):
        if delay:
            signal[at] = (pulse[at - delay] if at >= delay else 0.0) - fraction * pulse[at]
            # The signal dips before it rises, and noise crosses zero only before that dip.
            start = at if at <= peak and signal[at] < signal[start] else start
        else:
            signal[at] = pulse[at] - level
            start = at if at <= peak and signal[at] < 0 else start
    time = np.nan
    for at in range(start + 1, len(pulse) if signal[start] < 0 < level else 0):
        if signal[at] >= 0:
            time = at - signal[at] / (signal[at] - signal[at - 1])
            break
    return time


@arrays.for_any_type
def _process(
    samples: Any,
    starts: I64,
    stops: I64,
    longest: int,
    sign: float,
    baseline: int,
    rise: int,
    flat: int,
    loss: float,
    pick_off: int,
    fraction: float,
    delay: int,
    gates: I64,
) -> F64:
    """A row for each of _RESULTS and each charge gate, with a column for each waveform."""
    results = np.full((len(_RESULTS) + len(gates) // 2, len(starts)), np.nan)
    room, signal = np.empty(longest), np.empty(longest)
    sums = np.zeros(longest + 2 * rise + flat)
    for hit in range(len(starts)):
        raw = samples[starts[hit] : stops[hit]]
        if not len(raw):
            continue
        level, pulse = 0.0, room[: len(raw)]
        for at in range(baseline):
            level += raw[at]
        level /= baseline
        peak, amplitude = 0, -np.inf
        for at in range(len(raw)):
            value = pulse[at] = sign * (raw[at] - level)
            peak = at if value > amplitude else peak
            amplitude = max(amplitude, value)
        results[0, hit], results[1, hit] = level, amplitude
        if rise:
            results[2, hit] = _trapezoid(pulse, sums, rise, flat, loss, pick_off)
        if fraction:
            results[3, hit] = _crossing(pulse, signal, peak, fraction, delay)
        for gate in range(len(gates) // 2):
            charge = 0.0
            for at in range(gates[2 * gate], gates[2 * gate + 1]):
                charge += pulse[at]
            results[len(_RESULTS) + gate, hit] = charge
    return results
