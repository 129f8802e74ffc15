"""The configuration that components and outputs see when a stored run is replayed."""

from daqmill.config.schema import Build, Config
from daqmill.errors import ConfigError
from daqmill.units import time_text


class _BuiltEvents(Build):
    @property
    def level(self) -> str:
        return "event"


def as_recorded(config: Config) -> Config:
    """The configuration that components and outputs see.

    In a replay, it has the sources and the kind of key of the earlier run.
    """
    if (about := config.recording) is None:
        return config
    build = config.build
    if about.level == "timeslice":
        if (build.by, build.timeslice) != ("time", about.timeslice):
            length = time_text(about.timeslice)
            raise ConfigError(
                f'build: to replay timeslices, set by = "time", timeslice = "{length}"'
            )
    elif (build.by, about.by) == ("time", "number"):
        raise ConfigError('build.by: the run to replay was built by number; set it to "number"')
    else:
        build = _BuiltEvents.model_validate(build.model_dump() | {"by": about.by})
    (source,) = config.sources.values()
    sources = {
        name: source.model_copy(update={"collection": collection})
        for name, collection in about.sources.items()
    }
    return config.model_copy(update={"sources": sources, "build": build})
