"""Importing the optional libraries that front ends need."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def require(module: str, needed_by: str) -> ModuleType:
    """The module, or a one-line error that says how to get it."""
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{needed_by} needs {module}, which is not installed. Run: pip install {module}",
            name=module,
        )
    return import_module(module)
