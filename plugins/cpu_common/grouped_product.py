"""The inner product of float data and weights with scales for groups: grouped_product.h."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plugdnn.backend import (
    Context,
    Fused,
    Kernel,
    Launch,
    Layout,
    Native,
    PackingKernel,
    Rebind,
    Setup,
)

from .epilogue import EpilogueViews
from .job import Job, KernelModule, SharedAlgorithm, threads_for, unknown_dtypes, whole_bytes
from .operators.base import described, rounded_up
from .rebinding import JobRebinder

_GRAIN = 1 << 20  # operations that are worth a thread
_DECODING_COST = 2  # Decoding the weights takes about as long as multiplying so many rows.
_TILE_ROWS = 6
_FEW_ROWS_CHANNELS = 64  # of a task, which then reads one stream of weights
# By variant: the most rows and channels of a task that has many rows.
_BLOCKS = {"blocks": (192, 256), "stack": (18, 64)}


class Blocking(NamedTuple):
    """These fields of a `struct grouped_job`."""

    threads: int
    block_rows: int
    block_panels: int
    thread_bytes: int

    def workspace(self, module: KernelModule) -> int:
        on_stack = self.thread_bytes <= module.lib.GROUPED_STACK_BYTES
        return 0 if on_stack else self.threads * self.thread_bytes + 64


class GroupedProduct(SharedAlgorithm[Fused]):
    summary = "Float data times 4-bit or 8-bit weights in groups, which stay narrow in memory"
    priority = 60
    takes_group_scales = True

    def native(self, problem: Fused, context: Context) -> Native:
        widened = {name: dtype for name, dtype in whole_bytes(problem).items() if name != "w"}
        return Native({"w": Layout.logical(problem.w.rank)}, widened)

    def objections(self, problem: Fused, context: Context) -> Iterator[str]:
        yield from unknown_dtypes(problem)
        w = problem.w.dtype
        if problem.x.dtype.name == "float64":
            yield "sums in float32; got float64"
        if w.group_size is None:
            yield "needs weights with a group_size"
        elif w.group_size < problem.terms and w.group_size * w.bits % 32:
            yield f"needs groups in multiples of {32 // w.bits}; got {w.group_size}"

    def variants(self, problem: Fused, context: Context) -> list[str]:
        return list(_BLOCKS)

    def workspace(self, problem: Fused, variant: str, context: Context) -> int:
        module = self.load()
        rows, kernel = problem.x.shape[0], module.operators.grouped
        return _blocking(problem, variant, context, kernel, rows).workspace(module)

    def build(self, setup: Setup[Fused]) -> Kernel[Fused]:
        return _GroupedKernel(setup, self.load())


def _blocking(problem: Fused, variant: str, context: Context, kernel: Any, rows: int) -> Blocking:
    w, panel = problem.w, kernel.panel
    threads = threads_for(2 * (rows + _DECODING_COST) * w.size, _GRAIN, context)
    has_few_rows = rows <= kernel.few_rows
    most_rows, most_channels = (rows, _FEW_ROWS_CHANNELS) if has_few_rows else _BLOCKS[variant]
    row_blocks, panels = -(-rows // most_rows), -(-problem.out_channels // panel)
    block_rows = min(rounded_up(-(-rows // row_blocks), _TILE_ROWS), rows)
    # Several tasks for each thread even out their loads.
    across = max(-(-panels * panel // most_channels), -(-4 * (threads - 1) // row_blocks))
    block_panels = -(-panels // across)

    depth = kernel.few_rows_depth if has_few_rows else kernel.tile_depth
    sums_and_x = 4 * block_rows * (block_panels * panel + depth + kernel.x_padding)
    dequantised = 0 if has_few_rows else 4 * depth * panel
    words = 0 if w.constant else depth * panel * w.dtype.bits // 8
    return Blocking(threads, block_rows, block_panels, sums_and_x + dequantised + words)


class _GroupedKernel(PackingKernel[Fused]):
    packs_itself = True

    def __init__(self, setup: Setup[Fused], module: KernelModule) -> None:
        self._module, self._variant, self._context = module, setup.variant, setup.context
        w, panel = setup.problem.w, module.operators.grouped.panel
        zero_points = (w.dtype.zero_point - np.int16(w.dtype.lowest)).astype(np.uint8)
        self._zero_points_vary = bool((zero_points != zero_points[0, 0]).any())
        if not self._zero_points_vary:
            zero_points = np.full((panel, 1), zero_points[0, 0])
        self._scales, self._zero_points = (
            _by_panel(t, panel) for t in (w.dtype.scale, zero_points)
        )
        words = -(-w.shape[1] * w.dtype.bits // 32)
        super().__init__(setup, 4 * words * rounded_up(w.shape[0], panel))

    def packers(self, problem: Fused) -> list[Launch]:
        return [self._launch(problem, self._module.operators.grouped.pack, 0)]

    def launches(self, problem: Fused, weights: int) -> list[Launch]:
        return [self._launch(problem, self._module.operators.grouped.run, weights)]

    def rebinder(self, problem: Fused) -> Rebind:
        job, struct = self._job(problem, self.weights.address if self.weights else 0)
        return _Rebinder(problem, job, struct, partial(self._blocking, problem))

    def _blocking(self, problem: Fused, rows: int) -> Blocking:
        kernel = self._module.operators.grouped
        return _blocking(problem, self._variant, self._context, kernel, rows)

    def _launch(self, problem: Fused, runner: Any, weights: int) -> Launch:
        job, struct = self._job(problem, weights)
        return job.launch_on(runner, struct)

    def _job(self, problem: Fused, weights: int) -> tuple[Job, Any]:
        job, x, w = Job(self._module), problem.x, problem.w.dtype
        assert w.group_size is not None
        fields = {
            **self._blocking(problem, x.shape[0])._asdict(),
            "rows": x.shape[0],
            "inputs": problem.terms,
            "group_size": w.group_size,
            "bits": w.bits,
            "signs": w.is_signed * (0x88888888 if w.bits == 4 else 0x80808080),
            "zero_points_vary": self._zero_points_vary,
            "scales": job.pointer("float", self._scales),
            "zero_points": job.pointer("uint8_t", self._zero_points),
            "x": described(job, "x", x, x.logical_strides),
            "epilogue": EpilogueViews(problem, job).epilogue(),
        }
        if weights:
            fields["packed"] = self._module.ffi.cast("uint32_t *", weights)
            job.keep(self.weights)
        else:
            fields["w_slot"] = job.slot("w")
        return job, job.new("struct grouped_job *", fields)


class _Rebinder(JobRebinder):
    def __init__(
        self, problem: Fused, job: Job, struct: Any, blocking: Callable[[int], Blocking]
    ) -> None:
        super().__init__(problem, job, job.module.operators.grouped.run, struct, ("epilogue",))
        self._blocking = blocking

    def resize(self, struct: Any, batch: int, job: Job) -> int:
        blocking = self._blocking(batch)
        struct[0] = {"rows": batch, **blocking._asdict()}
        return blocking.workspace(job.module)


def _by_panel(table: NDArray[Any], panel: int) -> NDArray[Any]:
    """An (OC, groups) table as [panel][group][channel]."""
    padded = np.pad(table, ((0, -len(table) % panel), (0, 0)))
    return np.ascontiguousarray(padded.reshape(-1, panel, table.shape[1]).transpose(0, 2, 1))
