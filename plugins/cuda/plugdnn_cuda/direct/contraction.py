"""Each operator as the one sum of products that direct.cu computes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

from plugdnn.backend import (
    Axis,
    Convolution,
    Fused,
    Operand,
    PooledConvolution,
    Problem,
    Tail,
    WeightGradient,
    Window,
    spatial_axes,
)
from plugdnn_cuda.runtime.arguments import address_strides

Strides = tuple[int, ...]


class TapLoop(NamedTuple):
    """position = (out[driver] * out_step + tap * tap_step - before) / divide, within `size`."""

    driver: int
    size: int
    taps: int
    x_stride: int
    w_stride: int
    out_step: int = 0
    tap_step: int = 1
    before: int = 0
    divide: int = 1


class PoolLoop(NamedTuple):
    """A pooling window along one axis of `size` sums."""

    size: int
    taps: int
    stride: int
    before: int


@dataclass(frozen=True)
class Contraction:
    """`x`, `w` and `out` name the operands. Strides run along the output's axes."""

    x: str
    w: str | None
    x_strides: Strides
    w_strides: Strides = ()
    channels: int = 1
    channel_strides: tuple[int, int] = (0, 0)  # of x and w, along the sum
    space: list[TapLoop] = field(default_factory=list)
    channel_axis: int = 1
    group_size: int = 1  # outputs along channel_axis
    group_strides: tuple[int, int] = (0, 0)
    out: str = "out"
    pool: tuple[PoolLoop, ...] = ()


def contractions(problem: Problem) -> list[Contraction]:
    """One for each output."""
    if isinstance(problem, Tail):
        return [
            Contraction("x", None, address_strides(problem.x), channel_axis=problem.channel_axis)
        ]
    if isinstance(problem, WeightGradient):
        return [_weight_gradient(problem), *([_bias_gradient(problem.dy)] if problem.dbias else [])]
    if isinstance(problem, PooledConvolution):
        return [_pooled_convolution(problem)]
    if isinstance(problem, Convolution):
        return [_convolution(problem)]
    return [_product(cast(Fused, problem))]


def _product(problem: Fused) -> Contraction:
    xs, ws, w = address_strides(problem.x), address_strides(problem.w), problem.w
    if problem.operator == "inner_product":
        space = [TapLoop(-1, n, n, *pair) for n, *pair in zip(w.shape, xs, ws, strict=True)][2:]
        return Contraction("x", "w", (xs[0], 0), (0, ws[0]), w.shape[1], (xs[1], ws[1]), space)
    if problem.operator == "inner_product_backward_data":
        return Contraction("dy", "w", xs[:1], (0, *ws[1:]), w.shape[0], (xs[1], ws[0]))
    return _matmul(problem, xs, ws)


def _axes(window: Window, x: Operand, y: Operand) -> list[Axis]:
    return [axis.in_weight_order() for axis in spatial_axes(window, x.shape[2:], y.shape[2:])]


def _convolution(problem: Convolution) -> Contraction:
    window, x, w = problem.window, problem.x, problem.w
    xs, ws = address_strides(x), address_strides(w)
    space = []
    for i, axis in enumerate(_axes(window, x, problem.out), start=2):
        loop = TapLoop(
            i, axis.size, axis.taps, xs[i], ws[i], axis.stride, axis.dilation, axis.before
        )
        if problem.is_transposed:
            loop = loop._replace(
                out_step=1, tap_step=-axis.dilation, before=-axis.before, divide=axis.stride
            )
        space.append(loop)
    inputs, outputs = problem.in_channels // window.groups, problem.out_channels // window.groups
    along_out, along_sum = ws[:2][::-1] if problem.is_transposed else ws[:2]
    w_group = inputs * ws[0] - outputs * ws[1] if problem.is_transposed else 0
    return Contraction(
        problem.inputs[0][0], "w", xs[:1], (0, along_out), inputs, (xs[1], along_sum), space,
        group_size=outputs, group_strides=(inputs * xs[1], w_group),
    )  # fmt: skip


def _pooled_convolution(problem: PooledConvolution) -> Contraction:
    sizes, window = problem.sum_sizes, problem.pool
    unpooled = problem.with_operands(out=problem.out.like((*problem.out.shape[:2], *sizes)))
    befores = (before for before, _ in window.padding)
    pool = tuple(map(PoolLoop, sizes, window.kernel, window.stride, befores))
    return replace(_convolution(unpooled), pool=pool)


def _weight_gradient(problem: WeightGradient) -> Contraction:
    """The sum runs over the batch and dy's positions, and the filter's taps are outputs."""
    x, dy, window = problem.x, problem.dy, problem.window
    xs, dys = address_strides(x), address_strides(dy)
    over_batch = x.shape[0], (xs[0], dys[0])
    if window is None:
        return Contraction("x", "dy", (0, *xs[1:]), (dys[1],), *over_batch, channel_axis=0)
    space = [
        TapLoop(i, axis.size, axis.outputs, xs[i], dys[i], axis.dilation, axis.stride, axis.before)
        for i, axis in enumerate(_axes(window, x, dy), start=2)
    ]
    outputs, inputs = problem.out.shape[0] // window.groups, problem.out.shape[1]
    return Contraction(
        "x", "dy", (0, xs[1]), (dys[1],), *over_batch, space,
        channel_axis=0, group_size=outputs, group_strides=(inputs * xs[1], 0),
    )  # fmt: skip


def _bias_gradient(dy: Operand) -> Contraction:
    strides = address_strides(dy)
    space = [TapLoop(-1, n, n, stride, 0) for n, stride in zip(dy.shape, strides, strict=True)]
    return Contraction(
        "dy",
        None,
        strides[1:2],
        (),
        dy.shape[0],
        (strides[0], 0),
        space[2:],
        channel_axis=0,
        out="dbias",
    )


def _matmul(problem: Fused, a: Strides, b: Strides) -> Contraction:
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    batch = problem.out.rank - len(rows) - len(columns)

    def batch_strides(strides: Strides) -> Strides:
        return (0,) * (batch - len(strides[:-2])) + strides[:-2]

    return Contraction(
        "a", "b", (*batch_strides(a), *rows), (*batch_strides(b), *(0,) * len(rows), *columns),
        problem.terms, (a[-1], b[-min(len(b), 2)]), channel_axis=problem.channel_axis,
    )  # fmt: skip
