"""A technique as an Algorithm. Its variants are tiles or, on WMMA, the instruction's shapes."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from plugdnn.backend import Context, Convolution, Layout, Native, Operand
from plugdnn_cuda.blocked.gemm import Filter, Gemm
from plugdnn_cuda.blocked.techniques import WMMA_SHAPES, Technique, Tile
from plugdnn_cuda.common.image_convolution import ImageConvolution
from plugdnn_cuda.common.images import Image, images_in
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.program import Packer, Program

_MOST_UNROLLED_COLUMNS = 16
_MOST_CHANNELS = 1 << 24
_KINDS = {4: "4-bit integers", 8: "8-bit integers", 32: "float32"}


def _is_writable(operand: Operand) -> bool:
    """Whether a thread can own whole bytes of it."""
    image = Image.of(operand)
    return image is not None and image.channel_run(8) * image.bits >= 8


class Blocked(ImageConvolution):
    """It reads x in its own layout, with any outer strides, and writes blocks of any size."""

    def __init__(self, technique: Technique) -> None:
        self._technique, self.name = technique, f"cuda.conv.{technique.name}"
        self.summary, self.priority = technique.summary, technique.priority

    def _is_loadable(self, x: Operand) -> bool:
        technique, image = self._technique, Image.of(x)
        if image is None or x.layout != technique.layout(x.rank):
            return False
        piece = 8 * technique.piece_bytes // technique.bits
        return image.channel_run(piece) == piece

    def native(self, problem: Convolution, context: Context) -> Native | None:
        own, rank = self._technique.layout(problem.x.rank), problem.x.rank
        written = {name: o for name, o in images_in(problem).items() if name != "x"}
        nibbles = any(operand.dtype.bits == 4 for operand in written.values())
        # Runs of nibbles must be whole bytes in both z and the output.
        fits = {
            name: _is_writable(o)
            and (
                not nibbles
                or (o.layout.block(1) % 2 == 0 and o.strides is None and o.alignment == 16)
            )
            for name, o in written.items()
        }
        readable = Filter.of(problem.w) is not None
        has_plain_bias = not problem.bias or (
            problem.bias.is_plain and problem.bias.is_element_aligned
        )
        if self._is_loadable(problem.x) and all(fits.values()) and readable and has_plain_bias:
            return None
        fallback = own if own.blocks or not nibbles else Layout(own.order, ((1, 8),))
        layouts = {
            n: o.layout if fits[n] else fallback
            for n, o in written.items()
            if not (fits[n] and o.is_plain)
        }
        if not problem.w.is_plain:
            layouts["w"] = problem.w.layout if readable else Layout.channels_last(rank)
        return Native({"x": own, **layouts}, alignment=16)

    def preferred_layouts(
        self, problem: Convolution, free: Collection[str], context: Context
    ) -> dict[str, Layout]:
        own = self._technique.layout(problem.x.rank)
        return dict.fromkeys(images_in(problem), own) | {"w": own}

    def limits(self, problem: Convolution, hardware: Hardware) -> Iterator[str]:
        technique, gemm = self._technique, Gemm(self._technique, problem)
        for name, operand in problem.inputs[:2]:
            if operand.dtype.bits != technique.bits or operand.dtype.is_float != (
                technique.bits == 32
            ):
                yield f"needs {name} in {_KINDS[technique.bits]}; got {operand.dtype.name}"
        if any(step.operand for step in problem.post_ops):
            yield "does not fuse Binary post-ops"
        if problem.window.groups > 1:
            yield f"needs one group; got {problem.window.groups}"
        if (
            2 * (gemm.sum_bytes + 128) * (gemm.padded_channels + 32) >= NARROW_LIMIT
            or problem.in_channels > _MOST_CHANNELS
        ):
            yield f"takes filters below 1 GiB, of up to 2^24 inputs; got {problem.w.shape}"
        if technique.unrolled and not self._tiles(gemm):
            across = gemm.across
            yield (
                f"unrolls rows of up to {_MOST_UNROLLED_COLUMNS} inputs; got {across.taps} taps at "
                f"stride {across.stride} and dilation {across.dilation}"
            )

    def rank(self, problem: Convolution, context: Context) -> float:
        is_outrun = context.options.allow_tf32 and self._technique.bits == 32
        return self.priority - 12 * (is_outrun or problem.terms > self._technique.most_terms)

    def _tiles(self, gemm: Gemm) -> list[Tile]:
        tiles, unrolled = self._technique.tiles, self._technique.unrolled
        return [t for t in tiles if not unrolled or gemm.input_columns(t) <= _MOST_UNROLLED_COLUMNS]

    def _ranked(self, gemm: Gemm, hardware: Hardware) -> list[Tile]:
        return sorted(self._tiles(gemm), key=lambda tile: gemm.cycles(tile, hardware))

    def tilings(self, problem: Convolution, hardware: Hardware) -> list[str]:
        if self._technique.engine == "by_wmma":
            return list(WMMA_SHAPES)
        return [str(tile) for tile in self._ranked(Gemm(self._technique, problem), hardware)]

    def packer(self, problem: Convolution) -> Packer | None:
        return Gemm(self._technique, problem).packer()

    def program(self, problem: Convolution, variant: str, hardware: Hardware) -> Program:
        gemm = Gemm(self._technique, problem)
        if variant in WMMA_SHAPES:
            return gemm.program(self._ranked(gemm, hardware)[0], WMMA_SHAPES[variant], hardware)
        tile = next(tile for tile in self._technique.tiles if str(tile) == variant)
        return gemm.program(tile, 16, hardware)
