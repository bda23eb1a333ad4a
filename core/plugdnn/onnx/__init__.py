"""plugdnn for ONNX. `dnn.load` reads its files; these are for ONNX's own interfaces.

`Backend` is an `onnx.backend`. `OPS` is for `onnx.reference.ReferenceEvaluator(..., new_ops=OPS)`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from plugdnn.extras import require

require("onnx", "plugdnn.onnx")

if TYPE_CHECKING:
    from plugdnn.onnx.backend import Backend
    from plugdnn.onnx.nodes import OPS

__all__ = ["OPS", "Backend"]
_HOMES = {"OPS": "nodes", "Backend": "backend"}


def __getattr__(name: str) -> Any:
    """The evaluator is slow to import, and loading a model seldom needs it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
