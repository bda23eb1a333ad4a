"""What to draw for each algorithm, so that both its general and its fastest paths are met.

Run as a script, it checks them all on the library that is named: `domains.py ISA LIBRARY`.
"""

import sys
from unittest.mock import patch

from plugdnn import testing
from plugdnn_onednn_like.common import grouped_product
from plugdnn_onednn_like.common.operators import base
from plugdnn_onednn_like.x86 import algorithm, matmul

_NHWC = {name: ["NHWC"] for name in ("x", "dy", "z", "out")}
# Layers as networks have them, whose tails are applied in registers.
_USUAL = {
    "dims": [2], "layouts": _NHWC, "views": ["dense", "dense", "misaligned"],
    "activations": [None, "relu", "relu6"], "binaries": [None], "flips": [False, False, True],
}  # fmt: skip
_FLOAT = _USUAL | {"dtypes": ["float32"], "out_dtypes": ["float32"], "biases": [None, "float"]}
_INT8 = _USUAL | {
    "dtypes": ["quint8/qint8", "quint8/qint8", "qint8", "quint8"],
    "out_dtypes": ["quint8", "qint8"],
    "biases": [None, "int32", "int32", "float"],
}
_FP8 = _USUAL | {"dtypes": ["qfloat8_e4m3", "qfloat8_e5m2"]}
_WHOLE = {"in_channels": [16, 32, 48, 96], "out_channels": [32, 48, 64, 80, 96], "groups": [1]}
_RAGGED = {
    "in_channels": [8, 16, 24, 40, 600], "out_channels": [7, 16, 24, 40, 72, 81], "groups": [1],
    "kernels": [1, 1, 3], "activations": [None, "relu6", "hardswish", "silu", "gelu"],
}  # fmt: skip
_DEEP = {"in_channels": [300, 530, 1100], "groups": [1], "sizes": [3, 5, 9], "batches": [1, 2]}
_POINTWISE = {"kernels": [1], "paddings": [0], "strides": [1], "sizes": [7, 14, 29]}
_ONE_PIXEL = {"kernels": [1], "paddings": [0], "sizes": [1], "groups": [1]}
_GROUP_SCALES = {
    "group_sizes": [8, 12, 24, 32, 32, 128, 4096], "rows": [5, 17, 18, 19, 33, 200],
    "in_channels": [1, 7, 33, 64, 131, 300, 1100], "out_channels": [1, 5, 16, 64, 67, 300],
}  # fmt: skip
_UNEVEN = {"in_channels": [88, 280], "out_channels": [64]}
_WIDE = {"out_channels": [200, 530], "groups": [1], "dims": [1, 2], "kernels": [1, 1, 3]}
_NARROW = {"in_channels": [16, 32, 96], "out_channels": [1, 2, 3, 4, 6], "groups": [1, 1, 2]}
_WINOGRAD = {"dims": [2], "kernels": [3], "strides": [1], "dilations": [1], "groups": [1]}
_STRIDED = _WINOGRAD | {"strides": [2]}
_DEPTHWISE = {"groups": ["depthwise"], "multipliers": [1]}
_SLIDING = _DEPTHWISE | {
    "kernels": [3], "strides": [1, 2], "dilations": [1], "paddings": [0, 1, 1, 1, "same"],
    "in_channels": [16, 32, 32, 64, 96, 24, 40, 72, 133], "residuals": [None, None, None, "z"],
    "sizes": [1, 2, 3, 4, 7, 14, 23],
}  # fmt: skip
_ONLY_SLIDING = {
    "in_channels": [32, 33, 40, 49, 64, 144], "residuals": [None], "sizes": [1, 2, 3, 5, 6, 7, 14],
}  # fmt: skip
_RING = _SLIDING | {
    "kernels": [1, 2, 3, 3, 5, 5, 7, 9, 15], "paddings": [0, 1, 2, 8, -1, "same", "same"],
    "activations": [None, "relu", "hardswish", "silu", "gelu"], "dims": [1, 2, 2, 2, 2],
    "in_channels": [16, 17, 24, 32, 40, 48, 49, 72], "sizes": [1, 3, 4, 7, 10, 16, 33, 71],
    "batches": [1, 1, 2], "residuals": [None, None, "z", "out"],
}  # fmt: skip
_SLIDING_LARGE = _RING | {
    "kernels": [5, 5, 7], "strides": [1], "paddings": ["same"], "dims": [2],
    "in_channels": [32, 33, 49, 72, 133], "sizes": [4, 6, 7, 9, 14, 23],
}  # fmt: skip
# Bytes are transposed 16 by 16, so these have planes and channels on both sides of that.
_CHANNELS_FIRST = {"layouts": {name: ["NCHW"] for name in _NHWC}, "sizes": [1, 3, 7, 16, 19, 35]}
_GROUPED = {"groups": [2, 5, 9, 32], "in_channels": [4], "out_channels": [4], "dims": [1, 2, 2, 3]}
_LARGE_FILTER = {"kernels": [5, 7, 19], "dims": [2], "paddings": ["same"], "dilations": [1]}
_STEM = {"in_channels": [1, 2, 3, 3, 4], "groups": [1, 1, 1, 2]}
_LONG = {"dims": [1], "sizes": [300, 700], "batches": [1], "in_channels": [3, 16, 32]}
_MOSTLY_PADDING = {
    "sizes": [1, 2, 3], "kernels": [3, 5], "dims": [1, 2, 2, 3], "batches": [1, 2],
    "in_channels": [16, 40], "out_channels": [2, 9], "groups": [1], "dilations": [1, 1, 2],
}  # fmt: skip
_BYTE_PLANES = {
    "dims": [2], "dtypes": ["quint8"], "out_dtypes": ["quint8", "float32"], "sizes": [4, 5, 19],
    "in_channels": [16, 17, 75], "layouts": {name: ["NCHW", "NHWC"] for name in ("x", "out")},
}  # fmt: skip
_IMAGES = {
    "dims": [2], "layouts": {name: ["NHWC"] for name in ("x", "x0", "z", "out")}, "batches": [1, 2],
    "dtypes": ["float32", "float32", "qint8", "quint8"], "views": ["dense", "dense", "sliced"],
    "in_channels": [3, 16, 24, 64, 96, 600], "sizes": [7, 8, 19],
}  # fmt: skip
_LONG_SEQUENCES = {"rows": [64, 65, 97, 150], "in_channels": [1, 7, 32, 41, 64], "batches": [1, 2]}
_MATRICES = {"dims": [0, 0, 1], "in_channels": [300, 1100], "out_channels": [7, 64, 1100]}

# For each algorithm and path: how many cases, and the fields of the Domain.
DOMAINS = {
    "conv.igemm": (24, {}),
    "conv.igemm float": (8, _FLOAT | _WHOLE),
    "conv.igemm int8": (10, _INT8 | _WHOLE),
    "conv.igemm pointwise float": (6, _FLOAT | _WHOLE | {"kernels": [1], "paddings": [0]}),
    "conv.igemm pointwise int8": (6, _INT8 | _WHOLE | {"kernels": [1], "paddings": [0]}),
    "conv.igemm ragged float": (6, _FLOAT | _RAGGED),
    "conv.igemm ragged int8": (8, _INT8 | _RAGGED),
    "conv.igemm channels first": (6, _INT8 | _WHOLE | _CHANNELS_FIRST | {"kernels": [1, 1, 3]}),
    "conv.igemm deep": (4, _DEEP | {"dims": [1, 2], "kernels": [1, 3]}),
    "conv.igemm deep float": (3, _FLOAT | _WHOLE | _DEEP | {"kernels": [1, 3]}),
    "conv.igemm deep int8": (3, _INT8 | _WHOLE | _DEEP | {"kernels": [1, 3]}),
    "conv.igemm narrow": (8, _NARROW),
    "conv.igemm wide": (3, _WIDE),
    "conv.igemm mostly padding": (4, _MOSTLY_PADDING | {"paddings": [6], "dims": [1, 2]}),
    "conv.stem": (10, _STEM),
    "conv.stem float": (4, _FLOAT | _WHOLE | _STEM),
    "conv.stem int8": (4, _INT8 | _WHOLE | _STEM),
    "conv.dots": (10, _ONE_PIXEL | {"in_channels": [1, 5, 64, 300], "batches": [1, 2, 5, 20]}),
    "conv.winograd": (10, _WINOGRAD),
    "conv.winograd float": (6, _FLOAT | _WHOLE | _WINOGRAD | {"sizes": [2, 7, 14, 29]}),
    "conv.winograd int8": (6, _INT8 | _WHOLE | _WINOGRAD | {"sizes": [2, 7, 14, 29]}),
    "conv.winograd wide": (3, _FLOAT | _WINOGRAD | {"out_channels": [130, 160, 200]}),
    "conv.winograd deep": (3, _WINOGRAD | _DEEP | {"in_channels": [130, 300, 900]}),
    "conv.winograd strided": (10, _STRIDED),
    "conv.winograd strided float": (6, _FLOAT | _WHOLE | _STRIDED | {"sizes": [3, 7, 14, 45]}),
    "conv.winograd strided int8": (6, _INT8 | _WHOLE | _STRIDED | {"sizes": [3, 7, 14, 45]}),
    "conv.winograd strided deep": (3, _STRIDED | _DEEP | {"in_channels": [130, 300, 900]}),
    "conv.depthwise": (16, _DEPTHWISE),
    "conv.depthwise float": (14, _FLOAT | _SLIDING),
    "conv.depthwise int8": (20, _INT8 | _SLIDING),
    "conv.depthwise sliding float": (16, _FLOAT | _SLIDING | _ONLY_SLIDING),
    "conv.depthwise sliding int8": (16, _INT8 | _SLIDING | _ONLY_SLIDING | {"biases": ["int32"]}),
    "conv.depthwise sliding large float": (16, _FLOAT | _SLIDING_LARGE),
    "conv.depthwise ring float": (14, _FLOAT | _RING | {"strides": [1, 1, 1, 1, 2]}),
    "conv.depthwise ring int8": (20, _INT8 | _RING),
    "conv.depthwise channels first": (16, _INT8 | _SLIDING | _ONLY_SLIDING | _CHANNELS_FIRST),
    "conv.depthwise large filter": (4, _DEPTHWISE | _LARGE_FILTER),
    "conv.depthwise groups of 4": (6, _GROUPED),
    "conv.depthwise groups of 2": (3, _INT8 | _GROUPED | {"in_channels": [2], "out_channels": [2]}),
    "conv.depthwise groups of 8": (3, _GROUPED | {"in_channels": [4, 8], "out_channels": [4, 8]}),
    "conv.depthwise long": (3, _DEPTHWISE | _LONG),
    "conv_transpose.igemm": (8, {"dims": [1, 2, 2, 3], "sizes": range(1, 7)}),
    "conv_transpose.igemm mostly padding": (6, _MOSTLY_PADDING | {"strides": [1, 1, 2]}),
    "conv_transpose.winograd": (3, _WINOGRAD),
    "conv_transpose.depthwise": (6, _DEPTHWISE),
    "conv_transpose.depthwise groups of 4": (3, _GROUPED | {"sizes": [2, 5]}),
    "conv_transpose.depthwise int8": (4, _INT8 | _SLIDING),
    "conv_backward_data.igemm": (8, {}),
    "conv_backward_data.igemm float": (5, _FLOAT | _WHOLE),
    "conv_backward_data.winograd": (4, _WINOGRAD),
    "conv_backward_data.depthwise": (6, _DEPTHWISE),
    "conv_backward_data.depthwise float": (5, _FLOAT | _SLIDING),
    "conv_backward_data.depthwise sliding large": (4, _FLOAT | _SLIDING_LARGE),
    "conv_backward_weights.igemm": (12, {}),
    "conv_backward_weights.igemm float": (5, _FLOAT | _WHOLE),
    "conv_backward_weights.igemm pointwise": (4, _FLOAT | _WHOLE | _POINTWISE),
    "conv_backward_weights.igemm uneven blocks": (4, _FLOAT | _WHOLE | _POINTWISE | _UNEVEN),
    "conv_backward_weights.igemm stem": (5, _STEM),
    "conv_backward_weights.igemm deep": (2, _DEEP | _WIDE),
    "conv_backward_weights.depthwise": (8, _DEPTHWISE),
    "conv_backward_weights.depthwise float": (6, _FLOAT | _SLIDING),
    "conv_backward_weights.depthwise long": (2, _DEPTHWISE | _LONG),
    "matmul.gemm": (14, {}),
    "matmul.gemm row-major": (
        8,
        {
            "layouts": {"b": ["NC"]},
            "dims": [0],
            "views": ["dense"],
            "out_channels": [32, 75, 200],
            "in_channels": [2, 18, 19, 600],
        },
    ),
    "matmul.gemm large": (3, _MATRICES),
    "matmul.dots": (12, {"dims": [0, 0, 0, 1]}),
    "matmul.dots by rows": (8, {"dims": [0], "layouts": {"b": ["NC"]}}),
    "matmul.dots large": (6, _MATRICES | {"dims": [0], "rows": [1, 1, 2, 5, 16]}),
    "conv.igemm fp8": (3, _FP8 | _WHOLE),
    "conv.winograd fp8": (2, _FP8 | _WHOLE | _WINOGRAD),
    "conv.depthwise fp8": (3, _FP8 | _SLIDING),
    "matmul.dots fp8": (4, {"dtypes": _FP8["dtypes"], "dims": [0], "in_channels": [70, 300]}),
    "relayout.tiles": (60, {}),
    "relayout.tiles bytes": (16, _BYTE_PLANES),
    "epilogue.tiles": (40, {}),
    "elementwise.tiles": (40, {}),
    "elementwise.tiles images": (12, _IMAGES),
    "elementwise.tiles bytes": (8, _IMAGES | {"dtypes": ["qint8", "quint8"]}),
    "pool.tiles": (14, {}),
    "pool.tiles images": (12, _IMAGES),
    "pool.tiles long": (4, _LONG | {"kernels": [3, 150, 290], "dilations": [1, 1, 2]}),
    "reduce.tiles": (24, {}),
    "reduce.tiles images": (8, _IMAGES),
    "resize.tiles": (12, {}),
    "resize.tiles images": (8, _IMAGES),
    "resize.tiles long": (3, _LONG),
    "normalize.tiles": (20, {}),
    "normalize.tiles images": (12, _IMAGES),
    "softmax.tiles": (12, {}),
    "softmax.tiles long": (3, {"dims": [1], "sizes": [8200, 17000], "in_channels": [1, 2]}),
    "attention.tiles": (14, {}),
    "attention.tiles in int16": (8, _LONG_SEQUENCES | {"out_dtypes": ["qint8", "quint8"]}),
    "gather.tiles": (16, {}),
    "inner_product.grouped": (8, _GROUP_SCALES),
    "inner_product.grouped few rows": (10, _GROUP_SCALES | {"rows": range(1, 17)}),
}


def _is_by_rows(b):
    return b.layout.order == (0, 1) and b.shape[1] > 1


def check(name, seed, threads=1, most_cases=None):
    cases, fields = DOMAINS[name]
    cases = min(cases, most_cases or cases)
    algo, options = f"onednn_like.{name.split()[0]}", {"threads": threads}
    # The suite draws only what a plan takes, and a plan would have its weights turned.
    lies_by_rows = _is_by_rows if "by rows" in name else matmul._lies_by_rows
    # With a grain of 1, even small cases use all their threads.
    with (
        patch.object(matmul, "_lies_by_rows", lies_by_rows),
        patch.object(algorithm, "_GRAIN", 1),
        patch.object(base, "_GRAIN", 1),
        patch.object(grouped_product, "_GRAIN", 1),
    ):
        report = testing.check(
            algo, cases=cases, seed=seed, guard_pages=True, options=options, **fields
        )
    assert report.runs["plan"] >= cases


if __name__ == "__main__":
    import builds

    built = builds.load(*sys.argv[1:])
    builds.machine.current = lambda: built
    for index, each in enumerate(DOMAINS):
        print(each, flush=True)
        check(each, seed=99, threads=1 + 2 * (index % 2))
