"""Pooling and resizing."""

from __future__ import annotations

import re
from typing import Any

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.torch.importer import scalars
from plugdnn.torch.importer.converter import AtenCall, batched, converts, fixed, per_axis, require


def _of_each_rank(*patterns: str) -> list[str]:
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


def _rank(call: AtenCall) -> int:
    return int(re.findall(r"(\d)d", call.operator)[0])


def _sliding(call: AtenCall, x: Node, size: Any, stride: Any, padding: Any, **more: Any) -> Node:
    rank = _rank(call)
    size = per_axis(size, rank)
    if size == x.shape[-rank:] and not any(per_axis(padding, rank)):
        window: dict[str, Any] = {"kind": more["kind"], "output_size": 1}
    else:
        steps = fixed(per_axis(stride or size, rank))
        window = {
            "size": fixed(size),
            "stride": steps,
            "padding": fixed(per_axis(padding, rank)),
            **more,
        }
    return batched(x, rank, lambda x: call.make("pool", x=x, **window))


@converts(*_of_each_rank("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(
    call: AtenCall, x: Node, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Node] | Node:
    steps = per_axis(dilation, _rank(call))
    y = _sliding(call, x, size, stride, padding, kind="max", dilation=steps, ceil_mode=ceil_mode)
    return [y] if call.operator.endswith("indices") else y


@converts(*_of_each_rank("avg_pool{}d"))
def _average_pool(
    call: AtenCall, x: Node, size: Any, stride: Any, padding: Any, ceil_mode: bool,
    count_padding: bool, divisor: int | None = None,
) -> Node:  # fmt: skip
    require(divisor is None)
    settings = {"ceil_mode": ceil_mode, "count_padding": count_padding}
    return _sliding(call, x, size, stride, padding, kind="average", **settings)


@converts(*_of_each_rank("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d"))
def _adaptive_pool(call: AtenCall, x: Node, size: Any) -> list[Node] | Node:
    kind, size = "max" if "max" in call.operator else "average", per_axis(size, _rank(call))
    require(0 not in size)
    y = x
    if size != x.shape[-len(size) :]:
        y = batched(x, len(size), lambda x: call.make("pool", x=x, kind=kind, output_size=size))
    return [y] if kind == "max" else y


@converts(*_of_each_rank("upsample_nearest{}d", "_upsample_nearest_exact{}d"))
def _nearest(call: AtenCall, x: Node, size: Any, *scales: Any) -> Node:
    coordinates = "half_pixel" if "exact" in call.operator else "asymmetric"
    return _resize(call, x, size, scales, "nearest", coordinates)


@converts("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
def _linear(call: AtenCall, x: Node, size: Any, align_corners: bool, *scales: Any) -> Node:
    return _resize(
        call, x, size, scales, "linear", "align_corners" if align_corners else "half_pixel"
    )


def _resize(call: AtenCall, x: Node, size: Any, scales: Any, mode: str, coordinates: str) -> Node:
    """The scales come as one list or None, or else each by itself."""
    require(x.size != 0)
    scales = scales[0] if isinstance(scales[0], list | tuple) else scales
    scales = None if all(each is None for each in scales) else fixed(scales)
    if size is None:
        axes = zip(x.shape[2:], scales, strict=True)
        size = [_scaled(length, scale) for length, scale in axes]
    for length, wanted, scale in zip(x.shape[2:], size, scales or (), strict=False):
        # Where a size stays or doubles, some of PyTorch's kernels ignore the scale.
        is_whole = scale == int(scale) and wanted == length * int(scale)
        is_open = not isinstance(length, int) and 1 < scale < 3 and not is_whole
        require(is_whole or (wanted not in (length, 2 * length) and not (is_open and scale % 0.5)))
    scale = None if coordinates == "align_corners" else scales
    if not x.dtype.is_float:
        require(mode == "nearest" and x.dtype.bits == 8)
    source = x if x.dtype.is_float else ops.convert(x, dnn.float32)
    y = ops.make(
        "resize",
        None,
        call.name,
        x=source,
        size=size,
        mode=mode,
        coordinates=coordinates,
        scale=scale,
    )
    return ops.convert(y, x.dtype)


def _scaled(length: Any, scale: float) -> Any:
    if isinstance(length, int):
        return int(length * scale)
    return scalars.apply("floor", [scalars.apply("mul", [length, float(scale)])])
