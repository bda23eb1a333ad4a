"""Operators, plans and models inside jax.jit."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import conv, graph_of
from plugdnn.graph import ops
from plugdnn.graph.sizes import symbol
from plugdnn.tensors.arrays import dlpack


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if request.param == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    assert isinstance(actual, jax.Array)
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, strict=True)


X, W, BIAS = floats(2, 8, 9, 7), floats(16, 8, 3, 3), floats(16)


def test_a_call_runs_between_xlas_own_steps(device):
    """On a GPU, a launch on any stream but XLA's would race with the steps on both sides."""
    turned = W.transpose(0, 1, 3, 2)  # It is closed over, and is not dense.

    @jax.jit
    def layer(x, bias):
        steps = [dnn.Binary("mul", bias[:, None, None])]
        return dnn.conv(jnp.tanh(x), turned, bias, activation="relu", post_ops=steps) + 1

    for x in (X, -X, X[:1], X[:0]):
        expected = dnn.conv(np.tanh(x), turned, BIAS, activation="relu") * BIAS[:, None, None] + 1
        assert_close(layer(x, BIAS), expected)


def test_quantised_tensors_pass_from_call_to_call(device):
    def layers(x, w):
        xq = dnn.relayout(x, "NHWC", dtype=dnn.quint8(0.03, 128))
        wq = dnn.relayout(w, dtype=dnn.qint8(0.03))
        yq = dnn.conv(xq, wq, padding=1, out_dtype=dnn.qint8(0.3))
        assert (yq.layout, yq.dtype) == ("NHWC", dnn.qint8(0.3))
        return yq.array

    np.testing.assert_array_equal(jax.jit(layers)(X, W), layers(X, W), strict=True)


def test_a_plan_takes_any_batch_and_outlives_its_name(device):
    w, bias = (dnn.Tensor(each).to(device) for each in (W, BIAS))
    x, z = (dnn.Spec(shape, "float32", device=device) for shape in (X.shape, (2, 16, 9, 7)))
    plan = dnn.conv.plan(x, w, bias, z=z, padding=1)
    z = floats(3, 16, 9, 7)
    compiled = jax.jit(lambda x, z, plan=plan: plan(x, z=z)).lower(X[[0, 1, 0]], z).compile()
    del plan, w, bias
    gc.collect()
    assert_close(compiled(X[[0, 1, 0]], z), dnn.conv(X[[0, 1, 0]], W, BIAS, z=z, padding=1))


def test_a_model_gives_all_its_outputs(device):
    rng, x = np.random.default_rng(0), ops.graph_input("x", (symbol("n"), 8, 9, 7), "float32")
    features = conv(rng, conv(rng, conv(rng, conv(rng, x, 16), 16), 16), 16)
    model = dnn.Model.from_graph(graph_of(features, ops.reduce(features, "mean", (2, 3))))
    moved = model.to(device)
    jitted = jax.jit(lambda x: moved(2 * x))
    for x in (X, -X, X, X[:1]):  # On a GPU, a repeated call replays a graph.
        for actual, expected in zip(jitted(x), model(2 * x), strict=True):
            assert_close(actual, expected)


@pytest.mark.usefixtures("on_the_cpu")
def test_gradients_make_a_custom_vjp_and_vmap_and_scan_work():
    @jax.custom_vjp
    def layer(x, w, bias):
        return dnn.conv(x, w, bias)

    def backward(saved, dy):
        x, w = saved
        return dnn.conv_backward_data(dy, w, x), *dnn.conv_backward_weights(
            x, dy, w, with_bias=True
        )

    def in_jax(x, w, bias):
        return jax.lax.conv(x, w, (1, 1), "VALID") + bias[:, None, None]

    layer.defvjp(lambda x, w, bias: (layer(x, w, bias), (x, w)), backward)
    ours, theirs = (
        jax.jit(jax.grad(lambda *a, f=f: jnp.sin(f(*a) / 8).sum(), (0, 1, 2)))(X, W, BIAS)
        for f in (layer, in_jax)
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected)
    expected = np.stack([dnn.conv(x, W) for x in (X, -X)])
    assert_close(jax.vmap(lambda x: dnn.conv(x, W))(jnp.stack([X, -X])), expected)
    assert_close(jax.lax.map(lambda x: dnn.conv(x, W), jnp.stack([X, -X])), expected)


@pytest.mark.usefixtures("on_the_cpu")
def test_nothing_is_copied(monkeypatch):
    seen, export = [], dlpack.export
    monkeypatch.setattr(dlpack, "export", lambda each: seen.append(export(each)) or seen[-1])
    x, w = jnp.asarray(X), jnp.asarray(W)
    y = jax.jit(dnn.conv)(x, w).block_until_ready()
    assert [each.address for each in seen[:3]] == [a.unsafe_buffer_pointer() for a in (x, w, y)]


@pytest.mark.usefixtures("on_the_cpu")
def test_what_cannot_be_traced_is_refused_while_tracing():
    for error, message, call in [
        (dnn.ShapeError, "channels", lambda x: dnn.conv(x, W[:, :3])),
        (dnn.ArgumentError, "Leave out= out", lambda x: dnn.relayout(x, out=x)),
        (dnn.DTypeError, "jax_enable_x64", lambda x: dnn.relayout(x, dtype="float64")),
        (dnn.DeviceError, "traced, so it has no values", lambda x: dnn.conv.plan(X, x)),
    ]:
        with pytest.raises(error, match=message):
            jax.jit(call).trace(X)
