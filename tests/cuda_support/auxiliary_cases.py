"""Fixed cases for the operators between the layers: at least one for each path of each kernel."""

from plugdnn.testing import Array, Case, check_case


def image(dtype, shape=(2, 48, 9, 10), layout="NHWC", **more):
    return Array(shape, dtype, layout, zero_point=dtype == "quint8", **more)


def like(dtype, layout="NHWC", **more):
    return Array((), dtype, layout, zero_point=dtype == "quint8", **more)


def rows(dtype, *shape):
    return Array(shape, dtype, {1: "C", 2: "NC", 3: "NCW", 4: "NCHW"}[len(shape)])


def elementwise(expression, *inputs, out):
    named = {f"x{index}": array for index, array in enumerate(inputs)}
    return Case("elementwise", **named, expression=expression, out=out)


def layer_norm(dtype, count, length, out, **more):
    affine = {"weight": rows(dtype, length), "bias": rows("float32", length)}
    x = rows(dtype, count, length)
    return Case("normalize", x=x, **affine, out=like(out, "NC"), **more)


def group_norm(x, groups, out, **more):
    affine = dict.fromkeys(("weight", "bias"), rows("float32", x.shape[1]))
    return Case("normalize", x=x, **affine, kind="group", groups=groups, out=out, **more)


def attention(dtype, queries, keys, size, out=None, **more):
    q, k = rows(dtype, 2, 2, queries, size), rows(dtype, 2, 1, keys, size)
    return Case("attention", q=q, k=k, v=k, out=like(out or dtype, "NHCW"), **more)


CHANNEL = Array((1, 48, 1, 1), "float32", "NHWC")
LARGE = (2, 32, 50, 45)
AUXILIARY = {
    "elementwise.generated": [
        elementwise("relu(x0 * x1 + x2)", image("qint8"), CHANNEL, CHANNEL, out=like("quint8")),
        elementwise("x0", image("float32", (2, 3, 9, 10), "NCHW"), out=like("qint8")),
        elementwise("gelu(x0)", image("float16", layout="NCHW"), out=like("float16")),
        elementwise("relu(x0 - x1)", image("qint8"), CHANNEL, out=Array((), "quint8", "NHWC")),
        elementwise("silu(x0)", image("qint8"), out=like("quint8")),
        elementwise("x0 // 3 > 0", image("int64"), out=like("bool")),
        elementwise("x0", image("qint8"), out=like("qint8", view="sliced")),
    ],
    "pool.vector": [
        Case("pool", x=image("qint8"), size=3, stride=2, padding=1, out=like("qint8"), seed=1),
        Case("pool", x=image("float16"), size=7, stride=1, padding=3, out=like("float16")),
        Case("pool", x=image("quint8"), kind="average", size=3, padding=1, out=like("qint8")),
        Case("pool", x=image("float32"), kind="average", output_size=4, out=like("float32")),
        Case("pool", x=image("qint8"), kind="average", out=like("float16")),
    ],
    "reduce.blocks": [
        Case("reduce", x=rows("float32", 3, 40000), kind="sum", axes=1),
        Case("reduce", x=rows("float16", 70, 96), kind="max_abs", axes=1),
        Case("reduce", x=image("quint8", (1, 128, 40, 41)), kind="mean", axes=(2, 3)),
        Case("reduce", x=image("int64"), kind="min", axes=(0, 2)),
    ],
    "resize.vector": [
        Case("resize", x=image("qint8"), scale=2, out=like("qint8"), seed=1),
        Case("resize", x=image("quint8"), size=(13, 7), mode="linear", out=like("qint8")),
    ],
    "gather.vector": [
        Case(
            "gather",
            indices=rows("int64", 3, 7),
            table=Array((50, 96), "quint8", "NC", zero_point=True, axis=0),
            out=like("float16", "NCW"),
        ),
    ],
    "normalize.rows": [
        layer_norm("float16", 37, 96, "qint8"),
        layer_norm("float16", 5, 4096, "float16", z=rows("float16", 5, 4096)),
        layer_norm("float32", 2, 20004, "float32", values="highest"),
        group_norm(image("float16", LARGE), 4, like("qint8"), activation="silu"),
        group_norm(image("float32", LARGE), 2, like("float32"), values="highest"),
        group_norm(image("float32", layout="NCHW"), 6, like("float32", "NCHW")),
    ],
    "softmax.rows": [
        Case("softmax", x=rows("float32", 9, 1000)),
        Case("softmax", x=image("float16", layout="NCHW"), axis=1, log=True),
    ],
    "attention.flash": [
        attention("float16", 197, 197, 64, "qint8"),
        attention("bfloat16", 150, 150, 128, causal=True),
        attention("float16", 49, 49, 32, mask=rows("float16", 1, 2, 49, 49)),
        attention("float16", 20, 300, 40, "float32", mask=rows("bool", 2, 1, 1, 300)),
    ],
    "attention.general": [
        attention("float32", 70, 70, 64, causal=True),
        attention("qint8", 9, 130, 136, mask=rows("bool", 2, 1, 9, 130)),
    ],
}


def _nibbles(shape=(2, 15, 9, 10), dtype="quint4", layout="NHWC", **more):
    return Array(shape, dtype, layout, zero_point=dtype == "quint4", **more)


ODD, SIGNED, PACKED = _nibbles(), _nibbles(dtype="qint4"), _nibbles(())
# They run with no workspace. Rows of odd length end in padding.
NIBBLES = {
    "elementwise.generated": [
        elementwise("x0 - x1", ODD, _nibbles(layout="NCHW"), out=_nibbles((), "qint4")),
        elementwise("silu(x0)", SIGNED, out=PACKED),
        elementwise("x0", image("float16", (2, 16, 9, 3), "NCHW"), out=_nibbles((), layout="NCHW")),
    ],
    "pool.vector": [
        Case("pool", x=SIGNED, size=3, stride=2, padding=1, out=PACKED),
        Case("pool", x=ODD, kind="average", out=PACKED),
    ],
    "reduce.blocks": [Case("reduce", x=SIGNED, kind="max_abs", axes=1, keepdims=True, out=PACKED)],
    "resize.vector": [Case("resize", x=ODD, size=(13, 7), mode="linear", out=PACKED)],
    "gather.vector": [
        Case(
            "gather",
            indices=rows("int64", 3, 7),
            table=_nibbles((50, 33), layout="NC", axis=0),
            out=_nibbles((), "qint4", "NCW"),
        ),
    ],
    "normalize.rows": [group_norm(ODD, 5, PACKED, z=ODD)],
    "softmax.rows": [Case("softmax", x=SIGNED, axis=1, log=True, out=PACKED)],
    "attention.general": [Case("attention", q=ODD, k=ODD, v=ODD, out=PACKED)],
}


def check_nibbles(name):
    for case in NIBBLES[name]:
        check_case(f"cuda.{name}", case, options={"workspace_limit": 0})
