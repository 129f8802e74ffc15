"""The tap: numbers events, writes them in order, and commits. It may lead several that write."""

from daqmill.engine.service import TAP, Service
from daqmill.services.context import Context
from daqmill.services.host import Follower
from daqmill.services.tap.coordinator import Lead
from daqmill.services.tap.service import Tap
from daqmill.services.tap.writer import Writer


def create(context: Context) -> Service:
    if context.name != TAP:
        return Follower(f"{TAP}.{context.name}", context, Writer)
    return Follower(TAP, context, Lead if context.config.writers else Tap)
