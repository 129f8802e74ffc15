"""The tap: numbers events, writes them in order, and commits."""

from daqmill.engine.follower import Follower
from daqmill.engine.service import TAP, Context, Service

from .duty import Tap


def create(context: Context) -> Service:
    return Follower(TAP, context, Tap)
