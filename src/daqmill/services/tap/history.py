"""How the counts of a run grew, in a number of points that does not grow with the run."""

from typing import Any

# This many points fill a chart, and keep a record of the journal small.
_MOST_POINTS = 120
# The first distance between two points. Live data are committed in bursts, which a short step would
# show as changes of rate, while a run on files may be over in a second.
_LIVE_STEP_SECONDS, _FILE_STEP_SECONDS = 2.0, 0.1


class CountHistory:
    """Points in time, each with its seconds and the events built and accepted until then."""

    def __init__(self, saved: dict[str, Any] | None, live: bool) -> None:
        saved = saved or {"step": _LIVE_STEP_SECONDS if live else _FILE_STEP_SECONDS, "points": []}
        self._step: float = saved["step"]
        self._points: list[list[float]] = saved["points"]

    def add(self, seconds: float, events: int, accepted: int) -> None:
        """The last point follows the counts, until it is a whole step after the one before."""
        points = self._points
        before = points[-2][0] if len(points) > 1 else 0
        if points and points[-1][0] < before + self._step:
            points = points[:-1]
        if len(points) >= _MOST_POINTS:
            points, self._step = points[1::2], 2 * self._step
        self._points = [*points, [seconds, events, accepted]]

    def points(self) -> list[list[float]]:
        """A short last step is joined to the one before, since its rate would be mostly noise."""
        points = self._points
        short = len(points) > 1 and points[-1][0] < points[-2][0] + self._step
        return [*points[:-2], points[-1]] if short else points

    def save(self) -> dict[str, Any]:
        return {"step": self._step, "points": self._points}
