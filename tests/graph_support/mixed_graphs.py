"""Seeded random graphs of several inputs: 1 to 3 spatial axes, int8, integers, masks, attention."""

import numpy as np

import plugdnn as dnn
from graph_support.building import conv, graph_of, linear, quantised_weights, weights
from plugdnn.graph import ops
from plugdnn.graph.ops import elementwise as ew
from plugdnn.graph.sizes import symbol


def mixed_graph(seed, length=10):
    rng = np.random.default_rng(seed)
    space = _pick(rng, [(), (3,), (2, 1)])
    shape = (symbol("n"), _pick(rng, [1, 4, 16]), *space, symbol("w"))
    made = [ops.graph_input(name, shape, "float32") for name in "ab"]
    for _ in range(length):
        x = made[-1] if rng.random() < 0.7 else _pick(rng, made)
        other = _pick(rng, [node for node in made if node.shape == x.shape])
        made.append(_pick(rng, STEPS)(rng, x, other))
    return graph_of(made[-1], *(_pick(rng, made) for _ in range(rng.integers(3))))


def _pick(rng, items):
    return items[rng.integers(len(items))]


def _on_a_grid(rng, x):
    dtype = _pick(rng, [dnn.qint8(0.0371), dnn.quint8(0.0293, 131)])
    return ops.convert(ops.convert(x, dtype), dnn.float32)


def _conv(rng, x, other):
    y = conv(rng, x, _pick(rng, [1, x.shape[1], 8]), _pick(rng, [1, 3]))
    return ew(_pick(rng, ["x0 + x1", "x1 - x0"]), y, other) if y.shape == x.shape else y


def _int8_conv(rng, x, other):
    y = conv(rng, _on_a_grid(rng, x), x.shape[1], groups=_pick(rng, [1, x.shape[1]]))
    y = y.with_inputs(w=quantised_weights(y.inputs["w"]))
    if rng.random() < 0.5:
        y = ew(_pick(rng, ["x0 + x1", "x0 * x1"]), y, _on_a_grid(rng, other))
    return _on_a_grid(rng, ew("relu(x0)", y)) if rng.random() < 0.5 else y


def _int8_between(rng, x, other):
    x = _on_a_grid(rng, x)
    choices = [
        ops.concat([x, _on_a_grid(rng, other)], 1),
        ops.make("pool", x=x, kind=_pick(rng, ["max", "average"]), size=3, stride=1, padding=1),
        ops.make("pad", x=x, padding=[0, (1, 2), *[0] * (x.rank - 2)], value=0.5),
        ew("x0 - x1", x, ops.reduce(x, _pick(rng, ["mean", "max"]), [-1], keepdims=True)),
    ]
    return _on_a_grid(rng, _pick(rng, choices))


def _masked(rng, x, other):
    positions = ew("x0 % 3", ops.arange(x.shape[-1]), dtype=_pick(rng, [dnn.int64, dnn.int32]))
    mask = ew(_pick(rng, ["x0 > 0", "x0 == 1"]), positions)
    if rng.random() < 0.5:
        mask = ew("x0 ^ x1", mask, ew("x0 > 0.123", other))
    return ew(_pick(rng, ["where(x0, x1, x2)", "x0 * x1 + x2"]), mask, x, other)


def _looked_up(rng, x, other):
    indices = ew("clip(x0 * 1.37, -4, 3)", x, dtype=dnn.int64)
    indices = ew(_pick(rng, ["x0 // 2", "x0 % 3", "abs(x0) - 1"]), indices)
    return ew("x0 + x1", ops.make("gather", indices=indices, table=weights(rng, 4)), other)


def _attention(rng, x, other):
    axes = (0, *range(2, x.rank), 1)
    q, k, v = (linear(rng, ops.permute(each, axes), 16) for each in (x, other, other))
    scores = ew("x0 / 4", ops.matmul(q, ops.transpose(k)))
    positions = ops.arange(x.shape[-1])
    if rng.random() < 0.5:
        scores = ew("x0 + x1", scores, ew("x0 * -0.1", positions))
    if rng.random() < 0.5:
        seen = ew("x0 >= x1", ops.reshape(positions, (-1, 1)), positions)
        scores = ew("where(x0, x1, -inf)", seen, scores)
    y = ops.matmul(ops.make("softmax", x=scores, axis=-1), v)
    return ops.permute(y, np.argsort(axes).tolist())


def _rearranged(rng, x, other):
    width = x.shape[-1]
    choices = [
        ops.reshape(ops.transpose(other, 0, -1), x.shape),
        ops.sliced(other, 0, x.shape[0] - 1, x.shape[0], -1),
        ops.broadcast(ops.sliced(other, -1, width - 1, 1), x.shape),
        ops.concat([ops.sliced(other, -1, 1, width - 1), ops.sliced(other, -1, 0, 1)], -1),
    ]
    return ew("x0 - 0.5 * x1", x, _pick(rng, choices))


def _normalised(rng, x, other):
    axes = _pick(rng, [[1], [-1], range(1, x.rank)])
    x = ew("x0 + x1", x, other)
    x = ew("x0 - x1", x, ops.reduce(x, "mean", axes, keepdims=True))
    root = ew("sqrt(x0 + 0.1)", ops.reduce(ew("x0 * x0", x), "mean", axes, keepdims=True))
    return ew("x0 * x1", ew("x0 / x1", x, root), weights(rng, x.shape[1], *[1] * (x.rank - 2)))


STEPS = [
    _conv, _int8_conv, _int8_between, _masked, _looked_up, _attention, _rearranged, _normalised,
]  # fmt: skip
