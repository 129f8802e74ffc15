"""The commands of run control, from `daqmill start` to `daqmill finish`."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from daqmill.cli.options import EXIT_DEGRADED, ConfigFile, Settings, Url
from daqmill.errors import RunError
from daqmill.runs.ending import ending_text
from daqmill.runs.formatting import printable

if TYPE_CHECKING:
    from daqmill.monitor.client import Control

Json: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Wait: TypeAlias = Annotated[
    bool, typer.Option("--wait", help="Wait until the run has ended, and exit with its status.")
]
OnlyRun: TypeAlias = Annotated[
    int | None,
    typer.Option("--run", metavar="N", help="Refuse the command unless this is the current run."),
]


def start(
    type: Annotated[str, typer.Option(help="A label, such as physics or pedestal.")] = "",
    comment: Annotated[str, typer.Option(help="A comment that is stored with the run.")] = "",
    events: Annotated[
        str | None,
        typer.Option(metavar="N", help="Stop once this many events are written, such as 1e6."),
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help='Stop after this time, such as "10 min".')
    ] = None,
    settings: Settings = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE", help="Leave a source out of this run.")
    ] = None,
    wait: Wait = False,
    url: Url = None,
) -> None:
    """Start a run on the services that `daqmill up` or `serve --wait` has started."""
    control = _control(url)
    run = control.start(
        type=type,
        comment=comment,
        events=events,
        duration=duration,
        settings=settings or (),
        without=without or (),
    )
    print(f"run {run} has started", flush=True)
    if wait:
        _wait(control, run)


def stop(wait: Wait = False, run: OnlyRun = None, url: Url = None) -> None:
    """End the run. All that was read is still written."""
    control = _control(url)
    run = control.stop(run)
    print(f"run {run} is draining", flush=True)
    if wait:
        _wait(control, run)


def pause(run: OnlyRun = None, url: Url = None) -> None:
    """Stop reading the sources, and keep the run open."""
    print(f"run {_control(url).pause(run)} is paused")


def resume(run: OnlyRun = None, url: Url = None) -> None:
    """Go on with a paused run."""
    print(f"run {_control(url).resume(run)} is running")


def change(
    settings: Annotated[
        list[str],
        typer.Argument(metavar="KEY=VALUE...", help="Such as triggers.strong.threshold=80."),
    ],
    run: OnlyRun = None,
    url: Url = None,
) -> None:
    """Change parameters of components during the run. All take effect at one key."""
    print(f"the change holds from key {_control(url).change(settings, run)} on")


def call(
    module: Annotated[str | None, typer.Argument(metavar="[MODULE]")] = None,
    command: Annotated[str | None, typer.Argument(metavar="[COMMAND]")] = None,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[NAME=VALUE]...")] = None,
    url: Url = None,
) -> None:
    """Have a module carry out a command, and print its result. Without a command, list them."""
    control = _control(url)
    if module is None or command is None:
        from daqmill.cli.status import commands_text

        print(commands_text(control.status()["modules"], module))
    elif (result := control.call(module, command, *arguments or ())) is not None:
        print(json.dumps(result))


def scale(
    pool: Annotated[
        str, typer.Argument(help="The pool: atp, unfolder, mapper, folder, or one of your own.")
    ],
    replicas: Annotated[
        int, typer.Argument(metavar="N", help="How many workers the pool is to have.")
    ],
    url: Url = None,
) -> None:
    """Change the number of workers in a pool, also during a run."""
    _control(url).scale(pool, replicas)
    print(f"pool {pool} is being scaled to {replicas}")


def status(
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat every second.")] = False,
    url: Url = None,
) -> None:
    """Show the state of run control, the health of each source, and any problems."""
    from daqmill.cli.status import status_text
    from daqmill.monitor.client import Unreachable

    control, terminal = _control(url), sys.stdout.isatty()
    while True:
        try:
            found = control.status()
            text = json.dumps(found) if as_json else status_text(found, colour=terminal)
        except Unreachable as error:
            if not watch:
                raise
            text = json.dumps({"error": str(error)}) if as_json else str(error)
        if watch and terminal and not as_json:
            text = f"\x1b[H\x1b[2J{text}"
        print(text, flush=True)
        if not watch:
            return
        time.sleep(1)


def runs(
    config: Annotated[
        Path | None,
        typer.Argument(
            metavar="[CONFIG]",
            help="List the runs in this configuration's output, without a controller.",
        ),
    ] = None,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """List the runs that were taken."""
    from daqmill.cli.status import runs_text

    entries = _control(url).runs() if config is None else _stored_runs(config)
    print(json.dumps(entries) if as_json else runs_text(entries))


def finish(
    config: ConfigFile,
    run: Annotated[
        int | None,
        typer.Option(metavar="N", help="Finish only this run, which may also have failed."),
    ] = None,
    settings: Settings = None,
) -> None:
    """Finish the runs that a crash has left open, each with its own configuration."""
    from daqmill.config.load import load
    from daqmill.launch.finish import finish_run, runs_to_finish
    from daqmill.launch.logs import log_to_stderr
    from daqmill.runs.reading import Run

    log_to_stderr("daqmill")
    loaded, statuses = load(config, settings or ()), []
    for entry in runs_to_finish(loaded, run):
        summary = Run(finish_run(loaded, entry)).summary
        _print_result(entry.number, summary, summary["warnings"])
        statuses.append(summary["status"])
    if not statuses:
        print("no run is unfinished")
    raise typer.Exit(EXIT_DEGRADED if "degraded" in statuses else 0)


def _stored_runs(config: Path) -> list[dict[str, Any]]:
    from contextlib import closing

    from daqmill.config.load import load
    from daqmill.runs import ledger, unfinished

    output = load(config).output
    if not (output / ledger.NAME).exists():
        return []
    with closing(ledger.Ledger(output)) as opened:
        return [unfinished.listed(output, entry) for entry in opened.runs()]


def _control(url: str | None) -> "Control":
    from daqmill.monitor.client import Control

    return Control(url)


def _wait(control: "Control", run: int) -> None:
    """Wait for the end of `run`, print its result, and exit with its status."""
    try:
        entry = control.wait(run)
    except KeyboardInterrupt:
        print(f"run {run} goes on; `daqmill stop` ends it", file=sys.stderr)
        raise
    if entry["status"] == "failed":
        raise RunError(f"run {run} failed: {entry['failure']}")
    status = control.status()
    summary = status["summary"] if status["run"] == run else None
    _print_result(run, entry, summary["warnings"] if summary else entry["reasons"])
    raise typer.Exit(EXIT_DEGRADED if entry["status"] == "degraded" else 0)


def _print_result(run: int, result: dict[str, Any], warnings: list[str]) -> None:
    """`result` is the run's summary, or its entry in the list of runs."""
    for warning in warnings:
        print(f"warning: {printable(warning)}")
    if ending := ending_text(result["ended_by"], result["terms"]):
        print(ending)
    print(f"run {run} is {result['status']}: {result['events']:,} events")
