"""What can be checked of modules before a run."""

from daqmill.components.model.code import Code
from daqmill.config.schema import Config
from daqmill.errors import ConfigError
from daqmill.modules.source import ModuleSource
from daqmill.modules.wiring import graph_of


def check_modules(config: Config) -> dict[str, Code]:
    """Every module must be wired rightly, and serve just one source. Raises ConfigError.

    Returns the code of each, by the key of the table that has its parameters.
    """
    served: dict[str, str] = {}
    codes: dict[str, Code] = {}
    for name, source in config.sources.items():
        if (graph := graph_of(config, name)) is None:
            continue
        if isinstance(source, ModuleSource) and source.use:
            (node,) = graph.nodes.values()
            codes[f"sources.{name}"] = node.code
        else:
            key = f"sources.{name}.url"
            for module, node in graph.nodes.items():
                codes[f"modules.{module}"] = node.code
                if served.setdefault(module, name) != name:
                    raise ConfigError(
                        f"{key}: module {module} already serves {served[module]}, "
                        "and each source has an SEB of its own"
                    )
    for module in config.modules:
        if module not in served:
            raise ConfigError(
                f'modules.{module}: no source reads it; use url = "module://{module}"'
            )
    return codes
