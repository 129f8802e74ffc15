"""The sub-event buffer: reads one source, sorts it by key, and holds it until it is flushed."""

from functools import partial

from daqmill.engine.follower import Follower
from daqmill.engine.service import Context, Service, seb_of

from .duty import Seb


def create(context: Context) -> Service:
    return Follower(seb_of(context.name), partial(Seb, context))
