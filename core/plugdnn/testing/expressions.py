"""Random expressions for `elementwise`."""

from __future__ import annotations

import random
from collections.abc import Sequence

_UNARY = (
    *("relu({})", "relu6({})", "hardswish({})", "hardsigmoid({})", "leaky_relu({}, 0.1)"),
    *("clip({}, -0.75, 1.25)", "linear({}, 0.75, -0.25)", "hardswish({}, 0.25, 0.5)"),
    *("-{}", "abs({})", "square({})", "sqrt(abs({}))", "round({})", "floor({})", "ceil({})"),
    *("{} ** 3", "float16({})", "bfloat16({})", "int({} * 3)", "float({})", "(not {})"),
    *("{} * 0.37", "{} + 2", "1.5 - {}", "{} / 3", "int({} * 9) // -4", "int({} * 9) % 5"),
)
_BINARY = (
    *("{} + {}", "{} * {}") * 5,
    *("{} - {}", "{} / {}", "min({}, {})", "max({}, {})", "{} // {}", "{} % {}"),
    *("{} == {}", "{} != {}", "{} < {}", "{} <= {}", "{} > {}", "{} >= {}"),
    *("({} > 0) & ({} < 1)", "int({} * 9) | int({} * 9)", "int({} * 9) ^ int({} * 9)"),
    *("where({0} > 0, {0}, {1})", "where({0}, {1}, 0.5)", "where({1} < {0}, 3, int({1}))"),
)
_ON_INTEGERS = ("{} // {}", "{} % {}", "{} & {}", "{} | {}", "{} ^ {}", "-{} * {}", "max({}, {})")
# These come last, so that nothing magnifies their error.
_APPROXIMATE = (
    *("sigmoid({})", "silu({})", "gelu({})") * 2,
    *("tanh({})", "gelu_tanh({})", "elu({})", "softplus({})", "mish({})", "erf({})"),
    *("exp(min({}, 5))", "log(abs({}) + 0.5)", "sin({})", "cos({})", "clip({}, 0, 9) ** 1.7"),
)


def random_expression(dtypes: Sequence[str], rng: random.Random) -> tuple[str, bool]:
    """A text that reads every input, and whether it has only correctly rounded steps."""
    is_integer = all("float" not in name and name[0] != "q" for name in dtypes)
    lines: list[str] = []
    result = "x0"

    def apply(pattern: str, *arguments: str) -> str:
        lines.append(f"t{len(lines)} = {pattern.format(*arguments)}")
        return f"t{len(lines) - 1}"

    for index in range(1, len(dtypes)):
        is_integer = is_integer and rng.random() < 0.7
        pair = rng.sample([result, f"x{index}"], 2)
        result = apply(rng.choice(_ON_INTEGERS if is_integer else _BINARY), *pair)
        if not is_integer and rng.random() < 0.3:
            result = apply(rng.choice(_UNARY), result)
    for _ in range(rng.choice((0, 0, 1, 1, 2))):
        result = apply(rng.choice(_UNARY), result)
    if rng.random() < 0.2:  # An input that is needed again after other steps.
        result = apply(rng.choice(_BINARY), result, "x0")
    is_exact = rng.random() < 0.75
    if not is_exact:
        result = apply(rng.choice(_APPROXIMATE), result)
    return "; ".join([*lines, result]), is_exact
