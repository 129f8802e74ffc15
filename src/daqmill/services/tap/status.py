"""The one place that decides a run's status: it is `complete` if there is no reason against that.

A reason is a sign that an event is missing or wrong. It says where, and what to set.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from daqmill.config.schema import Config
from daqmill.errors import RunError
from daqmill.runs import set_aside
from daqmill.runs.moments import RunMoments
from daqmill.services.tap.dead_time import veto_reasons
from daqmill.services.tap.in_step import slip_mixes_events, slip_text
from daqmill.sources.channels.table import channel_name

# The reasons name this many of each source's outages, to stay readable. The summary has them all.
_NAMED_OUTAGES = 3
_FATES = ("built", "set_aside", "unclaimed", "after_end", "switched_off")
_FLAGS = {
    "repeated": "a source gave their number twice. If most are, its counter was reset, or has "
    "fewer `bits` than is set",
    "mismatch": "their sources disagree on the trigger type or tag. If most do, a source has "
    "slipped by some triggers, or has fewer `bits` than is set; `daqmill check --offsets` shows "
    "the `offset` to set",
    "cut": "the edge of a timeslice cut them; raise the unfolder's `reach`",
}


def final_status(summary: Mapping[str, Any]) -> str:
    """The status of a run that has ended. Raises RunError if rows are not accounted for."""
    for name, source in summary["sources"].items():
        if sum(source.get(fate, 0) for fate in _FATES) != source["read"] and not source.get(
            "rebooted"
        ):
            raise RunError(f"the counts of source {name} do not balance: {source}")
    return "degraded" if summary["reasons"] else "complete"


def reasons(summary: Mapping[str, Any], config: Config, errors: Mapping[str, str]) -> Iterator[str]:
    """Why a run is not `complete`. `errors` has the first error of each component."""
    by_time = config.build.by == "time"
    moments = RunMoments.of(summary, by_time)
    if (end := summary["stopped_at"]) is not None:
        share = (
            "" if summary["progress"] is None else f"about {summary['progress']:.0%} of the way, "
        )
        begun = any("last" in source for source in summary["sources"].values())
        where = f"{share}at {moments.key_text(end)}" if begun else "before its first event"
        yield f"it was stopped {where}, with input left; `daqmill run --resume` finishes it"
    for name, source in summary["sources"].items():
        yield from (f"{name}: {text}" for text in _of_source(source, moments.of_source(source)))
        if "follows" in source:
            yield from (f"{name}: {text}" for text in _of_follower(source, summary["sources"]))
        if slip_mixes_events(source, config):
            yield f"{name}: {slip_text(source['slip'])}"
    for name, level in summary["levels"].items():
        for flag, count in level.get("flags", {}).items():
            if count:
                yield f"{count:,} of {level['built']:,} {name}s are flagged {flag}: {_FLAGS[flag]}"
    yield from veto_reasons(summary, moments)
    if summary["incomplete"] and config.gives_whole_events:
        yield f"{summary['incomplete']:,} events lacked a source in the run that is replayed"
    for name, error in errors.items():
        yield f"events on which {name} failed are in {set_aside.NAME}; the first: {error}"


def _of_source(source: Mapping[str, Any], moments: RunMoments) -> Iterator[str]:
    outages = source["outages"]
    yield from map(moments.outage_text, outages[:_NAMED_OUTAGES])
    if more := len(outages[_NAMED_OUTAGES:]) + source["unlisted_outages"]:
        yield f"it had {more:,} more outages"
    yield from source["damage"]
    if source.get("rebooted"):
        yield "its host was restarted, so rows that were not committed may be lost"
    if unlisted := source.get("unlisted", 0):
        named = ", ".join(channel_name(each, each.values()) for each in source["unlisted_channels"])
        yield (
            f"{unlisted:,} of its hits are on channels that its table does not list, so they are "
            f"in {set_aside.NAME}; add a row for each, such as {named}"
        )
    if stray := source["set_aside"] - source["without_key"] - unlisted:
        yield (
            f"the keys of {stray:,} of {source['read']:,} rows were late or wild, so they are in "
            f"{set_aside.NAME}; check its `disorder`, `bits` and byte order"
        )
    if unnumbered := source.get("unnumbered"):
        yield (
            f"the trigger numbers of {unnumbered:,} of its rows were repeated, wild or reset, so "
            "those got nothing from its followers; it must give one row for each trigger. If its "
            "numbers only wrapped, set its `number_bits`"
        )
    # By time, events name a source as missing only during its outages.
    if (missing := source["missing"]) and not moments.by_time:
        advice = "" if outages else '; if it may skip triggers, set its role = "optional"'
        yield f"it is missing from {missing:,} event{'s' * (missing > 1)}{advice}"


def _of_follower(source: Mapping[str, Any], sources: Mapping[str, Any]) -> Iterator[str]:
    # Rows past the end of the run have no trigger either, unless the leader has such rows too.
    stranded = source["after_end"] * (
        source["live"] and not sources[source["follows"]]["after_end"]
    )
    if orphans := source.get("without_trigger", 0) + stranded:
        yield (
            f"{source['follows']} has no trigger for {orphans:,} of its rows, so they are in no "
            "event; if its numbers are off, `daqmill check --offsets` shows the `offset` to set"
        )
    if repeated := source.get("repeated"):
        yield f"it gave more than one readout for {repeated:,} triggers"
