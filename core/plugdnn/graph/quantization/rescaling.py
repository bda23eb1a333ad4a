"""Dividing a tensor's channels by gains, while the graph goes on computing the same.

The gains spread through views, pooling and residuals, until layers on all sides can take them into
their weights. On the way, labels say which channel of the first tensor each element belongs to.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from plugdnn import Eltwise
from plugdnn.backend import COARSE
from plugdnn.graph import folding, ops
from plugdnn.graph.ir import PRODUCTS, Graph, Node
from plugdnn.graph.passes import chains
from plugdnn.graph.passes.matching import as_call
from plugdnn.graph.quantization import weights
from plugdnn.graph.quantization.interpreter import Values
from plugdnn.graph.quantization.lowering import count_binaries, has_plain_bias
from plugdnn.graph.sizes import Shape, Size, product

NO_CHANNEL = -1
_MOST_PROJECTIONS = 4  # in one layer that a view splits, as into q, k and v
Ties = Iterator[tuple[Node, Values]]


class Blocked(Exception):
    """A node on the way can neither pass the gains on nor take them."""


def spread(graph: Graph, start: Node, axis: int, channels: int) -> dict[Node, Values] | None:
    """The labels of all the tensors that must be divided along with this one."""
    labels = {start: weights.along(np.arange(channels), start.rank, axis)}
    waiting, outputs = [start], {*graph.outputs.values(), *graph.size_sources}
    try:
        while waiting:
            if (node := waiting.pop()) in outputs or not node.dtype.is_float:
                return None
            ties = list(_to_inputs(node, labels[node]))
            for user in graph.users[node]:
                ties += _to_user(user, node, labels[node])
            for other, theirs in ties:
                if other in labels and not np.array_equal(labels[other], theirs):
                    return None
                if other not in labels and (theirs != NO_CHANNEL).any():
                    labels[other] = theirs
                    waiting.append(other)
    except Blocked:
        return None
    return labels


def costly(graph: Graph, divided: Collection[Node]) -> list[Node]:
    """The nodes that would take one more multiplication for each element."""
    found = [node for node in divided if node.op in PRODUCTS and not _is_homogeneous(node)]
    writers = [node for node in divided if node.op == "elementwise" and not _constant_factors(node)]
    readers = [user for node in divided for user in graph.users[node] if user.op == "elementwise"]
    return found + [node for node in (*writers, *readers) if gate_role(node) is None]


def finest_coarse_scale(node: Node) -> float:
    """With levels as wide as this, its last activation takes its coarse form. 0 if it has none."""
    post_ops = node["post_ops"] if node.op in PRODUCTS else ()
    last = next((step for step in reversed(post_ops) if step != "attenuate"), None)
    if not isinstance(last, Eltwise) or (form := COARSE.get(f"coarse_{last.name}")) is None:
        return 0
    slope = last.alpha if last.name == "silu" else 1
    return form.finest_scale / slope * 1.001 if slope > 0 else 0


def varies_only_along(labels: Values, *axes: int | None) -> bool:
    return all(size == 1 or axis in axes for axis, size in enumerate(labels.shape))


def _require(condition: bool) -> None:
    if not condition:
        raise Blocked


def _to_inputs(node: Node, labels: Values) -> Ties:
    if node.op == "permute":
        yield node.x, labels.transpose(np.argsort(node["axes"]))
    elif node.op == "reshape":
        yield node.x, _reshaped(labels, node.shape, node.x.shape)
    elif node.op == "slice":
        axis, size = node["axis"], node.x.shape[node["axis"]]
        is_split = node["count"] == 1 and isinstance(size, int) and size <= _MOST_PROJECTIONS
        if labels.shape[axis] > 1 or is_split:
            _require(node["step"] == 1)
            labels = _placed(labels, axis, node["start"], size)
        yield node.x, labels
    elif node.op == "concat":
        for part, start in _starts(node):
            yield part, _taken(labels, node["axis"], start, part.shape[node["axis"]])
    elif node.op in PRODUCTS:
        _require(_takes_gains(node, labels) and has_plain_bias(node))
        if "z" in node.inputs and _is_homogeneous(node):
            yield node.inputs["z"], labels
    elif node.op == "normalize":
        axis = node["axis"] if node["kind"] in ("group", "instance") else node.rank - 1
        affine = (node.inputs[role] for role in ("weight", "bias") if role in node.inputs)
        _require(node["axis"] == axis and varies_only_along(labels, axis))
        _require(_is_homogeneous(node) and all(each.is_constant for each in affine))
    elif node.op != "elementwise":
        yield _passed_through(node, labels), labels


def _to_user(user: Node, node: Node, labels: Values) -> Ties:
    roles = {role for role, each in user.inputs.items() if each is node}
    if user.op == "permute":
        yield user, labels.transpose(user["axes"])
    elif user.op == "reshape":
        yield user, _reshaped(labels, node.shape, user.shape)
    elif user.op == "slice":
        _require(user["step"] == 1 or labels.shape[user["axis"]] == 1)
        yield user, _taken(labels, user["axis"], user["start"], user["count"])
    elif user.op == "concat":
        axis = user["axis"]
        start = next(start for part, start in _starts(user) if part is node)
        is_whole = labels.shape[axis] == 1
        yield user, labels if is_whole else _placed(labels, axis, start, user.shape[axis])
    elif user.op in PRODUCTS:
        _require(roles <= {"x", "z"} and _takes_gains(user, labels))
        if "z" in roles:
            _require(_is_homogeneous(user))
            yield user, labels
    elif user.op != "elementwise":
        _require(len(roles) == 1 and _passed_through(user, labels) is node)
        yield user, labels


def _passed_through(node: Node, labels: Values) -> Node:
    """The input whose gains are those of the node's result too."""
    if node.op == "attention":
        v = node.inputs["v"]
        _require(varies_only_along(labels, 1, 3) and v.shape[1] == node.shape[1])
        return v
    if node.op == "reduce":
        _require(all(labels.shape[axis] == 1 for axis in node["axes"]))
    else:
        _require(node.op in ("pool", "resize") and varies_only_along(labels, 1))
    return node.x


def _takes_gains(layer: Node, labels: Values) -> bool:
    w = layer.inputs.get("w")
    is_float = w is not None and w.is_constant and w.dtype.is_float
    return is_float and varies_only_along(labels, weights.channel_axis(layer))


def _is_homogeneous(node: Node) -> bool:
    """Whether a positive factor passes through its activations."""
    steps = node["post_ops"] if node.op in PRODUCTS else filter(None, [node["activation"]])
    names = {step.name if isinstance(step, Eltwise) else step for step in steps}
    return names <= {"identity", "relu", "leaky_relu", "prelu", "abs", "mul", "attenuate", "div"}


def _starts(concat: Node) -> Iterator[tuple[Node, Size]]:
    start: Size = 0
    for part in concat.inputs.values():
        yield part, start
        start = start + part.shape[concat["axis"]]


def _taken(labels: Values, axis: int, start: object, count: object) -> Values:
    if labels.shape[axis] == 1:
        return labels
    if not isinstance(start, int) or not isinstance(count, int):
        raise Blocked
    return labels.take(range(start, start + count), axis)


def _placed(labels: Values, axis: int, start: object, size: object) -> Values:
    if not isinstance(start, int) or not isinstance(size, int):
        raise Blocked
    widths = [(0, 0)] * labels.ndim
    widths[axis] = start, size - start - labels.shape[axis]
    return np.pad(labels, widths, constant_values=NO_CHANNEL)


def _reshaped(labels: Values, old: Shape, new: Shape) -> Values:
    """Unless only axes of size 1 come and go, those along which they vary must be adjacent."""
    if [size for size in old if size != 1] == [size for size in new if size != 1]:
        kept = (count for count, size in zip(labels.shape, old, strict=True) if size != 1)
        if labels.size == math.prod(shape := [1 if size == 1 else next(kept) for size in new]):
            return labels.reshape(shape)
    varying = [axis for axis, size in enumerate(labels.shape) if size > 1]
    _require(bool(varying) and product(old[varying[0] : varying[-1] + 1]) == labels.size)
    inner = product(old[varying[-1] + 1 :])
    for stop in range(len(new), 0, -1):
        for start in range(stop) if product(new[stop:]) == inner else ():
            if product(new[start:stop]) == labels.size:
                sizes = [size for size in new[start:stop] if isinstance(size, int)]
                return labels.reshape([1] * start + sizes + [1] * (len(new) - stop))
    raise Blocked


def rescaled(node: Node, given: Mapping[str, Values], gain: Values | None) -> Node:
    """The node for inputs that come divided by `given`, with its result divided by `gain`."""
    if node.op == "elementwise":
        return _rescaled_elementwise(node, given, gain)
    if node.op == "normalize" and gain is not None:
        ones = ops.constant(np.ones(gain.size, np.float32))
        affine = {"weight": ones} | {r: n for r, n in node.inputs.items() if r not in ("x", "z")}
        return node.with_inputs(**{r: _times(n, 1 / gain.ravel()) for r, n in affine.items()})
    if node.op not in PRODUCTS:
        return node
    w, old = weights.grouped(node), node.inputs["w"]
    if "x" in given:
        w = w * given["x"].reshape(len(w), 1, -1, 1).astype(np.float32)
    if gain is not None and _is_homogeneous(node):
        w = w / gain.reshape(len(w), -1, 1, 1).astype(np.float32)
        if "bias" in node.inputs:
            node = node.with_inputs(bias=_times(node.inputs["bias"], 1 / gain.ravel()))
    elif gain is not None:
        name = "attenuate" if gain.min() >= 1 else "mul"  # The first keeps a coarse activation.
        factors = {f"binary{count_binaries(node)}": ops.constant(np.float32(1 / gain))}
        node = node.with_inputs(**factors).with_attributes(post_ops=(*node["post_ops"], name))
    return node.with_inputs(w=ops.constant(weights.ungrouped(node, w), old.dtype, old.name))


def multiplied(node: Node, factors: Values, name: str) -> Node:
    if node.is_constant:
        return _times(node, factors)
    constant = ops.constant(factors.astype(np.float32))
    return ops.elementwise("x0 * x1", node, constant, dtype=node.dtype, name=name)


def _times(constant: Node, factors: Values) -> Node:
    values = folding.real_values(constant).astype(np.float64) * factors
    return ops.constant(values.astype(np.float32), name=constant.name)


def _rescaled_elementwise(node: Node, given: Mapping[str, Values], gain: Values | None) -> Node:
    if (gate := gate_role(node)) is not None:
        factors = np.ones(()) if gain is None else 1 / gain
        for each in given.values():
            factors = factors * each
        return node.with_inputs(**{gate: multiplied(node.inputs[gate], factors, node.name)})
    if gain is not None and (roles := _constant_factors(node)) is not None:
        node = node.with_inputs(**{role: _times(node.inputs[role], 1 / gain) for role in roles})
        gain = None
    restored = {role: multiplied(node.inputs[role], g, node.name) for role, g in given.items()}
    node = node.with_inputs(**restored)
    node = chains.fuse(node, lambda each: each in restored.values()) or node
    if gain is None:
        return node
    divided = multiplied(node, 1 / gain, node.name)
    return chains.fuse(divided, lambda each: each is node) or divided


def gate_role(node: Node) -> str | None:
    """In the product of a tensor and a smaller one, the smaller one's role."""
    if as_call(node)[0] != "mul" or len(node.inputs) != 2:
        return None
    return next((role for role, each in node.inputs.items() if each.shape != node.shape), None)


def _constant_factors(node: Node) -> list[str] | None:
    """The constants whose scaling scales the result, as a batch norm's two do."""
    steps = node["expression"].instructions
    uses = Counter(arg for step in steps for arg in step.args)

    def factors(place: int) -> list[str] | None:
        op, args, parameters = steps[place]
        if uses[place] > 1:
            return None
        if op == "input":
            role = f"x{parameters[0]}"
            return [role] if node.inputs[role].is_constant else None
        found = [factors(arg) for arg in args]
        if op in ("mul", "div", "relu", "leaky_relu", "float"):
            return found[0] or (found[1] if op == "mul" else None)
        return found[0] + found[1] if op in ("add", "sub") and found[0] and found[1] else None

    return factors(len(steps) - 1)
