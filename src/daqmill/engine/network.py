"""The settings with which a process reaches others through a broker."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Network:
    """How a process reaches the others through a broker."""

    broker: str = field(repr=False)
    secret: str = field(default="", repr=False)
    host: str | None = None  # the data port's address; without one, payloads use the broker
    port: int = 0
