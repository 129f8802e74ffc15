"""`daqmill hooks` and `daqmill alarm`: the commands for what looks after a run by itself."""

import time

import typer

from daqmill.cli.options import ConfigFile, Settings
from daqmill.errors import ConfigError, RunError


def hooks(config: ConfigFile, settings: Settings = None) -> None:
    """Make the calls of the hooks that are left, such as copies to an archive that was down."""
    from daqmill.config.load import load
    from daqmill.launch.hook_process import make_remaining_calls
    from daqmill.launch.logs import log_to_stderr

    log_to_stderr("daqmill")
    if not (loaded := load(config, settings or ())).hooks:
        raise ConfigError(f"{config}: has no [hooks.NAME] table")
    if not make_remaining_calls(loaded):
        raise typer.Exit(1)
    print("no calls are left")


def alarm(config: ConfigFile, settings: Settings = None) -> None:
    """Send a test alarm through each channel."""
    from daqmill.config.load import load
    from daqmill.monitor.alarms import notice
    from daqmill.monitor.channels import Undelivered, open_channel

    loaded = load(config, settings or ())
    if not (loaded.alarms and loaded.alarms.channels):
        raise ConfigError("alarms.channels: is missing, so there is no channel to test")
    channels, failures = {name: open_channel(name) for name in loaded.alarms.channels}, []
    for name, send in channels.items():
        try:
            send(notice(loaded.partition, "began", "test", time.time(), "This is only a test."))
        except Undelivered as error:
            failures.append(f"{name}: {error}")
        else:
            print(f"{name}: sent")
    if failures:
        raise RunError("; ".join(failures))
