"""plugdnn for PyTorch: operators with autograd, and whole models in float or int8."""

from plugdnn.extras import require

require("torch", "plugdnn.torch")
from plugdnn.torch.exporting import export
from plugdnn.torch.functional import conv, conv_transpose, linear
from plugdnn.torch.migration import register_old_names
from plugdnn.torch.modules import accelerate, decelerate
from plugdnn.torch.quantization import quantize

register_old_names()

__all__ = ["accelerate", "conv", "conv_transpose", "decelerate", "export", "linear", "quantize"]
