"""The receiver of a condition from EPICS Channel Access. It needs the extra `epics`."""

import threading
from typing import Any

from caproto import AlarmSeverity, ChannelType
from caproto.threading.client import Context

from daqmill.components.conditions.channels import NOT_A_NUMBER, NOT_CONNECTED, LatestValues, Sample
from daqmill.config.components import Condition

_INVALID = "its alarm severity is INVALID"


class EpicsReceiver:
    """Monitors process variables. The usual EPICS_CA_* variables say where they are looked for."""

    def __init__(self, section: Condition) -> None:
        self._channels, self._latest = section.channels, LatestValues(section)
        # An IOC sends a steady value only once, so an outdated NOT_CONNECTED must not replace it.
        self._lock = threading.Lock()
        self._context = Context(client_name="daqmill")
        variables = self._context.get_pvs(*self._channels.values())
        self._variables = dict(zip(self._channels, variables, strict=True))
        for variable in variables:
            variable.subscribe(ChannelType.TIME_DOUBLE).add_callback(self._on_update)

    def _on_update(self, subscription: Any, response: Any) -> None:
        value: float | str = float(response.data[0]) if len(response.data) == 1 else NOT_A_NUMBER
        if response.metadata.severity == AlarmSeverity.INVALID_ALARM:
            value = _INVALID
        for name, variable in self._channels.items():
            if variable == subscription.pv.name:
                with self._lock:
                    self._latest.set(name, value)

    def sample(self) -> Sample:
        # An IOC sends each value again when it is back, which replaces the cause.
        for name, variable in self._variables.items():
            with self._lock:
                if not variable.connected:
                    self._latest.set(name, NOT_CONNECTED)
        return self._latest.sample()

    def close(self) -> None:
        self._context.disconnect()
        # caproto leaves these to the garbage collector, which may not get to them all night.
        for owner in (self._context, self._context.broadcaster):
            owner.selector.selector.close()
