"""What the engine depends on, and what importing it costs. `make lint` checks the layers."""

import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from core.toys import python

ROOT = Path(__file__).parents[2]
PLUGINS = sorted(init.parent.name for init in ROOT.glob("plugins/*/plugdnn_*/__init__.py"))


@pytest.fixture(scope="module")
def imports():
    """The graph of imports, without those that `plugdnn` makes only for type checkers."""
    graph = grimp.build_graph("plugdnn", *PLUGINS, include_external_packages=True, cache_dir=None)
    for module in graph.find_modules_directly_imported_by("plugdnn"):
        if module.startswith(("plugdnn.graph", "plugdnn.loading", "plugdnn.workloads")):
            graph.remove_import(importer="plugdnn", imported=module)
    return graph


def test_no_file_is_in_an_import_circle(imports):
    """The linter compares siblings, and so misses a circle through a package's __init__.py."""
    needs = {name: imports.find_modules_directly_imported_by(name) for name in imports.modules}
    assert "plugdnn" in TopologicalSorter(needs).static_order()


def test_no_source_folder_holds_more_than_20_files():
    suffixes = {".py", ".c", ".h", ".cu", ".cuh"}
    files = (path for top in ("core", "plugins") for path in (ROOT / top).rglob("*"))
    counts = Counter(f.parent for f in files if f.suffix in suffixes and "build" not in f.parts)
    assert not [folder for folder, count in counts.items() if count > 20]


def test_the_engine_is_thin_and_names_no_plugin(imports):
    engine = imports.find_upstream_modules("plugdnn.backend")
    engine |= imports.find_upstream_modules("plugdnn")
    engine |= imports.find_upstream_modules("plugdnn.builtin")
    needed = {module.split(".")[0] for module in engine} - sys.stdlib_module_names
    assert needed == {"plugdnn", "numpy", "pluggy", "platformdirs", "typing_extensions"}
    for module in engine:
        if (path := ROOT.joinpath("core", *module.split(".")).with_suffix(".py")).exists():
            assert not [name for name in [*PLUGINS, "onednn_like"] if name in path.read_text()]


def test_importing_and_listing_load_nothing_heavy():
    script = """
        import sys, plugdnn
        print(*sys.modules)
        assert plugdnn.algos() and not any(p.error for p in plugdnn.plugins()), plugdnn.plugins()
        print(*sys.modules)
    """
    imported, listed = (set(line.split()) for line in python(script).splitlines())
    heavy = {"torch", "jax", "cupy", "cuda.bindings", "cudnn", "onnx", "typer", "rich", "ml_dtypes"}
    assert not {*heavy, "plugdnn.graph", "plugdnn.workloads"} & listed
    slow = {"importlib.metadata", "sqlite3", "logging", "concurrent.futures", "pluggy"}
    assert not {*slow, "typing_extensions"} & imported
