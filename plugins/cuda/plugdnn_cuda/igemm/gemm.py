"""A convolution, its transpose or its weight gradient, as the implicit GEMMs that compute it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import plugdnn
from plugdnn.backend import (
    Axis,
    Convolution,
    Layout,
    Operand,
    WeightGradient,
    Window,
    cached_property,
    merged_stride,
    phases,
    spatial_axes,
)
from plugdnn_cuda.common.epilogue import binary_operands
from plugdnn_cuda.common.images import AnyConvolution
from plugdnn_cuda.runtime.program import ceil_div

CHUNK_BYTES = 16
MOST_TMA_STRIDE = 8


def padded_size(axis: Axis) -> int:
    """Positions in a halo tile's image, where neighbouring rows share their padding."""
    return axis.size + max(axis.before, axis.after)


def allows_halo(axis: Axis) -> bool:
    return axis.stride == 1 and 0 <= min(axis.before, axis.after) <= axis.reach


def _axis_arguments(axis: Axis) -> dict[str, int]:
    """The fields of the kernels' Axis."""
    begin, end = axis.inner
    names = ("size", "outputs", "taps", "stride", "dilation", "before")
    borders = {"inner_begin": begin, "inner_end": end, "classes": 1 + axis.outputs - (end - begin)}
    return {name: getattr(axis, name) for name in names} | borders


def _without_unused_steps(axis: Axis) -> Axis:
    """A stride, dilation or padding that is never taken must not count against a limit."""
    return axis._replace(
        stride=axis.stride if axis.outputs > 1 else 1,
        dilation=axis.dilation if axis.taps > 1 else 1,
        before=axis.before if axis.taps else 0,
    )


@dataclass(frozen=True)
class Pass:
    """One GEMM. A strided transpose has one for each phase of the output."""

    axes: tuple[Axis, ...]  # innermost first

    @cached_property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @cached_property
    def classes(self) -> int:
        """Kinds of output pixel that differ in the taps that fall on padding."""
        return math.prod(_axis_arguments(axis)["classes"] for axis in self.axes)

    def grid(self, halo: bool) -> list[int]:
        """The positions along each axis that are rows of the GEMM."""
        return [padded_size(axis) if halo else axis.outputs for axis in self.axes]

    @cached_property
    def positions(self) -> tuple[int, int]:
        """The rows of one image, without a halo and with one."""
        return math.prod(self.grid(halo=False)), math.prod(self.grid(halo=True))

    @cached_property
    def halo_rows(self) -> int:
        """How many rows past its own the last tap of a row reads."""
        grid = self.grid(halo=True)
        return sum(axis.reach * math.prod(grid[:i]) for i, axis in enumerate(self.axes))

    @cached_property
    def tma_span(self) -> int:
        """An im2col tensor map has few bits for corners and offsets, fewer the more axes it has."""
        return 1 << (16, 8, 5)[len(self.axes) - 1]

    def suits_tma(self, halo: bool) -> bool:
        return all(
            a.stride <= MOST_TMA_STRIDE
            and a.reach < self.tma_span
            and 2 * max(abs(a.before), abs(a.after - a.reach), abs(a.after) * halo) < self.tma_span
            for a in self.axes
        )

    def arguments(self) -> list[dict[str, int]]:
        return [_axis_arguments(axis) for axis in (*self.axes, Axis(), Axis(), Axis())[:3]]


@dataclass(frozen=True)
class Gemm:
    """`x` is read through the window, and `y` has a pixel for each row: out or, in bwd_w, dy."""

    problem: AnyConvolution

    @cached_property
    def prop(self) -> str:
        if isinstance(self.problem, WeightGradient):
            return "bwd_w"
        return "bwd_d" if self.problem.is_transposed else "fwd"

    @cached_property
    def window(self) -> Window:
        assert self.problem.window
        return self.problem.window

    @cached_property
    def x(self) -> Operand:
        return self.problem.x

    @cached_property
    def y(self) -> Operand:
        return self.problem.operands["dy" if self.prop == "bwd_w" else "out"]

    @cached_property
    def z(self) -> Operand | None:
        return self.problem.operands.get("z")

    @cached_property
    def dims(self) -> int:
        return self.x.rank - 2

    @cached_property
    def images(self) -> int:
        return self.x.shape[0]

    @cached_property
    def inputs(self) -> int:
        return self.x.shape[1]

    @cached_property
    def outputs(self) -> int:
        return self.y.shape[1]

    @cached_property
    def group_inputs(self) -> int:
        return self.inputs // self.window.groups

    @cached_property
    def group_outputs(self) -> int:
        return self.outputs // self.window.groups

    @cached_property
    def band_multiple(self) -> int:
        """Bands of output channels start on its multiples, so no vector is longer.

        Vectors of 8 bytes cost less than tiles that straddle groups of 24 or 56.
        """
        has_nibbles = min(self.y.dtype.bits, (self.z or self.y).dtype.bits) < 8
        return 8 if self.group_outputs % 16 == 8 < self.group_outputs and not has_nibbles else 16

    @cached_property
    def pixel_words(self) -> int:
        """The 32-bit words that hold one pixel of a patch."""
        return ceil_div(self.inputs * self.x.dtype.bits, 32)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """By the names of problem strings, which are those of the forward convolution."""
        window = self.window
        source, result = (self.y, self.x) if self.prop == "bwd_d" else (self.x, self.y)
        found = {"mb": self.images, "g": window.groups}
        found |= {"ic": source.shape[1] // window.groups, "oc": result.shape[1] // window.groups}
        along = {
            "i": source.shape[2:],
            "o": result.shape[2:],
            "k": window.kernel,
            "s": window.stride,
            "p": [before for before, _ in window.padding],
            "d": [dilation - 1 for dilation in window.dilation],
        }
        for kind, values in along.items():
            padded = [int(kind not in "pd")] * (3 - self.dims) + list(values)
            found |= {kind + axis: size for axis, size in zip("dhw", padded, strict=True)}
        return found

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        if isinstance(self.problem, Convolution):
            found = phases(self.problem)
        else:
            found = [spatial_axes(self.window, self.x.shape[2:], self.y.shape[2:])]
        inner_first = (tuple(map(_without_unused_steps, reversed(axes))) for axes in found)
        return tuple(map(Pass, sorted(inner_first, key=lambda axes: [a.first_out for a in axes])))

    @cached_property
    def has_even_phases(self) -> bool:
        """Whether it has several, all with the same taps, so that equal shares of a GPU suit."""
        windows = {tuple(axis.taps for axis in which.axes) for which in self.passes}
        return len(self.passes) > 1 and len(windows) == 1 and self.passes[0].taps > 0

    @cached_property
    def is_flat(self) -> bool:
        """Whether it is one matrix product on evenly spaced pixels."""
        pointwise = all(axis.is_pointwise and axis.out_step == 1 for axis in self.passes[0].axes)
        binaries = (operand for operand in self.binaries.values() if operand.is_plain)
        tensors = (self.x, self.y, self.z or self.y, *binaries)
        even = all(pixel_pitch(tensor) is not None for tensor in tensors)
        return pointwise and even and len(self.passes) == 1

    @cached_property
    def binaries(self) -> dict[str, Operand]:
        """The tensors of Binary post-ops, broadcast to y's shape."""
        return {
            name: each.viewed(self.y.shape, each.logical_strides) if each.is_plain else each
            for name, each in binary_operands(self.problem).items()
        }

    def rows(self, which: Pass, halo: bool = False) -> int:
        return self.images * which.positions[halo]

    def width(self, outputs: int, band: int = 0) -> int:
        """The input channels, in whole chunks, that cover the groups of any tile of outputs.

        Tiles start afresh after every `band` outputs.
        """
        per_chunk, widest = 8 * CHUNK_BYTES // self.x.dtype.bits, self.inputs
        if self.window.groups > 1:
            # The pattern repeats once tiles, groups and chunks all line up again.
            band = band if 0 < band < self.outputs else outputs
            period, widest = math.lcm(band, self.group_outputs * per_chunk), 0
            for first in range(0, min(self.outputs, period), band):
                begin = first // self.group_outputs * self.group_inputs // per_chunk * per_chunk
                groups = ceil_div(min(first + band, self.outputs), self.group_outputs)
                widest = max(widest, groups * self.group_inputs - begin)
        return widest + -widest % per_chunk

    def mixes_groups(self, inputs: int, outputs: int) -> bool:
        """Whether such a tile reads channels of other groups, which it multiplies by zero."""
        ragged = self.group_outputs % outputs or self.group_inputs % inputs
        return self.window.groups > 1 and bool(ragged)


def in_bytes(tensor: Operand) -> Operand:
    """A channels-last 4-bit tensor as the bytes that hold it. Any other stays as it is."""
    if tensor.dtype.bits > 4 or tensor.layout != Layout.channels_last(tensor.rank):
        return tensor
    shape = (tensor.shape[0], ceil_div(tensor.shape[1], 2), *tensor.shape[2:])
    return replace(tensor, shape=shape, dtype=plugdnn.uint8)


def pixel_pitch(tensor: Operand) -> int | None:
    """The bytes from each pixel to the next, through all images, if they are always the same."""
    shape, strides = tensor.shape, in_bytes(tensor).logical_strides
    return merged_stride((shape[0], *shape[2:]), (strides[0], *strides[2:]))


def has_vectors(tensor: Operand, nbytes: int = CHUNK_BYTES) -> bool:
    """Whether its channels are adjacent, and each pixel starts on a multiple of `nbytes`."""
    if not (tensor := in_bytes(tensor)).is_plain:
        return False
    image, channel, *space = tensor.logical_strides
    adjacent = channel == tensor.itemsize or tensor.shape[1] == 1
    return adjacent and math.gcd(tensor.alignment, image, *space) % nbytes == 0


def has_narrow_images(x: Operand) -> bool:
    """Whether 32-bit offsets reach all of one image."""
    along = zip(x.shape[1:], x.logical_strides[1:], strict=True)
    return sum((size - 1) * abs(stride) for size, stride in along) < 1 << 31


def is_loadable(x: Operand) -> bool:
    """Whether 16-byte loads, and TMA, can read it."""
    if not has_vectors(x):
        return False
    strides = in_bytes(x).logical_strides
    steps = [strides[axis] for axis in (0, *range(2, x.rank)) if x.shape[axis] > 1]
    # A sole pixel counts only if a batch of them would.
    steps = steps or [x.shape[1] * x.dtype.bits // 8]
    return all(0 < step < 1 << 40 and step % CHUNK_BYTES == 0 for step in steps)
