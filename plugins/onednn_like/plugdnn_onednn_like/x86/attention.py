"""Attention, in int16 where its output has 8 bits. See word_attention.h."""

from __future__ import annotations

from typing import Any

from plugdnn.backend import Context, Problem

from ..common.operators import attention
from . import machine
from .sizes import ceil_div, round_up

_LARGEST_HEAD = 1024
_MOST_PACKED_BYTES = 8 << 20


class Attention(attention.Attention):
    summary = f"{attention.Attention.summary}; in int16 if an 8-bit output allows"

    def runner(self, problem: Problem, context: Context) -> tuple[Any, int]:
        in_floats, thread_bytes = super().runner(problem, context)
        packed_bytes, limit = _packed_bytes(problem), context.options.workspace_limit
        workspace = attention.attention_threads(problem, context) * (thread_bytes + packed_bytes)
        fits = packed_bytes <= _MOST_PACKED_BYTES and (limit is None or workspace <= limit)
        if fits and _suits_words(problem):
            return machine.current().kernels.word_attention, thread_bytes + packed_bytes
        return in_floats, thread_bytes


def _suits_words(problem: Problem) -> bool:
    cpu, (queries, head_size) = machine.current(), problem.x.shape[2:]
    return (
        problem.out.dtype.name in ("qint8", "quint8")
        and min(queries, problem.operands["k"].shape[2]) >= cpu.lib.LEAST_WORD_LENGTH
        and head_size <= _LARGEST_HEAD
        # Without VNNI, AVX-512 has too few ports to multiply int16 any faster than floats.
        and cpu.isa != "avx512_bw"
    )


def _packed_bytes(problem: Problem) -> int:
    """A head's k and v, and the rows that a product reads beyond the last tile."""
    keys, head_size = problem.operands["k"].shape[2:]
    k_row, v_row = 2 * round_up(head_size, 32), 2 * round_up(problem.out.shape[3], 16)
    rows = attention.tile_keys(keys)
    return 64 + 4 * v_row + ceil_div(keys, rows) * (64 + rows * (k_row + v_row)) + 4 * k_row
