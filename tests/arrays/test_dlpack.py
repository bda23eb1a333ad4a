"""Arrays of any other library, through DLPack."""

import numpy as np
import pytest
import torch

import plugdnn as dnn
from core.toys import OnlyDLPack
from graph_support.building import conv, graph_of
from plugdnn.graph import ops

X = np.random.default_rng(0).standard_normal((2, 8, 9, 14), np.float32)[:, ::-1, :, 1::2]
W = np.random.default_rng(1).standard_normal((4, 8, 3, 3), np.float32)


class Legacy(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class Copying(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self._array.copy().__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", [OnlyDLPack, Legacy])
def test_calls_plans_and_models_take_it_and_give_numpy_arrays(kind):
    plan = dnn.conv.plan(kind(X), kind(W))
    rng, node = np.random.default_rng(2), ops.graph_input("x", X.shape, "float32")
    model = dnn.Model.from_graph(graph_of(conv(rng, node, 4)))
    for x in (X, -X, X, X.copy()):
        expected = dnn.conv(x, W)
        for actual, wanted in [
            (dnn.conv(kind(x), kind(W)), expected),
            (plan(kind(x)), expected),
            (model(kind(x)), model(x)),
        ]:
            assert type(actual) is np.ndarray
            np.testing.assert_allclose(actual, wanted, 1e-5, 1e-5)
    assert dnn.conv(kind(X[:1]), W).shape[0] == 1
    np.testing.assert_array_equal(*(dnn.quantize(model, [x])(X) for x in (X, kind(X))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool])
def test_dtypes_that_numpy_would_not_take(dtype):
    x = torch.arange(-6, 6).reshape(3, 4).to(dtype).T
    np.testing.assert_array_equal(dnn.Tensor(OnlyDLPack(x)).numpy(), x.float())
    np.testing.assert_array_equal(dnn.relayout(OnlyDLPack(x), "NC").numpy(), x.float())


def test_out_is_written_in_place_unless_it_is_read_only():
    out = np.zeros_like(expected := dnn.conv(X, W))
    dnn.conv(X, W, out=OnlyDLPack(out))
    np.testing.assert_array_equal(out, expected)
    out.flags.writeable = False
    with pytest.raises(dnn.ArgumentError, match="read-only"):
        dnn.conv(X, W, out=OnlyDLPack(out))


def test_what_cannot_be_read_in_place_is_refused():
    elsewhere = OnlyDLPack(X)
    elsewhere.__dlpack_device__ = lambda: (8, 0)
    for error, message, x in [
        (dnn.DTypeError, "exports a copy", Copying(X)),
        (dnn.DTypeError, "complex64 is not a supported", OnlyDLPack(X.astype(np.complex64))),
        (dnn.DTypeError, "cannot be read in place", OnlyDLPack(X.astype(">f4"))),
        (dnn.DeviceError, "device type 8", elsewhere),
    ]:
        with pytest.raises(error, match=message):
            dnn.conv(x, W)


@pytest.mark.gpu
def test_on_a_gpu_results_are_cupys():
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        x, w = cupy.asarray(X), cupy.asarray(W)
        y = dnn.conv(OnlyDLPack(x), OnlyDLPack(w))
        np.testing.assert_allclose(y.get(), dnn.conv(X, W), 1e-4, 1e-4)
        np.testing.assert_array_equal(dnn.Tensor(OnlyDLPack(x)).numpy(), X)
