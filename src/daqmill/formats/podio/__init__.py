"""podio files, such as those of EDM4hep: the source and the output `podio`."""

from daqmill.formats.podio.source import collection_ids as collection_ids
