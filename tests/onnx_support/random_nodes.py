"""Random forms of ONNX's operators. Each draw adds nodes that read x to a RandomModel `m`.

A draw need not fit x or the opset: if it raises, or ONNX Runtime refuses it, another is drawn.
"""

import ml_dtypes
import numpy as np

from plugdnn.operators.auxiliary.resize import COORDINATES

DRAWS = []
UNARY = """Abs BitwiseNot Ceil Cos Cosh Erf Exp Floor Gelu HardSwish Identity IsInf IsNaN Log Mish
    Neg Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tanh Shape Size
    GlobalAveragePool GlobalMaxPool GlobalLpPool EyeLike Dropout""".split()  # noqa: SIM905
BINARY = """Add Sub Mul Div Mod Pow Max Min Sum Mean PRelu And Or Xor BitwiseAnd BitwiseOr
    BitwiseXor Equal Less LessOrEqual Greater GreaterOrEqual""".split()  # noqa: SIM905
REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"
PARAMETERS = {
    "Celu": ["alpha"], "Elu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "LeakyRelu": ["alpha"],
    "Selu": ["alpha", "gamma"], "Shrink": ["bias", "lambd"], "ThresholdedRelu": ["alpha"],
}  # fmt: skip
NARROW = ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8
ENDS = 2**63 - 1, 2**31 - 1, -(2**63), -(2**31), 99, -99


def draw(function):
    DRAWS.append(function)
    return function


def partner(m, x):
    """A tensor that broadcasts with x."""
    if m.random() < 0.4:
        return m.choice([each for each in m.results if each.dtype == x.dtype])
    return m.like(x, [m.choice([n, 1]) for n in x.shape[m.randint(0, x.rank) :]])


def size(m, x):
    """A vector of one integer, which follows from x's shape."""
    value = m.node("Gather", m.node("Shape", x), m.ints([m.axis(x.rank)]))
    for _ in range(m.randrange(3)):
        if m.random() < 0.25:
            factor = m.constant(m.choice([0.5, 1.5, 0.3, 3, -2]), "f4")
            real = m.node(m.choice(["Mul", "Div", "Sub"]), m.node("Cast", value, to=1), factor)
            value = m.node("Cast", m.node(m.choice(["Floor", "Ceil", "Identity"]), real), to=7)
        else:
            operator = m.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
            value = m.node(operator, value, m.ints([m.choice([-3, -2, 1, 2, 3, 4])]))
    return value


def with_axes(m, operator, x, axes, since, **attributes):
    if m.opset < since:
        return m.node(operator, x, axes=axes, **attributes)
    return m.node(operator, x, axes and m.ints(axes), **attributes)


@draw
@draw
def unary(m, x):
    return m.node(m.choice(UNARY), x)


@draw
def activation(m, x):
    name = m.choice([*PARAMETERS])
    return m.node(name, x, **{key: m.choice([None, 0.5, 2.0, -0.75]) for key in PARAMETERS[name]})


@draw
@draw
@draw
def binary(m, x):
    name, operands = m.choice(BINARY), m.sample([x, partner(m, x)], 2)
    if name in ("Div", "Mod") and x.dtype.kind != "f":
        operands = x, m.constant(np.array(m.choice([-7, -2, 3, 4])).astype(x.dtype))
    if name == "Pow":
        operands = x, m.constant(m.choice([0, 1, 2, 3, -1, 0.5]), m.choice([x.dtype, "f4", "i8"]))
    return m.node(name, *operands, fmod=m.maybe(1) if name == "Mod" else None)


@draw
def clip(m, x):
    return m.node("Clip", x, m.maybe(m.like(x, ())), m.maybe(m.like(x, ())))


@draw
def where(m, x):
    return m.node("Where", m.node("Less", x, partner(m, x)), *m.sample([x, partner(m, x)], 2))


@draw
def cast(m, x):
    """ONNX leaves open what a float outside an integer type's range gives."""
    if (to := m.choice([1, 1, 2, 3, 6, 7, 9, 10, 11])) in (2, 3, 6, 7) and x.dtype.kind == "f":
        x = m.node("Where", m.node("IsNaN", x), m.constant(0, x.dtype), x)
        x = m.node("Clip", x, m.constant(-99 * (to != 2), x.dtype), m.constant(99, x.dtype))
    return m.node("Cast", x, to=to)


@draw
@draw
def reduction(m, x):
    name = m.choice([each for each in REDUCTIONS if x.dtype.kind == "f" or "Log" not in each])
    idle = m.choice([None, None, 1])
    given = {"keepdims": m.maybe(0), "noop_with_empty_axes": idle}
    since = 13 if name == "Sum" else 18
    return with_axes(m, f"Reduce{name}", x, m.maybe(m.axes(x.rank)), since, **given)


@draw
def along_an_axis(m, x):
    name = m.choice(["Softmax", "LogSoftmax", "Hardmax", "Flatten", "LpNormalization", "ArgMax"])
    if name == "ArgMax":
        given = {"keepdims": m.maybe(0), "select_last_index": m.maybe(1)}
        return m.node(m.choice([name, "ArgMin"]), x, axis=m.maybe(m.axis(x.rank)), **given)
    return m.node(name, x, axis=m.maybe(m.axis(x.rank)), p=m.maybe(1) if "Lp" in name else None)


@draw
def running_sum(m, x):
    return m.node("CumSum", x, m.ints(m.axis(x.rank)), exclusive=m.maybe(1), reverse=m.maybe(1))


@draw
@draw
def slicing(m, x):
    def bounds(far):
        if len(axes) == 1 and m.random() < 0.4:
            return size(m, x)
        return m.ints([m.choice([*range(-5, 6), *far]) for _ in axes])

    axes = m.axes(x.rank)[: m.randint(1, 2)]
    steps = [m.choice([1, 1, 2, 3, -1, -2]) for _ in axes]
    # Against the specification, ONNX Runtime takes the largest end to be the start when going back.
    ends = bounds(ENDS[2 * (min(steps) < 0) :])
    return m.node("Slice", x, bounds(ENDS), ends, m.ints(axes), m.maybe(m.ints(steps)))


@draw
def reshaping(m, x):
    if m.random() < 0.3:
        return m.node("Reshape", x, m.node("Concat", size(m, x), m.ints([-1]), axis=0))
    shape = [m.choice([0, 0, 1, 2, n]) for n in x.shape[: m.randint(0, x.rank)]]
    shape.insert(m.randint(0, len(shape)), -1)
    return m.node("Reshape", x, m.ints(shape))


@draw
def squeezing(m, x):
    if m.random() < 0.5:
        return with_axes(m, "Unsqueeze", x, m.axes(x.rank + 1)[:1], 13)
    ones = [axis - x.rank * m.randrange(2) for axis, n in enumerate(x.shape) if n == 1]
    return with_axes(m, "Squeeze", x, m.maybe(ones[:1] or None), 13)


@draw
def transposing(m, x):
    return m.node("Transpose", x, perm=m.maybe(m.sample(range(x.rank), x.rank)))


@draw
def repeating(m, x):
    if m.random() < 0.4:
        return m.node("Tile", x, m.ints([m.choice([1, 1, 2, 3]) for _ in x.shape]))
    if m.random() < 0.4:
        return m.node("Expand", partner(m, x), m.node("Shape", x))
    return m.node("Expand", x, m.ints([2, *(m.choice([1, n if n > 1 else 3]) for n in x.shape)]))


@draw
def joining(m, x):
    return m.node("Concat", *m.sample([x, x, m.choice(m.results)], 2), axis=m.axis(x.rank))


@draw
def splitting(m, x):
    axis, count = m.axis(x.rank), m.randint(2, 3)
    if m.random() < 0.5:
        stated = count if m.opset >= 18 else None
        return m.node("Split", x, outputs=count, axis=axis, num_outputs=stated)
    cut = m.randint(0, x.shape[axis])
    return m.node("Split", x, m.ints([cut, x.shape[axis] - cut]), outputs=2, axis=axis)


@draw
def padding(m, x):
    axes, mode = m.maybe(m.axes(x.rank)), m.choice(["constant", "reflect", "edge", "wrap"])
    pads = [m.choice([0, 0, 0, 1, 2, -1]) for _ in range(2 * len(axes or x.shape))]
    return m.node("Pad", x, m.ints(pads), m.maybe(m.like(x, ())), axes and m.ints(axes), mode=mode)


@draw
def blocks(m, x):
    if m.random() < 0.5:
        return m.node("SpaceToDepth", x, blocksize=2)
    return m.node("DepthToSpace", x, blocksize=2, mode=m.maybe("CRD"))


@draw
def gathering(m, x):
    def indices(shape):
        values = m.numbers.integers(-x.shape[axis], x.shape[axis], shape)
        return m.constant(values, m.choice(["i4", "i8"]))

    axis, name = m.axis(x.rank), m.choice(["Gather", "GatherElements", "ScatterElements"])
    if name == "Gather":
        return m.node(name, x, indices(m.choice([(), (1,), (2,), (2, 2)])), axis=axis)
    shape = [m.randint(1, n) for n in x.shape]
    if name == "GatherElements":
        return m.node(name, x, indices(shape), axis=axis)
    shape[axis], how = 1, m.choice([None, "add", "mul", "max"])
    return m.node(name, x, indices(shape), m.like(x, shape), axis=axis, reduction=how)


@draw
def gathering_slices(m, x):
    batch = m.randrange(min(x.rank, 3))
    sizes = np.array(x.shape[batch : m.randint(batch + 1, x.rank)])
    indices = m.ints(m.numbers.integers(-sizes, sizes, (*x.shape[:batch], 1, len(sizes))))
    if batch or m.random() < 0.5:
        return m.node("GatherND", x, indices, batch_dims=batch or None)
    updates = m.like(x, (1, *x.shape[len(sizes) :]))
    return m.node("ScatterND", x, indices, updates, reduction=m.choice([None, "add", "min"]))


@draw
def masks(m, x):
    if m.random() < 0.6:
        return m.node("Trilu", x, m.maybe(m.ints(m.randint(-3, 3))), upper=m.maybe(0))
    values = m.constant([2, 5], m.choice(["f4", "i8"]))
    return m.node("OneHot", x, m.ints(m.choice([3, 10])), values, axis=m.axis(x.rank + 1))


@draw
def from_sizes(m, x):
    if m.random() < 0.3:
        return m.node("Shape", x, start=m.randint(-6, 6), end=m.maybe(m.randint(-6, 6)))
    if m.random() < 0.3:
        return m.node(m.choice(["Identity", "Neg", "Abs", "ConstantOfShape"]), size(m, x))
    ends = m.node("Reshape", size(m, x), m.ints([])), m.ints(m.randint(-4, 4))
    ends, step = m.sample(ends, 2), m.choice([1, 2, -1, -3])
    if m.random() < 0.3:
        reals = (m.node("Cast", each, to=1) for each in ends)
        return m.node("Range", *reals, m.constant(step / m.choice([2, 10]), "f4"))
    return m.node("Range", *ends, m.ints(step))


def window(m, x, dilates=True):
    """It fits x, and SAME's padding is not negative. Else ONNX Runtime leaves the standard."""

    def each(*choices):
        return [m.choice(choices) for _ in x.shape[2:]]

    kernel = [*map(min, each(1, 2, 3, 3), x.shape[2:])]
    if m.random() < 0.25:
        given = {"kernel_shape": kernel, "strides": [*map(min, each(1, 2, 3), kernel)]}
        return given | {"auto_pad": m.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    steps = [m.randint(1, 1 + (2 * k <= n + 1)) for k, n in zip(kernel, x.shape[2:], strict=True)]
    given = {"kernel_shape": kernel, "strides": m.maybe(each(1, 2, 3))}
    given["dilations"] = m.maybe(steps) if dilates else None
    return given | {"pads": m.maybe(each(0, 1, 2) + each(0, 1, 2))}


@draw
@draw
def pooling(m, x):
    name = m.choice(["MaxPool", "AveragePool", "AveragePool", "LpPool"])
    more = {"AveragePool": {"count_include_pad": m.maybe(1)}, "LpPool": {"p": m.randint(1, 3)}}
    return m.node(name, x, **window(m, x), ceil_mode=m.maybe(1), **more.get(name, {}))


@draw
@draw
def convolution(m, x):
    given, channels, each = window(m, x), x.shape[1], m.randint(1, 3)
    groups, kernel = m.choice([1, 1, 2, channels]), given["kernel_shape"]
    bias = m.maybe(m.like(x, [each * groups]))
    if m.random() < 0.5:
        w = m.like(x, [each * groups, channels // groups, *kernel])
        return m.node("Conv", x, w, bias, group=groups, **given)
    given["output_padding"] = m.maybe([m.randrange(s) for s in given["strides"] or [1]])
    if m.random() < 0.2:
        steps = zip(x.shape[2:], given["strides"], strict=True)
        given |= {"pads": None, "output_shape": [n * s - m.randrange(2) for n, s in steps]}
    w = m.like(x, [channels, each, *kernel])
    return m.node("ConvTranspose", x, w, bias, group=groups, **given)


@draw
@draw
def resizing(m, x):
    mode = m.maybe("linear") if x.dtype.kind == "f" else None  # Integers have no defined rounding.
    given = {"mode": mode, "coordinate_transformation_mode": m.choice(COORDINATES)}
    given["nearest_mode"] = m.choice([None, "round_prefer_ceil", "floor", "ceil"])
    nothing, count = m.constant([], "f4") if m.opset < 13 else None, min(x.rank, 2)
    kept, given["axes"] = x.shape[:-count], m.maybe(m.sample(range(x.rank - count, x.rank), count))
    kept = () if given["axes"] else kept
    if m.random() < 0.5:
        scales = [m.choice([0.5, 0.6, 1, 1.1, 1.5, 2, 7 / 3]) for _ in range(count)]
        return m.node("Resize", x, nothing, m.constant([1] * len(kept) + scales, "f4"), **given)
    given["keep_aspect_ratio_policy"] = m.choice([None, None, "not_larger", "not_smaller"])
    sizes = m.ints([*kept, *(m.randint(1, 14) for _ in range(count))])
    return m.node("Resize", x, nothing, nothing, sizes, **given)


@draw
def product(m, x):
    if m.random() < 0.3:
        given = {"alpha": m.maybe(0.5), "beta": m.maybe(2.0), "transA": m.randrange(2)}
        b, c = m.like(x, [3, x.shape[1 - given["transA"]]]), m.like(x, m.choice([(), (3,), (1, 3)]))
        return m.node("Gemm", x, b, m.maybe(c), transB=1, **given)
    if m.random() < 0.3:
        return m.node("MatMul", m.like(x, [*m.choice([(), (3,)]), x.shape[-2]]), x)
    if m.random() < 0.3:
        order = *range(x.rank - 2), x.rank - 1, x.rank - 2
        return m.node("MatMul", x, m.node("Transpose", x, perm=order))
    shape = *m.choice([(), (1,)]), x.shape[-1], *m.choice([(), (5,)])
    return m.node("MatMul", x, m.like(x, shape))


@draw
def einsum(m, x):
    labels = "abcdef"[: x.rank]
    shared = m.sample(range(x.rank), m.randint(0, x.rank))
    other = m.like(x, [*(m.choice([x.shape[axis]] * 3 + [1]) for axis in shared), 2])
    output = "".join(m.sample(labels + "Z", m.randint(0, x.rank)))
    equation = f"{labels},{''.join(labels[axis] for axis in shared)}Z"
    equation += m.choice(["", f"->{output}"])
    return m.node("Einsum", x, other, equation=equation.replace("a", m.choice(["a", "..."])))


@draw
def norm(m, x):
    name, epsilon = m.choice(["Layer", "RMS", "Instance", "Group", "Batch", "LRN"]), m.maybe(0.25)
    if name == "LRN":
        return m.node(name, x, size=m.choice([1, 3, 5]), alpha=0.5, beta=m.maybe(0.5))
    given = {"axis": m.axis(x.rank)} if name in ("Layer", "RMS") else {}
    shape = x.shape[given["axis"] :] if given else [x.shape[1]]
    operands = [m.like(x, shape) for _ in range({"RMS": 1, "Batch": 3}.get(name, 2))]
    operands += [m.constant(abs(m.array(shape, x.dtype)) + 1)] * (name == "Batch")
    given["num_groups"] = m.choice([1, 2]) if name == "Group" else None
    return m.node(f"{name}Normalization", x, *operands, epsilon=epsilon, **given)


def levels(m, shape, dtype):
    """A scale and a zero point."""
    scale = m.constant(2.0 ** m.numbers.integers(-5, 0, shape), "f4")
    return scale, m.constant(m.array(shape, dtype) // 8)


@draw
def quantising(m, x):
    axis, dtype = m.maybe(m.axis(x.rank)), m.choice(["u1", "i1"])
    shape = () if axis is None else (x.shape[axis],)
    scale, zero_point = levels(m, shape, dtype if x.dtype.kind == "f" else x.dtype)
    if x.dtype.kind == "f":
        x = m.node("QuantizeLinear", x, scale, zero_point, axis=axis)
    return m.choice([x, m.node("DequantizeLinear", x, scale, m.maybe(zero_point), axis=axis)])


@draw
def integer_layer(m, x):
    if x.dtype.kind == "f":
        x = m.node("QuantizeLinear", x, *levels(m, (), "u1"))
    x_levels, dtype, is_plain = levels(m, (), x.dtype), m.choice(["u1", "i1"]), m.random() < 0.5
    w_levels = levels(m, m.choice([(), (3,)]), dtype)
    if m.random() < 0.5:
        names, given, shape = ("MatMulInteger", "QLinearMatMul"), {}, (x.shape[-1], 3)
    else:
        names, given = ("ConvInteger", "QLinearConv"), window(m, x)
        shape = 3, x.shape[1], *given["kernel_shape"]
    w = m.constant(m.array(shape, dtype) // 4)
    if is_plain:
        return m.node(names[0], x, w, x_levels[1], m.maybe(w_levels[1]), **given)
    return m.node(names[1], x, *x_levels, w, *w_levels, *levels(m, (), x.dtype), **given)


@draw
def blocked_weights(m, x):
    x = m.node("Tile", x, m.ints([1] * (x.rank - 1) + [m.choice([1, 8, 11])]))
    size, axis, dtype = m.choice([3, 16, 32]), m.randrange(2), m.choice(NARROW)
    shape = (x.shape[-1], 5)[:: 1 - 2 * axis]
    blocks = [-(-n // size) if each == axis else n for each, n in enumerate(shape)]
    w, zero_point = (
        m.constant(m.numbers.integers(0, 16, n).astype(dtype)) for n in (shape, blocks)
    )
    operands = w, m.constant(m.array(blocks, x.dtype) / 8), m.maybe(zero_point)
    w = m.node("DequantizeLinear", *operands, axis=axis, block_size=size)
    return m.node("MatMul", x, m.node("Transpose", w) if axis else w)


@draw
def float8(m, x):
    def zeros(shape):
        return m.constant(np.zeros(shape, dtype))

    dtype = m.choice([ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
    axis = m.choice([None, None, m.axis(x.rank)])
    shape = () if axis is None else (x.shape[axis],)
    scale = m.constant(2.0 ** m.numbers.integers(-9, 9, shape), x.dtype)
    (levels,) = m.unseen("QuantizeLinear", x, scale, zeros(shape), axis=axis, saturate=m.maybe(1))
    x = m.node("DequantizeLinear", levels, scale, axis=axis)
    given = m.maybe(window(m, x)) if x.rank > 2 else None
    shape = (3, x.shape[1], *given["kernel_shape"]) if given else (x.shape[-1], 3)
    scales = m.constant(abs(m.array(m.choice([(), (3,)]), x.dtype)) + 1)
    w = m.constant(m.array(shape, "f4").astype(dtype))
    w = m.node("DequantizeLinear", w, scales, m.maybe(zeros(scales.shape)), axis=int(not given))
    return m.choice([x, m.node("Conv", x, w, **given) if given else m.node("MatMul", x, w)])
