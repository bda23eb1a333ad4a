"""Seeded random networks on images with an open batch and width."""

import numpy as np

from graph_support.building import conv, graph_of, linear, weights
from plugdnn.graph import ops
from plugdnn.graph.sizes import symbol

UNARY = [
    "relu(x0)", "x0 * 0.5", "x0 - 0.25", "tanh(x0)", "clip(x0, -1, 2)", "x0 * sigmoid(x0)",
    "max(x0, 0.1)", "x0 * (1 + erf(x0 / 1.41421356)) * 0.5", "where(x0 > 0, x0, 0.1 * x0)",
]  # fmt: skip


def random_graph(seed, length=14):
    rng = np.random.default_rng(seed)
    made = [
        ops.graph_input(
            "x", (symbol("n"), int(rng.choice([3, 4, 16])), 6, symbol("w") + 4), "float32"
        )
    ]
    for _ in range(length):
        x = made[-1] if rng.random() < 0.7 else _pick(rng, made)
        made.append(_pick(rng, STEPS)(rng, x, made))
    return graph_of(made[-1], *(_pick(rng, made) for _ in range(rng.integers(3))))


def _pick(rng, items):
    return items[rng.integers(len(items))]


def _conv(rng, x, made):
    if rng.random() < 0.3:
        return conv(rng, x, x.shape[1], groups=x.shape[1])
    return conv(rng, x, _pick(rng, [x.shape[1], 8, 16]), _pick(rng, [1, 3]))


def _padded_conv(rng, x, made):
    mode = _pick(rng, ["constant", "constant", "reflect", "edge", "wrap"])
    x = ops.make(
        "pad", x=x, padding=[0, 0, (1, 1), (2, 0)], mode=mode, value=_pick(rng, [0, 0, 1.5])
    )
    return conv(rng, x, 8, padding=0)


def _up_and_down(rng, x, made):
    if rng.random() < 0.5:
        size = [2 * n for n in x.shape[2:]]
        x = ops.make(
            "resize",
            x=x,
            size=size,
            mode=_pick(rng, ["nearest", "linear"]),
            coordinates="half_pixel",
        )
    else:
        x = ops.make("conv_transpose", x=x, w=weights(rng, x.shape[1], 4, 2, 2), stride=2)
    return ops.make("pool", x=_affine(rng, x, made), kind=_pick(rng, ["max", "average"]), size=2)


def _affine(rng, x, made):
    for text in rng.permutation(["x0 * x1", "x0 + x1", "x1 - x0", "x0 - x1"])[:2]:
        x = ops.elementwise(str(text), x, weights(rng, x.shape[1], 1, 1))
    return x


def _unary(rng, x, made):
    return ops.elementwise(_pick(rng, UNARY), x)


def _binary(rng, x, made):
    other = _pick(rng, [node for node in made if node.shape == x.shape])
    if rng.random() < 0.3:
        other = ops.elementwise("sigmoid(x0)", ops.reduce(other, "mean", (2, 3), keepdims=True))
    elif rng.random() < 0.2:
        other = conv(rng, other, 1)
    operands = [x, other][:: _pick(rng, [1, -1])]
    return ops.elementwise(
        _pick(rng, ["x0 + x1", "x0 + x1", "x0 - x1", "x0 * tanh(x1)"]), *operands
    )


def _concat(rng, x, made):
    earlier = [node for node in made if node.op == "concat"]
    if earlier and rng.random() < 0.5:
        return ops.concat([*earlier[-1].inputs.values(), x], 1)
    return ops.concat([x, *(_pick(rng, made) for _ in range(rng.integers(1, 3)))], 1)


def _slice(rng, x, made):
    if rng.random() < 0.3:
        return ops.sliced(x, 3, x.shape[3] - 1, x.shape[3], -1)
    start = int(rng.integers(x.shape[1]))
    return ops.sliced(x, 1, start, min(x.shape[1] - start, 8))


def _shuffle(rng, x, made):
    n, c, h, w = x.shape
    if c % 2:
        return ops.reshape(ops.transpose(x), x.shape)
    return ops.reshape(ops.permute(ops.reshape(x, (n, 2, c // 2, h, w)), (0, 2, 1, 3, 4)), x.shape)


def _tokens(rng, x, made):
    n, c, h, w = x.shape
    rows = ops.transpose(ops.reshape(x, (n, c, -1)))
    rows = linear(
        rng, ops.make("normalize", x=rows, kind=_pick(rng, ["layer", "rms"]), epsilon=0.1), c
    )
    return ops.reshape(ops.transpose(rows), (n, c, h, w))


def _channels_last(rng, x, made):
    rows = ops.permute(x, (0, 2, 3, 1))
    rows = ops.elementwise("x0 * tanh(x1)", linear(rng, rows, 16), linear(rng, rows, 16))
    return ops.permute(linear(rng, rows, x.shape[1]), (0, 3, 1, 2))


def _norm(rng, x, made):
    if rng.random() < 0.5:
        return ops.make("softmax", x=x, axis=int(rng.integers(1, 4)))
    return ops.make("normalize", x=x, kind="instance", epsilon=0.1)


STEPS = [
    _conv, _conv, _padded_conv, _up_and_down, _affine, _unary, _unary, _binary, _binary, _concat,
    _slice, _shuffle, _tokens, _channels_last, _norm,
]  # fmt: skip
