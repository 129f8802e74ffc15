"""The sub-event buffer: reads one source, sorts it by key, and holds it until it is flushed."""

from daqmill.engine.service import Outbox, Service
from daqmill.modules.placement import has_modules
from daqmill.modules.transitions import RunTransitions
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler, ServiceHost
from daqmill.services.module_service import ModuleService
from daqmill.services.protocol import seb_of
from daqmill.services.seb.follower import FollowerSeb
from daqmill.services.seb.leader import LeaderSeb
from daqmill.services.seb.service import Seb


def create(context: ServiceContext) -> Service:
    if has_modules(context.config.sources[context.name]):
        return ModuleService(seb_of(context.name), context, _begin, closing_queue="read")
    return ServiceHost(seb_of(context.name), context, _begin)


def _begin(
    context: ServiceContext, outbox: Outbox, transitions: RunTransitions | None = None
) -> RunHandler:
    """A run may leave this source out."""
    config, name = context.config, context.name
    if name not in config.sources:
        return RunHandler()
    seb = (
        LeaderSeb if name == config.leader else FollowerSeb if config.sources[name].follows else Seb
    )
    return seb(context, outbox, transitions)
