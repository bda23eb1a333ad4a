"""Which depthwise layers kernels/depthwise/ring.h takes, and how its tasks are cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from plugdnn.backend import Convolution

from . import machine
from .geometry import Geometry
from .sizes import ceil_div, even_share, round_up

_RING_BYTES, _MOST_RING_BYTES = 24 << 10, 40 << 10  # most of L1, and what the stack has room for
_BLOCK_BYTES = 256 << 10  # of x, which stays in L2 while each panel of channels goes over it
_LEAST_TILE, _MOST_TILE = 5, 8  # outputs of a line
_LEAST_ROWS = 14  # in a task, since each stages its top lines anew
_WAITING_PIXELS = 64
_MOST_TAPS = 15  # along an axis
_LEAST_CHANNELS = 16  # a panel, or with masks a vector


def suits_ring(problem: Convolution, phases: Sequence[Geometry]) -> bool:
    """Whether it can take this filter, and would be faster than line.h."""
    conv = phases[0]
    if len(problem.window.kernel) > 2 or len(phases) > 1 or conv.in_channels > 1 or not conv.taps:
        return False
    if any(a.dilation > 1 or a.stride > 2 or a.taps > _MOST_TAPS for a in conv.axes[1:]):
        return False
    cpu, channels = machine.current(), problem.x.shape[1]
    if problem.is_integer or channels < _LEAST_CHANNELS:
        return channels >= _LEAST_CHANNELS
    # line.h reads floats in place, and is ahead wherever it also finishes them in registers.
    in_registers = channels >= cpu.panel and all(step.name == "clip" for step in problem.post_ops)
    return cpu.lanes == 16 and not in_registers and all(a.stride == 1 for a in conv.axes[1:])


class Ring(NamedTuple):
    """The most that a task holds of one image, and its scratch."""

    conv: Geometry
    rows: int
    columns: int
    channels: int
    waiting_rows: int
    scratch: dict[str, int]

    def blocks(self, batch: int, team: int) -> tuple[int, int, int, int]:
        """A `struct ring_blocks`, with tasks for all of the team."""
        (_, down, across), rows, channels = self.conv.axes, self.rows, self.channels
        bands = ceil_div(down.outputs, rows)
        tasks = batch * bands * ceil_div(across.outputs, self.columns)
        if tasks % team and tasks < 8 * team:
            if 2 * down.outputs >= _LEAST_ROWS * team:
                rows = round_up(ceil_div(down.outputs, round_up(bands, team)), 2)
            else:
                channels = ceil_div(channels, team)
        return rows, self.columns, round_up(channels, machine.current().panel), self.waiting_rows


def ring_for(problem: Convolution, conv: Geometry) -> Ring | None:
    """For a filter that suits. None if x does not."""
    x, panel_bytes, (_, down, across) = problem.x, machine.current().panel_bytes, conv.axes
    if conv.x_channel_stride != x.itemsize or not (problem.is_integer or x.itemsize == 4):
        return None
    slots = down.taps + down.stride
    column_bytes = slots * panel_bytes
    most_columns = max(_RING_BYTES // column_bytes - across.taps, _MOST_TILE)
    columns = even_share(across.outputs, most_columns)
    pitch = max(columns, _LEAST_TILE)
    line_bytes = x.shape[1] * x.itemsize * columns * across.stride * down.stride
    rows = even_share(down.outputs, max(_BLOCK_BYTES // line_bytes, _LEAST_ROWS), 2)
    waiting_rows = max(_WAITING_PIXELS // pitch // 2 * 2, 2)
    scratch = {
        "table": 16 * slots * across.taps,
        "staged": column_bytes * (pitch + across.taps),
        "sums": waiting_rows * pitch * panel_bytes,
    }
    if scratch["staged"] > _MOST_RING_BYTES:
        return None
    return Ring(conv, rows, columns, x.shape[1], waiting_rows, scratch)
