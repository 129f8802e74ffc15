"""The addresses of the services, and the timing that they all agree on."""

from daqmill.config.schema import Config
from daqmill.engine.service import TAP

# How often a service sends a heartbeat, and repeats its cumulative messages. A lost message costs
# this much time, and each source costs a few messages this often.
HEARTBEAT_SECONDS = 0.2
# A service counts as gone after four heartbeats have failed to come.
ABSENT_AFTER_SECONDS = 0.8
# The gauge that rises while a service makes progress with the slices that it holds.
PROGRESS_GAUGE = "calls_total"
# The role of the service of a module without ports.
DEVICE = "device"


def seb_of(source: str) -> str:
    """The address of a source's SEB."""
    return f"seb.{source}"


def device_of(module: str) -> str:
    """The address of the service of a module without ports."""
    return f"{DEVICE}.{module}"


def service_of(module: str, source: str | None) -> str:
    """The address of the service that runs a module, given the source that it serves."""
    return device_of(module) if source is None else seb_of(source)


def taps(config: Config) -> list[str]:
    """The addresses of the tap, and of the writers that it leads."""
    return [TAP, *(f"{TAP}.{name}" for name in config.writers)]
