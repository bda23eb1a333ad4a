"""Which nodes give the same bits on every device."""

from __future__ import annotations

from plugdnn import Eltwise
from plugdnn.backend import APPROXIMATE, TRANSCENDENTAL, elementwise_program
from plugdnn.graph.ir import PRODUCTS, Node


def is_exact(node: Node) -> bool:
    """Sums of floats are not, since their order is the kernel's own."""
    if node.op in PRODUCTS:
        has_float8 = any(each.dtype.is_float8 for each in (node, *node.inputs.values()))
        return node.x.dtype.holds_integers and not has_float8 and has_defined_functions(node)
    if node.op in ("pool", "reduce"):
        return node["kind"] in ("max", "min", "max_abs") or node.x.dtype.holds_integers
    is_inexact = node.op in ("normalize", "softmax", "attention", "foreign")
    return not is_inexact and has_defined_functions(node)


def has_defined_functions(node: Node) -> bool:
    """Whether its post-ops, or its expression, have defined bits in its dtype."""
    if node.op in PRODUCTS:
        steps = [s.name for op in node["post_ops"] if isinstance(op, Eltwise) for s in op.steps()]
        return _has_defined_bits(steps, node)
    if node.op == "elementwise":
        dtypes = [each.dtype for each in node.inputs.values()]
        program = elementwise_program(node["expression"], dtypes, node.dtype)
        return _has_defined_bits([step.op for step in program], node)
    return True


def _has_defined_bits(functions: list[str], node: Node) -> bool:
    has_levels = node.dtype.is_quantised and node.dtype.holds_integers
    undefined = {*APPROXIMATE} if has_levels else {*APPROXIMATE, *TRANSCENDENTAL}
    return undefined.isdisjoint(functions)
