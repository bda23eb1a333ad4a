"""cuda.conv.patches: a filter row that is as long as its stride becomes channels of one pixel."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from plugdnn.backend import (
    Context,
    Convolution,
    Layout,
    Native,
    Operand,
    Problem,
    Stage,
    Window,
    Wire,
    Wrapper,
    conversion,
)
from plugdnn_cuda.igemm.gemm import MOST_TMA_STRIDE
from plugdnn_cuda.runtime import driver

_SMALLEST_K_TILE = 32  # bytes


def _objections(problem: Convolution) -> Iterator[str]:
    window = problem.window
    if not _is_tiled(window, -1) or window.kernel[-1] == 1:
        yield f"needs filter rows as long as their stride, with no padding; got {window}"
    if window.groups > 1 or window.flip:
        yield f"needs one group and no flip; got {window}"


def _is_tiled(window: Window, axis: int) -> bool:
    """Whether the windows along this axis touch, and start at the first pixel."""
    touch = window.extents[axis] == window.kernel[axis] == window.stride[axis]
    return touch and window.padding[axis] == (0, 0)


def has_wide_patches(problem: Problem) -> bool:
    """Whether a row of a patch fills a K tile, which one of its pixels does not."""
    if problem.operator != "conv" or not isinstance(problem, Convolution):
        return False
    pixel_bytes = problem.x.shape[1] * problem.x.itemsize
    is_wide = pixel_bytes < _SMALLEST_K_TILE <= pixel_bytes * problem.window.kernel[-1]
    return is_wide and not any(_objections(problem))


class Patches(Wrapper[Convolution]):
    name = "cuda.conv.patches"
    summary = "Patches whose stride is their size, with each of their rows as one wide pixel"
    device = "cuda"
    priority = 69
    takes_float8 = True

    def unavailable(self) -> str | None:
        return driver.missing_gpu()

    def penalty(self, problem: Convolution) -> float:
        return 1 if has_wide_patches(problem) else 12

    def native(self, problem: Convolution, context: Context) -> Native:
        wide = {n: o.dtype.name.replace("int4", "int8") for n, o in problem.operands.items()}
        return Native(dtypes=wide)

    def preferred_layouts(
        self, problem: Convolution, free: Collection[str], context: Context
    ) -> dict[str, Layout]:
        rank = problem.x.rank
        images = (name for name in free if problem.operands[name].rank == rank)
        return dict.fromkeys(images, Layout.channels_last(rank))

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        return _objections(problem)

    def stages(self, problem: Convolution, variant: str, context: Context) -> Sequence[Stage]:
        window, taps = problem.window, problem.window.kernel[-1]
        folded = replace(
            window,
            kernel=(*window.kernel[:-1], 1),
            stride=(*window.stride[:-1], 1),
            dilation=(*window.dilation[:-1], 1),
        )
        operands, copies, wires = {}, [], {}
        for name, given in problem.inputs[:2]:
            dense, last = given, Layout.channels_last(given.rank)
            if not given.is_dense_in(last):
                dense, wires[name] = given.dense(last), Wire(f"{name}:channels last")
                ends = {"x": Wire(name), "out": wires[name]}
                copies.append(Stage(name, conversion(given, dense, problem.device), ends))
            operands[name] = _folded(dense, taps)
        inner = replace(problem, window=folded).with_operands(**operands)
        if problem.x.rank == 4 and _is_tiled(window, 0) and window.stride[0] > MOST_TMA_STRIDE:
            inner = _with_rows_apart(inner)
        return [*copies, Stage("main", inner, wires, main=True)]


def _folded(operand: Operand, taps: int) -> Operand:
    """A channels-last tensor, with each `taps` pixels of a row as one."""
    (first, channels, *space, width), strides = operand.shape, operand.logical_strides
    size = operand.itemsize
    steps = strides[0], size, *strides[2:-1], taps * channels * size
    return _last(operand.viewed((first, taps * channels, *space, width // taps), steps))


def _with_rows_apart(problem: Convolution) -> Convolution:
    """In 3-D, with a patch's rows on an axis of their own. TMA takes only short strides."""
    x, rows = problem.x, problem.window.kernel[0]
    image, channel, row, column = x.logical_strides
    shape = *x.shape[:2], x.shape[2] // rows, rows, x.shape[3]
    operands = {
        name: _last(operand.with_unit_axes(2 if name == "w" else 3, 1))
        for name, operand in problem.operands.items()
        if operand.rank == 4
    }
    operands["x"] = _last(x.viewed(shape, (image, channel, rows * row, row, column)))
    window = Window((1, rows, 1), (1,) * 3, ((0, 0),) * 3, (1,) * 3)
    return replace(problem, window=window).with_operands(**operands)


def _last(operand: Operand) -> Operand:
    return operand.relabelled(Layout.channels_last(operand.rank)) or operand
