"""The configuration that components and outputs see when a stored run is replayed."""

from daqmill.config.schema import Build, Config
from daqmill.errors import ConfigError
from daqmill.units import time_text


class _BuiltEvents(Build):
    """The `[build]` of a replay of events, which are whole already whatever their keys are."""

    @property
    def level(self) -> str:
        return "event"


def as_recorded(config: Config) -> Config:
    """The configuration that components and outputs see.

    In a replay, it has the sources and the kind of key of the earlier run. Otherwise it is `config`
    itself.
    """
    if (recorded := config.recording) is None:
        return config
    build = config.build
    if recorded.level == "timeslice":
        if (build.by, build.timeslice) != ("time", recorded.timeslice):
            length = time_text(recorded.timeslice)
            raise ConfigError(
                f'build: to replay timeslices, set by = "time", timeslice = "{length}"'
            )
    elif (build.by, recorded.by) == ("time", "number"):
        raise ConfigError('build.by: the run to replay was built by number; set it to "number"')
    else:
        build = _BuiltEvents.model_validate(build.model_dump() | {"by": recorded.by})
    (source,) = config.sources.values()
    sources = {
        name: source.model_copy(update={"collection": collection})
        for name, collection in recorded.sources.items()
    }
    return config.model_copy(update={"sources": sources, "build": build})
