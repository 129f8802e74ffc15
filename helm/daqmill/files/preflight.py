"""The hook that checks the experiment before an install or an upgrade.

Its arguments are `whole` or `wiring`, the configuration file, and any settings. With `wiring` it
does not look at the sources' files.
"""

import sys
from pathlib import Path

from daqmill import ConfigError
from daqmill.components.plan import compile_plan
from daqmill.config.clocks import check_clocks
from daqmill.config.load import load
from daqmill.launch.check import preflight

WHERE_FILES_ARE = (
    "If a file is missing: pods find code in /experiment, given with --set-file files.PATH=FILE. "
    "They find data in /input, given with --set input.persistentVolumeClaim.claimName=CLAIM."
)

if __name__ == "__main__":
    extent, path, *settings = sys.argv[1:]
    try:
        config = load(Path(path), settings)
        for check in [preflight.check] if extent == "whole" else [check_clocks, compile_plan]:
            check(config)
    except ConfigError as error:
        sys.exit(f"daqmill: {error}\n{WHERE_FILES_ARE}")
