"""plugdnn for PyTorch: operators with autograd, and whole models in float or int8."""

from plugdnn.extras import require

require("torch", "plugdnn.torch")
from plugdnn.torch.exporting import export
from plugdnn.torch.functional import conv, conv_transpose, linear
from plugdnn.torch.modules import accelerate, decelerate
from plugdnn.torch.quantized.migration import register_old_names
from plugdnn.torch.quantized.module import QuantizedModule
from plugdnn.torch.quantized.quantization import quantize, report

register_old_names(QuantizedModule)

__all__ = [
    "QuantizedModule",
    "accelerate",
    "conv",
    "conv_transpose",
    "decelerate",
    "export",
    "linear",
    "quantize",
    "report",
]
