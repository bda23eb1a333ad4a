"""Why no kernel can be built for a descriptor, whatever the problem."""

from __future__ import annotations

from collections.abc import Iterator

from plugdnn_cuda.common.epilogue import MOST_OPERANDS
from plugdnn_cuda.igemm.descriptors.config import (
    ARCHITECTURES,
    FLOAT8S,
    FLOATS,
    GROUPED_PIXELS,
    MOST_PHASES,
    NIBBLES,
    SIZES,
    KernelConfig,
)
from plugdnn_cuda.igemm.descriptors.notation import Taps, Tile
from plugdnn_cuda.runtime.device import MOST_SHARED_BYTES

_TYPES = {
    "wgmma": (*NIBBLES, "s8", "u8", *FLOAT8S, "f16", "bf16", "tf32"),
    "mma": ("s8", "u8", *FLOAT8S, "f16", "bf16", "tf32"),
    "wmma": ("s8", "u8", "f16", "bf16", "tf32"),
    "dp4a": ("s8", "u8"),
    "ffma": ("f32", "bf16"),
}


def violations(d: KernelConfig) -> Iterator[str]:
    if d.hw not in ARCHITECTURES:
        yield f"hw is one of {', '.join(ARCHITECTURES)}"
    if d.fma == "wgmma" and d.hw != "sm_90a":
        yield "wgmma needs hw=sm_90a"
    if d.src.type not in _TYPES[d.fma]:
        yield f"{d.fma} multiplies {', '.join(_TYPES[d.fma])}; got {d.src.type}"
    if d.hw == "sm_75" and d.src.type in ("bf16", "tf32") and d.fma != "ffma":
        yield f"the tensor cores of sm_75 do not multiply {d.src.type}"
    if d.src.tag in ("any", *GROUPED_PIXELS) and d.access != "patch":
        yield "only 2d=patch reads src as rgb or grey, or in any strides"
    if d.src.tag == "grey" and d.element_bytes > 1:
        yield "a grey src has 8 bits"
    if d.src.tag == "rgb" and d.element_bytes > 2:
        yield "an rgb src has 8 or 16 bits"
    if d.src.tag != "axb" and d.prop == "bwd_w":
        yield "only fwd and bwd_d read pixels aligned below 16 bytes"
    if d.phases != 1 and not (d.can_merge_phases and 1 < d.phases <= MOST_PHASES):
        yield f"up to {MOST_PHASES} phases share a launch: in bwd_d, with wgmma and a whole sum"
    if d.dims > 3 or len(d.post_ops) > 32:
        yield "dims is at most 3, and there are at most 32 post_ops"
    if not (1 <= d.teams <= 4 and 1 <= d.blocks <= 8 and 2 <= d.prefetch <= 32 and d.regs < 256):
        yield "teams are 1 to 4, blocks 1 to 8, prefetch x2 to x32, and regs below 256"
    elif d.threads > 1024 or d.threads * d.blocks > (2048 if d.fma == "wgmma" else 1536):
        yield f"{d.blocks} blocks of {d.threads} threads do not fit a multiprocessor"
    elif (sums := d.accumulators + d.partial_sums) + 28 > d.registers[0]:
        yield f"{sums} accumulators do not fit {d.registers[0]} registers"
    if d.family == "hopper":
        yield from _hopper(d)
    elif d.teams > 1 or d.unroll != Taps() or d.resident or d.stream_k:
        yield "teams, unroll, resident and stream_k need wgmma, and fwd or bwd_d"
    elif d.family != "patch" and d.control_bytes + d.ring_bytes > MOST_SHARED_BYTES:
        yield f"{d.ring_bytes} bytes of stages do not fit in shared memory"
    yield from _gradient(d) if d.prop == "bwd_w" else _convolution(d)


def _convolution(d: KernelConfig) -> Iterator[str]:
    src, wei = d.src.type, d.wei.type
    if (src in FLOATS or wei in FLOATS) and src != wei:
        yield f"src and wei must be one float type, or both integers; got {src} and {wei}"
    elif (src in FLOAT8S) != (wei in FLOAT8S):
        yield f"FP8 multiplies only FP8; got {src} and {wei}"
    float_epilogue = d.z != "none" or d.bias in FLOATS or set(d.post_ops) - {"relu"}
    if d.dst.type == "s32" and (float_epilogue or not d.is_integer):
        yield "an s32 dst takes only integer inputs, an integer bias and relu"
    if not d.is_integer and ("wei_zp" in d.scales or d.bias not in ("none", *FLOATS)):
        yield "float inputs take neither wei_zp nor an integer bias"
    if d.k_tile_bytes not in (32, 64, 128) or d.tg.ic > 1:
        yield f"iter's ic makes 32, 64 or 128 bytes, and tg has no ic; got {d.k_tile_bytes} bytes"
    if (d.dst.type in NIBBLES or d.z in NIBBLES) and (d.dst.tag != "axb" or d.run < 8):
        yield "a 4-bit dst or z needs axb, a dst of at most 2 bytes, and a warp's channels in 32s"
    if d.dst.tag in ("axb8", "axb4") and d.z != "none" and d.z_piece_bytes < 4:
        yield f"with {d.dst.tag}, z must move in whole words"
    if any(form == "axb" and d.vector_channels * SIZES[kind] < 4 for form, kind in d.operands):
        yield f"with {d.dst.tag}, a binary step's axb tensor must move in whole words"
    if len(d.operands) > MOST_OPERANDS:
        yield f"there are at most {MOST_OPERANDS} binary steps"
    if d.iter.oc % 16:
        yield f"iter's oc is a multiple of 16; got {d.iter.oc}"
    if d.loop_desc.startswith("ic") and (d.access not in ("none", "tma") or not d.dims):
        yield "channels are the inner loop only where taps are loaded one by one"
    if d.dw and (d.access != "none" or d.fma == "wmma" or (d.iter.ic, d.tg.oc) != (d.iter.oc, 1)):
        yield "dw needs 2d=none, no wmma, and as many inputs in iter as the block has outputs"
    if d.fma == "wgmma":
        return
    if d.access not in ("none", "patch") or d.iter.ow % 16 or d.cluster != Tile():
        yield f"{d.fma} takes 2d=none or patch, pixels in 16s, and no cluster"
    if d.access == "patch" and (d.fma == "wmma" or not d.dims):
        yield "a patch needs dims of 1 or more, and mma, dp4a or ffma"
    if d.fma == "wmma" and (len(set(d.factor_types)) > 1 or "wei_zp" in d.scales):
        yield "wmma needs src and wei of one type, and no wei_zp"


def _hopper(d: KernelConfig) -> Iterator[str]:
    if d.access not in ("tma", "halo", "box")[: 1 + d.dims]:
        yield "wgmma needs 2d=tma, 2d=halo with dims of 1 or more, or 2d=box with 2 or more"
    if d.access == "box" and d.src.type in NIBBLES:
        yield "2d=box takes no 4-bit src"
    if d.copies_x and (d.access == "box" or d.src.type in (*NIBBLES, "tf32")):
        yield "2d=box, and wgmma on 4 bits or tf32, need pixels aligned to 16 bytes"
    if not d.has_pixels_on_n and (d.iter.ow % 64 or d.iter.oc > 256):
        yield "a warpgroup takes pixels in 64s, and at most 256 channels"
    if d.has_pixels_on_n and (d.iter.oc != 64 or d.iter.ow % 16 or d.iter.ow > 256 or d.tg.ow > 1):
        yield "warpgroups along oc take 64 channels each, and all the pixels, in 16s up to 256"
    if d.has_pixels_on_n and (d.src.type in NIBBLES or "wei_zp" in d.scales):
        yield "warpgroups along oc take no 4-bit src and no wei_zp"
    if (d.wgmma_width // 2 + 32) * d.threads * d.blocks > 65536:
        yield f"a wgmma that is {d.wgmma_width} wide needs more registers than a thread starts with"
    if d.pixels > 256 and not d.dims:
        yield f"a flat tile has at most 256 pixels; got {d.pixels}"
    if d.src.type in NIBBLES and (d.iter.ic < 64 or "wei_zp" in d.scales):
        yield "a 4-bit src needs 64 or 128 of iter's ic, and no wei_zp"
    misplaced = not d.has_halo or d.unroll.kw == 1 or (d.unroll.kh > 1 and d.dims < 2)
    if d.unroll != Taps() and (misplaced or d.step_taps > 64):
        yield "unroll needs a halo, kw before kh, and at most 64 taps"
    multicast, split = d.cluster.ow, d.cluster.ic
    weights = (2 - d.resident) * d.outputs * d.k_tile_bytes * d.step_taps
    least = weights + 2 * d.pixels * d.x_k_tile_bytes + 4 * (split - 1) * d.pixels * d.outputs
    if d.control_bytes + least > MOST_SHARED_BYTES:
        yield f"the fewest stages, {least} bytes, do not fit in shared memory"
    if d.cluster.oc > 1 or multicast not in (1, 2, 4) or split > 8 or min(multicast, split) > 1:
        yield "a cluster is ow2, ow4, or ic2 to ic8"
    if multicast > 1 and d.resident:
        yield "resident weights are not multicast"
    if (split > 1 or d.stream_k) and (d.teams > 1 or "wei_zp" in d.scales):
        yield "a split sum or stream_k takes one consumer and no wei_zp"
    if d.stream_k and (d.resident or d.cluster != Tile()):
        yield "stream_k takes no cluster and no resident weights"


def _gradient(d: KernelConfig) -> Iterator[str]:
    stored = d.src.type.replace("tf32", "f32")
    if d.element_bytes == 1 or d.dst != ("axb", stored) or d.wei.type not in ("f16", "bf16", "f32"):
        yield "bwd_w needs src and dst in axb and one float type, and wei in f16, bf16 or f32"
    if d.bias not in ("none", d.wei.type) or d.z != "none" or d.scales or d.post_ops:
        yield "bwd_w takes a bias of wei's type, and no z, scales or post_ops"
    if d.loop_desc.startswith("ic") or d.grid != "oc,ow" or d.tg.ow > 1:
        yield "bwd_w has no choice of loop_desc or grid, and its tg has no ow"
    clusters = [Tile(ow=size) for size in range(1, 9)] if d.fma == "wgmma" else [Tile()]
    if d.access not in ("none", "tma")[: 1 + (d.fma == "wgmma")] or d.cluster not in clusters:
        yield "bwd_w takes 2d=none and no cluster or, with wgmma, 2d=tma and ow2 to ow8"
    if d.access == "tma" and d.pixels > 256:
        yield f"TMA loads at most 256 pixels at once; got {d.pixels}"
    if d.inputs * d.element_bytes % 128 or d.outputs * d.element_bytes % 128 or d.iter.ow % 16:
        yield "a bwd_w block has inputs and outputs in multiples of 128 bytes, and pixels in 16s"
    if d.iter.ic % 16 or d.iter.oc % (32 if d.fma == "ffma" else 16) or d.fma == "wmma":
        yield "bwd_w takes wgmma, mma or ffma, with channels in 16s; ffma has outputs in 32s"
    if d.fma == "ffma" and d.src.type != "f32":
        yield f"in bwd_w, ffma multiplies f32; got {d.src.type}"
    shape_fits = d.iter.oc == 64 and d.iter.ic in (64, 128, 192, 256)
    if d.fma == "wgmma" and not (shape_fits and d.element_bytes == 2 and d.prefetch > 2):
        yield "wgmma's bwd_w takes 16 bits, oc64, up to 256 inputs in 64s, and prefetch x3 or more"
    if d.dw and (d.fma == "wgmma" or d.tg.oc > 1 or d.iter.ic % d.outputs):
        yield "dw needs mma or ffma, no oc in tg, and iter's ic in multiples of its oc"
