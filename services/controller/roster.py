"""The services that are alive, whatever run they follow, and what they say of themselves."""

from typing import Any

from daqmill.engine.service import DEAD
from daqmill.wire.messages_pb2 import Envelope


class Roster:
    def __init__(self) -> None:
        self._beats: dict[str, tuple[float, Envelope]] = {}

    def hear(self, envelope: Envelope, now: float) -> None:
        if envelope.sender not in self._beats:
            self._beats = {name: beat for name, beat in self._beats.items() if now - beat[0] < DEAD}
        self._beats[envelope.sender] = (now, envelope)

    def services(self, now: float) -> dict[str, dict[str, Any]]:
        """By address."""
        beats = sorted((name, e) for name, (at, e) in self._beats.items() if now - at < DEAD)
        return {name: dict(envelope.heartbeat.gauges) for name, envelope in beats}
