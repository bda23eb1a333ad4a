"""Recognise GELU, SiLU and their kin by their values, and so however an exporter spelled them."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from plugdnn import DType
from plugdnn.backend import Expression, as_expression
from plugdnn.graph import ops
from plugdnn.graph.ir import IsOnlyUse, Node
from plugdnn.graph.passes.matching import function_of, sampled

_NAMES = ("gelu", "gelu_tanh", "silu", "hardswish", "hardsigmoid", "mish", "sigmoid", "relu6")
# Dense where the functions bend, and then far enough out to meet any clip.
_FAR = np.logspace(1, 38, 38)
_POINTS = tuple(np.concatenate([-_FAR, np.linspace(-8, 8, 129) + 1 / 32, _FAR]).tolist())
_LIMITS = (0, 1, 6)
_MOST_NODES = 12


def recognise(node: Node, _: IsOnlyUse) -> Node | None:
    if node.op != "elementwise" or not node.dtype.is_float or node.dtype.bits > 32:
        return None
    if node["expression"].instructions[-1].op not in ("mul", "div", "min", "max", "clip"):
        return None
    for x in reversed(_nearby_sources(node)):
        function = function_of(node, x) if x.shape == node.shape else None
        if function and (found := _identify(function, node.dtype)):
            return (
                None
                if found == node["expression"]
                else ops.elementwise(found, x, dtype=node.dtype, name=node.name)
            )
    return None


def _nearby_sources(node: Node) -> list[Node]:
    """Nearest first."""
    found = list(node.inputs.values())
    for each in found:
        if each.op == "elementwise" and len(found) < _MOST_NODES:
            found += (source for source in each.inputs.values() if source not in found)
    return found


@lru_cache(maxsize=256)
def _identify(function: Expression, dtype: DType) -> Expression | None:
    if sum(bool(instruction.args) for instruction in function.instructions) < 2:
        return None
    numbers = [i.parameters[0] for i in function.instructions if i.op in ("real", "integer")]
    texts = [f"{name}(x0)" for name in _NAMES]
    texts += (f"silu(x0, {number!r})" for number in numbers if 0 < number < 100)
    values = sampled(function, _POINTS)

    def distance(candidate: Expression) -> float:
        expected = sampled(candidate, _POINTS)
        return float(np.nan_to_num(np.abs(values - expected) / (1 + np.abs(expected)), nan=1).max())

    best = min(map(as_expression, texts), key=distance)
    if distance(best) > (1e-6 if dtype.bits == 32 else 2e-4):  # A model's constants are rounded.
        return None
    # A clip just inside a function's limits is there to keep a later logarithm finite.
    expected = sampled(best, _POINTS)
    at_limit = np.isin(expected, _LIMITS) & (np.abs(_POINTS) >= 100)
    return (
        best
        if np.array_equal(values[at_limit].astype(dtype.unpacked), expected[at_limit])
        else None
    )
