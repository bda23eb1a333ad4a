"""plugdnn for ONNX: `onnx.reference.ReferenceEvaluator(model, new_ops=plugdnn.onnx.OPS)`."""

from plugdnn.extras import require

require("onnx", "plugdnn.onnx")
from plugdnn.onnx import nodes

OPS = [
    nodes.Conv,
    nodes.ConvInteger,
    nodes.QLinearConv,
    nodes.ConvTranspose,
    nodes.Gemm,
    nodes.MatMul,
    nodes.MatMulInteger,
    nodes.QLinearMatMul,
]

__all__ = ["OPS"]
