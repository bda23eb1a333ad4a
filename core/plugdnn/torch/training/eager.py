"""Calls that nothing is tracing, which go round the dispatcher.

Eager training on a GPU waits for the host, and a Python operator's trip through the dispatcher
takes longer than most kernels. So all that follows from how the tensors lie is worked out once,
and a later call only allocates and launches. Nothing here holds data: weights are read every time.
"""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

import plugdnn as dnn
from plugdnn.backend import get_options
from plugdnn.torch import internals
from plugdnn.torch.training import fallback, kernels, operators
from plugdnn.torch.training.derivatives import derivative
from plugdnn.torch.training.kernels import Geometry, Tensors, is_channels_last
from plugdnn.torch.training.launches import BoundLaunch, guard
from plugdnn.torch.training.operators import AUTOCAST_DTYPES, Activation
from plugdnn.torch.training.routes import is_eager

MOST_ALIKE = 8  # ways for tensors of the same shapes to lie, that are remembered at once


class EagerPlan:
    """Runs all calls that it `takes`, under the options that it was made under."""

    def __init__(
        self,
        name: str,
        tensors: Tensors,
        geometry: Geometry,
        activation: Activation,
        avoids_last_resort: bool = False,
    ) -> None:
        x, w, bias, _ = tensors
        self.name, self.geometry, self._guard = name, geometry, guard(tensors)
        self.activation = dnn.Eltwise(activation) if isinstance(activation, str) else activation
        self.bias_dtype = None if bias is None else bias.dtype
        # A GPU's gradients run on another thread, which does not see `with dnn.options(...)`.
        options = asdict(get_options()) | {"threads": get_options().threads or None}
        self.options = options | {"algo": None}
        self.avoids_last_resort = avoids_last_resort and not get_options().algo
        self.is_declined = False  # An accelerated layer leaves such calls to PyTorch.
        self.gradients: list[Gradients] = []

        self.device_type = kind = "cuda" if x.is_cuda else "cpu"
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.takes = self._takes_under_autocast if self.autocast else self._guard
        x_dtype, w_dtype = (
            self.autocast if self.autocast and t.dtype in AUTOCAST_DTYPES else t.dtype
            for t in (x, w)
        )
        self.casts_data = bool(self.autocast) and (x.dtype != x_dtype or tensors[3] is not None)
        self.cast = None
        if w.dtype != w_dtype:
            convert = partial(dnn.relayout, **self.options)
            self.cast = BoundLaunch(convert, w.shape, w_dtype, is_channels_last(w))
        shape = kernels.output_shape(name, x.shape, w.shape, geometry)
        self.y = shape, x_dtype, is_channels_last(x) or is_channels_last(w)
        self.dx = x.shape, x_dtype, is_channels_last(x)
        self.dw = w.shape, w.dtype, is_channels_last(w)
        self.sum = partial(kernels.layer(name, geometry), **options)
        self.whole = BoundLaunch(partial(self.sum, activation=self.activation), *self.y)
        self.has_gradients = any(t is not None and t.requires_grad for t in tensors)

    def _takes_under_autocast(self, tensors: Tensors) -> bool:
        """The guard sees that autocast is on, but not its dtype."""
        return self._guard(tensors) and self.autocast is torch.get_autocast_dtype(self.device_type)

    def is_slow(self, tensors: Tensors) -> bool:
        """Whether the forward pass would run on a last-resort kernel."""
        with torch.no_grad():
            x, w = operators.cast(tensors[:2], self.autocast) if self.autocast else tensors[:2]
            return self.whole.is_last_resort(x, w, *tensors[2:])

    def run(self, x: Tensor, w: Tensor, bias: Any, z: Any) -> Tensor:
        if self.casts_data:  # Kernels read a bias of any float type.
            x, z = operators.cast((x, z), self.y[1])
        if not (self.has_gradients and torch.is_grad_enabled()):
            return self.whole(x, self.cast(w) if self.cast else w, bias, z)
        y: Tensor = _apply(x, w, bias, z, self)
        return y


class Gradients:
    """A layer's backward passes whose dy and saved tensors lie as these do."""

    def __init__(self, layer: EagerPlan, tensors: Tensors) -> None:
        self.guard, geometry = guard(tensors), layer.geometry
        self.rule = layer.activation and derivative(layer.activation)
        self.is_transposed = layer.name == "conv_transpose"
        if self.is_transposed:
            find_dx = kernels.layer("conv", geometry)
        else:
            find_dx = kernels.gradient("backward_data", layer.dx[0], geometry)
        find_dw = kernels.gradient("backward_weights", layer.dw[0], geometry)
        self.sum = BoundLaunch(layer.sum, *layer.y)
        self.dx: Any = BoundLaunch(partial(find_dx, **layer.options), *layer.dx)
        self.dw: Any = BoundLaunch(partial(find_dw, **layer.options), *layer.dw)
        if layer.avoids_last_resort:
            self._avoid_last_resort(layer, *tensors)

    def _avoid_last_resort(self, layer: EagerPlan, dy: Tensor, x: Any, w: Any) -> None:
        geometry = layer.geometry
        if w is not None and self.dx.is_last_resort(dy, w):
            data_gradient = partial(fallback.backward_data, shape=layer.dx[0])
            self.dx = partial(
                fallback.forward if self.is_transposed else data_gradient, geometry=geometry
            )
        if x is not None and self.dw.is_last_resort(*((dy, x) if self.is_transposed else (x, dy))):
            self.dw = partial(fallback.backward_weights, shape=layer.dw[0], geometry=geometry)


def _gradients(layer: EagerPlan, tensors: Tensors) -> Gradients | None:
    """None if this pass is itself recorded or traced. dy may lie in any way."""
    if torch.is_grad_enabled() or is_compiling() or internals.dual_level() >= 0:
        return None
    for known in layer.gradients:
        if known.guard(tensors):
            return known
    if not is_eager(*tensors):
        return None
    layer.gradients = [known := Gradients(layer, tensors), *layer.gradients][:MOST_ALIKE]
    return known


class PlugdnnFunction(torch.autograd.Function):
    """Casts w itself and writes dw in w's own dtype, which spares autocast a node and a kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, z: Any, layer: EagerPlan) -> Tensor:
        cast = layer.cast(w) if layer.cast else w
        y = layer.whole(x, cast, bias, z)
        saved = operators.to_save((x, cast, bias, z), y, layer.activation, ctx.needs_input_grad)
        ctx.save_for_backward(*saved)
        ctx.layer, ctx.uncast = layer, w if layer.cast else None
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, cast, *more = ctx.saved_tensors
        layer, needs = ctx.layer, ctx.needs_input_grad
        if (find := _gradients(layer, (dy, x, cast, *more))) is None:
            if ctx.uncast is not None and cast is not None:  # Second gradients must reach w.
                cast = cast + (ctx.uncast - ctx.uncast.detach()).to(cast.dtype)
            settings = layer.name, layer.geometry, layer.activation, (layer.dx[::2], layer.dw[::2])
            with dnn.options(**layer.options):
                return operators.layer_gradients(*settings, (x, cast, *more), needs, dy)
        if rule := find.rule:
            dy = rule.apply(dy, more[0] if rule.takes_output else find.sum(x, cast, *more))
        return (
            find.dx(dy, cast) if needs[0] else None,
            (find.dw(dy, x) if find.is_transposed else find.dw(x, dy)) if needs[1] else None,
            operators.channel_sums(dy, layer.bias_dtype) if needs[2] else None,
            dy if needs[3] else None,
            None,
        )


_apply = internals.unchecked_apply(PlugdnnFunction)  # `is_eager` has ruled out torch.func.
