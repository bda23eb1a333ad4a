"""cuda.elementwise.generated: a kernel for each expression."""

from __future__ import annotations

import math
from collections.abc import Sequence

from plugdnn.backend import ElementwiseProblem, Loop, Operand
from plugdnn_cuda.auxiliary import walk
from plugdnn_cuda.auxiliary.base import (
    Arguments,
    AuxiliaryAlgorithm,
    Dispatch,
    grid_of,
    only_moves,
    source_for,
)
from plugdnn_cuda.auxiliary.program import program_text
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, type_of
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.program import ceil_div

_MOST_UNROLL = 4
_MOST_LOADED_WORDS = 64  # registers of a thread
_MOST_STEPS = 1024  # of a thread, which bounds the time to compile
_BUSY_THREADS = 512  # A thread takes several places only once each multiprocessor has this many.
_SECTOR_BYTES = 32


class Elementwise(AuxiliaryAlgorithm[ElementwiseProblem]):
    name = "cuda.elementwise.generated"
    summary = "The whole expression in one generated kernel, with vector accesses in any strides"

    def dispatches(
        self, problem: ElementwiseProblem, variant: str, hardware: Hardware
    ) -> list[Dispatch]:
        program, out = problem.program, problem.out
        text, inputs = program_text(program)
        names = (*inputs, "out")
        operands = [problem.operands[name] for name in names]
        strides = [operand.logical_strides for operand in operands]
        loops = walk.loops_over(range(out.rank), out.shape, strides, leader=-1)
        inner = loops[0]
        width, loops = _in_vectors(loops, operands)
        accesses = walk.accesses(inner, operands, width)

        chosen = _loop_to_unroll(loops)
        unrolled = loops[chosen]
        invariant = tuple(stride == 0 for stride in unrolled.strides)
        words = sum(
            width if access == "scattered" else ceil_div(width * operand.itemsize, 4)
            for operand, access, once in zip(operands[:-1], accesses, invariant, strict=False)
            if not once
        )
        most = min(_MOST_LOADED_WORDS // max(words, 1), _MOST_STEPS // (width * len(program)))
        unroll = max(1, min(_MOST_UNROLL, most))
        places = walk.count_of(loops) // (_BUSY_THREADS * hardware.multiprocessors)
        part = ceil_div(unrolled.size, max(1, min(unroll, places)))
        loops[chosen] = Loop(part, unrolled.strides)
        threads = walk.count_of(loops)

        arguments = Arguments()
        for i, name in enumerate(names):
            arguments.view(name, operands[i], inner.strides[i], walk.strides_of(loops, i))
            arguments.integers(part * unrolled.strides[i])
        arguments.divisors([loop.size for loop in loops])
        is_unrolled = [i == chosen for i in range(len(loops))]
        arguments.integers(threads, *is_unrolled, unrolled.size, part)
        moves = len(program) == len(inputs) == 1 and only_moves(operands[0], out)
        in_bytes = all(each.dtype.is_quantised and each.itemsize == 1 for each in operands)
        source = source_for(
            "auxiliary/elementwise.cu",
            out,
            text,
            TYPES=tuple(map(type_of, operands)),
            ACCESSES=accesses,
            INVARIANT=invariant,
            VECTOR=width,
            UNROLL=unroll,
            LOOPS=len(loops),
            MOVES=moves,
            TABLE=in_bytes and len(inputs) == 1 and not moves,
            WIDE=threads >= NARROW_LIMIT,
        )
        return [Dispatch(source, grid_of(threads), arguments)]


def _in_vectors(loops: list[Loop], operands: Sequence[Operand]) -> tuple[int, list[Loop]]:
    """The elements of a vector, and the loops over vectors in the order that threads take them."""
    inner, *outer = loops
    out = operands[-1]
    streamed = [i for i in range(len(operands)) if all(walk.strides_of(loops, i))] or [-1]
    crossing = [
        loop
        for i in streamed
        for loop in outer
        if abs(loop.strides[i]) == operands[i].itemsize < abs(inner.strides[i])
    ]
    most = walk.elements_in_vector(out, *(operands[i] for i in streamed if not crossing))
    width = walk.widest_vector(loops, operands, most)
    if outer and inner.size in (3, 5, 7):  # An image's few channels all go to one thread.
        width = inner.size
    vectors = walk.in_steps(inner, width)
    if not crossing:
        return width, [vectors, *outer]
    # An input lies in another order. Neighbouring threads fill a sector of the output, and then go
    # the input's way.
    few = math.gcd(vectors.size, max(_SECTOR_BYTES // (width * out.itemsize), 1))
    if inner.size * out.itemsize <= 2 * _SECTOR_BYTES:
        few = vectors.size
    outer.remove(crossing[0])
    ordered = [Loop(few, vectors.strides), crossing[0], walk.in_steps(vectors, few), *outer]
    return width, [loop for loop in ordered if loop.size > 1]


def _loop_to_unroll(loops: Sequence[Loop]) -> int:
    """One along which inputs stay the same, if it is long enough to keep loads coalesced."""

    def merit(index: int) -> tuple[bool, int, int]:
        size, strides = loops[index]
        is_long = size >= _MOST_UNROLL and size * walk.count_of(loops[:index]) >= 32 * _MOST_UNROLL
        return is_long, strides.count(0), size

    return max(range(len(loops)), key=merit)
