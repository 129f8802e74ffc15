"""The source's imports have no circle, not even through a late import or an entry point."""

from graphlib import TopologicalSorter
from importlib.metadata import distribution

import grimp

# The modules that load each group of plug-ins.
LOADERS = {
    "daqmill.sources": ["daqmill.config.schema", "daqmill.formats.recognise"],
    "daqmill.outputs": [
        "daqmill.config.schema",
        "daqmill.runs.reading",
        "daqmill.runs.table_files",
        "daqmill.cli.convert",
    ],
    "daqmill.components": ["daqmill.components.model.code", "daqmill.launch.series"],
}


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("daqmill", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    loaders = {name for names in LOADERS.values() for name in names}
    assert graph.find_modules_that_directly_import("daqmill.plugins") == loaders
    for point in distribution("daqmill").entry_points:
        for loader in LOADERS[point.group] if point.group != "console_scripts" else ():
            imports[loader].add(point.module)
    TopologicalSorter(imports).prepare()  # raises CycleError, which names the modules


def test_no_module_imports_through_the_public_names():
    graph = grimp.build_graph("daqmill", cache_dir=None)
    assert not graph.find_modules_that_directly_import("daqmill")
