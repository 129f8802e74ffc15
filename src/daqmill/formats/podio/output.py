"""The output to podio files, such as those of EDM4hep. Neither ROOT nor podio need be installed."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import AfterValidator

from daqmill.data.links import collection_id
from daqmill.errors import ConfigError, suggest
from daqmill.formats.podio import passed
from daqmill.formats.podio.conversion import member_paths
from daqmill.formats.podio.edm4hep import EDM4HEP
from daqmill.formats.podio.frames import FrameMaker
from daqmill.formats.podio.groups import PodioGroups
from daqmill.formats.podio.metadata import Models
from daqmill.formats.podio.model import DataModel, read_model
from daqmill.formats.podio.names import EVENT_HEADER, PARAMETERS
from daqmill.formats.podio.source import PodioSource
from daqmill.formats.podio.types import Collection, CollectionType
from daqmill.outputs.parts import Encoder
from daqmill.outputs.sink import RunInfo
from daqmill.outputs.spool import SpoolEncoder, TableOutput
from daqmill.section import AnyCase, ConfigPath, Listed
from daqmill.sources.source import Source


def _by_path(table: Mapping[str, Any]) -> dict[str, str]:
    """TOML makes nested tables of `position.x = "centroid"`. Return their keys with the dots."""
    found: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            found |= {f"{key}.{path}": field for path, field in _by_path(value).items()}
        elif isinstance(value, str):
            found[key] = value
        else:
            raise ValueError(f"{key} must be the name of a field")
    return found


def _podio_source(sources: Mapping[str, Source]) -> PodioSource | None:
    return next((each for each in sources.values() if isinstance(each, PodioSource)), None)


class PodioOutput(TableOutput):
    """podio files, such as those of EDM4hep."""

    suffix = "root"
    group_format = PodioGroups

    types: dict[str, str] = {}
    """The type of each new collection, such as `clusters = "edm4hep::Cluster"`."""
    members: dict[str, Annotated[dict[str, Any], AfterValidator(_by_path)]] = {}
    """The fields that fill members of other names, such as `hits.cellID = "channel"`."""
    subsets: dict[str, str] = {}
    """For each collection that is a list of links, the collection that it is a subset of."""
    model: Annotated[tuple[ConfigPath, ...], Listed] = ()
    """podio's YAML files with further types, such as `edm4eic.yaml`."""
    compression: Annotated[Literal["none", "lz4", "zstd", "zlib", "lzma"], AnyCase] = "zstd"
    """How the file is compressed."""

    def wanted(self, available: list[str], sources: Mapping[str, Source]) -> list[str]:
        """A frame's header and parameters are always kept."""
        wanted = super().wanted(available, sources)
        wanted += [n for n in (EVENT_HEADER, *PARAMETERS) if n in available and n not in wanted]
        for key in "types", "members", "subsets":
            for name in getattr(self, key).keys() - set(wanted):
                raise ConfigError(f"{key}: it writes no {name!r}; {suggest(name, wanted)}")
        source = _podio_source(sources)
        self._collections(wanted, passed.describe(source) if source else passed.Input())
        return wanted

    def encoder(self, collections: list[str], run: RunInfo) -> Encoder:
        metadata, source = self.table_metadata(collections, run), _podio_source(run.sources)
        given = passed.describe(source) if source else passed.Input()
        if len(run.data_runs) > 1 and EVENT_HEADER not in collections:
            raise ConfigError(
                "podio's event headers need one run number, and the data state several; take each "
                "run by itself, or set `run_number`"
            )
        remade = given.ids.keys() & metadata.made_from
        changed = remade if self.level == "event" else given.ids.keys()
        maker = FrameMaker(
            metadata,
            self._collections(metadata.collections, given),
            self.members,
            frozenset(given.types.keys() - remade - self.types.keys() - self.subsets.keys()),
            {given.ids[name]: name for name in changed},
            (*run.data_runs, run.number)[0],
        )
        others = passed.other_categories(source) if source else {}
        groups = PodioGroups(self.compression, self._models(given), others)
        return SpoolEncoder(self, metadata, groups, maker)

    def write_file(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        PodioGroups(self.compression).write_tables(path, schema, tables)

    @classmethod
    def read_file(cls, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        with path.open("rb") as stream:
            yield from PodioGroups.read(stream, columns)

    def _models(self, given: passed.Input) -> Models:
        """Return the data models of the input, and those that `model` adds."""
        own = dict(map(read_model, self.model))
        return replace(given.models, definitions=own | given.models.definitions)

    def _collections(self, names: list[str], given: passed.Input) -> dict[str, Collection]:
        """Return the collections that have a podio type. Raises ConfigError."""
        model = DataModel([*map(json.loads, self._models(given).definitions.values()), EDM4HEP])
        types = {name: given.types[name] for name in names if name in given.types}
        header = {} if EVENT_HEADER in types else {EVENT_HEADER: "edm4hep::EventHeader"}
        for name, item in (header | self.types).items():
            try:
                types[name] = _named_type(item.removesuffix("Collection"), model, given)
            except ConfigError as error:
                raise ConfigError(f"types.{name}: {error}") from None
        for name, whole in self.subsets.items():
            if not (kind := types.get(whole) or given.types.get(whole)):
                raise ConfigError(f"subsets.{name}: {whole!r} needs a type in `types`")
            types[name] = kind.as_subset()
        for name in names:
            if name in given.refusals and (name not in types or not given.ids):
                raise ConfigError(
                    f"{name!r} cannot be passed through, so leave it out of `collections`, or mend "
                    f"this: {given.refusals[name]}"
                )
        for name, renames in self.members.items():
            if name not in types:
                raise ConfigError(f"members.{name}: {name!r} needs a type in `types`")
            for member in renames.keys() - (known := member_paths(types[name])):
                problem = f"{types[name].item} has no member {member!r}"
                raise ConfigError(f"members.{name}: {problem}; {suggest(member, known)}")
        return {
            n: Collection(given.ids.get(n, collection_id(n)), kind) for n, kind in types.items()
        }


def _named_type(item: str, model: DataModel, given: passed.Input) -> CollectionType:
    """A type that the input stores keeps its classes, so that a file has one version of each."""
    stored = (kind for kind in given.types.values() if kind.item == item and not kind.is_subset)
    if (kind := next(stored, None)) is None:
        return model.collection_type(item)
    return replace(kind, targets=model.collection_type(item).targets) if item in model else kind
