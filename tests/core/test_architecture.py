"""Who may import whom, and what importing costs."""

import ast
import sys
from pathlib import Path

import pytest

from core.toys import python

ROOT = Path(__file__).parents[2]
CORE = ROOT / "core" / "plugdnn"
FRONT_ENDS = {"cli", "testing", "torch", "onnx"}
PUBLIC = {"plugdnn", "plugdnn.backend"}
PLUGINS = sorted(
    folder for pattern in ("plugins/*", "examples/plugin") for folder in ROOT.glob(pattern)
)


def imports(path):
    """Each module that a file imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                below = CORE.parent.joinpath(*node.module.split("."), alias.name)
                is_module = alias.name.islower() and (
                    below.is_dir() or below.with_suffix(".py").exists()
                )
                yield f"{node.module}.{alias.name}" if is_module else node.module


def part_of(module):
    return (*module.split("."), "")[1] if module.split(".")[0] == "plugdnn" else None


def core_files():
    for path in sorted(CORE.rglob("*.py")):
        yield path, path.relative_to(CORE).parts[0].removesuffix(".py")


def test_front_ends_use_only_the_public_api():
    allowed = {"", "backend", "extras", "workloads"}
    assert not [
        (str(path), module)
        for path, part in core_files()
        if part in FRONT_ENDS | {"workloads"}
        for module in imports(path)
        if part_of(module) not in (None, part, *allowed)
        and (part, part_of(module)) != ("workloads", "onnx")
    ]


def test_nothing_imports_a_front_end():
    assert not [
        (str(path), module)
        for path, part in core_files()
        for module in imports(path)
        if part_of(module) in FRONT_ENDS - {part}
        and part != "__main__"
        and (part, part_of(module)) != ("workloads", "onnx")
    ]


def test_the_core_is_thin_and_names_no_plugin():
    allowed = {
        *sys.stdlib_module_names,
        "plugdnn",
        "numpy",
        "pluggy",
        "platformdirs",
        "typing_extensions",
    }
    names = [package.name for folder in PLUGINS for package in folder.glob("plugdnn_*")]
    for path, part in core_files():
        if part not in FRONT_ENDS | {"workloads"}:
            assert {module.split(".")[0] for module in imports(path)} <= allowed, path
            assert not [name for name in [*names, "onednn_like"] if name in path.read_text()], path


@pytest.mark.parametrize("folder", PLUGINS, ids=lambda folder: folder.name)
def test_a_plugin_imports_only_the_public_api_and_no_other_plugin(folder):
    packages = [path for path in folder.glob("plugdnn_*") if (path / "__init__.py").exists()]
    files = [file for package in packages or [folder] for file in package.rglob("*.py")]
    own = {package.name for package in packages}
    assert files
    assert not [
        (str(path), module)
        for path in files
        for module in imports(path)
        if module.startswith("plugdnn") and module not in PUBLIC and module.split(".")[0] not in own
    ]


def test_importing_and_listing_load_nothing_heavy():
    script = """
        import sys, plugdnn
        print(*sys.modules)
        assert plugdnn.algos() and not any(p.error for p in plugdnn.plugins()), plugdnn.plugins()
        print(*sys.modules)
    """
    imported, listed = (set(line.split()) for line in python(script).splitlines())
    heavy = {"torch", "jax", "cupy", "cuda.bindings", "cudnn", "onnx", "typer", "rich", "ml_dtypes"}
    assert not heavy & listed
    assert (
        not {"importlib.metadata", "sqlite3", "logging", "concurrent.futures", "pluggy"} & imported
    )
