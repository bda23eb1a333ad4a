"""FP8 on every device: conversions to the bit, and products against plain float64 arithmetic."""

import ml_dtypes
import numpy as np
import pytest

import plugdnn as dnn
from plugdnn.backend import get_algorithm, mismatch

FORMATS = [(dnn.qfloat8_e4m3, ml_dtypes.float8_e4m3fn), (dnn.qfloat8_e5m2, ml_dtypes.float8_e5m2)]
formats = pytest.mark.parametrize(("family", "storage"), FORMATS, ids=["e4m3", "e5m2"])
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def every_value(storage):
    return np.arange(256, dtype=np.uint8).view(storage)


def converted(values, dtype, device, algo=None):
    return dnn.relayout(dnn.Tensor(values).to(device), dtype=dtype, algo=algo).numpy()


def random(rng, shape, family, axis=None):
    """A Tensor, and the real values that it stands for."""
    unit = family(1)
    scale = rng.uniform(0.5, 2, 1 if axis is None else shape[axis]) * 4 / unit.highest
    stored = np.clip(rng.standard_normal(shape) / 4, -1, 1) * unit.highest
    tensor = dnn.Tensor(stored.astype(unit.storage), dtype=family(scale, axis=axis or 0))
    return tensor, tensor.array.astype(np.float64) * tensor.dtype.broadcast(len(shape))[0]


@devices
@formats
def test_every_value_widens_exactly(family, storage, device):
    stored = every_value(storage)
    wide = converted(dnn.Tensor(stored, dtype=family(0.3)), "float32", device)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide, stored.astype(np.float32) * np.float32(0.3))


@pytest.mark.parametrize("algo", [None, "reference.*"])
@formats
def test_rounding_is_to_nearest_even_and_saturates(family, storage, algo):
    levels = every_value(storage)[:128].astype(np.float32)
    levels = levels[np.isfinite(levels)]
    codes, ties = np.arange(levels.size), (levels[:-1] + levels[1:]) / 2
    beyond = np.array([levels[-1] * 1.01, levels[-1] * 2, 3e38, np.inf], np.float32)
    real = [levels, np.nextafter(ties, 0), np.nextafter(ties, np.inf), ties, beyond, [1e-45]]
    wanted = [codes, codes[:-1], codes[1:], codes[1:] & ~1, [codes[-1]] * 4, [0]]
    real, wanted = np.concatenate(real).astype(np.float32), np.concatenate(wanted)
    for sign, bit in ((1, 0), (-1, 128)):
        got = converted(sign * real, family(1), "cpu", algo).view(np.uint8)
        np.testing.assert_array_equal(got, wanted | bit)
    assert np.isnan(converted(np.full(40, np.nan, np.float32), family(2), "cpu", algo)).all()


@devices
@formats
def test_products_are_those_of_the_real_values(family, storage, device):
    rng = np.random.default_rng(0)
    (x, real_x), (w, real_w) = (
        random(rng, (2, 64, 9, 9), family),
        random(rng, (48, 64, 3, 3), family, 0),
    )
    z, real_z = random(rng, (2, 48, 9, 9), dnn.qfloat8_e4m3)
    bias = rng.standard_normal(48, np.float32)
    wanted = dnn.conv(
        real_x, real_w, bias, z=real_z, padding=1, activation="relu", algo="reference.*"
    )
    x, w, bias, z = (dnn.Tensor(each).to(device) for each in (x, w, bias, z))
    for out in (dnn.float32, family(wanted.max() / family(1).highest / 2)):
        plan = dnn.conv.plan(x, w, bias, z=z, padding=1, activation="relu", out_dtype=out)
        assert not any(step.startswith("reference") for step in plan.steps)
        rounded = converted(wanted.astype(np.float32), out, "cpu", "reference.*")
        got, bound = plan(x, z=z).numpy(), 1e-3 if device == "cuda" else 0
        assert not mismatch(got, rounded, out, levels=1, tolerance=bound)
        assert out.is_float or np.mean(got != rounded) < (0.05 if device == "cuda" else 1e-3)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_long_sum_on_a_cpu_keeps_float32s_bound(rows):
    rng = np.random.default_rng(1)
    x, real_x = random(rng, (rows, 100_000), dnn.qfloat8_e5m2)
    w, real_w = random(rng, (33, 100_000), dnn.qfloat8_e4m3, 0)
    assert not mismatch(dnn.inner_product(x, w).numpy(), real_x @ real_w.T, dnn.float32)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@formats
def test_a_bare_array_has_scale_one(family, storage, library):
    module, name = pytest.importorskip(library), np.dtype(storage).name
    whole = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
    kind = storage if library == "numpy" else getattr(module, name)
    a = module.asarray(whole, dtype=kind)
    np.testing.assert_array_equal(dnn.inner_product(a, a), whole @ whole.T)
    y = dnn.matmul(a, a.T, out_dtype=family(0.5))
    assert isinstance(y.array, type(a))
    assert y.array.dtype == kind
    np.testing.assert_array_equal(y.numpy(), (2 * whole @ whole.T).astype(storage))


def test_a_plan_does_not_take_a_bare_array_for_one_with_its_scale():
    x, _ = random(np.random.default_rng(2), (4, 8), dnn.qfloat8_e4m3)
    with pytest.raises(dnn.DTypeError, match="bare FP8 array has scale 1"):
        dnn.inner_product.plan(x, x)(x.array)


def test_what_has_no_meaning_is_refused():
    x = np.ones((2, 8), ml_dtypes.float8_e4m3fn)
    with pytest.raises(dnn.DTypeError, match="no zero point"):
        dnn.qfloat8_e4m3(1, zero_point=3)
    with pytest.raises(dnn.DTypeError, match="FP8 multiplies only FP8"):
        dnn.inner_product(x, np.ones((2, 8), np.int8))
    with pytest.raises(dnn.DTypeError, match="Use a float bias"):
        dnn.inner_product(x, x, np.ones(2, np.int32))
    with pytest.raises(dnn.DTypeError, match="only integer"):
        dnn.inner_product(x, x, out_dtype="int32")
    with pytest.raises(dnn.DTypeError, match="not a supported dtype"):
        dnn.Tensor(np.ones(2, ml_dtypes.float8_e4m3fnuz))


def test_an_algorithm_that_does_not_know_fp8_is_never_given_it(monkeypatch):
    x = np.ones((2, 8), ml_dtypes.float8_e4m3fn)
    monkeypatch.setattr(get_algorithm("reference.matmul.numpy"), "takes_float8", False)
    objections = dnn.matmul.explain(x, x.T).objections["reference.matmul.numpy"]
    assert objections == ["takes no FP8 operands"]


def test_the_checker_allows_one_step_and_no_more():
    dtype, steps = dnn.qfloat8_e4m3(1), every_value(ml_dtypes.float8_e4m3fn)
    assert mismatch(steps[1:120], steps[:119], dtype)
    assert not mismatch(steps[1:120], steps[:119], dtype, levels=1)
    assert mismatch(steps[2:121], steps[:119], dtype, levels=1)
    assert mismatch(steps[127:128], steps[:1], dtype, levels=1)  # NaN
