"""Everything that can be checked before a run."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from daqmill.building.followers import OWN_TIME
from daqmill.components.conditions.live import check_live_conditions
from daqmill.components.model import run_number
from daqmill.components.plan import Plan, compile_plan
from daqmill.components.planning.fields import check_fields, own_fields
from daqmill.config.alarms import AlarmSettings
from daqmill.config.clocks import check_clocks
from daqmill.config.components import Condition
from daqmill.config.schema import Config
from daqmill.engine.rdma_transport import check_rdma
from daqmill.errors import ConfigError, suggest
from daqmill.hooks.calling import load_hook
from daqmill.modules.check import check_modules
from daqmill.modules.placement import place_modules
from daqmill.monitor.channels import open_channel
from daqmill.outputs.archived import moved_parts
from daqmill.rows import TRIGGER_KEY, Rows
from daqmill.sources import files
from daqmill.sources.counter.keys import Counter
from daqmill.sources.counter.unwrap import FIRST_ROWS, first_value
from daqmill.sources.encoded import EncodedSource

# A narrow counter may begin a file below the file before only because it has wrapped. That is taken
# for a new acquisition only if the file before began within one part in this many of zero, so that
# a sound list of files is refused only once in as many cases.
_NEAR_ZERO_PARTS = 4096


def check(config: Config) -> Plan:
    """Look at the sources, the components and the output directory. Raises ConfigError."""
    if config.transport == "rdma":
        check_rdma()
    check_modules(config)
    _check_sources(config)
    _check_leader(config)
    _check_files_differ(config)
    _check_no_file_was_archived(config)
    check_clocks(config)
    check_live_conditions(config)
    _check_one_acquisition(config)
    existing = next(path for path in (config.output, *config.output.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(f"output: {existing} is not a directory that can be written to")
    for name in config.hooks:
        load_hook(config, name)
    if config.alarms:
        _check_alarms(config.alarms, place_modules(config), config.conditions)
    plan = compile_plan(config)
    check_fields(plan.graph)
    run_number.check(config, plan.graph, (node for stage in plan.stages for node in stage.nodes))
    return plan


def _check_alarms(
    alarms: AlarmSettings, modules: Collection[str], conditions: Mapping[str, Condition]
) -> None:
    for variable in alarms.channels:
        open_channel(variable)
    live = {name: section.channels for name, section in conditions.items() if section.channels}
    for owner, ranges in alarms.ranges.items():
        if owner in modules:
            continue
        if owner not in live:
            fix = suggest(owner, [*modules, *live])
            raise ConfigError(f"alarms.ranges: {owner!r} is no module or live condition; {fix}")
        for name in ranges.keys() - live[owner].keys():
            fix = suggest(name, live[owner])
            raise ConfigError(f"alarms.ranges.{owner}: there is no channel {name!r}; {fix}")


def _check_sources(config: Config) -> None:
    first_of: dict[str, tuple[str, list[str]]] = {}
    for name, source in config.sources.items():
        try:
            fields = sorted(_described_fields(source.built_template()))
        except ConfigError as error:
            raise ConfigError(f"sources.{name}: {error}") from None
        if source.triggered and source.by_time:
            raise ConfigError(
                f'sources.{name}: it has no time stamps; set build.by = "number", or name the '
                "source that it `follows`"
            )
        other, theirs = first_of.setdefault(source.collection_name, (name, fields))
        if fields != theirs:
            raise ConfigError(
                f"sources.{name}: its fields ({', '.join(fields)}) are not those of {other} "
                f"({', '.join(theirs)}); give one of them its own `collection`"
            )


def _described_fields(rows: Rows) -> Iterator[str]:
    """The fields, with whatever must agree between the sources of a collection."""
    for name in own_fields(rows):
        if name in getattr(rows.channel_columns, "fields", ()):
            is_text = not rows.channel_columns[name].layout.is_numpy  # type: ignore[index]
            yield f"{name} {'as text ' * is_text}from a channel table"
        else:
            yield f"{name}[]" if name in getattr(rows.nested, "fields", ()) else name


def _check_leader(config: Config) -> None:
    """The leader needs numbers, and items with a trigger cannot share a collection with others."""
    if (leader := config.leader) is None:
        return
    if config.sources[leader].field_bits("number") is None:
        raise ConfigError(
            f"sources.{config.followers[0]}.follows: the rows of {leader} need an integer field "
            "called `number`"
        )
    for name in (leader, *config.followers):
        source = config.sources[name]
        for field in {TRIGGER_KEY, OWN_TIME} & set(own_fields(source.template())):
            raise ConfigError(f"sources.{name}.fields: daqmill gives the name {field!r}; rename it")
        for other, each in config.sources.items():
            apart = other != name and not (source.follows and each.follows)
            if apart and each.collection_name == source.collection_name:
                raise ConfigError(
                    f"sources.{name}: it cannot share a collection with {other}; give one of them "
                    "its own `collection`"
                )


def _check_files_differ(config: Config) -> None:
    """Refuse a file that two sources read, since its rows would coincide with themselves."""
    readers: dict[tuple[Path, str], str] = {}
    for name, source in config.sources.items():
        if isinstance(source, EncodedSource) and not source.live:
            settings = repr(source.model_dump(exclude={"url", "offset", "role", "collection"}))
            for path in files.find(config.directory, source.url):
                if (other := readers.setdefault((path, settings), name)) != name:
                    raise ConfigError(
                        f"sources.{name}.url: {other} reads {path} too; correct one of the two "
                        "or, to read it twice, name a link to it"
                    )


def _check_no_file_was_archived(config: Config) -> None:
    """Refuse a glob that finds only some of a run's parts, because the others have been moved."""
    for name, source in config.sources.items():
        if isinstance(source, EncodedSource) and not source.live:
            for directory in {path.parent for path in files.find(config.directory, source.url)}:
                for path in moved_parts(directory, Path(source.url).name):
                    raise ConfigError(
                        f"sources.{name}.url: {path} was moved to an archive, so its data would "
                        "be left out; name the files in the archive"
                    )


def _check_one_acquisition(config: Config) -> None:
    """Refuse the files of several acquisitions, whose rows would not meet across sources.

    With only one source, the acquisitions are built one after another.
    """
    for name, source in config.sources.items() if len(config.sources) > 1 else ():
        if not isinstance(source, EncodedSource) or source.disorder is not None:
            continue
        counter, earlier = Counter(config.sources[name], name), None
        for path, rows in source.heads():
            if not len(readings := counter.readings(rows)):
                continue
            first, _ = first_value(readings, counter.limits)
            if earlier and first <= earlier[1]:
                raise ConfigError(
                    f"sources.{name}.url: {path} begins before {earlier[0]} ends. Read each "
                    "acquisition in a run of its own, and each channel's files in a source of "
                    f"their own; or set sources.{name}.disorder if rows are that far out of order"
                )
            middle = int(np.sort(readings)[len(readings) // 2])
            began_at_reset = not counter.narrow or 0 <= middle <= counter.wrap // _NEAR_ZERO_PARTS
            earlier = (path, middle) if began_at_reset and len(readings) >= FIRST_ROWS else None
