"""Change the dtype of a graph's float parts. Its inputs and outputs keep theirs."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from plugdnn import DType, DTypeError
from plugdnn.backend import get_options
from plugdnn.graph import ops
from plugdnn.graph.ir import LEAVES, PRODUCTS, VIEWS, Graph, Node, transform

_LARGEST_HALF = 65504
_FACTORS = {"attention": ("q", "k", "v"), "matmul": ("a", "b"), "gather": ("table",)}


def with_float_dtype(graph: Graph, dtype: DType) -> Graph:
    """It adds conversions, so optimise the result.

    Biases, statistics, and what comes from those and from integers alone stay as they are. They are
    small, and masks, positions and scales need the range.
    """
    precise: set[Node] = set()
    factors = (node.inputs[role] for node in graph.nodes for role in _factor_roles(node))
    weights = list(dict.fromkeys(node for node in factors if node.is_constant))
    with ThreadPoolExecutor(get_options().resolved().threads) as pool:  # NumPy is slow at this.
        converted = dict(
            zip(weights, pool.map(lambda w: _converted(w, dtype), weights), strict=True)
        )

    def change(old: Node, node: Node) -> Node:
        sources = old.inputs.values()
        is_source = old.op in ("reduce", "constant") or old.dtype.kind == "integer"
        follows = old.op in ("elementwise", "concat", *VIEWS) and precise.issuperset(sources)
        if is_source or follows:
            precise.add(old)
        if old.op in (*LEAVES, "result"):
            return node
        if old.op == "foreign":
            return node.with_inputs(
                **{r: ops.convert(n, old.inputs[r].dtype) for r, n in node.inputs.items()}
            )
        if old.op in VIEWS:
            return ops.remake(node)
        if old.op == "concat":
            common = dtype if old.dtype.is_float and old not in precise else old.dtype
            return ops.remake(node, **{r: ops.convert(n, common) for r, n in node.inputs.items()})
        read = {role: node.inputs[role] for role in _factor_roles(old)}
        node = node.with_inputs(
            **{role: converted.get(x) or _converted(x, dtype) for role, x in read.items()}
        )
        return node.with_dtype(dtype) if old.dtype.is_float and old not in precise else node

    changed = transform(graph, change)
    outputs = {
        name: ops.convert(changed.outputs[name], old.dtype) for name, old in graph.outputs.items()
    }
    return replace(changed, outputs=outputs)


def _factor_roles(node: Node) -> tuple[str, ...]:
    return _FACTORS.get(node.op, ("x", "w") if node.op in PRODUCTS else ())


def _converted(node: Node, dtype: DType) -> Node:
    if not node.dtype.is_float or node.dtype == dtype:
        return node
    if not node.is_constant:
        return ops.convert(node, dtype)
    with np.errstate(over="ignore"):
        values = node.data.astype(dtype.unpacked)
    is_small = (
        -_LARGEST_HALF <= node.data.min(initial=0) <= node.data.max(initial=0) <= _LARGEST_HALF
    )
    if not is_small and np.isinf(values).sum() > np.isinf(node.data).sum():
        raise DTypeError(
            f"the weights {node.name!r} are too large for {dtype}. Use bfloat16 or float32."
        )
    return ops.constant(values, dtype, node.name)
