"""User code that runs in an SEB, between a device and the buffer."""

from daqmill.modules.host import Host
from daqmill.modules.ports import InPort, OutPort

__all__ = ["Host", "InPort", "OutPort"]
