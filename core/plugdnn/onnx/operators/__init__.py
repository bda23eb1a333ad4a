"""How each ONNX operator becomes nodes. A file is a family, and adds its own to `IMPORTERS`."""

from plugdnn.onnx.call import IMPORTERS
from plugdnn.onnx.operators import (
    constants,
    elementwise,
    indexing,
    layers,
    microsoft,
    norms,
    pooling,
    quantised,
    reductions,
    sequences,
    views,
)

__all__ = [
    "IMPORTERS",
    "constants",
    "elementwise",
    "indexing",
    "layers",
    "microsoft",
    "norms",
    "pooling",
    "quantised",
    "reductions",
    "sequences",
    "views",
]
