"""Fast, fused convolution and inner product, in float, int8 and 4 bits, on your own arrays."""

from plugdnn.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    LayoutError,
    NoAlgorithmError,
    PerformanceWarning,
    ShapeError,
)
from plugdnn.extension.options import options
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
    qint4,
    qint8,
    qint32,
    quint4,
    quint8,
    uint8,
)
from plugdnn.tensors.tensor import Spec, Tensor
from plugdnn.tuning.distributed import tune

__version__ = "0.1.0"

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
    "ArgumentError", "Binary", "DType", "DTypeError", "DeviceError", "Eltwise", "Error", "Function",
    "LayoutError", "NoAlgorithmError", "PerformanceWarning", "Plan", "ShapeError", "Spec", "Tensor",
    "algos", "bfloat16", "conv", "conv_backward_data", "conv_backward_weights", "conv_transpose",
    "float16", "float32", "float64", "inner_product", "inner_product_backward_data",
    "inner_product_backward_weights", "int8", "int32", "matmul", "operator", "options", "plugins",
    "qint4", "qint8", "qint32", "quint4", "quint8", "relayout", "tune", "uint8",
]  # fmt: skip
