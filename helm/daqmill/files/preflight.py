"""The chart's hook before an install or upgrade: whole|wiring CONFIG SETTING..."""

import re
import sys
from pathlib import Path

from daqmill import ConfigError
from daqmill.components.plan import compile_plan
from daqmill.config.clocks import check_clocks
from daqmill.config.load import load
from daqmill.launch.check import preflight

WHERE = (
    "Pods have code from --set-file files.PATH=FILE in /experiment, and data from a volume, as in "
    "--set input.persistentVolumeClaim.claimName=CLAIM, in /input."
)

if __name__ == "__main__":
    extent, path, *settings = sys.argv[1:]
    try:
        config = load(Path(path), settings)
        for check in [preflight.check] if extent == "whole" else [check_clocks, compile_plan]:
            check(config)
    except ConfigError as error:
        absent = re.search("no (such )?file", str(error), re.IGNORECASE)
        sys.exit(f"daqmill: {error}. {WHERE}" if absent else f"daqmill: {error}")
