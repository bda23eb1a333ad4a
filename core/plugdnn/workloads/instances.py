"""A layer in one direction, dtype and layout on one device, with seeded random data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import cached_property
from plugdnn.workloads.layers import DTypes, Layer, Sizes

DIRECTIONS = ("forward", "backward_data", "backward_weights")
_DIRECTION_NAMES = {
    "fwd": "forward", "fwd_b": "forward", "fwd_d": "forward", "fwd_i": "forward",
    "bwd_d": "backward_data", "bwd_w": "backward_weights", "bwd_wb": "backward_weights",
}  # fmt: skip
_DTYPE_NAMES = {
    "f32": "float32", "f16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp16": "float16",
    "s8": "int8", "u8": "uint8", "s4": "int4", "u4": "uint4", "s32": "int32",
    "float8": "float8_e4m3", "fp8": "float8_e4m3", "float8_e4m3fn": "float8_e4m3",
}  # fmt: skip
_FLOATS = {dtype.name: dtype for dtype in (dnn.float32, dnn.float16, dnn.bfloat16, dnn.float64)}
_FAMILIES = {
    family.name.removeprefix("q"): family
    for family in (dnn.qint8, dnn.quint8, dnn.qint4, dnn.quint4, dnn.qfloat8_e4m3, dnn.qfloat8_e5m2)
}
_POOL = 1_000_003  # Large tensors repeat their random values with this period, a prime.
_LARGEST = 1 << 32  # elements of one tensor


def instances(
    layers: Iterable[Layer],
    dtype: object = None,
    layout: str = "any",
    direction: str = "forward",
    device: object = "cpu",
) -> list[LayerInstance]:
    """An instance for each layer that has this direction: only conv and inner_product go backward.

    `dtype` is a name such as "float16" or "uint8", or three, for x, w and the output, as in
    "uint8:int4:float32". By default it is the layer's own, or else float32.
    """
    spelt = str(direction).strip().lower().replace("-", "_")
    spelt = _DIRECTION_NAMES.get(spelt, spelt)
    if spelt not in DIRECTIONS:
        raise dnn.ArgumentError(
            f"there is no direction {direction!r}. Use one of: {', '.join(DIRECTIONS)}."
        )
    names = None if dtype is None else dtype_names(dtype)
    if names and spelt != "forward" and not {*names} <= {*_FLOATS}:
        raise dnn.DTypeError(
            f"gradients take floats; got {dtype}. Use float32, float16 or bfloat16."
        )
    return [
        LayerInstance(
            layer, _dtypes(layer, names), str(layout or "any").strip(), spelt, str(device)
        )
        for layer in layers
        if spelt == "forward" or layer.operator in ("conv", "inner_product")
    ]


def dtype_names(dtype: object) -> list[str]:
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)
    text = str(name).removeprefix("torch.")
    parts = (part.strip().removeprefix("q") for part in text.lower().split(":"))
    names = [_DTYPE_NAMES.get(part, part) for part in parts]
    known = [*_FLOATS, *_FAMILIES]
    if len(names) == 1:  # Weights are signed, as nearly every quantiser makes them.
        names = [names[0], names[0].removeprefix("u"), names[0]]
    if len(names) != 3 or not {*names[:2]} <= {*known} or names[2] not in (*known, "int32"):
        raise dnn.DTypeError(
            f"{text!r} is not a dtype. Use one of {', '.join(known)}, or three for x, w and the "
            "output, as in uint8:int8:float32."
        )
    return names


def _dtypes(layer: Layer, names: list[str] | None) -> DTypes:
    """With scales that spread the outputs of random data over their range."""
    axis = {"conv_transpose": 1, "matmul": len(layer.w_shape) - 1}.get(layer.operator, 0)
    if names:
        x, w, out = map(_usual_form, names)
        w = replace(w, axis=axis) if w.is_quantised and layer.has_weights else w
    else:
        x, w, out = layer.dtypes or (dnn.float32,) * 3
    channels = min(layer.w_shape[axis], _POOL) if w.per_channel else 1
    spread = np.linspace(0.7, 1.3, channels) / math.sqrt(layer.terms)
    return _scaled(x, 1.0), _scaled(w, spread, axis), _scaled(out, 1.5)


def _usual_form(name: str) -> dnn.DType:
    """Unsigned types have a zero point, and signed ones have none."""
    if name in _FAMILIES:
        return _FAMILIES[name](1.0, int(name.startswith("u")))
    return _FLOATS.get(name, dnn.int32)


def _scaled(form: dnn.DType, size: Any, axis: int = 0) -> dnn.DType:
    if not form.is_quantised:
        return form
    levels = form.highest - form.lowest + 1
    zero_point = (form.lowest + levels * 7 // 16) * form.has_zero_point
    return _FAMILIES[form.name.removeprefix("q")](size * 4 / levels, zero_point, axis)


@dataclass(frozen=True)
class LayerInstance:
    """`plan()` gives a plan, which takes `**inputs(plan)` and gives `expected()`."""

    layer: Layer
    dtypes: DTypes
    layout: str = "any"  # of the activations
    direction: str = "forward"
    device: str = "cpu"

    @property
    def function(self) -> dnn.Function:
        suffix = "" if self.direction == "forward" else f"_{self.direction}"
        return dnn.operator(self.layer.operator + suffix)

    def plan(self, **options: Any) -> dnn.Plan:
        return self.function.plan(**self.arguments(), **options)

    def explain(self, **options: Any) -> Any:
        return self.function.explain(**self.arguments(), **options)

    def arguments(self) -> dict[str, Any]:
        """For `function.plan`: weights and bias as data on the device, and Specs for the rest."""
        arguments = self._parameters()
        for name, (shape, dtype) in self._operands.items():
            if self._is_constant(name):
                arguments[name] = self._on_device(name)
            else:
                layout = "any" if name == "w" else self._layout_for(len(shape))
                arguments[name] = dnn.Spec(shape, dtype, layout, self.device)
        return arguments

    def inputs(self, plan: dnn.Plan) -> dict[str, dnn.Tensor]:
        """New copies, on the device and in the plan's layouts, of all that a call of it passes."""
        groups = self.layer.groups
        return {
            name: dnn.relayout(self._on_device(name), spec.layout, groups=groups)
            for name, spec in plan.inputs.items()
        }

    def output(self, plan: dnn.Plan) -> dnn.Tensor:
        """For out=. It holds one value throughout, which shows wherever nothing is written."""
        spec = plan.output
        poison = np.full(
            spec.shape, 5 if spec.dtype.holds_integers else np.nan, spec.dtype.unpacked
        )
        filled = _tensor(poison, spec.dtype).to(self.device)
        out: dnn.Tensor = dnn.relayout(filled, spec.layout, groups=self.layer.groups)
        return out

    def expected(self, samples: list[int] | None = None) -> Any:
        """The reference's stored output values, for all of the batch or for these samples."""
        arguments = self._parameters()
        for name in self._operands:
            values = self._values(name)
            if samples is not None and name not in ("w", "bias") and not self._is_constant(name):
                values = values[samples]
            arguments[name] = _tensor(values, self._operands[name][1])
        if samples is not None and "x_shape" in arguments:
            arguments["x_shape"] = (len(samples), *self.layer.x_shape[1:])
        return self.function(**arguments, algo="reference.*", strategy="heuristic").numpy()

    @property
    def samples_are_independent(self) -> bool:
        """Whether `expected` can compute part of the batch."""
        return self.direction != "backward_weights" and self.layer.operator != "matmul"

    @cached_property
    def _operands(self) -> Mapping[str, tuple[Sizes, dnn.DType]]:
        layer, (x_dtype, w_dtype, out_dtype) = self.layer, self.dtypes
        x, w, y = (layer.x_shape, x_dtype), (layer.w_shape, w_dtype), (layer.out_shape, out_dtype)
        if (most := max(math.prod(shape) for shape, _ in (x, w, y))) > _LARGEST:
            raise dnn.ShapeError(
                f"one tensor has {most} elements; a workload's may have {_LARGEST}. "
                "Check the sizes, or use a smaller batch."
            )
        if self.direction != "forward":
            dy = (layer.out_shape, x_dtype)
            return {"dy": dy, "w": w} if self.direction == "backward_data" else {"x": x, "dy": dy}
        found = {"a": x, "b": w} if layer.operator == "matmul" else {"x": x, "w": w}
        if layer.bias:
            channels = layer.out_shape[-1 if layer.operator == "matmul" else 1]
            sums = dnn.int32 if x_dtype.holds_integers else dnn.float32
            found["bias"] = (channels,), x_dtype if x_dtype.is_float else sums
        return found | ({"z": y} if layer.residual and out_dtype != dnn.int32 else {})

    def _parameters(self) -> dict[str, Any]:
        layer, parameters = self.layer, dict(self.layer.parameters)
        if self.direction == "forward":
            is_raw = self.dtypes[2] == dnn.int32
            parameters["activation"] = None if is_raw else layer.activation
        elif layer.operator == "conv":
            name = "x_shape" if self.direction == "backward_data" else "w_shape"
            parameters[name] = getattr(layer, name)
        return parameters | {"out_dtype": self.dtypes[2]}

    def _is_constant(self, name: str) -> bool:
        """Training changes the weights on every step, so gradients take them at run time."""
        return self.direction == "forward" and self.layer.has_weights and name in ("w", "b", "bias")

    def _layout_for(self, rank: int) -> str:
        """A matrix, such as a classifier's input, has no use for an image's layout."""
        is_image = rank > 2 and self.layer.operator != "matmul"
        if not is_image:
            return "any"
        space = "DHW"[5 - rank :]
        plain = {"NCHW": f"NC{space}", "NHWC": f"N{space}C"}
        return plain.get(self.layout.upper(), self.layout)

    def _on_device(self, name: str) -> dnn.Tensor:
        return _tensor(self._values(name), self._operands[name][1]).to(self.device)

    def _values(self, name: str) -> Any:
        """In logical order: normal floats, or quantised values over their whole range."""
        (shape, dtype), rng = self._operands[name], np.random.default_rng(list(name.encode()))
        count = min(math.prod(shape), _POOL)
        pool: Any
        if dtype.is_float:
            pool = rng.standard_normal(count, np.float32)
            pool /= math.sqrt(self.layer.terms) if name in ("w", "b") else 1
        elif dtype.bits == 32:
            reach = 2 ** (self.dtypes[0].bits + self.dtypes[1].bits - 4)
            pool = rng.integers(-reach, reach, count)
        else:
            pool = rng.integers(dtype.lowest, dtype.highest, count, endpoint=True)
        return np.resize(pool.astype(dtype.unpacked), shape)


def _tensor(values: Any, dtype: dnn.DType) -> dnn.Tensor:
    if dtype.bits >= 8:
        return dnn.Tensor(values, dtype=dtype)
    wide = dnn.Tensor(values, dtype=dtype.stored_as("qint8" if dtype.is_signed else "quint8"))
    packed: dnn.Tensor = dnn.relayout(wide, dtype=dtype)
    return packed
