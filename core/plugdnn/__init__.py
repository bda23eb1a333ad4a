"""Fast, fused convolutions, products and whole networks, in float and low precision."""

from importlib import import_module
from typing import TYPE_CHECKING

from plugdnn.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    LayoutError,
    NoAlgorithmError,
    PerformanceWarning,
    QuantizationWarning,
    ShapeError,
)
from plugdnn.extension.options import options
from plugdnn.forking import delaying_fork as _delaying_fork
from plugdnn.operators.post_ops import Binary, Eltwise
from plugdnn.runtime.function import Function, operator
from plugdnn.runtime.function import function_named as _function
from plugdnn.runtime.plan import Plan
from plugdnn.selection.explanation import algos, plugins
from plugdnn.tensors.dtypes import (
    DType,
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int32,
    int64,
    qfloat8_e4m3,
    qfloat8_e5m2,
    qint4,
    qint8,
    qint32,
    quint4,
    quint8,
    uint8,
)
from plugdnn.tensors.tensor import Spec, Tensor
from plugdnn.version import __version__ as __version__

if TYPE_CHECKING:
    from plugdnn.graph.model import Model
    from plugdnn.graph.quantization.quantizer import quantize
    from plugdnn.loading import load
    from plugdnn.workloads.tuning import tune

# These are built on the engine, so each is imported when it is first used.
_LAZY = {
    "Model": "plugdnn.graph.model",
    "load": "plugdnn.loading",
    "quantize": "plugdnn.graph.quantization.quantizer",
    "tune": "plugdnn.workloads.tuning",
}

conv = _function("conv")
conv_transpose = _function("conv_transpose")
conv_backward_data = _function("conv_backward_data")
conv_backward_weights = _function("conv_backward_weights")
inner_product = _function("inner_product")
inner_product_backward_data = _function("inner_product_backward_data")
inner_product_backward_weights = _function("inner_product_backward_weights")
matmul = _function("matmul")
relayout = _function("relayout")

__all__ = [
    "ArgumentError",
    "Binary",
    "DType",
    "DTypeError",
    "DeviceError",
    "Eltwise",
    "Error",
    "Function",
    "LayoutError",
    "Model",
    "NoAlgorithmError",
    "PerformanceWarning",
    "Plan",
    "QuantizationWarning",
    "ShapeError",
    "Spec",
    "Tensor",
    "algos",
    "bfloat16",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "float16",
    "float32",
    "float64",
    "inner_product",
    "inner_product_backward_data",
    "inner_product_backward_weights",
    "int8",
    "int32",
    "int64",
    "load",
    "matmul",
    "operator",
    "options",
    "plugins",
    "qfloat8_e4m3",
    "qfloat8_e5m2",
    "qint4",
    "qint8",
    "qint32",
    "quantize",
    "quint4",
    "quint8",
    "relayout",
    "tune",
    "uint8",
]  # fmt: skip


if not TYPE_CHECKING:  # A type checker would take every misspelt name for a lazy one.

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'plugdnn' has no attribute {name!r}")
        with _delaying_fork():
            return globals().setdefault(name, getattr(import_module(_LAZY[name]), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
