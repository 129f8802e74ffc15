"""The addresses of the services, and the timing that they all agree on."""

from daqmill.config.schema import Config
from daqmill.engine.service import TAP

# Seconds between repeats of whatever is cumulative.
HEARTBEAT_SECONDS = 0.2
# Seconds without a heartbeat after which a service counts as gone.
ABSENT_AFTER_SECONDS = 0.8
# The gauge that rises while a service is getting on with the slices that it holds.
PROGRESS_GAUGE = "calls_total"


def seb_of(source: str) -> str:
    return f"seb.{source}"


def taps(config: Config) -> list[str]:
    """The addresses of the tap, and of the writers that it leads."""
    return [TAP, *(f"{TAP}.{name}" for name in config.writers)]
