"""Modules: user code that steers a device, or stands between a device and the source that reads it.

`declaration`, `placement` and `wiring` turn the configuration into checked modules. `group` runs
those of one source, each in a `synchronous` or an `asynchronous` host, and `readers` gives their
data to the SEB. `keeper` owns a service's modules, and `transitions` starts and stops them.
"""

from daqmill.modules.commands import command
from daqmill.modules.host import CurrentRun, Host
from daqmill.modules.ports import InPort, OutPort

__all__ = ["CurrentRun", "Host", "InPort", "OutPort", "command"]
