"""The base classes of outputs that write fragments in a front end's format, such as LMD."""

from collections.abc import Mapping
from typing import Annotated, Literal

from daqmill.errors import ConfigError
from daqmill.outputs.parts import FileOutput
from daqmill.outputs.sink import Output
from daqmill.section import AnyCase
from daqmill.sources.source import Source


class RawOutput(Output):
    """An output that holds fragments and nothing else."""

    def wanted(self, available: list[str], sources: Mapping[str, Source]) -> list[str]:
        raw = {source.collection_name for source in sources.values() if source.triggered}
        raw -= {source.collection_name for source in sources.values() if source.follows}
        wanted = [name for name in available if name in raw]
        if self.collections is None and not wanted:
            raise ConfigError(
                f"format {self.format} holds only fragments that were built by number, and there "
                f"are none at level {self.level}; choose parquet, arrow or root"
            )
        for name in set(self.collections or ()) - set(wanted):
            raise ConfigError(f"format {self.format} holds only fragments, and so not {name!r}")
        return super().wanted(wanted, sources)


class RawFileOutput(RawOutput, FileOutput):
    """A raw output to files, in a format that has no compression of its own."""

    compression: Annotated[Literal["none", "gzip"], AnyCase] = "none"
    """Other programs may need gzipped files unpacked first."""

    @property
    def gzipped(self) -> bool:
        return self.compression == "gzip"
