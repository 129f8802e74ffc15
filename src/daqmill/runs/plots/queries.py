"""What a page may ask about a run's plots."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

# One picture has at most this many bins, which is more than a screen can show of a matrix.
MOST_PICTURE_BINS = 1 << 20
# One request has at most this many queries. A screen holds fewer plots.
_MOST_QUERIES = 32

Range: TypeAlias = tuple[FiniteFloat, FiniteFloat]
_Bins: TypeAlias = Annotated[int, Field(ge=1, le=MOST_PICTURE_BINS)]


class _Query(BaseModel):
    """One thing that a page asks for."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # The tag of the answer that the page has already. That answer is not sent again.
    have: str = ""


class RunsQuery(_Query):
    """Asks for the numbers of the stored runs."""

    kind: Literal["runs"] = "runs"


class ContentsQuery(_Query):
    """Asks which plots a run has."""

    kind: Literal["contents"] = "contents"


class HistogramQuery(_Query):
    """Asks for a range of each axis of a histogram, in at most so many bins. None is all of it."""

    kind: Literal["histogram"] = "histogram"
    name: str
    axes: Annotated[tuple[tuple[Range | None, _Bins], ...], Field(min_length=1, max_length=2)]
    # Without this, a range is widened where that makes all its merged bins equally wide.
    exact: bool = False

    @model_validator(mode="after")
    def _is_small(self) -> "HistogramQuery":
        if len(self.axes) == 2 and self.axes[0][1] * self.axes[1][1] > MOST_PICTURE_BINS:
            raise ValueError(f"a picture may have {MOST_PICTURE_BINS:,} bins")
        return self


class RatesQuery(_Query):
    """Asks for the rates of events or of sources: in a range of time, or in the last seconds."""

    kind: Literal["rates"] = "rates"
    of: Literal["events", "sources"]
    range: Range | None = None
    last: Annotated[FiniteFloat, Field(gt=0)] | None = None
    most: _Bins


Query: TypeAlias = RunsQuery | ContentsQuery | HistogramQuery | RatesQuery


class PlotQueries(BaseModel):
    """The queries of one request. They are about the latest run, unless they name one."""

    model_config = ConfigDict(extra="forbid")

    run: Annotated[int, Field(ge=1, lt=2**32)] | None = None
    queries: Annotated[
        list[Annotated[Query, Field(discriminator="kind")]], Field(max_length=_MOST_QUERIES)
    ] = []
