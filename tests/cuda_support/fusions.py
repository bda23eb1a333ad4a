"""Layers as a model poses them: with Binary post-ops, on slices, and with ragged channels."""

from cuda_support.descriptors import descriptor
from plugdnn import Binary
from plugdnn.backend import get_device
from plugdnn.testing import Array, Case, check_case

SPACE = 19, 20


def layer(dtype, channels, steps=(), *, taps=3, groups=1, view="dense", operator="conv", **more):
    """A step is an activation, or a Binary's name, form and dtype."""
    (inputs, outputs), is_float = channels, "float" in dtype
    stride = more.get("stride", 1) if operator == "conv_transpose" else 1
    full = (3, outputs, *((size - 1) * stride + 1 for size in SPACE))
    forms = {
        "scalar": ((1, 1, 1, 1), "NHWC"),
        "channel": ((1, outputs, 1, 1), "NHWC"),
        "pixel": ((3, 1, *full[2:]), "NHWC"),
        "image": ((3, outputs, 1, 1), "NHWC"),
        "full": (full, "NHWC"),
        "planes": (full, "NCHW"),
    }

    def tensor(shape, kind, layout="NHWC"):
        return Array(shape, kind, layout, zero_point=kind.startswith("q"), view=view)

    def post_op(name, form, kind):
        return Binary(name, tensor(forms[form][0], kind, forms[form][1]))

    w = (outputs, inputs // groups) if operator == "conv" else (inputs, outputs // groups)
    if "z" in more:
        more["z"] = tensor(full, more["z"])
    return Case(
        operator,
        x=tensor((3, inputs, *SPACE), dtype),
        w=Array((*w, taps, taps), dtype if is_float else "qint8", "OIHW"),
        bias=Array((outputs,)),
        out=tensor((), more.pop("out", dtype), more.pop("layout", "NHWC")),
        post_ops=[step if isinstance(step, str) else post_op(*step) for step in steps],
        padding=taps // 2,
        groups=groups,
        **more,
    )


def jit(kind, tiling, prop="fwd"):
    operator = "conv" if prop == "fwd" else "conv_transpose"
    return f"{operator}.jit:{descriptor(prop, kind, tiling)}"


EQUALISED = ["silu", ("mul", "channel", "float32")]
ROW_SCALES = [("mul", "pixel", "float32"), ("add", "channel", "float16")]
SHORTCUT = ["hardswish", ("add", "full", "quint8")]
GATED = ["silu", ("mul", "full", "float16")]
EVERY_FORM = [
    ("mul", "image", "qint8"),
    ("sub", "planes", "float32"),
    ("prelu", "channel", "qint8"),
    ("max", "scalar", "float32"),
    ("add", "pixel", "quint8"),
    "relu",
]
WIDE_TILE = jit("s8", "fma=wgmma iter=ic64oc256ow64 teams=2 2d=tma")  # No registers are to spare.
BOX = jit("s8", "fma=wgmma iter=ic32oc32ow128 teams=4 2d=box unroll=kh3kw3 resident=1")
TRANSPOSED_TILE = jit("s8", "fma=wgmma iter=ic64oc64ow96 tg=oc2 2d=halo")
FUSIONS = {
    "equalised": ("conv.jit", layer("quint8", (32, 144), EQUALISED, taps=1)),
    "row scales": ("conv.jit", layer("qint8", (64, 96), ROW_SCALES, taps=1, out="float16")),
    "shortcut": ("conv.jit", layer("quint8", (64, 64), SHORTCUT, view="sliced")),
    "gated": ("conv.jit", layer("float16", (64, 72), GATED, taps=1)),
    "every form": ("conv.jit", layer("qint8", (32, 40), EVERY_FORM, z="qint8")),
    "ragged": ("conv.jit", layer("quint8", (32, 21), SHORTCUT + ROW_SCALES, layout="NCHW")),
    "late loads": (WIDE_TILE, layer("qint8", (64, 272), EVERY_FORM + SHORTCUT, taps=1)),
    "box": (BOX, layer("quint8", (32, 32), EQUALISED + SHORTCUT, view="sliced", z="quint8")),
    "pixels on n": (TRANSPOSED_TILE, layer("quint8", (64, 128), ROW_SCALES + SHORTCUT)),
    "stem": ("conv.jit", layer("quint8", (3, 32), EQUALISED + SHORTCUT)),
    "mixed groups": ("conv.jit", layer("float16", (32, 32), ROW_SCALES, groups=4, values="nan")),
    "phases": (
        "conv_transpose.jit",
        layer("quint8", (32, 32), SHORTCUT + ROW_SCALES, operator="conv_transpose", stride=2),
    ),
    "slices": ("conv.jit", layer("quint8", (48, 32), taps=1, view="sliced", z="quint8")),
    "float slices": ("conv.jit", layer("float16", (24, 40), view="sliced", z="float16")),
    "float stem": ("conv.jit", layer("float16", (3, 24), taps=7)),
    "stem of words": ("conv.jit", layer("quint8", (12, 24))),
    "16 channels": ("conv.jit", layer("quint8", (16, 16))),
    "255 outputs": ("conv.jit", layer("quint8", (64, 255), taps=1)),
    "odd floats": ("conv.jit", layer("float16", (19, 27), taps=1, z="float16")),
    "58 channels": ("conv.jit", layer("quint8", (58, 58), SHORTCUT, taps=1)),
    "groups of 24": ("conv.jit", layer("quint8", (72, 72), groups=3)),
    "groups of 7": ("conv.jit", layer("quint8", (21, 33), groups=3)),
    "groups with nan": ("conv.jit", layer("float16", (18, 27), groups=3, values="nan")),
    "depthwise equalised": (
        "conv.chanwise_int8",
        layer("quint8", (48, 48), EQUALISED + SHORTCUT, groups=48, view="sliced", z="quint8"),
    ),
    "depthwise forms": ("conv.chanwise_int8", layer("qint8", (6, 6), EVERY_FORM, groups=6)),
    "depthwise gated": ("conv.chanwise", layer("float16", (24, 24), GATED, groups=24)),
    "diagonal": (
        "conv.chanwise_diagonal",
        layer("float16", (24, 24), ROW_SCALES + GATED, groups=24, taps=5, view="sliced"),
    ),
    "large": ("conv.chanwise_large", layer("float16", (8, 8), EVERY_FORM, groups=8, taps=9)),
}


def check(name):
    """By naming the algorithm, it also checks that no wrapper is needed."""
    algo, case = FUSIONS[name]
    if "wgmma" in algo and get_device("cuda").hardware.capability != (9, 0):
        return
    check_case(f"cuda.{algo}", case, variants=1)
