"""An elementwise program as CUDA source. Only numbers come from the user, never text."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from plugdnn.backend import PostOp, Primitive
from plugdnn_cuda.common.epilogue import post_op_name

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ON_BOTH = {op: f"{{}} {sign} {{}}" for op, sign in _COMPARISONS.items()}
_ON_BOTH["where"] = "{} ? {} : {}"
# By the type of the result. Integers wrap, as only unsigned ones may in C++.
_INTEGER = _ON_BOTH | {
    "add": "u64({}) + u64({})",
    "sub": "u64({}) - u64({})",
    "mul": "u64({}) * u64({})",
    "neg": "-u64({})",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "bit_and": "{} & {}",
    "bit_or": "{} | {}",
    "bit_xor": "{} ^ {}",
    "floor_div": "floor_divide({}, {})",
    "int": "truncate({})",
}
_REAL = _ON_BOTH | {
    "add": "__fadd_rn({}, {})",
    "sub": "__fsub_rn({}, {})",
    "mul": "__fmul_rn({}, {})",
    "div": "__fdiv_rn({}, {})",
    "fmod": "fmodf({}, {})",
    "neg": "-{}",
    "min": "smaller({}, {})",
    "max": "larger({}, {})",
    "floor": "floorf({})",
    "ceil": "ceilf({})",
    "float": "__ll2float_rn({})",
    "float16": "as_float<f16>(from_float<f16>({}))",
    "bfloat16": "as_float<bf16>(from_float<bf16>({}))",
    "sin": "sinf({})",
    "cos": "cosf({})",
    "erf": "erff({})",
    "power": "powf({}, {})",
}


def _real(value: float) -> str:
    with np.errstate(over="ignore"):
        return f"__uint_as_float({int(np.float32(value).view(np.uint32)):#x})"


def _activation(step: PostOp, x: str, precision: str) -> str:
    parameters = f"{_real(step.alpha)}, {_real(step.beta)}"
    return f"evaluate<op_{post_op_name(step)}, {precision}>({x}, {parameters})"


@lru_cache(maxsize=1024)
def program_text(program: tuple[Primitive, ...]) -> tuple[str, tuple[str, ...]]:
    """The function `run_program`, and the operands that it reads, in the order of its inputs."""
    lines: list[str] = []
    inputs: list[str] = []
    for op, integer, places, parameters in program:
        args = [f"t{place}" for place in places]
        if op == "input":
            value = f"x.template {'integer' if integer else 'real'}<{len(inputs)}>()"
            inputs.append(f"x{int(parameters[0])}")
        elif op == "constant":
            value = f"{int(parameters[0]) % 2**64}ull" if integer else _real(parameters[0])
        elif op in (forms := _INTEGER if integer else _REAL):
            value = forms[op].format(*args)
        else:
            # Later steps may magnify an error, so only the last may be as coarse as the output.
            is_last = len(lines) == len(program) - 1
            precision = "DST" if is_last else "holds_integers(DST) ? DST : f32"
            step = PostOp(op, parameters[0], parameters[1])
            value = _activation(step, args[0], precision)
            if is_last and step.is_relu:
                value = f"STORE_RECTIFIES ? {args[0]} : {value}"
        lines.append(f"  const {'i64' if integer else 'float'} t{len(lines)} = {value};\n")
    head = "template <class Element> inline auto run_program(const Element& x) {\n"
    return f"{head}{''.join(lines)}  return t{len(lines) - 1};\n}}\n", tuple(inputs)


@lru_cache(maxsize=256)
def activation_text(steps: tuple[PostOp, ...]) -> str:
    """The function `activation`, which need not have defined bits."""
    value = "x"
    for step in steps:
        value = _activation(step, value, "size_of(DST) == 4 ? f32 : f16")
    return f"inline float activation(float x) {{ return {value}; }}\n"
