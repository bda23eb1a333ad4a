"""Taking NumPy, PyTorch and JAX arrays in, and handing the same kind back."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import plugdnn as dnn
from core.toys import assert_close, assert_same, channels_last, values

CPU = jax.devices("cpu")[0]
KINDS = {
    "numpy": (np.ndarray, np.asarray),
    "torch": (torch.Tensor, torch.from_numpy),
    "jax": (jax.Array, lambda array: jax.device_put(array, CPU)),
}


@pytest.fixture
def x(normal):
    return normal(2, 4, 6, 5)


@pytest.fixture
def w(normal):
    return normal(8, 4, 3, 3)


@pytest.mark.parametrize("library", KINDS)
def test_the_result_is_of_the_first_arguments_kind(library, x, w):
    kind, convert = KINDS[library]
    expected, plan = dnn.conv(x, w), dnn.conv.plan(convert(x), convert(w))
    for y in (dnn.conv(convert(x), w), dnn.conv(convert(x), convert(w)), plan(convert(x))):
        assert isinstance(y, kind)
        assert_close(y, expected)
    q = dnn.relayout(convert(x), "NHWC", dtype=dnn.quint8(0.02, 114))
    assert isinstance(q, dnn.Tensor) and isinstance(q.array, kind)
    assert_same(q, dnn.relayout(x, dtype=q.dtype))


def test_bfloat16_has_the_same_bits_in_each_library(x):
    expected = dnn.relayout(x, dtype="bfloat16")
    assert_same(torch.from_numpy(x).bfloat16(), expected)
    assert_same(dnn.relayout(torch.from_numpy(x), dtype=torch.bfloat16), expected)
    assert_same(dnn.relayout(jax.device_put(x, CPU), dtype=jnp.bfloat16), expected)


@pytest.mark.parametrize(
    "dtype", [dnn.bfloat16, dnn.qfloat8_e4m3(0.5), dnn.qfloat8_e5m2(0.5)], ids=str
)
@pytest.mark.parametrize(
    ("library", "device"),
    [
        *((library, "cpu") for library in KINDS),
        *(pytest.param(library, "cuda", marks=pytest.mark.gpu) for library in ("numpy", "torch")),
    ],
)
def test_narrow_floats_are_pickled_and_copied(library, device, dtype, x):
    whole = dnn.relayout(KINDS[library][1](x), "NHWC", dtype=dtype).to(device)
    for tensor in whole, dnn.Tensor(whole.array[:, 1:3], "NHWC", dtype):
        for other in pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor), copy.copy(tensor):
            assert type(other.array) is type(tensor.array)
            assert (other.device, other.dtype, other.layout) == (tensor.device, dtype, "NHWC")
            assert other.numpy().tobytes() == tensor.numpy().tobytes()
    expected, other = whole.numpy().tobytes(), copy.deepcopy(whole)
    if library != "jax":
        dnn.relayout(dnn.Tensor(KINDS[library][1](-x)).to(device), out=whole)
        assert other.numpy().tobytes() == expected != whole.numpy().tobytes()


def test_nothing_is_copied_on_the_way_in(x, w):
    for array in (torch.from_numpy(x), jax.device_put(x, CPU)):
        address = array.data_ptr() if torch.is_tensor(array) else array.unsafe_buffer_pointer()
        assert dnn.Tensor(array).numpy().ctypes.data == address
    last = torch.from_numpy(x).contiguous(memory_format=torch.channels_last)
    plan = dnn.conv.plan(last, w)
    assert plan.inputs["x"].layout == "NHWC" and plan.problem.x.strides is None
    assert plan(last).is_contiguous(memory_format=torch.channels_last)


def test_a_result_has_the_first_arguments_memory_order(x, w, normal):
    def is_last(array):
        return array.transpose(0, 2, 3, 1).flags.c_contiguous

    y = dnn.conv(x, channels_last(w))
    assert y.flags.c_contiguous and is_last(dnn.conv(channels_last(x), w))
    assert dnn.conv(channels_last(normal(2, 4, 1, 1)), w, padding=2).flags.c_contiguous  # a tie
    assert is_last(dnn.conv_backward_data(y, w, channels_last(x)))
    assert is_last(dnn.conv_backward_weights(x, y, channels_last(w)))
    assert is_last(dnn.conv_backward_weights(channels_last(x), y, w.shape))
    for layout in ("NHWC", "NCHW4c", "CHWN4c"):
        for result in (dnn.conv(dnn.relayout(x, layout), w), dnn.conv(x, w, out_layout=layout)):
            assert result.layout == layout and result.array.flags.c_contiguous
            assert_close(result, y)


def misaligned(array, by):
    raw = np.zeros(array.nbytes + 64, np.uint8)
    view = np.ndarray(array.shape, array.dtype, raw, -raw.ctypes.data % 16 + by)
    view[...] = array
    return view


VIEWS = {
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "every other": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "fortran": np.asfortranarray,
    "one element off": lambda a: misaligned(a, a.itemsize),
    "one byte off": lambda a: misaligned(a, 1),
    "field of a record": lambda a: np.rec.fromarrays([np.zeros(a.shape, "i1"), a])["f1"],
}
READ_ONLY_VIEWS = {
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
}


@pytest.mark.parametrize("view", VIEWS | READ_ONLY_VIEWS)
def test_any_view_is_read_correctly(view, x, w, normal):
    operands = x, w, normal(8), normal(2, 8, 4, 3)
    plan = dnn.conv.plan(x, dnn.Spec(w.shape, "float32"), dnn.Spec((8,), "float32"), z=operands[3])
    x, w, bias, z = map((VIEWS | READ_ONLY_VIEWS)[view], operands)
    expected = dnn.conv(x.copy(), w.copy(), bias.copy(), z=z.copy(), algo="reference.*")
    assert_close(dnn.conv(x, w, bias, z=z), expected)
    assert_close(dnn.conv.plan(x, w, bias, z=z)(x, z=z), expected)
    assert_close(plan(x, w=w, bias=bias, z=z), expected)


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_is_written_correctly(view, x, w):
    expected = dnn.conv(x, w)
    for run in (lambda out: dnn.conv(x, w, out=out), lambda out: dnn.conv.plan(x, w)(x, out=out)):
        out = VIEWS[view](np.zeros_like(expected))
        assert run(out) is out
        assert_close(out, expected)


def test_the_stride_of_an_axis_of_size_one_is_ignored(x, w):
    odd = np.lib.stride_tricks.as_strided(x[:1], strides=(-12345, *x.strides[1:]))
    assert_same(dnn.conv(odd, w), dnn.conv(x[:1], w))


@pytest.mark.parametrize("library", KINDS)
def test_an_empty_batch(library, x, w):
    empty = KINDS[library][1](x[:0])
    y = dnn.conv(empty, w)
    assert y.shape == dnn.conv.plan(x, w)(empty).shape == (0, 8, 4, 3)
    assert_close(dnn.conv.plan(empty, w)(x), dnn.conv(x, w))
    dw, dbias = dnn.conv_backward_weights(empty, y, w.shape, with_bias=True)
    assert_same(dw, np.zeros_like(w))
    assert_same(dbias, np.zeros(8, np.float32))


def test_slices_of_one_array_may_be_input_and_output(normal):
    features, w = channels_last(normal(2, 12, 5, 5)), normal(4, 8, 1, 1)
    before = features.copy()
    for _ in range(2):
        dnn.conv(features[:, :8], w, out=features[:, 8:])
    assert_same(features[:, :8], before[:, :8])
    assert_close(features[:, 8:], dnn.conv(before[:, :8], w))
    with pytest.raises(dnn.LayoutError, match="out overlaps x"):
        dnn.conv(features[:, :8], w, out=features[:, 4:8])


def test_a_gradient_is_never_lost(x, w):
    x, w = torch.from_numpy(x), torch.nn.Parameter(torch.from_numpy(w))
    with torch.no_grad():
        plan = dnn.conv.plan(x, w)
        dnn.conv(x, w), plan(x), plan(x.requires_grad_())
    for call in (lambda: dnn.conv(x.detach(), w), lambda: plan(x), lambda: dnn.conv.plan(x, w)):
        with pytest.raises(dnn.ArgumentError, match=r"requires a gradient.*plugdnn\.torch"):
            call()


def test_calls_return_to_the_quick_path_when_a_parameter_gives_way_to_a_tensor(x, w, monkeypatch):
    x, w = torch.from_numpy(x), torch.from_numpy(w)
    with torch.no_grad():
        expected = dnn.conv(x, torch.nn.Parameter(w))
        dnn.conv(x, w)
        monkeypatch.delattr("plugdnn.runtime.function.handle_miss")
        assert torch.equal(dnn.conv(x, w), expected)


def test_writing_out_bumps_its_version(x, w):
    x, out = torch.from_numpy(x), torch.zeros(2, 8, 4, 3)
    plan = dnn.conv.plan(x, w)
    for count in range(1, 4):
        plan(x, out=out), plan(x, out=dnn.Tensor(out)), dnn.conv(x, w, out=out)
        assert out._version == 3 * count
    with torch.inference_mode():
        assert_close(plan(x, out=torch.empty_like(out)), out)
    assert not plan(x).is_inference()


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


UNREADABLE = {
    "sparse": lambda t: t.to_sparse(),
    "negated": torch._neg_view,
    "meta": lambda t: t.to("meta"),
    "freed": lambda t: freed(t.clone()),
    "int64": lambda t: t.long(),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_pytorch_tensors_that_cannot_be_read_are_refused(kind, x, w):
    x = torch.from_numpy(x)
    plan = dnn.conv.plan(x, w)
    for call in (plan, lambda x: dnn.conv(x, w)):
        call(x), call(x)
        with pytest.raises(dnn.Error):
            call(UNREADABLE[kind](x))


def test_a_pytorch_tensor_under_vmap_is_refused(x, w):
    with pytest.raises(dnn.DeviceError, match=r"plugdnn\.torch"):
        torch.vmap(lambda each: dnn.conv(each, w))(torch.from_numpy(x)[None])


def test_a_jax_array_is_never_written_and_must_be_alive(x, w):
    x = jax.device_put(x, CPU)
    y = dnn.conv(x, w)
    before = values(y).copy()
    with pytest.raises(dnn.ArgumentError, match="immutable"):
        dnn.conv(x, 2 * w, out=y)
    assert_same(y, before)
    x.delete()
    with pytest.raises(dnn.DeviceError, match="deleted"):
        dnn.conv(x, w)


def test_a_jax_array_in_a_layout_of_its_own(x, w):
    from jax.experimental.layout import Format, Layout

    last = Format(Layout((0, 2, 3, 1)), jax.sharding.SingleDeviceSharding(CPU))
    assert_close(dnn.conv(jax.device_put(x, last), w), dnn.conv(x, w))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCHW4c"])
@pytest.mark.parametrize("dtype", [np.int64, bool])
def test_relayout_moves_indices_and_masks_unchanged(dtype, layout):
    values = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 5, 3, 14))
    x = (values > 0 if dtype is bool else values)[:, ::-1, :, ::2]
    for algo in (None, "reference.*"):
        moved = dnn.relayout(x, layout, algo=algo)
        np.testing.assert_array_equal(dnn.Tensor(moved).numpy(), x, strict=True)
        np.testing.assert_array_equal(dnn.relayout(moved, "NCHW", algo=algo).array, x, strict=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [("int64", "int32"), ("int64", "bool"), ("bool", "float32"), ("float32", "int64")],
)
def test_relayout_does_not_convert_indices_or_masks(old, new):
    x, out = np.ones((2, 3), old), np.zeros((2, 3), new)
    for keywords in ({"dtype": new}, {"out": out}):
        with pytest.raises(dnn.DTypeError, match=f"cannot turn {old} into {new}"):
            dnn.relayout(x, **keywords)
    assert not out.any()
