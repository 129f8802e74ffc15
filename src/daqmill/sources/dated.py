"""The base of sources whose time stamps may be dates, such as Unix time."""

from datetime import datetime, timedelta
from typing import Self

from pydantic import model_validator

from daqmill.errors import ConfigError
from daqmill.rows import END
from daqmill.sources.clocks import Instant, picoseconds_between
from daqmill.sources.source import Source
from daqmill.units import SECOND


class DatedSource(Source):
    """A source with an `epoch`. Dates do not fit in keys, so its reader subtracts `ticks_removed`
    from each time stamp."""

    epoch: Instant | None = None
    """The date that the time stamps count from, if they are dates such as Unix time."""

    @model_validator(mode="after")
    def _epoch_suits_the_keys(self) -> Self:
        if self.epoch and self._by != "time":
            raise ValueError("epoch applies only when building by time")
        if self.epoch and self.bits < 64:
            raise ValueError("epoch needs bits = 64: a counter that wraps is no date")
        return self

    @property
    def zero(self) -> datetime | None:
        return self.epoch or super().zero

    @property
    def ticks_removed(self) -> int:
        if not (self.epoch and self._run_origin):
            return 0
        return picoseconds_between(self.epoch, self._run_origin) // self.tick

    def check_dates(self, where: str, epoch: datetime, stamp: int | None) -> None:
        """Keys reach only about 100 days from the run's origin, so the user has to name one.

        `stamp` is one of the first time stamps, if any is known. Raises ConfigError.
        """
        if abs(self.ticks_removed) >= 2**63:
            raise ConfigError(f"{where}: 64 bits of this `tick` do not reach the origin")
        if self._run_origin and not (stamp and abs(stamp - self.ticks_removed) * self.tick > END):
            return
        try:
            since = timedelta(seconds=float(stamp * self.tick / SECOND)) if stamp else None
            day = (epoch + since if since else datetime.now()).date()
        except OverflowError:
            raise ConfigError(f"{where}: its time stamps are no dates; check `tick`") from None
        raise ConfigError(
            f"{where}: its time stamps are dates, so the run needs an origin near them; "
            f"set origin = {day}"
        )
