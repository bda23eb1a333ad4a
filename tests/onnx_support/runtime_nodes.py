"""Random forms of the fused and quantised nodes that ONNX Runtime's tools write."""

import numpy as np

from onnx_support.random_nodes import draw, levels, partner, window


def own(m, name, *inputs, **attributes):
    return m.node(f"com.microsoft.{name}", *inputs, **attributes)


@draw
def fused(m, x):
    width = x.shape[-1:]
    match m.randrange(5):
        case 0:
            return own(m, m.choice(["BiasGelu", "FastGelu"]), x, m.like(x, width))
        case 1:
            return own(m, "QuickGelu", x, alpha=m.maybe(1.0))
        case 2:
            vectors = m.like(x, width), m.maybe(m.like(x, width)), m.maybe(m.like(x, width))
            name = m.choice(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
            return own(m, name, x, partner(m, x), *vectors, epsilon=0.25)
        case 3:
            flags = "transA", "transB", "transBatchA", "transBatchB"
            return own(m, "FusedMatMul", x, x, **{flag: m.maybe(1) for flag in flags}, alpha=0.5)
    given = window(m, x) | {"activation": (name := m.choice(["Relu", "Clip", "HardSigmoid"]))}
    given["activation_params"] = None if name == "Relu" else [0.25, 0.75]
    w = m.like(x, [3, x.shape[1], *given["kernel_shape"]])
    return own(m, "FusedConv", x, w, m.like(x, [3]), **given)


@draw
def attention(m, x):
    x = m.node("MatMul", x, m.constant(m.array([x.shape[2], 6], x.dtype) / 4))
    batch, length, width = x.shape
    assert x.array.size  # ONNX Runtime would divide by 0.
    lengths = m.numbers.integers(1, length + 1, batch)
    seen = np.arange(length) < lengths[:, None]
    mask = m.maybe(m.constant(m.choice([lengths, seen, seen[:, None].repeat(length, 1)]), "i4"))
    bias = m.maybe(m.like(x, [m.choice([1, batch]), m.choice([1, 2]), length, length]))
    given = {"num_heads": 2, "scale": m.maybe(0.125), "unidirectional": m.maybe(1)}
    if m.random() < 0.5:
        shift = m.maybe(m.like(x, [3 * width]))
        return own(m, "MultiHeadAttention", x, x, x, shift, mask, bias, **given)
    sizes = m.maybe([4, 4, 10])
    w, shift = m.like(x, [width, 18]), m.like(x, [18])
    return own(m, "Attention", x, w, shift, mask, None, bias, qkv_hidden_sizes=sizes, **given)


@draw
def on_levels(m, x):
    dtype = m.choice(["u1", "i1"])
    # Scales that are no powers of 2 keep results off the ties, which may round either way.
    first, last = ([m.constant(m.uniform(0.02, 0.05), "f4"), levels(m, (), dtype)[1]] for _ in "xy")
    x = m.node("QuantizeLinear", x, *first)
    match m.randrange(5):
        case 0:
            other = partner(m, x), *levels(m, (), dtype)
            return own(m, m.choice(["QLinearAdd", "QLinearMul"]), x, *first, *other, *last)
        case 1:
            return own(m, m.choice(["QLinearSigmoid", "QLinearLeakyRelu"]), x, *first, *last)
        case 2:
            parts = x, *first, x, *last
            return own(m, "QLinearConcat", *last, *parts, axis=m.axis(x.rank))
        case 3:
            given = window(m, x, dilates=False) | {"count_include_pad": m.maybe(1)}
            given = m.choice([given, {}])
            name = "QLinearAveragePool" if given else "QLinearGlobalAveragePool"
            return own(m, name, x, *first, *last, channels_last=m.randrange(2), **given)
    w, bias = m.constant(m.array([3, x.shape[1]], "i1") // 4), m.constant(m.array([3], "i4"))
    operands = x, *first, w, *levels(m, m.choice([(), (3,)]), "i1"), m.maybe(bias)
    return own(m, "QGemm", *operands, *m.choice([last, []]), transB=1, alpha=m.maybe(0.5))


@draw
def weights_in_blocks(m, x):
    x = m.node("Tile", x, m.ints([1] * (x.rank - 1) + [m.choice([1, 8, 11])]))
    bits, size, columns = m.choice([2, 4, 4, 8]), m.choice([16, 32]), m.choice([1, 5, 16])
    blocks = -(-x.shape[-1] // size)
    packed = m.constant(m.numbers.integers(0, 256, (columns, blocks, size * bits // 8)), "u1")
    zero_points = m.constant(m.numbers.integers(0, 256, (columns, -(-blocks * bits // 8))), "u1")
    zero_points = m.choice([None, zero_points, m.like(x, (columns, blocks))])
    scales = m.constant(m.array(m.choice([(columns, blocks), columns * blocks]), x.dtype) / 8)
    given = {"K": x.shape[-1], "N": columns, "bits": bits, "block_size": size}
    bias = m.maybe(m.like(x, [columns]))
    return own(m, "MatMulNBits", x, packed, scales, zero_points, None, bias, **given)
