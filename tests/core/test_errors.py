"""An invalid call names its cause and cure, at once, and writes nothing."""

import random

import numpy as np
import pytest

import plugdnn as dnn

X, W = np.ones((1, 4, 4, 4), np.float32), np.ones((6, 4, 3, 3), np.float32)
XQ = dnn.Tensor(X.astype(np.int8), dtype=dnn.qint8(0.5))
WQ = dnn.Tensor(W.astype(np.int8), dtype=dnn.qint8(0.25))
Y = np.ones((1, 6, 2, 2), np.float32)
Shape, DType, Layout, Argument = dnn.ShapeError, dnn.DTypeError, dnn.LayoutError, dnn.ArgumentError

BAD_CONVOLUTIONS = [
    ({"dilation": 2}, Shape, "3x3 filter spans 5x5 at dilation 2x2.*only 4x4. Use more padding"),
    ({"x": X[0]}, Shape, r"\(4, 4, 4\).*pass x\[None\]"),
    ({"x": X[:, :3, :, :3]}, Shape, "has 3 channels.*take 4. Check groups"),
    ({"x": np.ones((1, 5, 5, 4), "f")}, Shape, r'pass dnn.Tensor\(x, "NHWC"\)'),
    ({"w": np.ones((3, 3, 4, 6), "f")}, Shape, r'pass dnn.Tensor\(w, "HWIO"\)'),
    ({"groups": 4}, Shape, "6, does not split into 4 groups. Use"),
    ({"stride": 0}, Shape, "stride must be from 1 to .*got 0"),
    ({"stride": 1.0}, Shape, "stride takes ints; got 1.0"),
    ({"padding": (1, 1, 1, 1)}, Shape, r"4 values.*\(before, after\) pair"),
    ({"padding": "full"}, Shape, '"same", "valid" or numbers'),
    ({"padding": 2**30}, Shape, r"2\^40 elements"),
    ({"flip": "no"}, Argument, "flip must be True or False; got 'no'"),
    ({"bias": X[0, 0, 0]}, Shape, r"4 values.*6 output channels. Give it shape \(6,\)"),
    ({"z": X}, Shape, r"z has shape \(1, 4, 4, 4\).*Binary"),
    ({"post_ops": [dnn.Binary("add", W[:, 0, 0, 0])]}, Shape, r"reshape it to \(1, 6, 1, 1\)"),
    ({"stride": 2}, Shape, r"out has shape \(1, 6, 2, 2\), but the result has \(1, 6, 1, 1\)"),
    ({"w": W.astype("f2")}, DType, "x is float32 but w is float16.*relayout"),
    ({"w": WQ}, DType, "x is float32 but w is qint8"),
    ({"x": X.astype("i8")}, DType, "x: int64 is not a supported dtype. Convert"),
    ({"x": X.astype(">f4")}, DType, "byte order.*astype"),
    ({"x": np.ma.masked_array(X)}, DType, r"masked.*filled\(0\)"),
    ({"x": X.tolist()}, DType, "x must be a NumPy.*got list"),
    ({"w": None}, DType, "w must be a NumPy.*got NoneType"),
    ({"bias": np.ones(6, "i4")}, DType, "bias is int32.*Use a float bias"),
    ({"out_dtype": "float16"}, DType, "out is float32, but the result is float16"),
    ({"out_dtype": "qint8"}, DType, r"needs a scale. Write qint8\(scale\)"),
    ({"out_dtype": dnn.qint8}, DType, "needs a scale"),
    (
        {"x": XQ, "w": WQ, "bias": dnn.Tensor(np.ones(6, "i4"), dtype=dnn.qint32(0.5))},
        DType,
        r"scale sx \* sw = 0.125; got 0.5",
    ),
    (
        {"x": XQ, "w": dnn.Tensor(WQ.array, dtype=dnn.qint8([1, 2, 3, 4], axis=1))},
        DType,
        "Quantise it with axis=0",
    ),
    (
        {"x": dnn.Tensor(XQ.array, dtype=dnn.qint8([1, 2, 3, 4], axis=1)), "w": WQ},
        DType,
        "only weights may have",
    ),
    ({"out_layout": "NHCC"}, Layout, "must name each axis once"),
    ({"out_layout": "NWC"}, Layout, "has 3 axes, but the tensor has 4. Use one such as NCHW"),
    ({"out_layout": "NHWC"}, Layout, "out lies in NCHW, but NHWC was asked for"),
    ({"out_layout": "NCHW4096c4096c"}, Layout, "too many blocks"),
    ({"w": dnn.Spec(W.shape, "float32")}, Argument, r"w is a Spec.*conv.plan"),
    ({"activation": "rellu"}, Argument, "no activation 'rellu'. Use one of: .*relu"),
    ({"activation": "prelu"}, Argument, r"no activation 'prelu'.*dnn.Binary\(name, tensor\)"),
    ({"post_ops": [("add", Y)]}, Argument, r"no activation of type tuple.*dnn.Binary"),
    ({"activation": ["relu", "tanh"]}, Argument, "post_ops"),
    ({"strides": 2}, Argument, "unexpected keyword argument 'strides'. It takes .*stride"),
    ({"strategy": "fast"}, Argument, "heuristic.*profile.*got 'fast'"),
    ({"threads": 0}, Argument, "threads must be a whole number from 1"),
    ({"algo": "nothing.*"}, dnn.NoAlgorithmError, "Those for cpu: .*reference.conv.numpy"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CONVOLUTIONS)
def test_a_bad_convolution(change, error, message):
    out = Y.copy()
    dnn.conv(x=X, w=W, stride=1, out=Y.copy())  # A call that looks much like it is remembered.
    with pytest.raises(error, match=message):
        dnn.conv(**{"x": X, "w": W, "stride": 1, "out": out} | change)
    assert (out == 1).all()


BAD_CALLS = [
    (lambda: dnn.relayout(XQ.array, dtype=dnn.qint8(1)), DType, r"use dnn.Tensor\(x, dtype="),
    (lambda: dnn.relayout(XQ, dtype="int8"), DType, "would lose its scale"),
    (lambda: dnn.relayout(W, "GOIHW"), Layout, "with groups="),
    (lambda: dnn.relayout(W, dtype=dnn.qint8([1, 2])), DType, "2 scales along axis 0"),
    (lambda: dnn.Tensor(X, dtype=dnn.qint8(1)), DType, "changes no byte.*relayout"),
    (lambda: dnn.Tensor(X, "NCHW4"), Layout, "names 5 axes.*relayout"),
    (lambda: dnn.Tensor(X, ["NCHW"]), Layout, "a layout is a string"),
    (lambda: dnn.Tensor(X[..., None], "NCHW4", shape=(1, 3, 4, 4)), Shape, "is stored as"),
    (lambda: dnn.Tensor(X).to("tpu"), dnn.DeviceError, "no installed plugin serves.*'tpu'"),
    (
        lambda: dnn.conv.plan(X, dnn.Spec(W.shape, "float32", device="cuda")),
        dnn.DeviceError,
        "w is on cuda, but x is on cpu. plugdnn moves no data unasked",
    ),
    (lambda: dnn.Spec((1, -1), "float32"), Shape, "negative"),
    (lambda: dnn.Spec((2**30,) * 4, "float32"), Shape, r"2\^40"),
    (lambda: dnn.conv(XQ, WQ, out_dtype="int32", activation="gelu"), DType, "integer sum itself"),
    (lambda: dnn.conv(X, W, out=np.broadcast_to(Y, Y.shape)), Argument, "read-only"),
    (lambda: dnn.conv(X, W, out=np.broadcast_to(Y[:, :1], Y.shape)), Layout, "overlap one another"),
    (lambda: dnn.conv(X, W[:4], padding=1, out=X), Layout, "out overlaps x.*memory of its own"),
    (lambda: dnn.conv(X, W, z=Y[:, ::-1], out=Y), Layout, "out overlaps z"),
    (lambda: dnn.conv(X, W, Y[0, :, 0, 0], out=Y), Layout, "out overlaps bias"),
    (lambda: dnn.conv_transpose(X, W), Shape, r"Transposed weights are \(C, OC"),
    (lambda: dnn.conv_transpose(Y, W, output_padding=1), Shape, "less than the stride"),
    (lambda: dnn.conv_backward_data(Y, W, (1, 4, 5, 5)), Shape, r"output has \(1, 6, 3, 3\)"),
    (lambda: dnn.conv_backward_weights(XQ, Y, W.shape), DType, "one float type"),
    (lambda: dnn.inner_product(X[0, 0], W[:, :, 0, 0].T), Shape, r"pass w\.T"),
    (lambda: dnn.matmul(X, W), Shape, "the same K"),
    (lambda: dnn.matmul(X, X[:, :3]), Shape, "do not broadcast"),
    (lambda: dnn.Eltwise("clip", 6, 0), Argument, "reversed"),
    (lambda: dnn.Eltwise("relu6", 0, 3), Argument, "relu6 has no beta; got 3"),
    (lambda: dnn.Binary("pow", X), Argument, "Use one of: add"),
    (lambda: dnn.Binary("mul", 2), Argument, r'the number 2. Use Eltwise\("linear"'),
    (lambda: dnn.conv(X, W, None, 2), Argument, "takes x, w, bias and, only by keyword, stride"),
    (lambda: dnn.relayout(X, "float16"), Layout, "by keyword, as dtype="),
    (lambda: dnn.Tensor(XQ.array, dnn.qint8(1)), Layout, "by keyword, as dtype="),
    (lambda: dnn.Spec((None, 4), "float32"), Shape, "a typical batch takes any other"),
    (lambda: dnn.operator("lstm"), Argument, "Installed: .*conv"),
    (lambda: dnn.options(thread=1).__enter__(), Argument, "The options are: .*threads"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_a_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert (X == 1).all() and (Y == 1).all()


def test_errors_are_also_the_fitting_built_ins():
    built_ins = {Shape: ValueError, Layout: ValueError, DType: TypeError, Argument: ValueError}
    built_ins |= dict.fromkeys([dnn.DeviceError, dnn.NoAlgorithmError], RuntimeError)
    for error, built_in in built_ins.items():
        assert issubclass(error, dnn.Error) and issubclass(error, built_in)


ODD_VALUES = [
    None, True, 0, 1, 2, -1, 2**70, 10**400, 1.5, np.nan, "", "same", "NHWC", "relu", "int8", b"1",
    (), (1,), (2, 1), [[1, 2], [3]], (None, 1), {}, {1}, object(), int, np.floating,
    np.float32(2), np.array(1),
    np.array([1, 2]), np.ones(6, "f"), np.ones((), "f"), np.ones(0, "f"), X, W, Y, XQ, WQ, X.shape,
    W.shape, dnn.qint4(1), dnn.qint32(1), dnn.qint8([1, 2]), dnn.Spec((), "int8"),
    dnn.Binary("add", None), dnn.Binary("mul", XQ), dnn.Eltwise("tanh"),
]  # fmt: skip
GOOD_CALLS = {
    "conv": {"x": X, "w": W},
    "conv_transpose": {"x": Y, "w": W},
    "conv_backward_data": {"dy": Y, "w": W, "x_shape": X.shape},
    "conv_backward_weights": {"x": X, "dy": Y, "w_shape": W.shape},
    "inner_product": {"x": XQ, "w": XQ},
    "inner_product_backward_data": {"dy": Y[:, :, 0, 0], "w": W},
    "inner_product_backward_weights": {"x": X, "dy": Y[:, :, 0, 0]},
    "matmul": {"a": X, "b": X},
    "relayout": {"x": X},
}


@pytest.mark.parametrize("name", GOOD_CALLS)
def test_any_value_for_any_argument_raises_only_our_errors(name, install):
    function = dnn.operator(name)
    common = ["out_dtype", "out_layout", "workspace", "algo", "exact", "strategy", "threads"]
    names = [*list(function.__signature__.parameters)[:-1], *common]
    rng = random.Random(0)
    for argument in names:
        for value in ODD_VALUES:
            call = rng.choice([function, function.plan])
            value = value.copy() if isinstance(value, np.ndarray) else value
            try:
                call(**GOOD_CALLS[name] | {argument: value})
            except dnn.Error:
                pass
            except Exception as error:
                raise AssertionError(f"{name}({argument}={value!r})") from error
