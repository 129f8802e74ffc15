"""How many workers a pool should have. It has no I/O and no clock of its own."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TypeAlias

# A pool grows when its workers are busy for this share of the time, before slices pile up.
_GROW_ABOVE_OCCUPANCY = 0.85
# It shrinks only as far as leaves them less busy than this, so that it does not grow again at once.
_SHRINK_TO_OCCUPANCY = 0.6

Gauges: TypeAlias = Mapping[str, float]


@dataclass(frozen=True)
class Policy:
    """The bounds and delays that the chart sets for one pool."""

    least: int
    most: int
    up_after: float  # the seconds for which a pool must be full before it grows
    down_after: float  # the seconds for which fewer workers must have been enough

    def bounded(self, replicas: int) -> int:
        return min(max(replicas, self.least), self.most)


class Governor:
    """The rule that sizes one pool by its load. Ask it about once a second."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._workers: Mapping[str, Gauges] = {}
        self._replicas, self._asked_at = 0, 0.0
        self._changed_at = self._short_at = 0.0
        # Each with its time: the busy workers just then, and their mean over `up_after`.
        self._loads = deque[tuple[float, float]]()
        self._means = deque[tuple[float, float]]()

    def wanted(self, replicas: int, workers: Mapping[str, Gauges], now: float) -> int:
        """`replicas` have been asked for, and `workers` are the heartbeats of those that live."""
        policy = self.policy
        if replicas != self._replicas:
            self._replicas, self._changed_at, self._short_at = replicas, now, now
        elif now > self._asked_at:
            self._measure(workers, now)
        self._workers, self._asked_at = workers, now
        if policy.least == policy.most:
            return replicas  # whatever `daqmill scale` or another autoscaler has chosen
        # Workers that are still starting, or find no node, are not helped by asking for more.
        if len(workers) < replicas:
            self._short_at = now
        if (
            now - self._short_at >= policy.up_after
            and self._means[-1][1] > _GROW_ABOVE_OCCUPANCY * replicas
        ):
            # A full pool does not show how much more there is to do.
            replicas *= 2
        elif now - self._changed_at >= policy.down_after:
            replicas = min(
                replicas, math.ceil(max(mean for _, mean in self._means) / _SHRINK_TO_OCCUPANCY)
            )
        return policy.bounded(replicas)

    def _measure(self, workers: Mapping[str, Gauges], now: float) -> None:
        load = sum(
            _occupancy(self._workers.get(address, {}), gauges, now - self._asked_at)
            for address, gauges in workers.items()
        )
        _remember(self._loads, load, now, self.policy.up_after)
        _remember(self._means, fmean(load for _, load in self._loads), now, self.policy.down_after)


def _occupancy(before: Gauges, after: Gauges, seconds: float) -> float:
    busy = after.get("busy_seconds_total", 0) - before.get("busy_seconds_total", math.inf)
    # A slice is counted when it is done, so one that takes long shows only by being held.
    if busy == 0 and before.get("slices_waiting") and after.get("slices_waiting"):
        return 1
    # A shorter slice is counted less than one look late, so a look sees at most twice its time.
    return min(max(busy / seconds, 0), 2)


def _remember(
    history: deque[tuple[float, float]], value: float, now: float, seconds: float
) -> None:
    history.append((now, value))
    while history[0][0] <= now - seconds:
        history.popleft()
