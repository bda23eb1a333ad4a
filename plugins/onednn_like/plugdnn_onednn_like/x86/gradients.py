"""The gradient of a convolution for its weights and bias."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from plugdnn.backend import Context, Kernel, Launch, Rebind, Setup, WeightGradient

from ..common.job import Job
from ..common.rebinding import batch_of
from . import geometry, machine
from .algorithm import KernelConfig, LaneType, Rebinder, Tasks, X86Algorithm, threads
from .blocking import Feed, Product, cut_sum, is_matrix, share_out
from .sizes import ceil_div, even_share, round_up

# At most how many pixels, (tap, input channel) pairs and output channels a task holds at once.
# The second fits on the stack.
_BLOCKS = {"96x256x256": (96, 256, 256), "16x64x64": (16, 64, 64)}
_FEW_CHANNELS = 8  # Fewer are gathered by lines of taps.
_LINE_PIXELS = 128
_STAGED_BYTES, _SUMS_BYTES = 32 << 10, 16 << 10


def _geometry(problem: WeightGradient) -> tuple[geometry.Geometry, dict[str, object]]:
    """The forward convolution, whose positions are dy's bytes, and the fields that go with it."""
    assert problem.window is not None
    batch_stride, channel_stride, *space = problem.dy.logical_strides
    operands = problem.window, problem.x, problem.out, problem.dy
    fields = {"groups": geometry.groups(*operands), "dy_channel_stride": channel_stride}
    return geometry.forward(*operands, [batch_stride, *space]), fields


class _Gradient(X86Algorithm[WeightGradient]):
    def build(self, setup: Setup[WeightGradient]) -> Kernel[WeightGradient]:
        return _GradientKernel(self, setup)


class _GradientKernel(Kernel[WeightGradient]):
    def __init__(self, algorithm: _Gradient, setup: Setup[WeightGradient]) -> None:
        self._configure = partial(
            algorithm.config_for, variant=setup.variant, context=setup.context
        )

    def bind(self, problem: WeightGradient) -> Launch:
        config = self._configure(problem)
        job, struct = self._job(problem, config)
        return job.launch_on(getattr(machine.current().kernels, config.runner), struct)

    def rebinder(self, problem: WeightGradient) -> Rebind:
        config = self._configure(problem)
        return Rebinder(problem, config, *self._job(problem, config), epilogues=())

    def _job(self, problem: WeightGradient, config: KernelConfig) -> tuple[Job, Any]:
        job = Job(machine.current().module)
        struct = config.new_struct(job, batch_of(problem))
        job.slot("x")
        job.slot("dy")
        struct.factors = {
            "x_element": job.module.element(problem.x),
            "w_element": job.module.element(problem.out),
            "w_slot": job.slot("out"),
        }
        struct.dbias.slot = -1
        if problem.dbias:
            struct.dbias = {
                "slot": job.slot("dbias"),
                "element": job.module.element(problem.dbias),
                "channel_stride": problem.dbias.logical_strides[0],
            }
        return job, struct


class WeightGradientGemm(_Gradient):
    technique = "igemm"
    summary = "The weight and bias gradients as a GEMM that sums over pixels, in a fixed order"
    priority = 50

    def variants(self, problem: WeightGradient, context: Context) -> Iterator[str]:
        yield from _BLOCKS

    def configure(self, problem: WeightGradient, variant: str, context: Context) -> KernelConfig:
        cpu, team_for = machine.current(), threads(problem, context)
        (conv, fields), (most_pixels, depth, outs) = _geometry(problem), _BLOCKS[variant]
        image_pixels, panels = conv.pixels // conv.batch, ceil_div(conv.out_channels, cpu.panel)
        line = conv.axes[2]
        by_lines = conv.in_channels < _FEW_CHANNELS and line.dilation == 1
        by_lines &= line.stride <= line.taps <= depth // conv.in_channels
        feed = Feed.LINES if by_lines else Feed.STAGED
        p = cut_sum(conv.in_long_lines(), feed, LaneType.FLOATS, depth)
        turns = p.depth_blocks * problem.weight_groups
        pitch = round_up(p.depth, max(cpu.panel, 16)) | 16  # an odd number of cache lines
        # Whole pixels are fetched ahead, so a task must need much of each.
        fetches, step = p.depth_blocks <= 2 and is_matrix(p.conv, problem.x), cpu.lib.COLUMN_STEP

        def tasks(batch: int) -> Tasks:
            team, pixels = team_for(batch), even_share(batch * image_pixels, most_pixels)
            across = share_out(1, 1, panels, outs // cpu.panel, turns, team, 2)[1]
            product = {
                "conv": p.conv.resized(conv.batch, batch),
                "block_rows": pixels,
                "block_panels": across,
                "fetches_x": fetches and batch * image_pixels > pixels,
            }
            scratch = {
                "table": 16 * across * cpu.panel,
                "positions": 8 * pixels * (p.block_segments if by_lines else 1),
                "staged": pixels * step,
                "panel": pixels * step,
                "sums": (pitch + 1) * across * cpu.panel_bytes,
            }
            return Tasks(team, {"product": product}, scratch)

        return KernelConfig("weight_gradient", "gradient_job", {**fields, "product": p}, tasks)


class DepthwiseWeightGradient(_Gradient):
    technique = "depthwise"
    summary = "The weight and bias gradients of a depthwise convolution"
    priority = 60

    def shape_objections(self, problem: WeightGradient) -> Iterator[str]:
        assert problem.window is not None
        yield from geometry.depthwise_objections(problem.window, problem.x, problem.dy)

    def configure(self, problem: WeightGradient, variant: str, context: Context) -> KernelConfig:
        (conv, fields), cpu = _geometry(problem), machine.current()
        across, size, team_for = conv.axes[2], cpu.panel_bytes, threads(problem, context, weight=4)
        pixels = min(across.outputs, ceil_div(_LINE_PIXELS, across.stride))
        reach, panels = across.sizes.span(pixels), ceil_div(problem.weight_groups, cpu.panel)
        in_place = problem.x.dtype.name == "float32" and problem.weight_groups % cpu.panel == 0
        in_place &= conv.x_channel_stride == 4 == problem.dy.logical_strides[1]
        most = _SUMS_BYTES // ((conv.taps + 1) * size)
        most = most if in_place else min(most, _STAGED_BYTES // ((reach + pixels) * size))
        fields["product"] = Product(conv, Feed.STAGED, conv.taps, 1, 1, 1, block_rows=pixels)
        panel_scratch = {
            "staged": 0 if in_place else reach * size,
            "panel": 0 if in_place else pixels * size,
            "sums": (conv.taps + 1) * size,
        }

        def tasks(batch: int) -> Tasks:
            share = share_out(1, 1, panels, max(most, 1), 1, team := team_for(batch), 2)[1]
            product = {"conv": {"batch": batch}, "block_panels": share}
            scratch = {name: share * nbytes for name, nbytes in panel_scratch.items()}
            return Tasks(team, {"product": product}, scratch)

        return KernelConfig("depthwise_gradient", "gradient_job", fields, tasks)
