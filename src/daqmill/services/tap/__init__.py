"""The tap: the last service of the chain, which writes the events and commits them in order.

It is a coordinator and N writers. A lone writer is part of the same service as the coordinator.
"""

from daqmill.engine.service import TAP, Service
from daqmill.services.context import ServiceContext
from daqmill.services.host import ServiceHost
from daqmill.services.tap.plot_service import TapWithPlots
from daqmill.services.tap.writer import TapWriter


def create(context: ServiceContext) -> Service:
    if context.name == TAP:
        return TapWithPlots(context)
    return ServiceHost(f"{TAP}.{context.name}", context, TapWriter)
