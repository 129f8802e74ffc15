"""The controller: cuts slices, assigns them, tries them again, and flushes what is on disk."""

from daqmill.engine.service import Service
from daqmill.services.context import Context
from daqmill.services.controller.run_control import Shift


def create(context: Context) -> Service:
    return Shift(context)
