"""The host's side of norm_groups.cu."""

from __future__ import annotations

import math
from typing import NamedTuple

from plugdnn.backend import Loop, NormalizeProblem
from plugdnn_cuda.auxiliary import walk
from plugdnn_cuda.auxiliary.base import THREADS, Arguments, Dispatch, source_for
from plugdnn_cuda.auxiliary.program import activation_text
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, type_of
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import ceil_div, round_up

_NAMES = ("x", "z", "out")
_UNROLL = 4
_BUSY_BLOCKS = 4  # on each multiprocessor
_MOST_ROUNDS = 64  # of a thread, so that its float32 sums stay accurate
_MOST_HELD_VALUES = 8192  # A group of this many fits one block's registers, and needs one launch.


class GroupPasses(NamedTuple):
    problem: NormalizeProblem
    loops: list[Loop]  # over vectors of channels, pixels and images
    width: int
    columns: int
    run_pixels: int

    @staticmethod
    def of(problem: NormalizeProblem, hardware: Hardware) -> GroupPasses | None:
        """None unless it is a group norm of large images whose channels are adjacent."""
        x = problem.x
        if problem.kind != "group" or math.prod(x.shape[1:]) <= _MOST_HELD_VALUES * problem.groups:
            return None
        operands = [problem.operands.get(name, x) for name in _NAMES]
        strides = [operand.logical_strides for operand in operands]
        images, channels = (Loop(x.shape[a], tuple(each[a] for each in strides)) for a in (0, 1))
        pixels, *others = walk.loops_over(range(2, x.rank), x.shape, strides, leader=0)
        if others or channels.strides != tuple(operand.itemsize for operand in operands):
            return None
        most = min(walk.elements_in_vector(*operands), 8)
        width = walk.widest_vector([channels, pixels, images], operands, most)
        vectors = walk.in_steps(channels, width)
        columns = min((16, 8, 4), key=lambda count: round_up(vectors.size, count))
        columns = min(columns, walk.power_of_two_from(vectors.size))
        at_once = _UNROLL * THREADS // columns
        tiles = images.size * ceil_div(vectors.size, columns)
        runs = max(_BUSY_BLOCKS * hardware.multiprocessors // tiles, 1)
        waves = ceil_div(pixels.size, runs * at_once * _MOST_ROUNDS)
        run_pixels = round_up(ceil_div(pixels.size, runs * waves), at_once)
        return GroupPasses(problem, [vectors, pixels, images], width, columns, run_pixels)

    @property
    def _runs(self) -> int:
        return ceil_div(self.loops[1].size, self.run_pixels)

    @property
    def _moments_bytes(self) -> int:
        return 16 * math.prod(self.problem.x.shape[:2]) * self._runs

    @property
    def workspace(self) -> int:
        return self._moments_bytes + 12 * math.prod(self.problem.x.shape[:2])

    def dispatches(self) -> list[Dispatch]:
        problem, operands = self.problem, self.problem.operands
        (images, channels), pixels = problem.x.shape[:2], self.loops[1].size
        tiles, group_channels = (
            ceil_div(self.loops[0].size, self.columns),
            channels // problem.groups,
        )
        arguments = Arguments()
        for i, name in enumerate(_NAMES):
            arguments.view(name, operands.get(name), 0, walk.strides_of(self.loops, i))
        for name in ("weight", "bias"):
            operand = operands.get(name)
            arguments.view(name, operand, 0, operand.logical_strides if operand else [0])
        arguments.divisors([tiles, self._runs])
        arguments.integers(channels, group_channels, pixels, self.run_pixels)
        arguments.doubles(1 / (group_channels * pixels), problem.epsilon)
        arguments.pointer("workspace").pointer("workspace", self._moments_bytes)
        source = source_for(
            "normalize/norm_groups.cu",
            problem.out,
            activation_text(problem.post_ops),
            SRC=type_of(problem.x),
            RESIDUAL=type_of(operands.get("z")),
            WEIGHT=type_of(operands.get("weight")),
            BIAS=type_of(operands.get("bias")),
            VECTOR=self.width,
            COLUMNS=self.columns,
            WIDE=pixels >= NARROW_LIMIT // 2,
        )
        streaming = tiles * self._runs * images
        return [
            Dispatch(source, Grid(blocks, THREADS), arguments.in_phase(launch))
            for launch, blocks in enumerate((streaming, images * problem.groups, streaming))
        ]
