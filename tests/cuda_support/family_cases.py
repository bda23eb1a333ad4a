"""A few fixed, awkward cases for each further family: quick enough for compute-sanitizer."""

from plugdnn.testing import Array, Case, check_case

ALGORITHMS = [
    *(f"conv.dp4a_{layout}" for layout in ("nchw4", "chwn4")),
    *(f"conv.imma_{layout}" for layout in ("nchw4", "chwn4", "nchw32")),
    *("conv.imma_chwn4_reorder_filter", "conv.imma_chwn4_unroll_width", "conv.wmma_uint4"),
    *("conv.inplace_matmul", "conv.im2col_matmul", "conv.im2col_matmul_int8"),
    *(f"conv.chanwise{kind}" for kind in ("", "_small", "_large", "_int8")),
    *("conv_transpose.chanwise", "conv_backward_weights.chanwise"),
    *("relayout.tiled", "relayout.strided"),
]


def relayouts(name):
    tiled = [
        ((3, 96, 14, 14), "NCHW", "NHWC", "int8"),
        ((16, 32, 7, 7), "CHWN4", "NCHW32", "float16"),
    ]
    for shape, source, target, dtype in (
        tiled if "tiled" in name else [((3, 5, 7, 9), "NCHW", "NCHW4", "int8")]
    ):
        yield Case("relayout", x=Array(shape, dtype, source), out=Array((), dtype, target)), None


def weight_gradients(name):
    for layout in ("NHWC", "NCHW"):
        x, out = Array((2, 24, 13, 10), "float16", layout), Array((), "float16", "OIHW")
        window = {"w_shape": (24, 1, 3, 3), "padding": 1, "groups": 24}
        yield Case("conv_backward_weights", x=x, dy=x, with_bias=True, out=out, **window), 2


def depthwise(name):
    operator, taps = name.partition(".")[0], 13 if "large" in name else 3
    kinds = [("NHWC", "float16"), ("NCHW", "float16"), *[("NCHW", "float32")] * ("large" in name)]
    window = {"padding": taps // 2, "groups": 24, "stride": 1 if operator == "conv" else 2}
    for layout, dtype in kinds:
        dtype = "qint8" if "int8" in name else dtype
        x, w = Array((2, 24, 19, 20), dtype, layout), Array((24, 1, taps, taps), dtype, "OIHW")
        tail = {"bias": Array((24,)), "z": "out", "activation": "relu"}
        yield Case(operator, x=x, w=w, out=Array((), dtype, layout), **window, **tail), 2


def lowerings(name):
    dtype, layout, order = (
        ("qint8", "NHWC", "OHWI") if "int8" in name else ("float32", "NCHW", "OIHW")
    )
    x, w = Array((3, 20, 9, 7), dtype, layout), Array((37, 20, 3, 3), dtype, order)
    case = Case("conv", x=x, w=w, bias=Array((37,)), padding=1, out=Array((), dtype, layout))
    yield case, None if "inplace" in name else 1


def blocked(name):
    layouts = {"32": "NCHW32", "uint4": "NCHW8", "chwn": "CHWN4", "": "NCHW4"}
    layout = next(layout for word, layout in layouts.items() if word in name)
    dtype = "quint4" if "uint4" in name else "quint8"
    x, w, out = (
        Array(shape, dtype, order, zero_point=True)
        for shape, order in (((3, 44, 9, 7), layout), ((37, 44, 3, 3), "OIHW"), ((), layout))
    )
    bias = Array((37,), "int32")
    yield Case("conv", x=x, w=w, bias=bias, padding=1, activation="relu", out=out), None
    x = Array((3, 64, 9, 7), dtype, layout)
    w = Array((40, 64, 1, 1), dtype, "IHWO4i" if "chwn" in name else "OIHW")
    yield Case("conv", x=x, w=w, z="out", out=Array((), dtype, layout)), 1


def cases_of(name):
    """Each with the number of variants to try, None for all."""
    families = {"relayout": relayouts, "weights": weight_gradients, "chanwise": depthwise}
    families |= {"matmul": lowerings, "": blocked}
    return next(cases for word, cases in families.items() if word in name)(name)


def check(name):
    for case, variants in cases_of(name):
        check_case(f"cuda.{name}", case, variants=variants)
