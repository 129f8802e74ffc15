"""The controller: cuts slices, assigns them, tries them again, and flushes what is on disk."""

from daqmill.engine.service import Context, Service

from .shift import Shift


def create(context: Context) -> Service:
    return Shift(context)
