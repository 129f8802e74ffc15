"""Checks and opens the live conditions of a run, which come from EPICS, MQTT or an earlier run."""

import threading
from collections import deque
from importlib.util import find_spec

from daqmill.components.conditions import readings
from daqmill.components.conditions.channels import Receiver, Sample
from daqmill.config.components import Condition
from daqmill.config.schema import Config
from daqmill.errors import ConfigError, RunError, one_line


def check_live_conditions(config: Config) -> None:
    """Raises ConfigError. This connects to nothing, since a run goes on without a connection."""
    for name, section in config.conditions.items():
        if section.recorded:
            deque(readings.recorded(name, section), maxlen=0)
        elif section.channels:
            _check_can_receive(config, name, section)


def _check_can_receive(config: Config, name: str, section: Condition) -> None:
    extra, package = ("epics", "caproto") if section.epics else ("mqtt", "paho")
    if not any(source.live for source in config.sources.values()):
        raise ConfigError(
            f"conditions.{name}: no source is live, so the present values say nothing about the "
            'data; name the run in which they were taken, as in recorded = "out/run-000007"'
        )
    if find_spec(package) is None:
        raise ConfigError(f"conditions.{name}.{extra}: needs `pip install 'daqmill[{extra}]'`")


def _connect(name: str, section: Condition) -> Receiver:
    try:
        if section.epics:
            from daqmill.components.conditions.epics import EpicsReceiver

            return EpicsReceiver(section)
        from daqmill.components.conditions.mqtt import MqttReceiver

        return MqttReceiver(section)
    except Exception as error:
        raise RunError(f"conditions.{name}: {one_line(error)}") from None


class LiveConditions:
    """The connections of one run, and the readings of those conditions that it replays."""

    def __init__(self, config: Config) -> None:
        self.recorded: list[readings.Reading] = []
        self.receivers: dict[str, Receiver] = {}
        try:
            for name, section in config.conditions.items():
                if section.recorded:
                    self.recorded += readings.recorded(name, section)
                elif section.channels:
                    _check_can_receive(config, name, section)
                    self.receivers[name] = _connect(name, section)
        except BaseException:
            self.close()
            raise

    def sample(self) -> dict[str, Sample]:
        return {name: receiver.sample() for name, receiver in self.receivers.items()}

    def close(self) -> None:
        """The next run need not wait until the connections have ended."""
        for receiver in self.receivers.values():
            threading.Thread(target=receiver.close, name="conditions", daemon=True).start()
