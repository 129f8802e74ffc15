"""What a run's counts show to be amiss, in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

from daqmill.components import conditions
from daqmill.config.schema import Config
from daqmill.config.units import SECOND
from daqmill.outputs import aside

# A source that ends before this share of the run's keys gets a warning.
_ENDS_EARLY = 0.95


def warnings_of(tree: dict[str, Any], config: Config, errors: Mapping[str, str]) -> Iterator[str]:
    """`tree` has the counts as the summary does, and `errors` the first of each component."""
    sources = tree["sources"]
    start = min((each["first"] for each in sources.values() if "first" in each), default=0)
    end = max((each["last"] for each in sources.values() if "last" in each), default=0)
    for name, source in sources.items():
        yield from _losses(name, source, config)
        if source["role"] != "optional":
            yield from _absences(name, tree, config, start, end)
    for name, level in tree["levels"].items():
        for flag, count in level.get("flags", {}).items():
            if count:
                yield f"{count} at level {name} are flagged {flag}"
    for name, error in errors.items():
        yield f"events on which {name} failed are in {aside.NAME}; the first: {error}"
    for name, counts in tree.get("histograms", {}).items():
        for reason, count in counts["skipped"].items():
            yield f"histograms.{name} lacks {count:,} events: {reason}"
    for name, counts in tree.get("conditions", {}).items():
        for cause, text in conditions.WARNINGS.items():
            if counts.get(cause):
                yield f"conditions.{name}: {text}"


def _losses(name: str, source: dict[str, Any], config: Config) -> Iterator[str]:
    for text in (*source["damage"], *source["gaps"], *source.get("notes", ())):
        yield f"{name}: {text}"
    if source["lost"]:
        udp = str(getattr(config.sources[name], "url", "")).startswith("udp:")
        lost = f"{source['lost']:,} {'datagrams' if udp else 'buffers'}"
        yield f"{name} lost {lost} before they arrived"
    if source.get("rebooted"):
        loss = "rows that were not committed may be lost, and missing from `read`"
        yield f"{name}: its host was restarted; {loss}"
    if source["set_aside"]:
        rows = f"{source['set_aside']:,} of {source['read']:,} rows"
        hint = "; check its `disorder`, `bits` and byte order" * (source["set_aside"] > 100)
        yield f"{name}: the keys of {rows} were late or wild, so they are in {aside.NAME}{hint}"
    if source["unclaimed"] and config.build.by == "number":
        yield f"{name} had {source['unclaimed']} rows without a level-1 trigger"


def _absences(
    name: str, tree: dict[str, Any], config: Config, start: int, end: int
) -> Iterator[str]:
    """`start` and `end` are the first and last key of the run."""

    def key(value: int) -> str:
        return f"{value / SECOND:.6g} s" if config.build.by == "time" else f"number {value}"

    source = tree["sources"][name]
    for since, until in source["absent"]:
        yield f"{name} was silent from {key(max(since, start))} to {key(until)}"
    if "last" not in source:
        yield f"{name} gave no data"
    elif source["last"] - start < _ENDS_EARLY * (end - start) and source["built"] > 100:
        yield f"{name} ends at {key(source['last'])}, and the run at {key(end)}"
    elif source["missing"] and not source["absent"]:
        yield f"{name} is missing from {source['missing']:,} event{'s' * (source['missing'] > 1)}"
    # No source has to take part in these, but one that does should do so every time.
    for kind, count in source.get("kinds", {}).items():
        built = tree["levels"]["event"]["kinds"][kind]
        if count < built and not kind.endswith(" of run"):
            yield (
                f"{name} has a part in only {count:,} of {built:,} {kind} events; "
                "`daqmill check --offsets` shows whether its numbers are off"
            )
