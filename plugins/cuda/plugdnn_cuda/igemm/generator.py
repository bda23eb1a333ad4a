"""From a KernelDesc to CUDA source: a template, its settings, and its generated headers."""

from __future__ import annotations

from functools import lru_cache

from plugdnn_cuda.igemm.descriptors.config import (
    CHANNELS_INNER,
    FLOATS,
    INPUT_ALIGNMENTS,
    MOST_RESIDENT_STEPS,
    NIBBLES,
    OUTPUT_ALIGNMENTS,
    SIZES,
)
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.instructions import instructions
from plugdnn_cuda.igemm.specialisation import channel_names, specialisation
from plugdnn_cuda.runtime.compiler import Source

_SPARE_REGISTERS = 56  # what the main loop and the epilogue need beside sums, residuals and tables


@lru_cache(maxsize=1024)
def source_of(desc: KernelDesc) -> Source:
    settings = {
        "SRC": desc.src.type,
        "DIMS": desc.dims,
        "FMA": f"with_{desc.fma}",
        "DEPTHWISE": desc.dw,
        "REGISTERS": desc.registers[0],
    }
    if desc.prop == "bwd_w":
        settings |= _gradient_settings(desc)
    else:
        settings |= _tile_settings(desc)
        settings |= _hopper_settings(desc) if desc.family == "hopper" else _warp_settings(desc)
    entry = "multiply_gradient" if desc.prop == "bwd_w" else "convolve"
    headers = {"instructions": instructions(desc), "specialisation": specialisation(desc)}
    if desc.family == "hopper":
        headers["instructions"] += f"#define REGISTER_LIMIT {_register_limit(desc)}\n"
    folder = "gradient" if desc.prop == "bwd_w" else "forward"
    return Source.of(f"igemm/{folder}/{desc.family}.cu", entry, settings, **headers)


def _register_limit(desc: KernelDesc) -> str:
    """A kernel may have only one of these attributes."""
    if desc.registers == (desc.regs, 0):
        return f"__maxnreg__({desc.regs})"
    return f"__launch_bounds__({desc.threads}, {desc.blocks})"


def _tile_settings(desc: KernelDesc) -> dict[str, object]:
    spec, (reads, writes) = desc.spec, channel_names(desc)
    ungrouped = ("g", 1) in spec.values
    whole_columns = spec.divides(writes, desc.outputs)
    apart = ungrouped or (whole_columns and spec.divides(reads, desc.iter.ic))
    early_residual, held_tables = _waiting_in_registers(desc)
    return {
        "WEI": desc.factor_types[1],
        "DST": desc.dst.type,
        "BIAS": desc.bias,
        "RESIDUAL": desc.z,
        "POST_OPS": [f"op_{step.partition(':')[0]}" for step in desc.post_ops],
        "OPERAND_TYPES": [step.split(":")[2] if ":" in step else "none" for step in desc.post_ops],
        "OPERAND_FORMS": [f"form_{operand.tag}" for operand in desc.operands],
        "COLUMNS": desc.outputs,
        "WARP_COLUMNS": desc.warp_outputs,
        "K_TILE": desc.k_tile_bytes,
        "VECTORS": desc.vector_channels,
        "X_PIECE": INPUT_ALIGNMENTS.get(desc.src.tag, 0),
        "STAGED_STORES": desc.stages_stores,
        "OUT_ZERO": "dst_zp" in desc.scales,
        "WEIGHT_ZERO": "wei_zp" in desc.scales,
        "EARLY_RESIDUAL": early_residual,
        "HELD_TABLES": held_tables,
        "UNGROUPED": ungrouped,
        "WHOLE_COLUMNS": whole_columns,
        "MIXED_GROUPS": not (apart or desc.is_integer or desc.family == "patch"),
        "TRANSPOSED": desc.prop == "bwd_d",
        "CHANNELS_INNER": desc.loop_desc == CHANNELS_INNER,
        "PIXELS_INNER": desc.grid == "ow,oc",
        "PATCH_ROWS": desc.pixels if desc.rectangle_width else 0,
        "PATCH_WIDTH": desc.rectangle_width
        if desc.rectangle_width and desc.dims > 1
        else desc.pixels,
        "CONTROL_BYTES": desc.control_bytes,
    }


def _waiting_in_registers(desc: KernelDesc) -> tuple[bool, int]:
    """Whether z and its like do during the main loop, and how many per-channel tables do."""
    free = desc.registers[0] - desc.accumulators - desc.partial_sums - _SPARE_REGISTERS
    if desc.family != "hopper":
        free -= 32
    if desc.src.type in NIBBLES:
        free -= 12 * desc.iter.ow // 64
    sizes = [SIZES[desc.z] if OUTPUT_ALIGNMENTS[desc.dst.tag] else 4] if desc.z != "none" else []
    sizes += [SIZES[kind] if form == "axb" else 4 * (form == "any") for form, kind in desc.operands]
    residual = desc.accumulators * sum(sizes) // 4
    early = 0 < residual <= free
    if desc.family != "hopper" or desc.cluster.ic > 1:  # These have one tile, or no room.
        return early, 0
    tables = (desc.src.type not in FLOATS or desc.dst.type not in FLOATS) + desc.is_integer
    tables += (desc.bias in FLOATS) + ("wei_zp" in desc.scales) + desc.channel_operands
    return early, max(min((free - early * residual) // (desc.warp_outputs // 4), tables), 0)


def _hopper_settings(desc: KernelDesc) -> dict[str, object]:
    row_step = 16 if desc.has_pixels_on_n else 64
    return {
        "PIXELS_ON_N": desc.has_pixels_on_n,
        "ROW_BLOCKS": desc.iter.ow // row_step,
        "ROW_STEP": row_step,
        "CONSUMERS": desc.teams,
        "CONSUMER_WARPGROUPS": desc.tg.ow * desc.tg.oc,
        "MULTICAST": desc.cluster.ow,
        "SPLIT": desc.cluster.ic,
        "STREAM_K": desc.stream_k,
        "PHASES": desc.phases,
        "HALO": desc.has_halo,
        "BOX": desc.access == "box",
        "RESIDENT": desc.resident,
        "IN_PLACE": desc.reads_weights_in_place,
        "X_STAGES": desc.prefetch,
        "W_STAGES": MOST_RESIDENT_STEPS if desc.resident else desc.prefetch,
        "LOADER_REGISTERS": desc.registers[1],
        "STEP_WIDTH": desc.unroll.kw,
        "STEP_HEIGHT": desc.unroll.kh,
    }


def _warp_settings(desc: KernelDesc) -> dict[str, object]:
    return {
        "ROW_BLOCKS": desc.iter.ow // 16,
        "ROW_STEP": 16,
        "WARPS_DOWN": desc.tg.ow,
        "WARPS_ACROSS": desc.tg.oc,
        "STAGES": desc.prefetch,
        "RGB": desc.src.tag == "rgb",
        "GREY": desc.src.tag == "grey",
        "PACKS_TAPS": desc.word_taps > 1,
    }


def _gradient_settings(desc: KernelDesc) -> dict[str, object]:
    return {
        "DST": desc.wei.type,
        "BIAS": desc.bias != "none",
        "TMA": desc.access == "tma",
        "CLUSTER": desc.cluster.ow,
        "CONTROL_BYTES": desc.control_bytes,
        "UNITS_DOWN": desc.tg.oc,
        "UNITS_ACROSS": desc.tg.ic,
        "UNIT_ROWS": desc.iter.oc,
        "UNIT_COLUMNS": desc.iter.ic,
        "PIXELS": desc.iter.ow,
        "STAGES": desc.prefetch,
    }


def pack_source(desc: KernelDesc) -> Source:
    order = "channels_inner" if desc.loop_desc == CHANNELS_INNER else "taps_inner"
    settings = {
        "WEI": desc.wei.type,
        "PACKED": desc.factor_types[1],
        "ORDER": "no_gaps" if desc.family == "patch" else order,
        "EVEN_FIRST": desc.src.type in NIBBLES,
    }
    return Source.of("igemm/forward/pack.cu", "pack", settings)


def reduce_source(desc: KernelDesc) -> Source:
    settings = {"SRC": desc.src.type, "DST": desc.wei.type, "DIMS": desc.dims}
    return Source.of("igemm/gradient/reduce.cu", "reduce_gradient", settings)
