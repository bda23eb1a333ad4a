"""Compiling an expression for the interpreter in elementwise.h, and choosing its tiles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from plugdnn.backend import Context, ElementwiseProblem, Kernel, Loop, Primitive, Setup

from ..epilogue import opcode
from ..job import Job, JobLaunch, KernelModule, stored_as
from .base import TiledKernel, TiledOperator, described, loops_over, strides_of, threads_of, walk_of

_REGISTER_FILE_BYTES = 64 << 10
_MOST_OPERATIONS = 160  # Each takes at most three of the 512 registers.
_TILE = 1024  # values, so that a few registers stay in the L1 cache
_TRANSPOSED_SIDE = 32
_DEEPEST = 32  # steps that are compiled in one recursion
_LEAST_AFFINE_ROW = 32  # two of the widest vectors
_TABLE_FROM = 2048  # values
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_FLAGS = {"bit_and": "OP_MIN", "bit_or": "OP_MAX", "bit_xor": "OP_NE"}
_OWN_OPCODES = {
    "where": "WHERE", "neg": "NEG", "floor": "FLOOR", "ceil": "CEIL", "float16": "TO_FLOAT16",
    "bfloat16": "TO_BFLOAT16", "sin": "SIN", "cos": "COS", "erf": "ERF", "power": "POWER",
    "fmod": "FMOD",
}  # fmt: skip
_FIXED = ("LOAD_REAL", "LOAD_INTEGER", "REAL_CONSTANT", "INTEGER_CONSTANT")
_UNBOUNDED = (-math.inf, math.inf)


class _Instruction(NamedTuple):
    op: str
    args: tuple[int, ...] = ()  # earlier instructions
    parameters: tuple[float, ...] = (0, 0)
    value: int = 0


class _Compiler:
    """Emits each step when it is first asked for, as a real or as an integer.

    Integer instructions are scalar. So bools and other small integers are held as reals, where
    they are exact, for as long as they are only compared and selected.
    """

    def __init__(self, steps: Sequence[Primitive], inputs: Sequence[str]) -> None:
        self._steps, self._inputs = steps, inputs
        self._uses = Counter(arg for step in steps for arg in step.args)
        self._places: dict[tuple[int, bool], int] = {}
        self._limits: list[float] = []  # the largest magnitude of each integer step
        for step in steps:
            self._limits.append(self._limit(step))
        self.code: list[_Instruction] = []
        self.integers: set[int] = set()

    def _limit(self, step: Primitive) -> float:
        limits = [self._limits[arg] for arg in step.args]
        if not step.integer or step.op in _COMPARISONS:
            return 1
        if step.op == "input":
            name = self._inputs[int(step.parameters[0])]
            return {"bool": 1, "int8": 255, "uint8": 255}.get(name, math.inf)
        if step.op == "constant":  # A negative one must not pass for a bool.
            return abs(step.parameters[0]) + (step.parameters[0] < 0)
        if step.op in ("where", "min", "max") or (step.op in _ON_FLAGS and max(limits) <= 1):
            return max(limits)
        return math.inf

    def _is_small(self, place: int) -> bool:
        return self._limits[place] <= 1 << 24

    def emit(self, instruction: _Instruction, integer: bool = False) -> int:
        self.code.append(instruction)
        if integer:
            self.integers.add(len(self.code) - 1)
        return len(self.code) - 1

    def result(self, place: int, integer: bool) -> int:
        if (place, integer) not in self._places:
            instruction = self._as_integer(place) if integer else self._as_real(place)
            is_new = isinstance(instruction, _Instruction)
            self._places[place, integer] = (
                self.emit(instruction, integer) if is_new else instruction
            )
        return self._places[place, integer]

    def _all(self, places: Sequence[int], integer: bool) -> tuple[int, ...]:
        return tuple(self.result(place, integer) for place in places)

    def _as_integer(self, place: int) -> Any:
        op, _, args, parameters = self._steps[place]
        if op in ("input", "constant"):
            name = "LOAD_INTEGER" if op == "input" else "INTEGER_CONSTANT"
            return _Instruction(name, value=int(parameters[0]))
        if op == "int" or self._is_small(place):
            return _Instruction("TO_INTEGER", self._all(args if op == "int" else [place], False))
        return _Instruction(f"INTEGER_{op.upper()}", self._all(args, True))

    def _as_real(self, place: int) -> Any:
        op, _, args, parameters = self._steps[place]
        if op == "input" and self._inputs[int(parameters[0])] != "int64":
            return _Instruction("LOAD_REAL", value=int(parameters[0]))
        if not self._is_small(place):
            return _Instruction("TO_REAL", (self.result(place, True),))
        if op == "constant":
            return _Instruction("REAL_CONSTANT", parameters=(parameters[0], 0))
        if op == "float":
            return self.result(args[0], False)
        if op in _COMPARISONS and not all(map(self._is_small, args)):
            return _Instruction(f"INTEGER_{op.upper()}", self._all(args, True))
        if op == "clip" and self._is_fusable(args[0], "add", "mul"):
            return self._arithmetic(args[0], parameters)
        if op in ("add", "mul"):
            return self._arithmetic(place, _UNBOUNDED)
        name = _ON_FLAGS.get(op) or _OWN_OPCODES.get(op) or f"OP_{op.upper()}"
        return _Instruction(name, self._all(args, False), (*parameters, 0, 0)[:2])

    def _is_fusable(self, place: int, *ops: str) -> bool:
        return self._steps[place].op in ops and self._uses[place] == 1

    def _arithmetic(self, place: int, bounds: tuple[float, ...]) -> _Instruction:
        """A product, a sum and a clip share one pass, though each is rounded by itself."""
        op, _, args, _ = self._steps[place]
        for product, other in (args, args[::-1]):
            if op == "add" and self._is_fusable(product, "mul"):
                terms = (*self._steps[product].args, other)
                return _Instruction("MUL_ADD", self._all(terms, False), bounds)
        return _Instruction(f"OP_{op.upper()}", self._all(args, False), bounds)


def _registers(code: Sequence[_Instruction]) -> list[int]:
    """Each instruction's target. A register is free again after the last use of its value."""
    last_use = {arg: place for place, each in enumerate(code) for arg in each.args}
    targets: list[int] = []
    free: list[int] = []
    for place, (op, args, *_) in enumerate(code):
        targets.append(free.pop() if free and op not in _FIXED else max(targets, default=-1) + 1)
        free += {targets[a] for a in args if last_use[a] == place and code[a].op not in _FIXED}
    return targets


class _Program(NamedTuple):
    struct: Any
    instructions: Any  # which the struct points to
    tile: int  # values
    affine: tuple[int, ...]  # the inputs, if it only multiplies two and perhaps adds a third


def _is_clipped_to_bytes(steps: Sequence[Primitive], out: str) -> bool:
    """Whether it ends by converting reals that lie in uint8's range, as quantising does."""
    if out != "uint8" or steps[-1].op != "int":
        return False
    op, _, _, bounds = steps[steps[-1].args[0]]
    return op == "clip" and 0 <= bounds[0] <= bounds[1] <= 255


def _compiled(module: KernelModule, problem: ElementwiseProblem) -> _Program:
    steps, out = problem.program, problem.out.dtype
    compiler = _Compiler(steps, [operand.dtype.name for _, operand in problem.inputs])
    gives_integers = out.kind == "integer" and out.name != "bool"
    for place in range(_DEEPEST, len(steps) - 1, _DEEPEST):
        compiler.result(place, steps[place].integer)
    if _is_clipped_to_bytes(steps, out.name):  # Storing reals takes vectors, and integers do not.
        clipped, gives_integers = compiler.result(steps[-1].args[0], False), False
        result = compiler.emit(_Instruction("FLOOR", (clipped,)))
    else:
        result = compiler.result(len(steps) - 1, gives_integers)
    code = compiler.code
    if not gives_integers and (code[result].op in _FIXED or result != len(code) - 1):
        compiler.emit(_Instruction("COPY", (result,)))
    targets = _registers(code)
    rows = [
        (
            opcode(module, op, not out.holds_integers),
            target,
            [targets[arg] for arg in args],
            *parameters,
            value,
        )
        for (op, args, parameters, value), target in zip(code, targets, strict=True)
    ]
    count, width = max(targets) + 1, 8 if compiler.integers else 4
    tile = min(_TILE, _REGISTER_FILE_BYTES // (count * width) // 16 * 16)
    instructions = module.ffi.new("struct instruction[]", rows)
    fields = (len(code), count, bool(compiler.integers), gives_integers, tile * width, instructions)
    loads = all(each.op == "LOAD_REAL" for each in code[:-1])
    is_affine = loads and code[-1].op in ("OP_MUL", "MUL_ADD")
    affine = tuple(code[arg].value for arg in code[-1].args) if is_affine else ()
    return _Program(module.ffi.new("struct program *", fields), instructions, tile, affine)


class Elementwise(TiledOperator):
    summary = "Interprets the expression on tiles that stay in the L1 cache, or looks bytes up"
    takes_any_sizes = True

    def objections(self, problem: ElementwiseProblem, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        if (count := len(problem.expression.instructions)) > _MOST_OPERATIONS:
            yield f"has registers for {_MOST_OPERATIONS} operations; got {count}"

    def build(self, setup: Setup) -> Kernel:
        first = Job(module := self.load())
        program, context = _compiled(module, setup.problem), setup.context
        return TiledKernel(
            self, lambda problem: _launch(Job(module, first), program, problem, context)
        )

    def free_loops(self, struct: Any, changed: Collection[str]) -> range:
        return range(struct.walk.rank - (struct.affine_inputs[0] >= 0))


def _launch(job: Job, program: _Program, problem: Any, context: Context) -> JobLaunch:
    out = problem.out
    operands = [("out", out), *problem.inputs]
    loops = loops_over(range(out.rank), out.shape, [o.logical_strides for _, o in operands], 2)
    across = _transposed_loop(loops)
    if across is not None:
        loops.insert(-1, loops.pop(across))
    strides, size = strides_of(loops), out.size
    table_input = (
        _table_input(problem, strides) if size >= _TABLE_FROM and program.tile >= 256 else -1
    )
    inputs = program.affine if across is None else ()  # Transposing tiles are parts of rows.
    affine = _affine_inputs(problem, inputs, strides, loops[-1].size)
    tile = 4 * _TILE if table_input >= 0 or affine else program.tile
    widest = tile if across is None else max(_TRANSPOSED_SIDE, tile // loops[-2].size // 16 * 16)
    columns = min(loops[-1].size, widest, tile)
    structs = [described(job, n, o, each) for (n, o), each in zip(operands, strides, strict=True)]
    job.keep(program)
    fields = {
        "threads": threads_of(size, context),
        "input_count": len(problem.inputs),
        "table_input": table_input,
        "affine_inputs": affine or [-1],
        "program": program.struct,
        "walk": walk_of(loops, min(loops[-2].size, tile // columns), columns),
        "out": structs[0],
        "inputs": job.new("struct operand[]", structs[1:]),
    }
    return job.launch(job.module.operators.elementwise, "elementwise_job", fields)


def _transposed_loop(loops: Sequence[Loop]) -> int | None:
    """The loop along which an input is denser than along out's rows, if there is one."""
    for index, along_rows in enumerate(loops[-1].strides[1:], 1):
        if abs(along_rows) > 8:
            steps = [abs(loop.strides[index]) or math.inf for loop in loops]
            if min(steps) < abs(along_rows):
                return steps.index(min(steps))
    return None


def _affine_inputs(
    problem: ElementwiseProblem, inputs: Sequence[int], strides: Sequence[Sequence[int]], width: int
) -> list[int]:
    """Those inputs in the order that `affine_rows` takes them, or none if it cannot."""
    is_one_tile_wide = _LEAST_AFFINE_ROW <= width <= 4 * _TILE
    if not inputs or not is_one_tile_wide or stored_as(problem.out) not in ("int8", "uint8"):
        return []
    ordered = [*sorted(inputs[:2], key=lambda index: not strides[1 + index][-2]), *inputs[2:]]
    x, *rows = ((problem.inputs[index][1], strides[1 + index]) for index in ordered)
    x_suits = stored_as(x[0]) in ("float32", "int8", "uint8") and x[1][-1] == x[0].itemsize
    rows_suit = all(o.dtype == "float32" and tuple(along[-2:]) == (0, 4) for o, along in rows)
    return ordered if x_suits and rows_suit and strides[0][-1] == 1 else []


def _table_input(problem: ElementwiseProblem, strides: Sequence[Sequence[int]]) -> int:
    varying = [index for index, each in enumerate(strides[1:]) if any(each)]
    if (
        len(varying) != 1
        or problem.out.itemsize != 1
        or problem.inputs[varying[0]][1].itemsize != 1
    ):
        return -1
    return varying[0] if strides[0][-1] == strides[1 + varying[0]][-1] == 1 else -1
