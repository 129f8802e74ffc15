"""The sub-event buffer: reads one source, sorts it by key, and holds it until it is flushed."""

from daqmill.engine.service import Outbox, Service
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler, ServiceHost
from daqmill.services.protocol import seb_of
from daqmill.services.seb.service import Seb


def create(context: ServiceContext) -> Service:
    return ServiceHost(seb_of(context.name), context, _begin)


def _begin(context: ServiceContext, outbox: Outbox) -> RunHandler:
    """A run may leave this source out."""
    return Seb(context, outbox) if context.name in context.config.sources else RunHandler()
