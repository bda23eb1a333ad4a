"""A few fixed, awkward cases for each further family: quick enough for compute-sanitizer."""

from itertools import pairwise

from cuda_support.auxiliary_cases import AUXILIARY, attention
from plugdnn import Binary, qint8
from plugdnn.testing import Array, Case, check_case


def relayout(shape, source, target, dtype):
    return Case("relayout", x=Array(shape, dtype, source), out=Array((), dtype, target))


def epilogue(dtype, layout, out_dtype):
    x = Array((3, 24, 6, 7), dtype, layout, axis=1 if dtype == "qint32" else None)
    epilogue = {"bias": Array((24,)), "z": "out", "activation": "relu"}
    return Case("epilogue", x=x, out=Array((), out_dtype, layout), **epilogue)


def depthwise(dtype, layout, taps=3, operator="conv", stride=1):
    x, w = Array((2, 24, 19, 20), dtype, layout), Array((24, 1, taps, taps), dtype, "OIHW")
    window = {"padding": taps // 2, "groups": 24, "stride": stride}
    epilogue = {"bias": Array((24,)), "z": "out", "activation": "relu"}
    return Case(operator, x=x, w=w, out=Array((), dtype, layout), **window, **epilogue)


def volume(dtype, layout, **window):
    is_float = "float" in dtype
    x = Array((2, 12, 5, 9, 10), dtype, layout, zero_point=not is_float)
    w = Array((12, 1, 3, 3, 3), dtype if is_float else "qint8", "OIDHW")
    return Case("conv", x=x, w=w, z="out", out=Array((), dtype, layout), groups=12, **window)


def patches(dtype, layout, taps):
    is_float = "float" in dtype
    x = Array((2, 3, 3 * taps + 1, 2 * taps), dtype, layout, zero_point=not is_float)
    w = Array((40, 3, taps, taps), dtype if is_float else "qint8", "OIHW")
    positions = [Binary("add", Array((1, 40, 3, 2), "float16", "NHWC"))]
    return Case("conv", x=x, w=w, stride=taps, post_ops=positions, out=Array((), dtype, "NHWC"))


def stem(size, dtype, layout, outputs=64, **more):
    x, w = Array((2, 3, *size), dtype, layout), Array((outputs, 3, 7, 7), "qint8", "OIHW", axis=0)
    pool = {"pool_size": 3, "pool_stride": 2, "pool_padding": 1}
    tail = {"bias": Array((outputs,), "int32"), "out": Array((), "quint8", layout)}
    return Case("conv_pool", x=x, w=w, stride=2, padding=3, **pool | tail | more)


def pair(channels, size, zero_point=False, **more):
    inputs, middle, outputs = channels
    x = Array((3, inputs, *size), "quint8", "NHWC", zero_point)
    w, w2 = (Array((o, i, 1, 1), "qint8", axis=0) for i, o in pairwise(channels))
    biases = {"bias": Array((middle,), "int32"), "bias2": Array((outputs,))}
    out = Array((), "quint8", "NHWC", zero_point)
    return Case("conv_pair", x=x, w=w, w2=w2, out=out, **biases, **more)


def dense(dtype, layout, order, taps=3, channels=(20, 37), **more):
    inputs, outputs = channels
    x, w = (
        Array((3, inputs, 9, 7), dtype, layout),
        Array((outputs, inputs, taps, taps), dtype, order),
    )
    out = Array((), dtype, layout)
    return Case("conv", x=x, w=w, bias=Array((outputs,)), padding=taps // 2, out=out, **more)


def blocked(layout, dtype="quint8", order="OIHW"):
    x, w, out = (
        Array(shape, dtype, each, zero_point=True)
        for shape, each in (((3, 44, 9, 7), layout), ((37, 44, 3, 3), "OIHW"), ((), layout))
    )
    yield Case("conv", x=x, w=w, bias=Array((37,), "int32"), padding=1, activation="relu", out=out)
    x, w = Array((3, 64, 9, 7), dtype, layout), Array((40, 64, 1, 1), dtype, order)
    yield Case("conv", x=x, w=w, z="out", out=Array((), dtype, layout))


def weight_gradient(layout, order, groups):
    x, out = Array((2, 24, 13, 10), "float16", layout), Array((), "float16", order)
    window = {"w_shape": (24, 24 // groups, 3, 3), "padding": 1, "groups": groups}
    return Case("conv_backward_weights", x=x, dy=x, with_bias=True, out=out, **window)


def data_gradient():
    dy, w = Array((2, 24, 13, 10), "float16", "NHWC"), Array((24, 16, 3, 3), "float16", "OHWI")
    out = Array((), "float16", "NHWC")
    return Case("conv_backward_data", dy=dy, w=w, x_shape=(2, 16, 13, 10), padding=1, out=out)


def matmul(dtype, **epilogue):
    a, b = Array((3, 21, 48), dtype), Array((48, 40), dtype)
    return Case("matmul", a=a, b=b, bias=Array((40,), dtype), **epilogue)


def weight_only(rows, inputs, stored, group_size):
    w = Array((70, inputs), stored, zero_point=stored.startswith("qu"), group_size=group_size)
    return Case("inner_product", x=Array((rows, inputs), "float16"), w=w, bias=Array((70,)))


BOTH = ("NHWC", "NCHW")
PLANES = (("float16", "NHWC"), ("float16", "NCHW"), ("float32", "NCHW"))
OURS = {
    "conv.dp4a_nchw4": [*blocked("NCHW4")],
    "conv.dp4a_chwn4": [*blocked("CHWN4", order="IHWO4i")],
    "conv.imma_nchw4": [*blocked("NCHW4")],
    "conv.imma_chwn4": [*blocked("CHWN4", order="IHWO4i")],
    "conv.imma_chwn4_reorder_filter": [*blocked("CHWN4")],
    "conv.imma_chwn4_unroll_width": [*blocked("CHWN4")],
    "conv.imma_nchw32": [*blocked("NCHW32")],
    "conv.wmma_uint4": [*blocked("NCHW8", "quint4")],
    "conv.inplace_matmul": [dense("float32", "NCHW", "OIHW")],
    "conv.im2col_matmul": [dense("float32", "NCHW", "OIHW")],
    "conv.im2col_matmul_int8": [dense("qint8", "NHWC", "OHWI")],
    "conv.batched_matmul": [dense("float16", "NCHW", "OIHW", taps=1, activation="relu")],
    "conv.chanwise": [
        *(depthwise("float16", layout) for layout in BOTH),
        volume("float16", "NCDHW", padding=2, dilation=2, flip=True),
    ],
    "conv.chanwise_int8": [
        *(depthwise("qint8", layout) for layout in BOTH),
        volume("quint8", "NDHWC", padding=1, stride=(2, 1, 1)),
    ],
    "conv.patches": [patches("quint8", "NHWC", 16), patches("float16", "NCHW", 14)],
    "conv_pair.registers": [
        pair((64, 256, 64), (9, 11), z="out", activation="relu", out2_dtype=qint8(0.4)),
        pair(
            (64, 256, 64),
            (10, 13),
            activation="relu",
            out2_dtype=qint8(0.4),
            x0=Array((3, 48, 10, 13), "quint8", "NHWC", zero_point=True),
            w0=Array((256, 48, 1, 1), "qint8", axis=0),
            bias0=Array((256,), "int32"),
            z_dtype=qint8(0.03),
            out_stride=2,
        ),
        pair(
            (96, 192, 80),
            (7, 5),
            zero_point=True,
            activation="gelu",
            post_ops=[Binary("mul", Array((1, 192, 1, 1)))],
            z2=Array((3, 80, 7, 5), "float16", "NHWC"),
            out2_dtype="float16",
        ),
    ],
    "conv_pool.stem": [
        stem((20, 224), "float16", "NHWC", x_dtype=qint8(0.03), activation="relu"),
        stem((17, 229), "quint8", "NCHW", outputs=70, pool_padding=0, ceil_mode=True),
    ],
    "conv.chanwise_small": [depthwise("float16", layout) for layout in BOTH],
    "conv.chanwise_large": [depthwise(*kind, taps=13) for kind in PLANES],
    "conv.chanwise_diagonal": [depthwise("float16", "NHWC", taps=7)],
    "conv_transpose.chanwise": [
        depthwise("float16", layout, 3, "conv_transpose", stride=2) for layout in BOTH
    ],
    "conv_transpose.chanwise_small": [depthwise("float32", "NCHW", 5, "conv_transpose")],
    "conv_transpose.chanwise_large": [depthwise("float16", "NCHW", 9, "conv_transpose")],
    "conv_transpose.chanwise_diagonal": [depthwise("bfloat16", "NHWC", 4, "conv_transpose")],
    "conv_backward_weights.chanwise": [weight_gradient(layout, "OIHW", 24) for layout in BOTH],
    "matmul.jit": [matmul("float16", activation="relu")],
    "inner_product.streaming": [
        weight_only(3, 4128, "quint4", 128),
        weight_only(37, 80, "qint8", 32),
    ],
    "inner_product.wgmma": [
        weight_only(3, 4128, "quint4", 128),
        weight_only(300, 1040, "qint8", 32),
    ],
    "inner_product.dequantise": [weight_only(40, 200, "quint4", 64)],
    "epilogue.vector": [
        epilogue("float32", "NCHW", "float16"),
        epilogue("qint32", "NHWC", "qint8"),
    ],
    "relayout.copy": [relayout((3, 5, 7, 9), "NCHW", "NCHW", "int8")],
    "relayout.strided": [relayout((3, 5, 7, 9), "NCHW", "NCHW4", "int8")],
    "relayout.tiled": [
        relayout((3, 96, 14, 14), "NCHW", "NHWC", "int8"),
        relayout((16, 32, 7, 7), "CHWN4", "NCHW32", "float16"),
    ],
}
OURS |= AUXILIARY
CUDNN = {
    "attention.cudnn": [attention("float16", 70, 70, 64, causal=True)],
    "conv.cudnn": [dense("float32", "NCHW", "OIHW", channels=(16, 32), activation="relu")],
    "conv.cudnn_fft": [dense("float32", "NHWC", "OHWI", channels=(16, 32))],
    "conv.cudnn_fused": [dense("float16", "NHWC", "OHWI", channels=(16, 32), activation="relu")],
    "conv_backward_data.cudnn": [data_gradient()],
    "conv_backward_weights.cudnn": [weight_gradient("NHWC", "OHWI", 1)],
}
CUBLASLT = {"matmul.cublaslt": [matmul("float16"), matmul("float32", activation="relu")]}
CASES = OURS | CUDNN | CUBLASLT


def check(name):
    """The first case also runs the second variant."""
    for index, case in enumerate(CASES[name]):
        check_case(f"cuda.{name}", case, variants=2 if index == 0 and name in OURS else 1)
