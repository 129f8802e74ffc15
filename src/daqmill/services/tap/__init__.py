"""The tap: numbers events, writes them in order, and commits. It may lead several that write."""

from daqmill.engine.service import TAP, Service
from daqmill.services.context import ServiceContext
from daqmill.services.host import ServiceHost
from daqmill.services.tap.coordinator import CommitCoordinator
from daqmill.services.tap.service import Tap
from daqmill.services.tap.writer import TapWriter


def create(context: ServiceContext) -> Service:
    if context.name != TAP:
        return ServiceHost(f"{TAP}.{context.name}", context, TapWriter)
    return ServiceHost(TAP, context, CommitCoordinator if context.config.writers else Tap)
