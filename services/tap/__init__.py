"""The tap: numbers events, writes them in order, and commits. It may lead several that write."""

from daqmill.engine.follower import Follower
from daqmill.engine.service import TAP, Context, Service

from .duty import Tap
from .lead import Lead
from .writer import Writer


def create(context: Context) -> Service:
    if context.name != TAP:
        return Follower(f"{TAP}.{context.name}", context, Writer)
    return Follower(TAP, context, Lead if context.config.writers else Tap)
