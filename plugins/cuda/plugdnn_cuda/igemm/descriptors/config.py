"""A kernel's configuration: a descriptor's fields, and the sizes that follow from them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from typing import Any

from plugdnn.backend import BINARY, cached_property
from plugdnn_cuda.igemm.descriptors.notation import (
    Specialisation,
    Tagged,
    Taps,
    Tile,
    flag,
    matching,
    number,
    one_of,
    set_of,
    tagged,
)
from plugdnn_cuda.runtime.compiler import ACTIVATIONS

FLOATS = ("f16", "bf16", "tf32", "f32", "f64")
FLOAT8S = ("e4m3", "e5m2")
NIBBLES = ("s4", "u4")
ARCHITECTURES = tuple(
    f"sm_{number}" for number in (75, 80, 86, 87, 88, 89, 90, "90a", 100, 103, 110, 120, 121)
)
# Bytes as they are multiplied, so 4 bits count as 1.
SIZES = {"s4": 1, "u4": 1, "s8": 1, "u8": 1, "f16": 2, "bf16": 2, "tf32": 4, "f32": 4, "s32": 4}
SIZES |= dict.fromkeys(FLOAT8S, 1)
INPUT_ALIGNMENTS = {"axb": 16, "axb8": 8, "axb4": 4, "axb2": 2, "axb1": 1}
GROUPED_PIXELS = ("rgb", "grey")  # A patch loads these by the words that hold whole pixels.
OUTPUT_ALIGNMENTS = {"axb": 16, "axb8": 8, "axb4": 4, "axb1": 0, "any": 0}
OPERAND_FORMS = ("per_oc", "per_pixel", "axb", "any")
EXTENSIONS = ("out_b1", "out_b2", "out_b4", "bias", "stream_k")
TAPS_INNER, CHANNELS_INNER = "kw,kh,kd,ic", "ic,kw,kh,kd"
SWIZZLE_BYTES = 1024  # Stages start on the swizzle's period.
MOST_RESIDENT_STEPS = 96
MOST_PHASES = 16  # in a launch, whose arguments may take 32 KiB
BOX_WIDTH, PATCH_WIDTH = 8, 16  # pixels
_FACTORS = (*NIBBLES, "s8", "u8", *FLOAT8S, "f16", "bf16", "tf32", "f32")
_STORED = (*NIBBLES, "s8", "u8", *FLOAT8S, "s32", "f16", "bf16", "f32")


def _post_ops(text: str) -> tuple[str, ...]:
    binary = f"({'|'.join(BINARY)}):({'|'.join(OPERAND_FORMS)}):({'|'.join(_STORED[2:])})"
    steps = tuple(filter(None, text.split(",")))
    if not all(step in ACTIVATIONS or re.fullmatch(binary, step) for step in steps):
        raise ValueError(f"one of {' '.join(ACTIVATIONS)}, or a binary step as in mul:per_oc:f32")
    return steps


def _field(parse: Callable[[str], Any], about: str, default: Any = MISSING, **more: str) -> Any:
    return field(default=default, metadata={"parse": parse, "about": about, **more})


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """Sizes that it does not fix are arguments, so one kernel serves many shapes."""

    hw: str = _field(
        matching(r"(sm_[0-9]{2,3}a?)", "an architecture such as sm_80", str),
        "The GPU architecture, sm_75 or later. wgmma needs sm_90a.",
    )
    prop: str = _field(
        one_of("fwd", "bwd_d", "bwd_w"),
        "fwd is convolution. bwd_d is its data gradient or transpose, with a GEMM for each phase "
        "of the stride. bwd_w is its weight gradient.",
    )
    phases: int = _field(number, "The phases of bwd_d that share a launch, with wgmma.", 1)
    dw: bool = _field(
        flag, "1 is depthwise: only the blocks on the weights' diagonal are multiplied.", False
    )
    dims: int = _field(number, "Spatial axes, 1 to 3, or 0 for one flat run of pixels.", 2)
    src: Tagged = _field(
        tagged((*INPUT_ALIGNMENTS, *GROUPED_PIXELS, "any"), _FACTORS),
        "The first input's layout and type. axb: channels are adjacent and aligned to 16 bytes. "
        "axb8 to axb1: to that many, and a whole number of them; with wgmma, warps then copy "
        "what TMA would load. "
        "For a patch, rgb: three dense channels, in rows of whole words; grey: one of bytes, "
        "likewise; and any: any strides. "
        "tf32 is float32 that may be rounded. s4 and u4 are widened on chip.",
    )
    wei: Tagged = _field(
        tagged(("any", "axcb"), _FACTORS),
        "The weights' layout and type. any: packed first, from any strides. axcb: "
        "dense with channels last, which a float fwd on wgmma with spec=g1 reads in place.",
    )
    dst: Tagged = _field(
        tagged(tuple(OUTPUT_ALIGNMENTS), _STORED),
        "The layout of out and z, and out's type; in bwd_w, dy's. axb8 and axb4 have pixels "
        "aligned to 8 and 4 bytes. axb1 has adjacent channels, with any alignment.",
    )
    bias: str = _field(
        one_of("none", "f64", "s8", "u8", "s32", "f16", "bf16", "f32"),
        "The type of the bias, or of its gradient.",
        "none",
    )
    z: str = _field(one_of("none", *_STORED), "The residual's type.", "none")
    fma: str = _field(
        one_of("wgmma", "mma", "wmma", "dp4a", "ffma"),
        "The multiplier: Hopper's wgmma, mma.sync, wmma, or the integer and float units.",
    )
    regs: int = _field(number, "A cap on the registers of a thread that multiplies.", 255)
    iter: Tile = _field(
        Tile.parse,
        "What one warp (with wgmma, one warpgroup) multiplies in a step: input channels (32, 64 or "
        "128 bytes, but for bwd_w), output channels and pixels, as in ic64oc128ow64.",
    )
    tg: Tile = _field(
        Tile.parse,
        "The warps or warpgroups that share a block's tile, along oc and ow; in bwd_w, ic and oc. "
        "Warpgroups along oc have 64 channels each, and put the pixels, in 16s, on wgmma's N.",
        Tile(),
    )
    teams: int = _field(
        number,
        "Such groups in a block. They take tiles in turn, to overlap epilogue and products.",
        1,
    )
    blocks: int = _field(number, "Blocks that share a multiprocessor's registers and memory.", 1)
    cluster: Tile = _field(
        Tile.parse,
        "Blocks in a cluster. Along ow they multicast the weights and along ic they split the sum; "
        "in bwd_w they split it along ow.",
        Tile(),
    )
    loop_desc: str = _field(
        one_of(TAPS_INNER, CHANNELS_INNER),
        f"The sum's loops, innermost first: {TAPS_INNER} or {CHANNELS_INNER}.",
        TAPS_INNER,
    )
    grid: str = _field(
        one_of("oc,ow", "ow,oc"),
        "How tiles map to blocks, fastest first: oc,ow (neighbours share x) or ow,oc (weights).",
        "oc,ow",
    )
    stream_k: bool = _field(
        flag, "1 cuts all the tiles' steps evenly over the blocks. It needs a workspace.", False
    )
    access: str = _field(
        matching(
            "(none|tma|halo|box|patch|0|1)",
            "one of none tma halo box patch",
            lambda text: {"0": "none", "1": "tma"}.get(text, text),
        ),
        "How x is loaded. none: by the threads. tma: a TMA load for each tap. halo: one for all "
        "taps. box: the same for a rectangle 8 pixels wide, which suits wide images. "
        "patch: a rectangle of pixels with few channels, as in a stem.",
        "none",
        key="2d",
    )
    prefetch: int = _field(
        matching(r"x([0-9]{1,2})", "x and a number, as in x4", int),
        "Stages of shared memory, x2 to x32. TMA uses fewer where it runs out; a patch has none.",
        4,
        prefix="x",
    )
    unroll: Taps = _field(
        Taps.parse,
        "With halo or box, the taps of one step: the whole filter's kw, or kh and kw.",
        Taps(),
    )
    resident: bool = _field(flag, "1 keeps a block's weights in shared memory throughout.", False)
    spec: Specialisation = _field(
        Specialisation.parse,
        "Sizes to compile in. kw3 fixes one and ic@32 asks for a multiple; ic and oc are those of "
        "one group. Fitted to a problem, :default adds the unused axes and g1, and :max all.",
        Specialisation(),
    )
    ext: tuple[str, ...] = _field(
        set_of(*EXTENSIONS),
        "What else it may be fitted to: outputs of 1, 2 or 4 bytes (out_b1, out_b2, out_b4), the "
        "bias gradient (bias), and stream_k.",
        (),
    )
    scales: tuple[str, ...] = _field(
        set_of("wei_zp", "dst_zp"),
        "The zero points, beside x's and z's, that may be other than 0: wei_zp, dst_zp.",
        (),
    )
    post_ops: tuple[str, ...] = _field(
        _post_ops,
        f"The epilogue's steps, in order. An activation is one of {', '.join(ACTIVATIONS)}. A "
        "binary step has its tensor's form and type, as in mul:per_oc:f32. The forms are per_oc, "
        "per_pixel, axb (aligned like dst) and any.",
        (),
    )

    @cached_property
    def family(self) -> str:
        """The name of the template that it is built from."""
        if self.prop == "bwd_w":
            return "gradient"
        return "hopper" if self.fma == "wgmma" else "patch" if self.access == "patch" else "ampere"

    @cached_property
    def operands(self) -> tuple[Tagged, ...]:
        """The form and type of each binary step's tensor."""
        return tuple(Tagged(*step.split(":")[1:]) for step in self.post_ops if ":" in step)

    @cached_property
    def channel_operands(self) -> int:
        return sum(operand.tag == "per_oc" for operand in self.operands)

    @cached_property
    def has_halo(self) -> bool:
        """Whether one TMA load serves all the taps."""
        return self.access in ("halo", "box")

    @cached_property
    def can_merge_phases(self) -> bool:
        splits = self.stream_k or self.cluster.ic > 1
        return self.prop == "bwd_d" and self.family == "hopper" and not splits

    @cached_property
    def rectangle_width(self) -> int:
        """Of a tile that is a rectangle of pixels, or 0 for a run of them."""
        return {"box": BOX_WIDTH, "patch": PATCH_WIDTH}.get(self.access, 0)

    @cached_property
    def is_integer(self) -> bool:
        return self.src.type not in FLOATS + FLOAT8S

    @cached_property
    def element_bytes(self) -> int:
        return SIZES[self.src.type]

    @cached_property
    def factor_types(self) -> tuple[str, str]:
        """Those of x and the weights as they are multiplied."""
        if self.prop == "bwd_w":
            return self.src.type, self.src.type
        src, wei = self.src.type, self.wei.type
        return "u8" if src in NIBBLES else src, "s8" if wei in NIBBLES else wei

    @cached_property
    def reads_weights_in_place(self) -> bool:
        forward = self.family == "hopper" and self.prop == "fwd" and ("g", 1) in self.spec.values
        return self.wei.tag == "axcb" and forward and not self.is_integer and self.cluster.ow == 1

    @cached_property
    def k_tile_bytes(self) -> int:
        return self.iter.ic * self.element_bytes

    @cached_property
    def x_k_tile_bytes(self) -> int:
        return self.k_tile_bytes // 2 if self.src.type in NIBBLES else self.k_tile_bytes

    @cached_property
    def step_taps(self) -> int:
        return self.unroll.kh * self.unroll.kw

    @cached_property
    def word_taps(self) -> int:
        """The taps that share a word of a patch: four, if they meet adjacent bytes."""
        values = dict(self.spec.values)
        is_grey = self.family == "patch" and self.prop == "fwd" and values.get("ic") == 1
        # The bytes past a filter row's end must add nothing, which takes exact zeros.
        hides = self.is_integer and "wei_zp" not in self.scales
        return 4 if is_grey and hides and values.get("dw") == 0 else 1

    @cached_property
    def pixels(self) -> int:
        """Those of a block's tile."""
        return self.iter.ow * self.tg.ow

    @cached_property
    def outputs(self) -> int:
        """The output channels of a block's tile."""
        return self.iter.oc * self.tg.oc

    @cached_property
    def inputs(self) -> int:
        return self.iter.ic * self.tg.ic

    @cached_property
    def has_pixels_on_n(self) -> bool:
        return self.family == "hopper" and self.tg.oc > 1

    @cached_property
    def wgmma_width(self) -> int:
        return self.iter.ow if self.has_pixels_on_n else self.iter.oc

    @cached_property
    def warp_outputs(self) -> int:
        return 16 if self.has_pixels_on_n else self.iter.oc

    @cached_property
    def run(self) -> int:
        """Adjacent output channels that one thread holds."""
        return self.run_in(self.dst.type)

    def run_in(self, kind: str) -> int:
        return math.gcd(16 // SIZES[kind], self.warp_outputs // 4)

    @cached_property
    def vector_channels(self) -> int:
        """Those that move as one aligned vector in out and z, or 0."""
        return OUTPUT_ALIGNMENTS[self.dst.tag] // SIZES[self.dst.type]

    @cached_property
    def stages_stores(self) -> bool:
        """Whether outputs pass through shared memory, so that a warp's stores are adjacent."""
        is_scattered = self.dst.tag == "axb4" and self.run == 4 * self.vector_channels
        return self.prop != "bwd_w" and (is_scattered or self.dst.tag == "axb1")

    @cached_property
    def z_piece_bytes(self) -> int:
        return self.vector_channels * SIZES[self.z]

    @cached_property
    def copies_x(self) -> bool:
        """Whether warps do the work of TMA, which cannot address x's pixels."""
        return self.family == "hopper" and self.src.tag != "axb"

    @cached_property
    def unit_threads(self) -> int:
        return 128 if self.fma == "wgmma" else 32

    @cached_property
    def math_threads(self) -> int:
        return self.unit_threads * self.tg.ic * self.tg.oc * self.tg.ow * self.teams

    @cached_property
    def threads(self) -> int:
        """With TMA, one more warpgroup loads."""
        return self.math_threads + 128 * (self.family == "hopper")

    @cached_property
    def accumulators(self) -> int:
        across = self.iter.ic if self.prop == "bwd_w" else self.iter.ow
        return across * self.iter.oc // self.unit_threads

    @cached_property
    def partial_sums(self) -> int:
        """A thread's registers for FP8's wgmma, whose sums it then adds to its accumulators."""
        return self.wgmma_width // 2 * (self.fma == "wgmma" and self.src.type in FLOAT8S)

    @cached_property
    def registers(self) -> tuple[int, int]:
        """Those of a thread that multiplies, and of a loader if it gives some of its own away."""
        even = min(65536 // (self.threads * self.blocks) // 8 * 8, 255)
        if self.family != "hopper" or even >= min(self.regs, 2 * self.accumulators + 64):
            return min(even, self.regs), 0
        most = (even * self.threads - 32 * 128) // self.math_threads // 8 * 8
        most = min(most, self.regs // 8 * 8, 232)
        left = (even * self.threads - most * self.math_threads) // 128 // 8 * 8
        return (most, min(left, even)) if most > even else (even, 0)

    @cached_property
    def control_bytes(self) -> int:
        """Shared memory beside the stages: ones, the channel table, barriers, warps' scratch."""
        table = (16 + 4 * self.channel_operands) * self.outputs
        needed = 8 * self.prefetch if self.prop == "bwd_w" else table
        if self.family == "hopper":
            for_weights = MOST_RESIDENT_STEPS + 1 if self.resident else 2 * self.prefetch
            needed += 256 + 8 * (3 * self.prefetch + for_weights + 8)
        needed += self.math_threads * max(32 * (self.fma == "wmma"), 16 * self.stages_stores)
        return needed + -needed % SWIZZLE_BYTES

    @cached_property
    def ring_bytes(self) -> int:
        """The stages of a kernel that has a fixed number. In bwd_w, its sums take their place."""
        if self.prop == "bwd_w":
            stages = self.prefetch * (self.inputs + self.outputs) * self.pixels * self.element_bytes
            return max(stages, 4 * self.outputs * (self.inputs + 9 + self.threads // 8))
        pitch = self.k_tile_bytes + 16 * (self.fma == "wmma")
        return self.prefetch * (self.pixels + self.outputs) * pitch
