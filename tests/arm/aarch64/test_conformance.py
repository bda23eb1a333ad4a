"""Every algorithm against the reference, on random cases with guard pages around the arrays."""

import pytest

import plugdnn as dnn
from plugdnn.testing import Array, Case
from plugdnn.testing.auxiliary_draws import OPERATORS

BYTES = ["qint8", "quint8/qint8", "quint8/qint8", "quint8", "qint8/quint8", "int8", "uint8/int8"]
# The tails that stay in registers. A draw from all tails seldom is one.
USUAL_TAILS = {
    "out_dtypes": ["qint8", "qint8", "quint8", "quint8", "float32", "int32"],
    "biases": [None, "int32", "int32", "float", "float"],
    "activations": [None, None, "relu", "relu6", "hardswish"],
    "binaries": [None],
    "views": ["dense"],
}
TAILS = pytest.mark.parametrize("tails", [{}, USUAL_TAILS], ids=["any_tail", "usual_tail"])
STRIDES = pytest.mark.parametrize("stride", [1, 2])
PLANES = [*range(1, 21), (3, 70), (70, 5), (9, 131)]


def squares(sizes, stride):
    kernels = [(size, size) for size in sizes]
    return {"dims": [2], "kernels": kernels, "strides": [stride], "dilations": [1]}


@TAILS
def test_igemm(conforms, tails):
    conforms("arm.conv.igemm", 5, variants=None, dtypes=BYTES, **tails)


def test_igemm_float(conforms):
    conforms("arm.conv.igemm", 4, dtypes=["float32"])


def test_igemm_deep_and_wide(conforms):
    """Several blocks of depth, and more panels than one block holds."""
    sizes = {"in_channels": [171, 200, 515], "out_channels": [17, 150], "sizes": range(1, 9)}
    small = {"dims": [1, 2], "kernels": [1, 3], "groups": [1], "batches": [1, 2]}
    conforms("arm.conv.igemm", 2, 1, variants=None, dtypes=[*BYTES, "float32"], **sizes, **small)


@TAILS
def test_matmul(conforms, tails):
    conforms("arm.matmul.gemm", 4, variants=None, dtypes=[*BYTES, "float32", "float32"], **tails)


@pytest.mark.parametrize("rows", [range(1, 17), [17, 23]], ids=["few", "many"])
def test_weights_in_groups(conforms, rows):
    sizes = {"in_channels": [7, 64, 131, 600], "out_channels": [5, 16, 35], "rows": rows}
    conforms("arm.inner_product.grouped", 3, group_sizes=[8, 24, 32, 128], **sizes)


@pytest.mark.parametrize("dtype", ["quint4", "qint8"])
def test_each_tile_that_decodes_weights_in_registers(holds, dtype):
    w = Array((19, 44), dtype, zero_point=True, group_size=16)
    for rows in range(1, 9):
        case = Case("inner_product", x=Array((rows, 44)), w=w, out=Array())
        holds("arm.inner_product.grouped", case)


@pytest.mark.parametrize("dtypes", [BYTES, ["float32"]], ids=["int8", "float32"])
def test_depthwise(conforms, dtypes):
    conforms("arm.conv.depthwise", 4, dims=[1, 2, 2, 2], groups=["depthwise"], dtypes=dtypes)


@STRIDES
def test_depthwise_common_filters(conforms, stride):
    shapes = {"groups": ["depthwise"], "multipliers": [1], "sizes": PLANES, "batches": [1, 2]}
    types = {"dtypes": ["qint8", "quint8/qint8", "float32"], "zero_points": ["x", "z", "out"]}
    conforms("arm.conv.depthwise", 3, **squares([3, 3, 5], stride), **shapes, **types)


@TAILS
def test_depthwise_3x3(conforms, tails):
    shapes = {"groups": ["depthwise"], "multipliers": [1], "in_channels": [16, 17, 32, 67]}
    types = {"dtypes": ["qint8", "quint8/qint8"], "zero_points": ["x", "z", "out"]}
    conforms("arm.conv.depthwise_3x3", 3, dims=[2], kernels=[3], **shapes, **types, **tails)


@pytest.mark.parametrize("technique", ["igemm", "depthwise"])
@pytest.mark.parametrize(
    ("operator", "domain"),
    [
        ("conv_transpose", {"dtypes": [*BYTES, "float32"]}),
        ("conv_transpose", {"dtypes": [*BYTES, "float32"], **USUAL_TAILS}),
        ("conv_backward_data", {"dtypes": ["float32"]}),
        ("conv_backward_weights", {"dtypes": ["float32"]}),
    ],
    ids=["transposed-any_tail", "transposed-usual_tail", "data", "weights"],
)
def test_transposed_and_gradients(conforms, operator, domain, technique):
    groups = {"groups": ["depthwise"]} if technique == "depthwise" else {}
    small = {
        "dims": [1, 2, 2, 2, 3],
        "sizes": range(1, 7),
        "kernels": [1, 2, 3, 4],
        "batches": [1, 2],
    }
    channels = dict.fromkeys(("in_channels", "out_channels"), (1, 3, 8, 16, 17, 35))
    conforms(
        f"arm.{operator}.{technique}",
        2,
        strides=[1, 2, 2, 3],
        **small,
        **channels,
        **groups,
        **domain,
    )


@pytest.mark.parametrize("gradient", ["data.gemm", "weights.igemm"])
def test_inner_product_gradients(conforms, gradient):
    conforms(f"arm.inner_product_backward_{gradient}", 2, dtypes=["float32"])


@STRIDES
@TAILS
@pytest.mark.parametrize("technique", ["direct", "dot_direct"])
def test_direct(conforms, technique, tails, stride):
    channels = {"in_channels": range(1, 7), "out_channels": range(1, 11), "sizes": PLANES}
    algo = f"arm.conv.{technique}_s{stride}"
    report = conforms(algo, 2, dtypes=BYTES, **squares([2, 3, 5, 7], stride), **channels, **tails)
    assert len(report.variants) == 2


@STRIDES
@TAILS
def test_chanwise(conforms, tails, stride):
    shapes = {"groups": ["depthwise"], "multipliers": [1], "in_channels": [4, 8, 20]}
    algo = f"arm.conv.chanwise_s{stride}_nchw44"
    conforms(algo, 2, dtypes=BYTES, sizes=PLANES, **squares([2, 3, 5], stride), **shapes, **tails)


@TAILS
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_winograd(conforms, layout, tails):
    layouts = {"x": [layout], "out": [layout]}
    conforms("arm.conv.winograd_f23", 2, dtypes=BYTES, layouts=layouts, **squares([3], 1), **tails)


@TAILS
@pytest.mark.parametrize("technique", ["winograd_f23_nchw44", "winograd_f23_f32_nchw44"])
def test_winograd_nchw44(conforms, technique, tails):
    channels = {"in_channels": [4, 8, 12, 32, 36], "out_channels": [4, 8, 16, 20]}
    shapes = {"groups": [1, 1, 2], **channels, **squares([3], 1)}
    conforms(f"arm.conv.{technique}", 2, dtypes=BYTES, **shapes, **tails)


@pytest.mark.parametrize("operator", OPERATORS)
def test_operators_between_the_layers(conforms, operator):
    conforms(f"arm.{operator}.tiles", 4)


def test_a_function_of_one_byte_as_a_table(holds):
    x = Array((3, 1001), "qint8", zero_point=True)
    holds("arm.elementwise.tiles", Case("elementwise", x0=x, expression="silu(x0)", out=x))


def test_a_maximum_that_only_moves_bytes(holds):
    x = Array((1, 83, 9, 9), "qint8", "NHWC")
    holds("arm.pool.tiles", Case("pool", x=x, size=3, padding=1, out=x, seed=1))


@pytest.mark.parametrize("algo", ["arm.relayout.tiles", "arm.epilogue.tiles"])
def test_elementwise(conforms, algo):
    conforms(algo, 8)


@pytest.mark.parametrize(
    "algo", ["generic.conv.relayout:arm.conv.igemm", "generic.matmul.relayout:arm.matmul.gemm"]
)
def test_other_layouts_and_nibbles_reach_the_kernels(conforms, algo):
    conforms(algo, 2)


@pytest.mark.parametrize("algo", ["arm.relayout.tiles", "generic.conv.float8"])
def test_fp8_is_widened_for_the_float_kernels(conforms, algo):
    conforms(algo, 3, dtypes=["qfloat8_e4m3", "qfloat8_e5m2"], dims=[2], sizes=[3, 6])


def test_no_algorithm_is_left_out():
    strided = ["direct_s{}", "dot_direct_s{}", "chanwise_s{}_nchw44"]
    techniques = [
        "igemm",
        "depthwise",
        "depthwise_3x3",
        *(each.format(s) for each in strided for s in (1, 2)),
    ]
    techniques += [f"winograd_f23{suffix}" for suffix in ("", "_nchw44", "_f32_nchw44")]
    above = {"matmul.gemm", "relayout.tiles", "epilogue.tiles", *(f"conv.{t}" for t in techniques)}
    above |= {f"{operator}.tiles" for operator in OPERATORS}
    backward = ["conv_transpose", "conv_backward_data", "conv_backward_weights"]
    above |= {f"{operator}.{each}" for operator in backward for each in ("igemm", "depthwise")}
    above |= {"inner_product_backward_data.gemm", "inner_product_backward_weights.igemm"}
    above |= {"inner_product.grouped"}
    assert {a.name.removeprefix("arm.") for a in dnn.algos() if a.plugin == "arm"} == above
