"""What is worth knowing about a run, although no event is missing or wrong for it."""

from collections.abc import Iterator, Mapping
from typing import Any

from daqmill.components.conditions import intervals
from daqmill.config.replay import as_recorded
from daqmill.config.schema import Config
from daqmill.runs.moments import RunMoments
from daqmill.services.tap.in_step import step_warnings
from daqmill.services.tap.origins import early_dates


def warnings_of(summary: Mapping[str, Any], config: Config) -> Iterator[str]:
    yield from (each.text for each in early_dates(config, summary["started"], summary["sources"]))
    moments = RunMoments.of(summary, config.build.by == "time")
    for name, source in summary["sources"].items():
        yield from (f"{name}: {note}" for note in source.get("notes", ()))
        if errors := source.get("error_words"):
            yield f"{name}: {errors:,} fragments have an error word; their `status` shows which"
        yield from (f"{name}: {text}" for text in step_warnings(source, config, moments))
        if source["unclaimed"] and config.build.by == "number":
            yield f"{name} had {source['unclaimed']} rows without a level-1 trigger"
        if source["role"] == "optional":
            continue
        if "last" not in source and not source["outages"]:
            yield f"{name} gave no data"
        # No source has to take part in these, but one that does should do so every time.
        for kind, count in source.get("kinds", {}).items():
            built = summary["levels"]["event"]["kinds"][kind]
            if count < built and not kind.endswith(" of run"):
                yield (
                    f"{name} has a part in only {count:,} of {built:,} {kind} events; "
                    "`daqmill check --offsets` shows whether its numbers are off"
                )
    for name, counts in summary.get("histograms", {}).items():
        for reason, count in counts["skipped"].items():
            yield f"histograms.{name} lacks {count:,} events: {reason}"
    for name, counts in summary.get("conditions", {}).items():
        for cause, text in intervals.WARNINGS.items():
            if counts.get(cause):
                yield f"conditions.{name}: {text}"
        for channel, count in counts.get("lacking", {}).items():
            level = as_recorded(config).build.level
            yield f"conditions.{name}: {count:,} {level}s have no value of {channel}"
