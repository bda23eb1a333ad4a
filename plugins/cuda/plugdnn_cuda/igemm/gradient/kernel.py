"""The weight gradient under a descriptor: partial products, then their sum in a fixed order."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from plugdnn.backend import Axis, Kernel, Launch, Operand, WeightGradient, in_sequence
from plugdnn_cuda.igemm import tensor_map
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.forward.kernel import refitted, shared_sizes, tap_places
from plugdnn_cuda.igemm.gemm import Gemm, pixel_pitch
from plugdnn_cuda.igemm.generator import reduce_source, source_of
from plugdnn_cuda.igemm.schedule import PANEL_BYTES, gradient_width, schedule
from plugdnn_cuda.igemm.task import Task
from plugdnn_cuda.runtime.arguments import divisor, record
from plugdnn_cuda.runtime.device import Cuda
from plugdnn_cuda.runtime.launcher import Grid, Launcher, Pointer
from plugdnn_cuda.runtime.program import ceil_div

_ENOUGH_THREADS = 1 << 16  # With fewer, several lanes share the adding up of each result.


class GradientKernel(Kernel[WeightGradient]):
    def __init__(self, desc: KernelDesc, task: Task, gpu: Cuda) -> None:
        self._desc, self._task, self._gpu = desc, task, gpu
        gpu.function(source_of(task.fit(desc)))

    def bind(self, problem: WeightGradient) -> Launch:
        task = replace(self._task, problem=problem)
        return in_sequence(launchers(refitted(self._desc, task), task.gemm, self._gpu))


def launchers(desc: KernelDesc, gemm: Gemm, gpu: Cuda) -> list[Launcher]:
    (which,), flat, has_bias = gemm.passes, desc.dims == 0, desc.bias != "none"
    planned, width = schedule(desc, gemm, which, gpu.hardware), gradient_width(desc, gemm)
    rows, columns = planned.row_tiles * desc.outputs, planned.column_tiles * desc.inputs
    quads, split_lanes = width * which.taps // 4 + has_bias, 1
    while split_lanes < min(16, planned.lanes // 2):
        if gemm.outputs * quads * split_lanes >= _ENOUGH_THREADS:
            break
        split_lanes *= 2
    out_stride, in_stride, *space = gemm.problem.out.logical_strides
    values: dict[str, Any] = {
        "x": _image(gemm.x, flat),
        "dy": _image(gemm.y, flat),
        "out_stride": out_stride,
        "in_stride": in_stride,
        "grid": [divisor(size) for size in which.grid(halo=False)],
        "filter": [divisor(axis.taps) for axis in which.axes],
        "width": divisor(width),
        "column_tiles": divisor(planned.column_tiles),
        "row_tiles": divisor(planned.row_tiles),
        "quads": divisor(quads),
        "pixels": gemm.rows(which),
        "steps": ceil_div(gemm.rows(which), desc.pixels),
        "splits": planned.lanes,
        "split_lanes": split_lanes,
        "tile_rows": desc.outputs,
        "rows": rows,
        "columns": columns,
        "in_channels": gemm.inputs,
        **tap_places(which, space),
        **shared_sizes(gemm, which),
    }
    complete = None
    if desc.access == "tma":
        axes, box = which.axes[: desc.dims], (desc.pixels, PANEL_BYTES)
        tensors = (gemm.x, axes), (gemm.y, [Axis(axis.outputs, axis.outputs) for axis in axes])
        maps = (tensor_map.encode(gpu, t, desc.src.type, box, along, False) for t, along in tensors)
        values["maps"] = [{"opaque": words} for words in maps]
        complete = tensor_map.address_writer(gpu, ("x", "dy"))
    arguments = record("igemm/gradient/gradient.cuh", "GradientArguments", values)
    pointers = [
        *(Pointer(arguments[name]["base"], name) for name in ("x", "dy")),
        *(Pointer(arguments[name], name) for name, _ in gemm.problem.outputs),
        Pointer(arguments["partials"]),
        Pointer(arguments["bias_partials"], offset=4 * planned.lanes * rows * columns),
    ]
    products = Grid(planned.blocks, desc.threads, planned.shared_bytes, planned.cluster)
    made = [Launcher(gpu, source_of(desc), products, arguments, pointers, (), complete)]
    if planned.lanes > 1:
        sums = Grid.covering(gemm.outputs * quads * split_lanes)
        made.append(Launcher(gpu, reduce_source(desc), sums, arguments, pointers))
    return made


def _image(tensor: Operand, flat: bool) -> dict[str, Any]:
    image, _, *space = tensor.logical_strides
    return {"image_stride": pixel_pitch(tensor) if flat else image, "strides": space[::-1]}
