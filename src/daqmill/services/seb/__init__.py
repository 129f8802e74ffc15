"""The sub-event buffer: reads one source, sorts it by key, and holds it until it is flushed."""

from daqmill.engine.service import Post, Service
from daqmill.services.context import Context
from daqmill.services.host import Duty, Follower
from daqmill.services.protocol import seb_of
from daqmill.services.seb.service import Seb


def create(context: Context) -> Service:
    return Follower(seb_of(context.name), context, _begin)


def _begin(context: Context, post: Post) -> Duty:
    """A run may leave this source out."""
    return Seb(context, post) if context.name in context.config.sources else Duty()
