"""The modules of a quantised model. Between them, levels travel as uint8 tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import plugdnn as dnn

STATE_VERSION = 1
_MOST_PLANS = 16


class Levels(NamedTuple):
    """How a tensor is quantised."""

    scale: float
    zero_point: int

    @staticmethod
    def spanning(low: float, high: float) -> Levels:
        """Zero is always a level, so that padding and ReLU are exact."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max((high - low) / 255, 1e-12)
        return Levels(scale, round(-low / scale))


def _channels_last(rank: int) -> str:
    return f"N{'DHW'[5 - rank :]}C"


class _Quantised(nn.Module):
    """Keeps its scales in the state_dict, but out of the buffers, which .half() would round."""

    def __init__(self, **levels: Any) -> None:
        super().__init__()
        self._captured: set[dnn.Plan] = set()
        self.set_extra_state({"version": STATE_VERSION, **levels})

    def get_extra_state(self) -> dict[str, Any]:
        return self._state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise dnn.ArgumentError(
                f"this quantised model has format {state.get('version')}, and this plugdnn reads "
                f"{STATE_VERSION}. Quantise the float model again."
            )
        self._state = {k: tuple(v) if isinstance(v, Levels) else v for k, v in state.items()}
        self.dtypes = {k: dnn.quint8(*v) for k, v in self._state.items() if isinstance(v, tuple)}
        self.plans: dict[tuple[object, ...], dnn.Plan] = {}

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"plans": {}, "_captured": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.set_extra_state(self._state)

    def planned(self, x: Tensor, make: Callable[[], dnn.Plan], *traits: object) -> dnn.Plan:
        """A plan takes any batch, but its tiles suit only batches of about the planned size."""
        key = (x.device, x.dtype, x.shape[0].bit_length(), x.shape[1:], *traits)
        if (plan := self.plans.get(key)) is None:
            if len(self.plans) >= _MOST_PLANS:
                self.plans = {}
            plan = self.plans[key] = make()
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured.add(plan)  # The graph will read its packed weights.
        return plan


class Quantize(_Quantised):
    """Float to levels, laid out for a convolution or for a linear layer."""

    def __init__(self, out: Levels, for_convolution: bool) -> None:
        super().__init__(out=out)
        self.for_convolution = for_convolution

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor) -> Tensor:
        source = x.detach() if self.for_convolution else x.detach().reshape(-1, x.shape[-1])
        y = dnn.relayout(source, _channels_last(source.dim()), dtype=self.dtypes["out"]).array
        levels: Tensor = y.movedim(-1, 1) if self.for_convolution else y.view(x.shape)
        return levels


class Int8Layer(_Quantised):
    """A convolution or linear layer with its bias, residual and activation, in one kernel.

    z and the output are levels if `levels` has an entry for them, and floats otherwise. Both have
    their axes permuted by `order`, if there is one.
    """

    weight: Tensor
    bias: Tensor
    float_like: Tensor

    def __init__(
        self,
        operator: str,
        weight: Tensor,
        bias: Tensor,
        keywords: dict[str, Any],
        levels: dict[str, Levels],
        float_dtype: torch.dtype,
        order: tuple[int, ...],
    ) -> None:
        axis = int(operator == "conv_transpose")
        peaks = weight.abs().movedim(axis, 0).flatten(1).amax(1)
        # A channel's scale is coarse enough for its bias to fit in int32.
        biases = bias.view(-1, len(peaks)) / levels["x"].scale
        scale = torch.maximum(peaks / 127, biases.abs().amax(0) / 2**30).clamp_min(1e-20).float()
        super().__init__(weight_scale=scale.cpu(), **levels)
        self.operator, self.keywords, self.order = operator, keywords, order
        self._inverse_order = sorted(range(len(order)), key=order.__getitem__)
        steps = scale.view(-1, *(1,) * (weight.dim() - 1 - axis))
        self.register_buffer("weight", (weight / steps).round().to(torch.int8).contiguous())
        self.register_buffer("bias", (biases / scale).round().to(torch.int32).flatten())
        # It follows .half() and .float(), and so does a float output.
        self.register_buffer("float_like", weight.new_empty(0, dtype=float_dtype), persistent=False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        is_linear = self.operator == "inner_product"
        stored = x.reshape(-1, x.shape[-1]) if is_linear else x.movedim(1, -1)
        layout = _channels_last(stored.dim())
        operands = {"x": dnn.Tensor(stored, layout, self.dtypes["x"])}
        if z is not None:
            z = z.permute(self._inverse_order) if self.order else z
            z = z.reshape(-1, z.shape[-1]) if is_linear else z.movedim(1, -1)
            operands["z"] = dnn.Tensor(z, layout, self.dtypes.get("z"))
        traits = (t.dtype for t in (self.float_like, z) if t is not None)
        plan = self.planned(stored, lambda: self._plan(operands, layout), *traits)
        y: Tensor = plan(**operands).array
        y = y.view(*x.shape[:-1], y.shape[1]) if is_linear else y.movedim(-1, 1)
        return y.permute(self.order) if self.order else y

    def _plan(self, operands: dict[str, dnn.Tensor], layout: str) -> dnn.Plan:
        axis = int(self.operator == "conv_transpose")
        w = dnn.Tensor(self.weight, dtype=dnn.qint8(self._state["weight_scale"], axis=axis))
        specs = {n: dnn.Spec(t.shape, t.dtype, layout, t.device) for n, t in operands.items()}
        return dnn.operator(self.operator).plan(
            w=w, bias=self.bias, **specs, **self.keywords,
            out_dtype=self.dtypes.get("out", self.float_like.dtype), out_layout=layout,
        )  # fmt: skip

    def extra_repr(self) -> str:
        kinds = [f"{n}={'uint8' if n in self.dtypes else 'float'}" for n in ("x", "out")]
        settings = (f"{name}={value}" for name, value in self.keywords.items())
        return ", ".join([self.operator, str(tuple(self.weight.shape)), *kinds, *settings])


class MaxPool(nn.Module):
    """Levels order as their values do, so they are pooled as they are."""

    def __init__(self, name: str, *window: Any) -> None:
        super().__init__()
        # torch.compile cannot pass on FX's own kind of list.
        self.name = name
        self.window = tuple(tuple(part) if isinstance(part, list) else part for part in window)

    def forward(self, x: Tensor) -> Tensor:
        is_compiled = torch.compiler.is_compiling()
        pool = _fused_pool() if x.is_cuda and not is_compiled else _pool
        return pool(x, self.name, self.window)


def _pool(x: Tensor, name: str, window: tuple[Any, ...]) -> Tensor:
    """PyTorch pools only floats on a GPU. They hold every level exactly."""
    pooled: Tensor = getattr(torch, name)(x.float(), *window)
    return pooled.to(torch.uint8)


@cache
def _fused_pool() -> Callable[[Tensor, str, tuple[Any, ...]], Tensor]:
    """As three kernels, the pooling would take as long as all of a ResNet's convolutions."""
    return torch.compile(_pool)
