"""The controller: cuts slices, assigns them, tries them again, and flushes what is on disk."""

from daqmill.engine.service import Service
from daqmill.services.context import ServiceContext
from daqmill.services.controller.run_control import RunControl


def create(context: ServiceContext) -> Service:
    return RunControl(context)
