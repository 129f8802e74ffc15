"""Where the sources begin: the anchor of a run, and trigger numbers that cannot match."""

from daqmill.config.schema import Config
from daqmill.rows import END, START
from daqmill.units import SECOND
from daqmill.wire.messages_pb2 import Anchor, Announce

# A source that starts this many triggers after another has not just missed a few.
_FAR_APART_TRIGGERS = 2**20


class FirstKeys:
    """The key at which each source begins, as its SEB has announced it."""

    def __init__(self, config: Config) -> None:
        self._config, self._not_begun = config, set(config.sources)
        self._latest = {name: Announce(key=START) for name in config.sources}
        self._ranks = {
            name: (source.role != "optional", source.wrap_keys)
            for name, source in config.sources.items()
        }
        self._first_seen: float | None = None

    def announce(self, name: str, announce: Announce, now: float) -> None:
        self._latest[name] = announce
        if announce.HasField("first") and self._first_seen is None:
            self._first_seen = now
        if announce.HasField("first") or announce.keyless:
            self._not_begun.discard(name)

    @property
    def all_begun(self) -> bool:
        """Whether every source has given its first key, or has said that it has none."""
        return not self._not_begun

    def anchor(self, now: float) -> Anchor | None:
        """The first key of the widest counter, once no source is worth waiting for."""
        begun = [name for name, latest in self._latest.items() if latest.HasField("first")]
        best = max(begun or self._latest, key=lambda n: (self._ranks[n], self._latest[n].first))
        hurry = any(latest.full for latest in self._latest.values())
        waited = 0.0 if self._first_seen is None else now - self._first_seen
        for name, latest in self._latest.items():
            settings = self._config.sources[name]
            # One that would not be the anchor is placed by the others once they are under way.
            needless = hurry or (begun and self._ranks[name] <= self._ranks[best])
            overdue = min(waited, latest.quiet) > settings.timeout / SECOND
            silent = overdue or (needless and latest.quiet) or latest.HasField("stop_at")
            if not (latest.HasField("first") or latest.keyless or (settings.live and silent)):
                return None
        return Anchor(key=self._latest[best].first, source=best)

    def mismatch(self) -> str | None:
        """Why no trigger number of two required sources can match, if that is so."""
        starts = {
            name: latest.bottom
            for name, latest in self._latest.items()
            if latest.HasField("bottom") and self._config.sources[name].role != "optional"
        }
        if self._config.build.by == "time" or not starts:
            return None
        late = max(starts, key=starts.__getitem__)
        for name, start in starts.items():
            latest, apart = self._latest[name], starts[late] - start
            ended_before = latest.key == END and latest.top < starts[late]
            ended_before &= not (latest.unkeyed or self._config.sources[name].live)
            if apart > _FAR_APART_TRIGGERS or (ended_before and latest.top > start):
                offset = int(self._config.sources[late].offset) - apart
                return (
                    f"no trigger numbers match: {late} starts at {starts[late]} and {name} at "
                    f"{start}; if that is the same event, set sources.{late}.offset = {offset}"
                )
        return None
