"""Every name that the manual and the examples of a release showed must keep resolving.

Add the names of each new release. Never change or remove one.
"""

import pkgutil
from importlib.metadata import entry_points

import pytest

# These are from release 0.1.0, by the module or class that has them.
NAMES = {
    "daqmill": "ConfigError Control Duration Next RunError call factory folder open processor run "
    "trigger unfolder",
    "daqmill:Control": "pause resume runs scale start status stop wait",
    "daqmill:Next": "CHILD CHILD_AND_PARENT PARENT",
    "daqmill:Run": "arrays asides batches events histograms set_aside table tables",
    "daqmill.config.load": "load",
    "daqmill.formats.podio": "collection_ids",
    "daqmill.formats.simulator": "truth",
    "daqmill.modules": "Host InPort OutPort",
    "daqmill.modules:Host": "after buffer every finish gap lost sleep stopping",
    "daqmill.modules:InPort": "receive",
    "daqmill.modules:OutPort": "ready send",
    "daqmill.outputs.parts": "Encoder FileOutput",
    "daqmill.outputs.spool": "TableOutput",
    "daqmill.outputs.spool:TableOutput": "read_file write_file",
    "daqmill.rows": "Rows",
    "daqmill.sources.decoder": "Decoded Flaw Window runs",
    "daqmill.sources.encoded": "EncodedSource",
    "daqmill.sources.encoded:EncodedSource": "decode decode_datagrams empty recognise",
}
ENTRY_POINTS = {
    "daqmill.components": "chunks clusters gap linear multiplicity pixel_clusters read sum window",
    "daqmill.outputs": "arrow hld lmd mbs parquet prdf root",
    "daqmill.sources": "compass hld lmd module podio prdf records run simulator tpx3",
}


@pytest.mark.parametrize("home", NAMES)
def test_a_name_that_was_shown_still_resolves(home):
    found = pkgutil.resolve_name(home)
    assert [name for name in NAMES[home].split() if not hasattr(found, name)] == []


def test_the_package_of_the_services_is_where_it_was_shown():
    assert pkgutil.resolve_name("daqmill.services").__path__


@pytest.mark.parametrize("group", ENTRY_POINTS)
def test_a_format_or_built_in_that_was_shown_is_still_installed(group):
    for name in ENTRY_POINTS[group].split():
        assert callable(entry_points(group=group)[name].load())
