"""What can be checked of modules before a run."""

from daqmill.components.model.code import Code
from daqmill.config.schema import Config
from daqmill.modules import transport
from daqmill.modules.placement import place_modules
from daqmill.modules.wiring import wire_source


def check_modules(config: Config) -> dict[str, Code]:
    """Check each module's code, its wiring and its `starts_after`. Raises ConfigError.

    Returns the code of each module, by the key of the table that has its parameters.
    """
    codes: dict[str, Code] = {}
    for source in config.sources:
        wiring = wire_source(config, source)
        for module in wiring.modules.values() if wiring else ():
            codes[module.key] = module.code
            if module.code.target is transport.read:
                transport.check(config.directory, module.key, module.code.values)
    for placed in place_modules(config).values():
        if placed.source is None:
            module = placed.load(config.directory)
            module.require_no_ports()
            codes[module.key] = module.code
    return codes
