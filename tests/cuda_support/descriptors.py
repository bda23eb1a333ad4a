"""Descriptors that between them use every feature of the generator, with what each can take."""

ANY_OUT = "ext=out_b1,out_b2,out_b4"
KINDS = {
    "s8": ["qint8", "quint8/qint8", "quint8", "qint8/quint8", "int8", "qint8/qint4"],
    "u4": ["qint4", "quint4", "quint4/qint8"],
    "e4m3": ["qfloat8_e4m3", "qfloat8_e5m2", "qfloat8_e5m2/qfloat8_e4m3"],
    "f16": ["float16", "bfloat16"],
    "tf32": ["float32"],
    "f32": ["float32"],
}
WIDE = {
    "in_channels": [32, 48, 64, 80, 144, 272],
    "out_channels": [16, 24, 36, 40, 64, 67, 128, 272],
}
DENSE = {"groups": [1], **WIDE}
GROUPED = {"groups": [2, 4, 8], "in_channels": [4, 8, 12, 16, 64], "out_channels": [4, 8, 64]}
DEPTHWISE = {"groups": ["depthwise"], "multipliers": [1], "in_channels": [16, 48, 80, 144]}
HALO = {**DENSE, "strides": [1], "dims": [1, 2, 2, 2, 3], "paddings": [0, 1, 1, "same"]}
BOX = HALO | {"dims": [2, 2, 3], "paddings": [-1, 0, 1, 3, "same"]}
THREE = {**HALO, "kernels": [3], "dims": [2, 2, 3]}
MANY_TILES = {"dims": [2], "sizes": [40, 57], "batches": [5, 9], "kernels": [1, 3]}
MANY_TILES |= {"in_channels": [32, 80], "out_channels": [64, 144], "strides": [1, 1, 2]}
NIBBLES = {
    "groups": [1],
    "in_channels": [32, 64, 96, 160],
    "out_channels": [32, 64, 96],
    "out_dtypes": ["qint4", "quint4", "qint4", "quint4", "qint8", "float16"],
}
RELU_AND_ZERO_POINTS = {
    "activations": ["relu"],
    "biases": ["int32"],
    "out_dtypes": ["qint8", "quint8"],
    "residuals": [None, "z"],
}
IN_PLACE = {
    "groups": [1],
    "in_channels": [64, 128],
    "out_channels": [64, 192],
    "flips": [False],
    "views": ["dense"],
    "dims": [2],
    "layouts": {"w": ["OHWI"]},
}
NARROW_VECTORS = {
    "out_channels": [20, 24, 36, 72, 100],
    "views": ["dense"],
    "dims": [2],
    "layouts": {"z": ["NHWC"], "out": ["NHWC"]},
    "residuals": ["z", "out", None],
}
# What a network's layers have: dense channels-last images with borders.
IMAGES = MANY_TILES | {"groups": [1], "kernels": [3], "strides": [1], "paddings": [1]}
IMAGES |= {"in_channels": [128, 160], "out_channels": [128, 192], "views": ["dense"]}
IMAGES |= {"layouts": {"z": ["NHWC"], "out": ["NHWC"]}, "residuals": ["z", None], "sizes": [37]}
PADDED = IMAGES | RELU_AND_ZERO_POINTS | {"dtypes": ["quint8/qint8"]}
FEW = {"groups": [1], "in_channels": [1, 2, 3, 3, 4], "dims": [1, 2, 2, 2, 3]}
RGB = {"groups": [1], "in_channels": [3], "dims": [2], "sizes": [44, 60], "views": ["dense"]}
RGB |= {"layouts": {"x": ["NHWC"]}, "unit_axes": [False]}
# Dense pixels that are no whole chunks, and groups that tiles would straddle.
RAGGED = {"views": ["dense", "dense", "misaligned"], "dims": [2], "layouts": {"x": ["NHWC"]}}
RAGGED |= {"groups": [1], "in_channels": [58, 68, 72, 75], "out_channels": [24], "kernels": [1, 3]}
RAGGED |= {"unit_axes": [False]}
BANDS = {"groups": [3, 5], "in_channels": [16, 24, 40], "out_channels": [24, 40, 48, 56]}
WORDS = DENSE | NARROW_VECTORS | {"out_dtypes": ["quint8", "qint8"]}
RAGGED_BANDS = IMAGES | RAGGED | BANDS | {"in_channels": [12, 24, 24], "kernels": [3]}

FORWARD = [
    ("s8", "fma=wgmma iter=ic128oc128ow128 teams=2 2d=tma resident=1", DENSE),
    ("s8", "fma=wgmma iter=ic64oc64ow64 teams=3 2d=tma prefetch=x5", DENSE | MANY_TILES),
    ("s8", "fma=wgmma iter=ic32oc32ow64 blocks=2 2d=tma cluster=ic4", DENSE),
    ("s8", "fma=wgmma iter=ic64oc64ow128 teams=3 2d=halo unroll=kh3kw3 resident=1", THREE),
    ("s8", "fma=wgmma iter=ic64oc128ow64 tg=ow2 2d=tma stream_k=1", DENSE),
    (
        "s8",
        "fma=wgmma iter=ic32oc64ow64 tg=ow2 2d=halo stream_k=1",
        MANY_TILES | {"groups": [1], "strides": [1], "paddings": ["same"]},
    ),
    ("s8", "fma=wgmma iter=ic64oc64ow64 teams=2 2d=tma", GROUPED),
    ("s8", "fma=wgmma iter=ic128oc112ow64 tg=ow2 2d=tma", DENSE | RELU_AND_ZERO_POINTS),
    (
        "s8",
        "fma=wgmma iter=ic32oc96ow128 teams=2 2d=tma",
        DENSE | RELU_AND_ZERO_POINTS | MANY_TILES,
    ),
    ("s8", "fma=wgmma iter=ic64oc64ow64 2d=tma", DENSE | RELU_AND_ZERO_POINTS | NARROW_VECTORS),
    ("f16", "fma=mma iter=ic32oc64ow16 tg=ow4", DENSE | NARROW_VECTORS),
    ("u4", "fma=wgmma iter=ic64oc32ow64 2d=tma", RELU_AND_ZERO_POINTS | NIBBLES),
    ("u4", "fma=wgmma iter=ic128oc128ow128 teams=2 2d=tma", NIBBLES),
    ("u4", "fma=wgmma iter=ic64oc64ow64 tg=ow2 2d=halo unroll=kw3", THREE | NIBBLES),
    ("f16", "fma=wgmma iter=ic64oc256ow64 teams=2 2d=tma cluster=ow2", DENSE | MANY_TILES),
    ("f16", "fma=wgmma iter=ic32oc192ow64 tg=ow2 2d=halo grid=ow,oc", HALO),
    ("f16", "fma=wgmma iter=ic16oc16ow64 2d=tma loop_desc=ic,kw,kh,kd stream_k=1", DENSE),
    ("f16", "fma=wgmma iter=ic32oc32ow128 teams=2 2d=tma spec=:max", GROUPED),
    ("f16", "fma=wgmma iter=ic32oc64ow64 2d=tma", GROUPED | {"values": ["nan"]}),
    ("f16", "fma=wgmma iter=ic32oc128ow64 teams=2 2d=tma spec=g1", IN_PLACE),
    ("f16", "fma=wgmma iter=ic16oc48ow64 2d=halo unroll=kw3 resident=1 spec=g1", THREE | IN_PLACE),
    ("tf32", "fma=wgmma iter=ic32oc64ow64 2d=tma cluster=ic2 spec=g1", IN_PLACE),
    ("tf32", "fma=wgmma iter=ic32oc64ow64 tg=ow2 2d=tma spec=:default", DENSE),
    ("s8", "fma=wgmma iter=ic64oc128ow64 2d=halo", PADDED),
    ("s8", "fma=wgmma iter=ic64oc64ow64 teams=3 2d=halo", PADDED),
    ("s8", "fma=wgmma iter=ic128oc64ow64 2d=halo cluster=ic2", PADDED | {"in_channels": [256]}),
    ("u4", "fma=wgmma iter=ic64oc64ow64 teams=2 2d=halo", IMAGES | NIBBLES | {"dtypes": ["qint4"]}),
    ("s8", "fma=wgmma iter=ic32oc32ow128 teams=4 2d=box unroll=kh3kw3 resident=1", PADDED),
    ("s8", "fma=wgmma iter=ic64oc64ow64 tg=ow2 2d=box", BOX),
    ("f16", "fma=wgmma iter=ic64oc16ow128 teams=2 2d=box unroll=kw3", THREE),
    ("s8", "fma=mma iter=ic64oc64ow32 tg=oc2ow2 prefetch=x3", DENSE),
    ("s8", "fma=wmma iter=ic32oc32ow32 tg=oc2ow2 loop_desc=ic,kw,kh,kd", DENSE),
    ("s8", "fma=dp4a iter=ic32oc16ow16 tg=ow2 prefetch=x2 spec=:max", DENSE),
    ("s8", "fma=dp4a iter=ic64oc64ow16 tg=ow4 dw=1", DEPTHWISE),
    ("f16", "fma=mma iter=ic64oc32ow64 tg=oc2 grid=ow,oc", GROUPED),
    ("f16", "fma=mma iter=ic64oc64ow16 tg=ow4 dw=1", DEPTHWISE),
    ("f16", "fma=wmma iter=ic32oc32ow16 tg=ow4", DENSE),
    ("tf32", "fma=mma iter=ic16oc32ow32 tg=ow2", DENSE),
    ("tf32", "fma=wmma iter=ic16oc32ow32 tg=ow2", DENSE),
    ("f32", "fma=ffma iter=ic16oc64ow32 tg=oc2ow2", DENSE),
    ("s8", "fma=mma iter=ic32oc64ow32 tg=ow4 2d=patch spec=:max", FEW),
    ("f16", "fma=mma iter=ic16oc32ow16 tg=oc2ow4 2d=patch", FEW),
    ("s8", "fma=mma iter=ic32oc32ow16 tg=ow2 2d=patch", RGB),
    ("f16", "fma=mma iter=ic16oc32ow32 tg=ow4 2d=patch spec=:max", RGB),
    ("f32", "fma=ffma iter=ic8oc32ow32 tg=ow4 2d=patch", FEW | MANY_TILES),
]
PIXELS_ON_N = [
    ("s8", "fma=wgmma iter=ic64oc64ow96 tg=oc2 2d=tma stream_k=1", DENSE | RELU_AND_ZERO_POINTS),
    ("s8", "fma=wgmma iter=ic128oc64ow96 tg=oc2 teams=2 2d=halo", PADDED),
    ("s8", "fma=wgmma iter=ic128oc64ow128 tg=oc2 teams=2 2d=box", PADDED),
    ("s8", "fma=wgmma iter=ic128oc64ow80 tg=oc2 2d=tma", PADDED | {"strides": [1, 2]}),
    ("f16", "fma=wgmma iter=ic32oc64ow48 tg=oc2 teams=2 2d=tma", DENSE | MANY_TILES),
    ("f16", "fma=wgmma iter=ic64oc64ow112 tg=oc2 2d=halo spec=g1", HALO | IN_PLACE),
    ("f16", "fma=wgmma iter=ic64oc64ow160 tg=oc2 2d=tma stream_k=1", DENSE | {"strides": [2]}),
    ("tf32", "fma=wgmma iter=ic16oc64ow80 tg=oc3 2d=tma", GROUPED | {"values": ["nan"]}),
    ("tf32", "fma=wgmma iter=ic32oc64ow96 tg=oc2 2d=tma", IMAGES | {"out_dtypes": ["float32"]}),
]
ODD_CHANNELS = [
    ("s8", "fma=wgmma iter=ic32oc32ow128 teams=4 2d=halo unroll=kh3kw3 resident=1", RAGGED_BANDS),
    ("s8", "fma=wgmma iter=ic64oc32ow64 teams=2 2d=tma", RAGGED | {"sizes": [9, 40]}),
    ("f16", "fma=wgmma iter=ic64oc48ow64 2d=tma cluster=ic2", RAGGED),
    ("f16", "fma=wgmma iter=ic32oc64ow64 2d=halo", HALO | BANDS | {"values": ["nan", "random"]}),
    ("s8", "fma=mma iter=ic32oc32ow32 tg=oc2ow2", BANDS),
    ("s8", "fma=wgmma iter=ic64oc64ow64 2d=tma", WORDS | {"out_channels": [20, 116]}),
    (
        "f16",
        "fma=mma iter=ic32oc64ow32 tg=ow2",
        WORDS | {"out_channels": [58, 122], "out_dtypes": ["float16"]},
    ),
]
GREY = {"groups": [1], "in_channels": [1], "dims": [1, 2, 3], "dilations": [1], "sizes": [12, 20]}
GREY |= {"views": ["dense", "dense", "misaligned"], "unit_axes": [False]}
ODD_CHANNELS += [
    ("s8", "fma=mma iter=ic32oc32ow32 tg=ow4 2d=patch spec=:max", GREY | {"zero_points": ["x"]}),
    ("s8", "fma=mma iter=ic32oc32ow16 tg=ow2 2d=patch", GREY),
]
# Strides that divide the filter, so that all phases have the same taps.
EVEN_PHASES = DENSE | {"kernels": [4], "strides": [2, 2, 4], "dilations": [1], "dims": [1, 2, 2]}
EVEN_PHASES |= {"unit_axes": [False]}
PHASES = [
    ("s8", "fma=wgmma iter=ic64oc64ow64 teams=2 2d=tma", EVEN_PHASES | {"sizes": [7, 33]}),
    ("f16", "fma=wgmma iter=ic32oc64ow64 2d=halo cluster=ow2", EVEN_PHASES | {"paddings": [1]}),
]
FLOAT8 = [
    ("e4m3", "fma=wgmma iter=ic128oc128ow64 tg=ow2 2d=tma", DENSE),
    ("e4m3", "fma=wgmma iter=ic64oc64ow128 teams=2 2d=halo unroll=kh3kw3 resident=1", THREE),
    ("e4m3", "fma=wgmma iter=ic128oc64ow96 tg=oc2 2d=tma stream_k=1", DENSE),
    ("e4m3", "fma=wgmma iter=ic32oc32ow64 blocks=2 2d=tma", GROUPED | {"values": ["nan"]}),
    ("e4m3", "fma=wgmma iter=ic64oc64ow64 teams=2 2d=tma spec=g1", IN_PLACE),
    ("e4m3", "fma=mma iter=ic64oc64ow32 tg=ow2", DENSE),
    ("e4m3", "fma=mma iter=ic32oc32ow16 tg=ow4 2d=patch", FEW),
    ("e4m3", "fma=wgmma iter=ic128oc128ow128 tg=ow2 2d=box unroll=kw3", THREE),
    ("e4m3", "fma=wgmma iter=ic128oc64ow64 tg=ow2 teams=2 2d=box unroll=kh3kw3 resident=1", THREE),
]
ALIGNED = {"groups": [1], "in_channels": [8, 24, 64, 136], "out_channels": [8, 40, 64, 136]}
VECTOR_GRADIENT = {"dims": [2], "views": ["dense"], "layouts": {"out": ["OHWI"]}}
GRADIENTS = [
    ("f16", "fma=wgmma iter=ic128oc64ow64 tg=oc2", ALIGNED | MANY_TILES),
    ("f16", "fma=wgmma iter=ic192oc64ow32 tg=ic2 spec=:max", GROUPED),
    ("f16", "fma=wgmma iter=ic256oc64ow32 tg=oc2 2d=tma cluster=ow4", ALIGNED | MANY_TILES),
    ("f16", "fma=wgmma iter=ic256oc64ow64 2d=tma cluster=ow2", ALIGNED),
    ("f16", "fma=wgmma iter=ic192oc64ow64 2d=tma cluster=ow3", ALIGNED | VECTOR_GRADIENT),
    ("f16", "fma=wgmma iter=ic64oc64ow128 tg=oc2 2d=tma", ALIGNED | VECTOR_GRADIENT),
    ("f16", "fma=wgmma iter=ic64oc64ow16 tg=ic2 2d=tma", GROUPED),
    ("f16", "fma=mma iter=ic32oc64ow32 tg=ic2oc2 prefetch=x3", ALIGNED),
    ("f16", "fma=mma iter=ic64oc64ow32 tg=ic3 dw=1", DEPTHWISE),
    ("tf32", "fma=mma iter=ic32oc32ow16 tg=ic2oc2", ALIGNED),
    ("f32", "fma=ffma iter=ic32oc64ow16 tg=ic2", ALIGNED),
    ("f32", "fma=ffma iter=ic32oc32ow32 tg=ic3 dw=1", DEPTHWISE),
]
FEATURES = [
    *(("conv", "fwd", *each) for each in FORWARD + PIXELS_ON_N),
    *(("conv_transpose", "bwd_d", *each) for each in FORWARD[::4] if each[0] != "u4"),
    *(("conv_transpose", "bwd_d", *each) for each in PIXELS_ON_N if "spec" not in each[1]),
    *(("conv_backward_weights", "bwd_w", *each) for each in GRADIENTS),
    *(("conv", "fwd", *each) for each in FLOAT8),
    *(("conv_transpose", "bwd_d", *each) for each in FLOAT8[::5]),
    *(("conv", "fwd", *each) for each in ODD_CHANNELS),
    *(("conv_transpose", "bwd_d", *each) for each in PHASES),
]


def descriptor(prop, kind, tiling):
    stored = {"tf32": "f32", "u4": "s8"}.get(kind, kind)
    weights = stored if prop == "bwd_w" or kind == "u4" else kind
    hw = "sm_90a" if "wgmma" in tiling else "sm_80"
    extensions = ANY_OUT + ",bias" * (prop == "bwd_w")
    types = f"src=axb:{kind} wei=any:{weights} dst=axb:{stored}"
    return f"hw={hw} prop={prop} {types} {tiling} {extensions}"
