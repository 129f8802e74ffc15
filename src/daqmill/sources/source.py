"""The contract between an SEB and a source of any format: its table, its reader and its chunks."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self, TypeAlias, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from daqmill.data.kernel import Bool
from daqmill.data.metadata import TableMetadata
from daqmill.disk.linux import STEADY_CLOCK
from daqmill.rows import Kind, Rows
from daqmill.section import AnyCase, ConfigPath, Name, Section
from daqmill.sources.channels.table import ChannelTable
from daqmill.sources.clocks import START_OF_RUN, UNSTATED_ZONE, Origin, picoseconds_between
from daqmill.units import SECOND, Duration, Size, Tick, picoseconds, time_text

# A connection may hold this much, since Linux gives each end a buffer of up to 16 MiB.
STREAM_BACKLOG_BYTES = 32 << 20
# This is read once, so that setting the system's clock during a run moves nothing.
_BOOT_UNIX_SECONDS = time.time() - time.clock_gettime(STEADY_CLOCK)


def _key_difference(value: Any, info: ValidationInfo) -> Any:
    if (info.context or {})["by"] == "time" and value != 0:
        return picoseconds(value)
    if isinstance(value, str):
        raise ValueError(f"{value!r} must be an integer when building by number")
    return value


# The user writes a time when building by time, and an integer when building by number. It is held
# in the unit of the keys: picoseconds, or trigger numbers.
KeyDifference: TypeAlias = Annotated[int, BeforeValidator(_key_difference)]


@dataclass(frozen=True)
class Damage:
    """Bytes that could not be read as rows."""

    detail: str  # names the file, the byte offset and what is wrong there
    raw: bytes


@dataclass(frozen=True)
class Chunk:
    """The result of one read. Keys are raw: the SEB unwraps, scales, shifts and sorts them."""

    rows: Rows
    position: Any  # JSON; a reader opened here gives the chunks that follow this one
    last: bool = False
    progress: float | None = None  # the share of the input read so far, where that is known
    damage: tuple[Damage, ...] = ()
    lost: int = 0  # datagrams or buffers known to be lost before they arrived
    gaps: tuple[str, ...] = ()  # losses of unknown size, such as a broken connection
    notes: tuple[str, ...] = ()  # warnings for the summary, which has each once; they are no harm
    resets: tuple[int, ...] = ()  # the rows before which the front end has reset its counter
    down: str = ""  # why a live source is not connected after this read, with its address
    backlog: int = 0  # if more was waiting at a live source than was read: how many bytes at most


@dataclass(frozen=True)
class LikelyKeys:
    """Keys with which a format may be able to read a file that nobody has configured yet."""

    keys: Mapping[str, Any] = field(default_factory=dict)
    by: str | None = None  # the build mode, if it is not plain from the format
    doubt: str = ""  # what the user has to check, because the file does not state it
    # These serve only to look at the file. A run needs the user's own values for them.
    guesses: Mapping[str, Any] = field(default_factory=dict)


class Reader(Protocol):
    """An open source, which gives its rows chunk by chunk."""

    def read(self, size: int) -> Chunk:
        """The next rows, from about `size` bytes of input. They are never changed afterwards.

        Unless the source is live, the same position and `size` always give the same chunk: that
        is how a restarted SEB gets its rows back. A live reader waits at most 25 ms, with no
        rows if none came. Raises RunError if the source cannot be read at all.
        """

    def close(self) -> None: ...


def finish(reader: Reader) -> bool:
    """Tell a live reader to stop waiting for data. Returns whether it has more chunks.

    A reader that holds bytes back has a method `finish` for this, and then goes on to a `last`
    chunk.
    """
    return bool(getattr(reader, "finish", bool)())


class Source(Section):
    """A `[sources.*]` table. Each format subclasses it, with its own keys and defaults."""

    format: Annotated[str, AnyCase]
    role: Annotated[Literal["required", "level1", "optional"], AnyCase] = "required"
    """The source's part in building by number. A `level1` source defines which events exist. An
    `optional` source may skip triggers, and so may an `optional` follower."""
    follows: Name | None = None
    """When building by time, the source that [gives this one its
    times](../tasks/test-beam.md#join-trigger-numbers-with-times). This source's own keys, such as
    `bits` and `offset`, are then those of building by number."""
    number_bits: Annotated[int, Field(ge=2, le=64)] | None = None
    """When building by time, the width of the trigger counter in the field `number`. The default is
    the width of that field."""
    tick: Tick = Fraction(1)
    """The unit of the raw time stamps, or the frequency of their clock. It applies when building by
    time, and most formats know it."""
    offset: KeyDifference = 0
    """What is added to every key. It is a time, or an integer when building by number."""
    origin: Origin | None = None
    """The date and time at which the counter was zero. It is `"start"` if a live source's counter
    is zeroed when each run starts, and `"shared"` if it shares its zero with the other sources. It
    applies when building by time."""
    bits: Annotated[int, Field(ge=2, le=64)] = 64
    """The width of the counter, after which it wraps. Most formats know it."""
    disorder: KeyDifference | None = None
    """How far out of order the rows may be. It is a time, or an integer when building by number.
    The default is 1 s for a live source. For a file it is half the `buffer`, but at most 128 MB
    unless `buffer` is set."""
    max_gap: KeyDifference | None = None
    """The longest time, or range of trigger numbers, without a row. A longer step is taken for a
    reset. The default is half the range of a counter that wraps."""
    channels: ConfigPath | None = None
    """A [channel table](../operating/sources.md#channel-tables): a CSV file that gives each channel
    a time offset, a switch, and constants that become fields of its hits."""
    collection: Name | None = None
    """The collection that the rows go to. The default is `hits` or `fragments`."""
    buffer: Size | None = None
    """How much data the source's SEB may hold. By default, the sources share 800 MB, and each gets
    between 32 and 500 MB."""
    timeout: Duration = 5 * SECOND
    """How long a live source may be silent, while others send, before building goes on without
    it."""

    # A format that has only time stamps, or only trigger numbers, names its `build.by` here.
    only_by: ClassVar[str | None] = None
    # When building by number, all sources of the format must have the same values for these keys.
    agreed: ClassVar[tuple[str, ...]] = ()
    # The trigger counter numbers these kinds of event. Other kinds may have counters of their own.
    counted: ClassVar[tuple[Kind, ...]] = (Kind.PHYSICS,)

    _directory: Path = PrivateAttr()
    _by: str = PrivateAttr()
    _started: float = PrivateAttr()
    _run_origin: datetime | None = PrivateAttr(None)
    _defaults: dict[str, Any] | None = PrivateAttr(None)  # a dict only within `set_defaults`

    def model_post_init(self, context: Any) -> None:
        self._directory, self._by = context["directory"], context["by"]
        self._started = context.get("started") or time.time()

    @model_validator(mode="after")
    def _with_defaults_of_the_format(self) -> Self:
        """This validator comes first, so all others see the completed table."""
        defaults: dict[str, Any] = {}
        draft = self.model_copy()
        draft._defaults = defaults
        draft.set_defaults()
        left_out = defaults.keys() - self.model_fields_set
        return self.model_copy(update={key: defaults[key] for key in left_out})

    @field_validator("disorder", "max_gap")
    @classmethod
    def _not_negative(cls, keys: int | None) -> int | None:
        if keys is not None and keys < 0:
            raise ValueError("must not be negative")
        return keys

    @field_validator("tick")
    @classmethod
    def _usable_tick(cls, tick: Fraction) -> Fraction:
        if tick <= 0 or tick.numerator * tick.denominator >= 2**63:
            raise ValueError("must be above 0, and have fewer digits")
        return tick

    @model_validator(mode="after")
    def _suits_the_build_mode(self) -> Self:
        if self.only_by not in (None, self._by):
            keys = "time stamps" if self.only_by == "number" else "trigger numbers"
            fix = f'set build.by = "{self.only_by}"'
            fix += ", or name the source that it `follows`" * self.by_time
            fix = "remove `follows`" if self.follows else fix
            raise ValueError(f"format {self.format} has no {keys}; {fix}")
        return self

    @model_validator(mode="after")
    def _gap_is_within_a_wrap(self) -> Self:
        if self.max_gap and self.max_gap + (self.disorder or 0) >= self.wrap_keys:
            raise ValueError(
                "max_gap and disorder together must be below the counter's range of "
                f"{self.wrap_text}, since it cannot show a longer gap"
            )
        return self

    @model_validator(mode="after")
    def _origin_needs_time(self) -> Self:
        if self.origin and not self.by_time:
            raise ValueError("origin applies only when building by time, and not to a follower")
        if self.origin == START_OF_RUN and not self.live:
            raise ValueError(
                'origin = "start" is only for a live source; give the date and time at which the '
                "file's counter was zero, which is the `origin` in the summary of its run"
            )
        return self

    @field_serializer("offset", "disorder", "max_gap")
    def _with_unit(self, keys: int | None) -> int | str | None:
        return time_text(keys) if keys and self.by_time else keys

    def set_defaults(self) -> None:
        """A format whose defaults depend on other keys or the build mode calls `default` here.

        Each key has been validated by then, but the keys have not been checked against each other.
        """

    def default(self, **values: Any) -> None:
        """Give values for keys that the user may have left out, in the units they are held in."""
        if self._defaults is None:
            raise TypeError("a format may call `default` only from its `set_defaults`")
        self._defaults.update(values)

    @classmethod
    def likely_keys(cls, path: Path) -> Iterator[LikelyKeys]:
        """What `init`, `dump` and `convert` try on a file, in order. Raises ConfigError."""
        yield LikelyKeys()

    def with_run_origin(self, origin: datetime) -> Self:
        """A copy whose keys count from `origin`, the earliest `origin` of the run's sources."""
        copy = self.model_copy()
        copy._run_origin = origin
        return copy

    @property
    def by_time(self) -> bool:
        """Whether the keys are times. Those of a follower are trigger numbers in any run."""
        return self._by == "time"

    @property
    def raw_key_picoseconds(self) -> Fraction:
        """The unit of the times that the reader gives. It is `tick`, unless the reader scales."""
        return self.tick

    @property
    def numbers_rows_itself(self) -> bool:
        """Whether the keys only count the events in the files, and so match no other source's."""
        return False

    @property
    def wrap_keys(self) -> Fraction:
        """The range of keys after which the counter wraps."""
        return (self.tick if self.by_time else Fraction(1)) * (1 << self.bits)

    def field_bits(self, name: str) -> int | None:
        """The width of an integer field of the rows, or None if they have no such field."""
        dtype = self.template().data.dtype
        if name not in (dtype.names or ()) or dtype[name].kind not in "iu":
            return None
        return (name == "number" and self.number_bits) or 8 * dtype[name].itemsize

    @property
    def wrap_text(self) -> str:
        """The range of keys after which the counter wraps, as messages show it."""
        wrap = self.wrap_keys
        return f"{float(wrap / SECOND):.4g} s" if self.by_time else f"{int(wrap):,}"

    @property
    def total_offset(self) -> int:
        """What is added to each key: `offset`, plus the time from the run's origin to its own."""
        if not (self.zero and self._run_origin):
            return self.offset
        after_origin = picoseconds_between(self._run_origin, self.zero)
        return self.offset + after_origin + round(self.ticks_removed * self.tick)

    @property
    def live(self) -> bool:
        """Whether the data can be read only once."""
        return False

    @property
    def finite(self) -> bool:
        """Whether the source can be read to its end, so that a run that stops earlier is
        partial."""
        return not self.live

    def now(self) -> float:
        """The wall clock, in seconds, against which a live source's counter is checked."""
        return _BOOT_UNIX_SECONDS + time.clock_gettime(STEADY_CLOCK)

    @property
    def counts_from(self) -> str | None:
        """The words that say when this format's clock is zero, or None if it has no such rule."""
        return f"the start of its {self.format} clock"

    @property
    def zero(self) -> datetime | None:
        """The instant that a raw time stamp of 0 stands for, if that is known."""
        return self.origin_date

    @property
    def origin_date(self) -> datetime | None:
        """The instant that `origin` stands for in this run, if it stands for one."""
        if self.origin == START_OF_RUN:
            return datetime.fromtimestamp(self._started, UNSTATED_ZONE)
        return self.origin if isinstance(self.origin, datetime) else None

    @property
    def ticks_removed(self) -> int:
        """What the reader has already subtracted from each raw time stamp."""
        return 0

    @property
    def triggered(self) -> bool:
        """Whether the rows are fragments rather than hits."""
        return False

    @property
    def collection_name(self) -> str:
        return self.collection or ("fragments" if self.triggered else "hits")

    @property
    def recording(self) -> TableMetadata | None:
        """What an earlier run says of its events, if this source replays them."""
        return None

    def collection_ids(self) -> dict[str, int]:
        """The `collectionID` of each collection, if the source's files have links of their own."""
        return {}

    def reading_only(self, collections: set[str]) -> "Source":
        """A source like this one, which may leave out all its collections but these."""
        return self

    def run_numbers(self) -> dict[int, str]:
        """The run numbers that the source's files state, each with one file. Raises ConfigError."""
        return {}

    @property
    def numbers_events_by_run(self) -> bool:
        """Whether each event states its run number, for `run_numbers_in`."""
        return False

    def run_numbers_in(self, rows: Rows) -> list[int]:
        """The run numbers that the events in `rows` state."""
        return []

    @abstractmethod
    def template(self) -> Rows:
        """Empty rows that have this source's fields.

        This is the check before a run: it may look at files, and raises ConfigError if one is
        missing or of another format. It opens no connection.
        """

    @property
    def channel_table(self) -> Path | None:
        """The file of the channel table. Some formats also take a number as their `channels`."""
        return self.channels if isinstance(self.channels, Path) else None

    def read_channel_table(self, copy: Path | None = None) -> ChannelTable | None:
        """The channel table, from its own file or from a `copy`. Raises ConfigError."""
        if self.channel_table is None:
            return None
        from daqmill.sources.channels.file import ChannelFile  # It is slow to import.

        return ChannelFile(copy or self.channel_table, self.template(), self.by_time).table

    def built_template(self) -> Rows:
        """What `template` gives, with the fields that the channel table adds."""
        table = self.read_channel_table()
        return self.template() if table is None else table.template(self.template())

    def losses(self, rows: Rows) -> tuple[Bool, str] | None:
        """The rows that the format flags as following lost rows, and the cause. None if it has no
        flags."""
        return None

    def count_error_words(self, rows: Rows) -> int:
        """How many of the rows have a word in which their front end reports an error."""
        return 0

    def input_files(self) -> list[Path]:
        """The files that a reader opened now would read. They must not change during a run."""
        return []

    @property
    def blank_position(self) -> Any:
        """The position of a live source that was opened before, but none of whose chunks was
        kept."""
        return None

    @abstractmethod
    def open(self, position: Any = None) -> Reader:
        """A reader at the start, or at the `position` of an earlier chunk."""


S = TypeVar("S", bound=Source)


def source_of(section: type[S], format: str, path: Path, by: str, **keys: Any) -> S:
    """A source for one file, with these `keys` and defaults for all others.

    Raises ValueError if the format needs other keys, or another build mode.
    """
    table = {"format": format, "url": str(path.absolute()), **keys}
    return section.model_validate(table, context={"directory": Path(), "by": by})
