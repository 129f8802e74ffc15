"""What can be checked of modules before a run."""

from daqmill.components.model.code import Code
from daqmill.config.schema import Config
from daqmill.errors import ConfigError
from daqmill.modules import transport
from daqmill.modules.wiring import wire_source


def check_modules(config: Config) -> dict[str, Code]:
    """Check that every module is wired correctly and serves one source. Raises ConfigError.

    Returns the code of each module, by the key of the table that has its parameters.
    """
    codes: dict[str, Code] = {}
    served: dict[str, str] = {}
    for source in config.sources:
        wiring = wire_source(config, source)
        for module in wiring.modules.values() if wiring else ():
            codes[module.key] = module.code
            if (first := served.setdefault(module.key, source)) != source:
                raise ConfigError(
                    f"sources.{source}.url: {module.key} already serves {first}, "
                    "and each source has an SEB of its own"
                )
            if module.code.target is transport.read:
                transport.check(config.directory, module.key, module.code.values)
    for name in config.modules:
        if f"modules.{name}" not in served:
            raise ConfigError(f'modules.{name}: no source reads it; use url = "module://{name}"')
    return codes
