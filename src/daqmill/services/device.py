"""The service of one module without ports, such as the driver of a power supply."""

from daqmill.engine.service import Service
from daqmill.services.context import ServiceContext
from daqmill.services.host import RunHandler
from daqmill.services.module_service import ModuleService
from daqmill.services.protocol import device_of


def create(context: ServiceContext) -> Service:
    return ModuleService(device_of(context.name), context, lambda *_: RunHandler(), "devices")
