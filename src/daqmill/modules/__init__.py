"""Modules: user code that runs in an SEB, between a device and the source that reads it.

`declaration` and `wiring` turn the configuration into checked modules. `group` runs those of one
source, each in a `synchronous` or an `asynchronous` host. `readers` gives their data to the SEB.
"""

from daqmill.modules.host import Host
from daqmill.modules.ports import InPort, OutPort

__all__ = ["Host", "InPort", "OutPort"]
