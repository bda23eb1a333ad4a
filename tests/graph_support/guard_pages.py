"""A model's inputs, outputs, arena and tables, each beside a page that faults when touched."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from plugdnn.backend import Buffer, Layout, Operand, as_dtype, get_device
from plugdnn.graph.execution import launching
from plugdnn.testing.memory import Placed


@contextmanager
def guard_pages(side):
    """Gives the function that places an input. In the end, no byte around an array has changed."""
    cpu, placed = get_device("cpu"), []

    def guarded(shape, dtype, values=None, alignment=16):
        operand = Operand(shape, as_dtype(dtype), Layout.logical(len(shape)), alignment=alignment)
        placed.append((Placed(operand, values, cpu, side), values is None))
        return placed[-1][0].tensor.array

    def allocator(shape, axes, dtype, device):
        return lambda: guarded(shape, dtype).transpose(axes)

    def new_arena(library, nbytes, device):
        array = guarded((nbytes + -nbytes % 64 or 64,), np.uint8)
        return launching.Arena(array, array.ctypes.data, nbytes)

    def table(values):
        array = guarded((values.nbytes,), np.uint8, np.frombuffer(values.tobytes(), np.uint8))
        return Buffer(array, array.ctypes.data)

    with (
        patch.object(cpu.library, "allocator", allocator),
        patch.object(cpu, "table", table),
        patch.object(launching, "new_arena", new_arena),
    ):
        yield lambda array: guarded(array.shape, array.dtype, array, array.itemsize)
    assert sum(is_written for _, is_written in placed) >= 2, "an output and the arena"
    for each, is_written in placed:
        assert each.damage(is_written) is None
