"""Which descriptors can run a problem, and making one run it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any, cast

from plugdnn import ArgumentError
from plugdnn.backend import Convolution, Layout, PostOp, Problem, cached_property
from plugdnn_cuda.common.epilogue import fusion_objections, operand_form, post_op_name
from plugdnn_cuda.common.images import AnyConvolution
from plugdnn_cuda.igemm.descriptors.config import (
    ARCHITECTURES,
    MOST_PHASES,
    OUTPUT_ALIGNMENTS,
    SIZES,
)
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.descriptors.notation import Tagged
from plugdnn_cuda.igemm.gemm import (
    CHUNK_BYTES,
    MOST_TMA_STRIDE,
    Gemm,
    Pass,
    allows_halo,
    has_narrow_images,
    has_vectors,
    is_loadable,
)
from plugdnn_cuda.igemm.operands import patch_tag, ragged_alignment, reads_ragged_pixels
from plugdnn_cuda.igemm.schedule import (
    Schedule,
    k_tiles_of,
    rectangles,
    schedule,
    schedule_objections,
)
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, type_of
from plugdnn_cuda.runtime.device import H100, Hardware

MOST_TAPS = 4096
MOST_PASSES = 64
_MOST_BORDER_BYTES = 64 << 20
_MOST_BOX_SIDE = 256
_MOST_ROWS = NARROW_LIMIT - (1 << 16)  # A last tile, or its cluster mate, reaches past the end.


@dataclass(frozen=True)
class Task:
    """A convolution problem on one kind of GPU."""

    problem: Problem
    hardware: Hardware = H100
    allow_tf32: bool = False

    @cached_property
    def gemm(self) -> Gemm:
        return Gemm(cast(AnyConvolution, self.problem))  # `pose` gives a plain Problem.

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The fields of a descriptor that follow from the problem: all but the tiling."""
        gemm, operands = self.gemm, self.problem.operands
        src, wei = type_of(gemm.x), type_of(operands.get("w", self.problem.out))
        if src == "f32" and self.allow_tf32 and not self.hardware.is_turing:
            src, wei = "tf32", wei if gemm.prop == "bwd_w" else wei.replace("f32", "tf32")
        return {
            "hw": _nearest_architecture(self.hardware),
            "prop": gemm.prop,
            "dims": 0 if gemm.is_flat else gemm.dims,
            "src": Tagged(_input_tag(gemm), src),
            "wei": Tagged("any", wei),
            "dst": Tagged(_output_tag(gemm), type_of(gemm.y)),
            "bias": type_of(operands.get("bias") or operands.get("dbias")),
            "z": type_of(gemm.z),
            **self._epilogue_fields(),
        }

    def _epilogue_fields(self) -> dict[str, tuple[str, ...]]:
        if not isinstance(problem := self.problem, Convolution):
            return {}
        zero_points = {
            "wei_zp": problem.w.dtype.has_zero_point and problem.w.dtype.bits == 8,
            "dst_zp": problem.out.dtype.has_zero_point,
        }
        return {
            "scales": tuple(name for name, present in zero_points.items() if present),
            "post_ops": tuple(map(self._post_op, problem.defined_post_ops)),
        }

    def _post_op(self, step: PostOp) -> str:
        if not step.operand:
            return post_op_name(step)
        operand = self.gemm.binaries[step.operand]
        run = OUTPUT_ALIGNMENTS[_output_tag(self.gemm)] // self.gemm.y.itemsize
        form = operand_form(operand, run if run * operand.itemsize >= 4 else 0)
        return f"{step.name}:{form}:{type_of(operand)}"

    def fit(self, desc: KernelDesc, **changes: Any) -> KernelDesc:
        """The same tiling with this problem's GPU, types, layouts and epilogue, and specialised.

        Raises ArgumentError if no such kernel can be built.
        """
        spec = changes.get("spec", desc.spec).specialised(self.gemm.sizes, self.gemm.dims)
        fields: dict[str, Any] = self.fields | changes | {"spec": spec, "ext": ()}
        merges = self.gemm.has_even_phases and len(self.gemm.passes) <= MOST_PHASES
        merges = merges and desc.can_merge_phases and not changes.get("stream_k")
        fields["phases"] = len(self.gemm.passes) if merges else 1
        needs_axes = desc.access not in ("none", "tma") or desc.loop_desc.startswith("ic")
        if needs_axes or (desc.family == "hopper" and desc.pixels > 256):
            fields["dims"] = self.gemm.dims
        if desc.access == "patch":
            fields["src"] = fields["src"]._replace(tag=patch_tag(self.gemm.x))
        if desc.fma == "ffma" and fields["src"].type == "tf32":
            rounded = [name for name in ("src", "wei") if fields[name].type == "tf32"]
            fields |= {name: fields[name]._replace(type="f32") for name in rounded}
        if self.hardware.is_turing and fields["src"].type == "bf16":
            fields["fma"] = "ffma"
        run = desc.run_in(fields["dst"].type)
        whole = self.gemm.inputs % desc.iter.ic == self.gemm.outputs % (4 * run) == 0
        if self._has_dense_changing_weights and whole and desc.family == "hopper":
            fields["wei"] = fields["wei"]._replace(tag="axcb")
        return _changed(desc, **fields)

    def schedule(self, desc: KernelDesc, which: Pass) -> Schedule:
        """Both `requirements` and the cost model ask for it."""
        if (key := (desc, which.axes)) not in self._schedules:
            self._schedules[key] = schedule(desc, self.gemm, which, self.hardware)
        return self._schedules[key]

    @cached_property
    def _schedules(self) -> dict[object, Schedule]:
        return {}

    @cached_property
    def _has_dense_changing_weights(self) -> bool:
        """Whether packing them would take a launch on every run, which TMA can spare."""
        w, gemm = self.problem.operands.get("w"), self.gemm
        if not w or w.constant or w.dtype.holds_integers or gemm.window.flip or gemm.prop != "fwd":
            return False
        return w.is_dense_in(Layout.channels_last(w.rank)) and w.alignment % CHUNK_BYTES == 0

    def kind_objections(self, desc: KernelDesc) -> Iterator[str]:
        """Why the descriptor is one for another kind of problem or GPU."""
        fields, sizes = self.fields, self.gemm.sizes
        if desc.prop != fields["prop"]:
            yield f"is for prop={desc.prop}; the problem is {fields['prop']}"
        if desc.dw and not (sizes["g"] > 1 and sizes["ic"] == sizes["oc"] == 1):
            yield f"is depthwise; got g{sizes['g']}ic{sizes['ic']}oc{sizes['oc']} in each group"
        major, minor = self.hardware.capability
        if int(desc.hw[3:].rstrip("a")) > 10 * major + minor:
            yield f"is for {desc.hw}; the GPU is {fields['hw']}"
        if desc.element_bytes != SIZES[fields["src"].type]:
            yield f"is for src types the size of {desc.src.type}; got {fields['src'].type}"
        written = "wei" if desc.prop == "bwd_w" else "dst"
        own, wanted = getattr(desc, written).type, fields[written].type
        if SIZES[own] != SIZES[wanted] and f"out_b{SIZES[wanted]}" not in desc.ext:
            yield f"writes {own}, and lacks ext=out_b{SIZES[wanted]} for {wanted}"
        has_bias = desc.bias != "none" or "bias" in desc.ext
        if desc.prop == "bwd_w" and fields["bias"] != "none" and not has_bias:
            yield "lacks ext=bias for the bias gradient"

    def objections(self, desc: KernelDesc) -> list[str]:
        """Why the descriptor cannot be fitted to this problem, or would not run it."""
        if found := list(self.kind_objections(desc)):
            return found
        try:
            return list(self.requirements(self.fit(desc)))
        except ArgumentError as error:
            return [str(error)]

    def can_fit(self, desc: KernelDesc) -> bool:
        return not self.objections(desc)

    def matches(self, desc: KernelDesc) -> bool:
        """Whether it runs this problem as it stands."""
        same = ("hw", "src", "dst", "bias", "z", "dims", "phases", "scales", "post_ops", "spec")
        if not self.can_fit(desc):
            return False
        fitted = self.fit(desc)
        return desc.wei.type == fitted.wei.type and all(
            getattr(desc, name) == getattr(fitted, name) for name in same
        )

    def requirements(self, desc: KernelDesc) -> Iterator[str]:
        """What keeps a descriptor that is fitted to this problem from running it."""
        gemm = self.gemm
        yield from desc.spec.unmet(gemm.sizes)
        if desc.access == "patch" and gemm.window.groups > 1:
            yield f"needs one group for a patch; got {gemm.window.groups}"
        if desc.access == "patch" and any(
            name[0] == "s" and gemm.sizes[f"o{name[1]}"] == 1 < size
            for name, size in desc.spec.values
        ):
            yield "cannot fix the stride of a patch along an axis with one output"
        if desc.access == "patch" and not has_narrow_images(gemm.x):
            yield "needs images that span under 2^31 bytes for a patch"
        # Zero weights hide another group's integers, but not their part in a row's sum.
        if "wei_zp" in desc.scales and gemm.mixes_groups(desc.iter.ic, desc.outputs):
            yield (
                f"needs groups of whole tiles, {desc.iter.ic} inputs by {desc.outputs} outputs, "
                f"for the weights' zero point; got {gemm.group_inputs} by {gemm.group_outputs}"
            )
        for which in gemm.passes:
            has_tma = desc.access == "tma" or desc.has_halo
            limits = _tma_objections(desc, gemm, which) if has_tma else ()
            planned = self.schedule(desc, which)
            if reason := next(chain(limits, schedule_objections(desc, planned, self.hardware)), ""):
                yield reason
                return


@lru_cache(maxsize=4096)
def _changed(desc: KernelDesc, **fields: Any) -> KernelDesc:
    """A network's layers have few kinds of fields, so they share the work of validating."""
    return replace(desc, **fields)


def _nearest_architecture(hardware: Hardware) -> str:
    """A GPU that descriptors do not list runs the mma.sync kernels of the newest one before it."""
    if hardware.is_hopper:
        return "sm_90a"
    major, minor = hardware.capability
    portable = (hw for hw in reversed(ARCHITECTURES) if not hw.endswith("a"))
    return next(hw for hw in portable if int(hw[3:]) <= 10 * major + minor)


def _tma_objections(desc: KernelDesc, gemm: Gemm, which: Pass) -> Iterator[str]:
    halo = desc.access == "halo"
    for unrolled, axis in zip(desc.unroll[::-1], which.axes, strict=False):
        if unrolled > 1 and axis.taps != unrolled:
            yield f"needs a filter of {desc.unroll}; got {gemm.window.kernel}"
    if halo and not all(map(allows_halo, which.axes)):
        yield "needs stride 1 for a halo, and padding from 0 to the filter's reach"
    if desc.cluster.ic > 1:
        loads = k_tiles_of(desc, gemm, which) * (1 if desc.has_halo else which.taps)
        if loads < desc.cluster.ic:
            yield f"cannot split {loads} loads over {desc.cluster.ic} blocks"
    if desc.access == "box":
        if any(axis.stride > 1 for axis in which.axes):
            yield f"needs stride 1 for a box; got {gemm.window.stride}"
        if (side := max(rectangles(desc, which)[1])) > _MOST_BOX_SIDE:
            yield f"would load a box {side} pixels long; TMA takes {_MOST_BOX_SIDE}"
    elif not which.suits_tma(halo):
        yield (
            f"TMA takes strides up to {MOST_TMA_STRIDE}, padding below {which.tma_span // 2} and "
            f"filters that span at most {which.tma_span}; got {gemm.window}"
        )


def _input_tag(gemm: Gemm) -> str:
    if is_loadable(gemm.x):
        return "axb"
    return f"axb{ragged_alignment(gemm.x)}" if reads_ragged_pixels(gemm) else "any"


def _output_tag(gemm: Gemm) -> str:
    """By the longest run of channels of y, and of z, that can move as one aligned vector."""
    if gemm.prop == "bwd_w":
        return "axb" if is_loadable(gemm.y) else "any"
    tensors = [tensor for tensor in (gemm.y, gemm.z) if tensor]
    channels = math.gcd(gemm.outputs, gemm.band_multiple)
    for tag, nbytes in OUTPUT_ALIGNMENTS.items():
        run = nbytes // gemm.y.itemsize
        sizes = [run * tensor.dtype.bits // 8 for tensor in tensors]
        aligned = map(has_vectors, tensors, (min(size, CHUNK_BYTES) for size in sizes))
        if min(sizes) >= 4 and channels % run == 0 and all(aligned):
            return tag
    is_ragged = gemm.outputs * gemm.y.itemsize > CHUNK_BYTES and has_vectors(gemm.y, 1)
    return "axb1" if is_ragged else "any"


def family_objections(gemm: Gemm) -> Iterator[str]:
    """Limits of every kernel that the generator makes."""
    problem, window = gemm.problem, gemm.window
    if isinstance(problem, Convolution):
        yield from fusion_objections(problem)
    other = problem.operands.get("w", gemm.y)
    if (gemm.x.dtype.is_float or other.dtype.is_float) and gemm.x.dtype.name != other.dtype.name:
        yield f"needs factors of one float type; got {gemm.x.dtype.name} and {other.dtype.name}"
    phases = math.prod(window.stride) if gemm.prop == "bwd_d" else 1
    taps = math.prod(window.kernel)
    if phases > MOST_PASSES or taps > MOST_TAPS:
        yield f"takes at most {MOST_TAPS} taps and {MOST_PASSES} phases; got {taps} and {phases}"
        return
    spans = (a.size + abs(a.before) + abs(a.after) for each in gemm.passes for a in each.axes)
    if max(*spans, gemm.inputs * taps, gemm.outputs) >= NARROW_LIMIT // 8:
        yield "needs every padded axis, and the length of a sum, below 2^28"
    border_bytes = 4 * gemm.outputs * sum(each.classes for each in gemm.passes)
    if gemm.x.dtype.holds_integers and border_bytes > _MOST_BORDER_BYTES:
        yield f"would need {border_bytes} bytes to correct its borders for a zero point"
    if (rows := gemm.rows(gemm.passes[0])) > _MOST_ROWS:
        yield f"takes fewer than 2^31 output pixels; got {rows}"
    if gemm.prop == "bwd_w" and gemm.outputs * (gemm.width(256) * taps + 4) >= NARROW_LIMIT // 4:
        yield f"takes fewer than 2^29 weights, groups' padding included; got {problem.out.size}"
