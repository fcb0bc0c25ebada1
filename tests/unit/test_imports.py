"""The rules for imports that import-linter cannot state."""

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions, and those only for type checking, count too."""
    graph = grimp.build_graph("kcoral_jupyter", "kcoral_server", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    del imports["kcoral_jupyter"]  # It only lists the public names, which it imports at first use.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("kcoral_jupyter.link.streams") < order.index("kcoral_jupyter.notebook.cell")
