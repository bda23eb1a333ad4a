"""Pooling and resizing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn import ArgumentError, ShapeError
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import Size, at_least, minimum, product, rounded
from plugdnn.onnx.call import Call, Unsupported, fixed, imports
from plugdnn.onnx.geometry import is_ceil_mode, window_geometry
from plugdnn.onnx.symbolic import as_ratio

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def _on_levels(x: Node, operation: Callable[[Node], Node]) -> Node:
    """These operators take bytes as quantised values, and no wider integers."""
    if x.dtype.is_float:
        return operation(x)
    if x.dtype.name not in ("int8", "uint8"):
        raise Unsupported(f"plugdnn has it for floats and bytes, but not for {x.dtype}")
    levels = ops.reinterpret(x, (dnn.qint8 if x.dtype.is_signed else dnn.quint8)(1))
    return ops.reinterpret(operation(levels), x.dtype)


@imports("MaxPool")
def _max_pool(call: Call) -> Node:
    return _on_levels(call.x, lambda x: pool(call, x, "max"))


@imports("AveragePool")
def _average_pool(call: Call) -> Node:
    return pool(call, call.x, "average")


def pool(call: Call, x: Node, kind: str, count_padding: bool = False) -> Node:
    kernel = tuple(call["kernel_shape"])
    if len(kernel) != x.rank - 2 or min(kernel, default=0) < 1:
        raise ShapeError(f"kernel_shape is {kernel}, and the input's shape {x.shape}.")
    window = window_geometry(call.attributes, x.shape[2:], kernel)
    axes = zip(kernel, window["dilation"], window["padding"], strict=True)
    if x.rank > 5 or any(at_least(side, (k - 1) * d + 1) for k, d, pair in axes for side in pair):
        raise Unsupported("it has more than three spatial axes, or windows of padding alone")
    is_ceil = is_ceil_mode(call.attributes)
    counts = count_padding or call.get("count_include_pad", 0)
    return call.make(
        "pool", x=x, kind=kind, size=kernel, ceil_mode=is_ceil, count_padding=counts, **window
    )


@imports("LpPool")
def _lp_pool(call: Call) -> Node:
    power = _power(call)
    mean = pool(call, call.compute("abs(x0) ** x1", call.x, power), "average", count_padding=True)
    if mean["ceil_mode"]:
        mean = _with_whole_windows(mean)
    return call.compute("(x0 * x1) ** x2", mean, int(np.prod(call["kernel_shape"])), 1 / power)


def _with_whole_windows(node: Node) -> Node:
    """Pads the ends that ceil mode reaches past, so that every mean has the same divisor."""
    axes = zip(node["padding"], node["size"], node["stride"], node["dilation"], strict=True)
    padding = [(a, minimum(b + stride - 1, (k - 1) * d)) for (a, b), k, stride, d in axes]
    return ops.remake(node, padding=padding, ceil_mode=False)


def _power(call: Call) -> int:
    if call["p"] < 1:
        raise ArgumentError(f"p must be positive; got {call['p']}.")
    return int(call["p"])


@imports("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Node:
    return global_pool(call, call.x, "max" if "Max" in call.op_type else "average")


def global_pool(call: Call, x: Node, kind: str) -> Node:
    if 3 <= x.rank <= 5:
        return call.make("pool", x=x, kind=kind)
    return ops.reduce(x, kind.replace("average", "mean"), range(2, x.rank), True, call.name)


@imports("GlobalLpPool")
def _global_lp_pool(call: Call) -> Node:
    powers = call.compute("abs(x0) ** x1", call.x, _power(call))
    total = ops.reduce(powers, "sum", range(2, powers.rank), True, call.name)
    return call.compute("x0 ** x1", total, 1 / _power(call))


@imports("Resize", "Upsample")
def _resize(call: Call) -> Node:
    x, is_old = call.x, call.op_type == "Upsample" or call.opset < 11
    mode = call.choice("mode", "nearest", "linear", "cubic")
    coordinates = call.choice("coordinate_transformation_mode", *_COORDINATES)
    rounding = call.choice("nearest_mode", *_ROUNDINGS)
    sizes, scales = _resized(call, 1 if is_old else 2)
    if is_old:
        coordinates, rounding = "asymmetric", "floor"
    if (mode, coordinates, rounding) == ("nearest", "tf_half_pixel_for_nn", "floor"):
        coordinates, rounding = "half_pixel", "round_prefer_ceil"  # It lies half a pixel further.
    is_shrunk = is_old and mode == "nearest" and scales and min(scales) < 1
    if mode == "cubic" or coordinates.startswith("tf_") or call.get("antialias") or is_shrunk:
        raise Unsupported("plugdnn resizes by nearest and linear rules, with no antialiasing")
    if mode == "linear" and not x.dtype.is_float:
        raise Unsupported("ONNX does not define how interpolated integers are rounded")

    changed = [a for a in range(x.rank) if sizes[a] != x.shape[a] or (scales and scales[a] != 1)]
    if not changed:
        return x
    if 3 <= x.rank <= 5 and changed[0] >= 2:
        changed = list(range(2, x.rank))
    if len(changed) > 3:
        raise Unsupported("it resizes more than three axes")
    kept = [axis for axis in range(x.rank) if axis not in changed]
    x = ops.permute(x, [*kept, *changed])
    outer = x.shape[: len(kept)]
    x = ops.reshape(x, (product(outer[:1]), product(outer[1:]), *x.shape[len(kept) :]))
    given = {"mode": mode, "coordinates": coordinates, "rounding": rounding}
    given |= {"size": [sizes[a] for a in changed], "scale": scales and [scales[a] for a in changed]}
    y = _on_levels(x, lambda x: call.make("resize", x=x, **given))
    return ops.permute(ops.reshape(y, (*outer, *y.shape[2:])), np.argsort([*kept, *changed]))


def _resized(call: Call, scales_index: int) -> tuple[list[Size], list[float] | None]:
    """Each axis's new size, and its scale unless that is just the ratio of the sizes."""
    shape = call.x.shape
    axes = call.axes(4, len(shape)) or range(len(shape))
    has_sizes = call.has(3) and call.input(3).size != 0
    given: list[Any] = call.sizes(3) if has_sizes else call.get("scales")
    if given is None:
        given = call.array(scales_index).astype(float).reshape(-1).tolist()
    if len(given) != len(axes):
        raise ShapeError(f"it has {len(given)} sizes or scales for {len(axes)} axes.")
    by_axis, sizes = dict(zip(axes, given, strict=True)), list(shape)
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if not has_sizes:
        scales = [by_axis.get(axis, 1.0) for axis in range(len(shape))]
        return [_scaled(size, scale) for size, scale in zip(shape, scales, strict=True)], scales
    if policy == "stretch":
        return [by_axis.get(axis, size) for axis, size in enumerate(shape)], None
    ratios = [fixed(by_axis[a], "a size") / fixed(shape[a], "the aspect ratio") for a in axes]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    for axis in axes:
        sizes[axis] = int(scale * fixed(shape[axis], "a size") + 0.5)
    return sizes, [scale if axis in axes else 1.0 for axis in range(len(shape))]


def _scaled(size: Size, scale: float) -> Size:
    if not 0 < scale < 1 << 31:
        raise ArgumentError(f"a scale must be positive; got {scale}.")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    over, under = scale.as_integer_ratio()
    # The product is a float32, which makes 10 * 0.7 give 7 although that scale is just under 0.7.
    return (size * over if as_ratio(scale) else rounded(size * over, 24)) // under
