"""CuPy, PyTorch and JAX arrays on a GPU: streams, graphs and threads."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import OnlyDLPack, assert_close, assert_same, channels_last, quantised, values
from cuda_support.libraries import STALL_CYCLES, CuPy, PyTorch
from plugdnn.backend import get_device

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[CuPy, PyTorch], ids=lambda library: library.__name__)
def gpu(request):
    return request.param()


@pytest.fixture(params=[channels_last, np.asarray], ids=["NHWC", "NCHW"])
def layer(request, rng):
    """Small integers in float16, so that every algorithm gives the same bits: (x, w, y)."""
    shapes = (4, 64, 12, 12), (64, 64, 3, 3)
    x, w = (request.param(rng.integers(-1, 2, shape).astype(np.float16)) for shape in shapes)
    return x, w, dnn.conv(x, w, padding=1, algo="reference.*")


def test_the_same_kind_and_memory_order_come_back(gpu, layer):
    x, w, y = map(gpu.upload, layer)
    plan = dnn.conv.plan(x, w, padding=1)
    for result in (dnn.conv(x, w, padding=1), plan(x), plan(x)):
        assert isinstance(result, gpu.kind) and dnn.Tensor(result).device == dnn.Tensor(x).device
        assert dnn.relayout.plan(result).output.layout == dnn.relayout.plan(y).output.layout
        assert_same(result, y)
    assert plan(x[:0]).shape == (0, 64, 12, 12)
    assert_same(plan(x[1:]), y[1:])
    assert_same(
        dnn.conv_backward_weights(x[:0], y[:0], w.shape, padding=1), np.zeros_like(layer[1])
    )


def test_views_and_sums_in_place(gpu, layer):
    x, w, y = layer
    wide, out = gpu.upload(np.repeat(x, 2, -1)), gpu.upload(np.zeros_like(y))
    plan = dnn.conv.plan(gpu.upload(x), gpu.upload(w), padding=1, z=out)
    for count in (1, 2, 3):
        assert plan(wide[..., 1::2], z=out, out=out) is out
        assert_same(out, count * y)
    with pytest.raises(dnn.LayoutError, match="out overlaps x"):
        plan(out, z=out, out=out)


def test_no_data_moves_unasked(gpu, layer):
    x, w, _ = layer
    plan = dnn.conv.plan(gpu.upload(x), gpu.upload(w))
    plan(gpu.upload(x))
    on_host = gpu.upload(x).cpu() if isinstance(gpu, PyTorch) else x
    for call in (lambda: dnn.conv(gpu.upload(x), w), lambda: plan(on_host)):
        with pytest.raises(dnn.DeviceError, match=r"is on cpu, but .* is on cuda:0"):
            call()


def test_moving_a_tensor_there_and_back(gpu, rng):
    host = quantised(rng, (2, 5, 3, 3), dnn.qint4(0.1), "NCHW8")
    if isinstance(gpu, PyTorch):
        host = dnn.Tensor(gpu.module.from_numpy(host.array), "NCHW8", host.dtype, host.shape)
    moved = host.to("cuda")
    assert isinstance(moved.array, gpu.kind) and moved.device == "cuda:0"
    assert type(moved.to("cpu").array) is type(host.array)
    assert_same(moved.to("cpu"), host)
    assert_same(dnn.relayout(moved, dtype="bfloat16"), dnn.relayout(host, dtype="bfloat16"))


@pytest.mark.parametrize("family", [dnn.qfloat8_e4m3, dnn.qfloat8_e5m2], ids=["e4m3", "e5m2"])
def test_fp8_arrays_go_there_and_back_in_any_strides(gpu, family, rng):
    host = dnn.relayout(rng.standard_normal((5, 6, 7), np.float32), dtype=family(1))
    stored = gpu.upload(host.array.view(np.uint8)).view(gpu.dtype(host.array.dtype))
    for array in (stored, host.to("cuda").array):
        part, expected = (dnn.Tensor(each.swapaxes(0, 2)[::2]) for each in (array, host.array))
        assert_same(part.to("cpu"), expected)
        assert_same(dnn.relayout(part, dtype=family(4)), dnn.relayout(expected, dtype=family(4)))
    if isinstance(gpu, PyTorch):
        assert_same(dnn.Tensor(OnlyDLPack(stored[:, 1::2])), dnn.Tensor(host.array[:, 1::2]))


def test_work_follows_a_slow_producer_on_its_stream_and_the_host_does_not_wait(gpu, layer):
    x, w, _ = map(gpu.upload, layer)
    late, out = gpu.upload(np.zeros_like(layer[0])), gpu.upload(np.zeros_like(layer[2]))
    plan = dnn.conv.plan(x, w, padding=1)

    def consume(cycles):
        late[...] = 0
        gpu.stall(cycles)
        late[...] = x
        return plan(late), plan(late, out=out), dnn.conv(late, w, padding=1)

    gpu.wait()
    with gpu.side_stream() as is_idle:
        consume(1)  # The first time, this plans and compiles, and fills the stream's pool.
        out[...] = 0
        gpu.wait()
        results = consume(STALL_CYCLES)
        assert not is_idle()
        gpu.wait()
    for result in results:
        assert_same(result, layer[2])


def test_planning_waits_for_weights_that_are_still_being_made(gpu, layer):
    x, w, _ = map(gpu.upload, layer)
    late = gpu.upload(np.zeros_like(layer[1]))
    dnn.conv.plan(x, w, padding=1), gpu.stall(1)
    gpu.wait()
    with gpu.side_stream():
        gpu.stall(STALL_CYCLES)
        late[...] = w
        plan = dnn.conv.plan(x, late, padding=1)
        late[...] = 0
    gpu.wait()
    assert_same(plan(x), layer[2])


def test_a_dropped_plans_memory_is_not_reused_while_its_work_is_pending(gpu, layer):
    x, w, _ = map(gpu.upload, layer)
    plan, device = dnn.conv.plan(x, w, padding=1), get_device("cuda")
    with gpu.side_stream():
        plan(x), gpu.stall(1), gpu.wait()
        gpu.stall(STALL_CYCLES)
        result = plan(x)
    del plan
    gc.collect()
    for buffer in [device.allocate(w.nbytes) for _ in range(100)]:
        device.zero(buffer)
    gpu.wait()
    assert_same(result, layer[2])


def test_graphs_of_one_plan_replay_side_by_side(gpu, layer):
    x, w, y = layer
    plan = dnn.conv.plan(gpu.upload(x), gpu.upload(w), padding=1)
    lanes = [
        [gpu.upload(np.zeros_like(a)) for a in (x, y, np.empty(plan.workspace_bytes, np.uint8))]
        for _ in range(2)
    ]
    gpu.wait()
    # The plan has never run: its first call is the one captured.
    replays = [
        gpu.captured(lambda x=given, y=out, scratch=scratch: plan(x, out=y, workspace=scratch))
        for given, out, scratch in lanes
    ]
    assert not any(values(out).any() for _, out, _ in lanes)
    for sign, (given, _, _) in zip((1, -1), lanes, strict=True):
        given[...] = gpu.upload(sign * x)
    gpu.wait()
    with gpu.side_stream():
        for _ in range(20):
            replays[0]()
            with gpu.side_stream():
                replays[1]()
    gpu.wait()
    for sign, (_, out, _) in zip((1, -1), lanes, strict=True):
        assert_same(out, sign * y)


def test_a_pytorch_graph_owns_what_a_call_allocates(layer):
    gpu, results = PyTorch(), []
    x, w, y = map(gpu.upload, layer)
    plan = dnn.conv.plan(x, w, padding=1)
    dnn.conv(x, w, padding=1)
    replay = gpu.captured(lambda: results.extend([plan(x), dnn.conv(x, w, padding=1)]))
    x.neg_()
    replay()
    assert_same(results[0], -y)
    assert_same(results[1], -y)


def test_planning_is_refused_during_capture(gpu, layer):
    x, w, y = map(gpu.upload, layer)
    specs = [dnn.Spec(array.shape, "float16", device="cuda") for array in (x, w)]
    y[...] = 1
    gpu.wait()

    def work():
        y[...] = 1
        for call in (
            lambda: dnn.conv.plan(x, w),
            lambda: dnn.conv.plan(*specs, strategy="profile"),
            lambda: dnn.conv(x, w, padding=((1, 2), (2, 1))),
        ):
            with pytest.raises(dnn.DeviceError, match="before the capture begins"):
                call()

    gpu.captured(work)()  # The refusal leaves the capture whole.
    gpu.wait()


def test_one_plan_from_many_threads_and_streams(gpu, layer):
    x, w, y = layer
    plan = dnn.conv.plan(gpu.upload(x), gpu.upload(w), padding=1)
    inputs = [gpu.upload(factor * x) for factor in (1, -1, 2, -2)]
    gpu.wait()

    def repeat(given):
        with gpu.side_stream():
            return [plan(given) for _ in range(50)][::7]

    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(repeat, inputs))
    gpu.wait()
    for factor, several in zip((1, -1, 2, -2), results, strict=True):
        for result in several:
            assert_same(result, factor * y)


def test_tuning_gives_a_right_plan_and_leaves_the_arrays_alone(layer, cache_dir):
    x, w, y = map(CuPy().upload, layer)
    plan = dnn.conv.plan(x, w, padding=1, z=y, out=y, strategy="profile")
    assert_same(y, layer[2])
    assert dnn.conv.plan(x, w, padding=1, z=y, out=y).steps == plan.steps
    assert_close(plan(x, z=y, out=y), 2 * layer[2], 1e-3)


def test_a_gpu_that_is_nearly_full(layer, cache_dir):
    """Limits on the pools stand in for it, since other tests may be using the GPU."""
    cupy = CuPy().module
    x, w = cupy.asarray(np.tile(layer[0], (64, 1, 1, 1))), cupy.asarray(layer[1], order="K")
    out = cupy.full(x.shape, 7, x.dtype)
    pools = cupy.get_default_memory_pool(), get_device("cuda")._pool
    scratch = cupy.empty(dnn.conv.plan(x, w, padding=1).workspace_bytes, np.uint8)
    try:
        for pool in pools:
            pool.free_all_blocks()
            pool.set_limit(size=pool.total_bytes() + (1 << 20))
        plan = dnn.conv.plan(x, w, padding=1, strategy="profile")
        with pytest.raises(MemoryError):
            [plan(x) for _ in range(1000)]
        plan(x, out=out, workspace=scratch)
    finally:
        for pool in pools:
            pool.set_limit(size=0)
    assert_same(out[-4:], layer[2])


def test_a_second_gpu_is_kept_apart(layer):
    cupy = CuPy().module
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    x, w = (dnn.Tensor(array).to("cuda:1") for array in layer[:2])
    y = dnn.conv(x, w, padding=1)
    assert y.device == "cuda:1" and cupy.cuda.runtime.getDevice() == 0
    assert_same(y, layer[2])
    with pytest.raises(dnn.DeviceError, match="w is on cuda:0, but x is on cuda:1"):
        dnn.conv(x, w.to("cuda:0"))


def test_jax(layer, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    x, w = map(jax.numpy.asarray, layer[:2])
    y = dnn.conv(-x, w, padding=1)
    assert isinstance(y, jax.Array) and y.devices() == x.devices()
    assert_same(-y, layer[2])
    for dtype in (dnn.qfloat8_e4m3(1), dnn.qfloat8_e5m2(1)):
        y = dnn.operator("elementwise")(dnn.relayout(x, "NHWC", dtype=dtype), expression="-x0")
        assert isinstance(y.array, jax.Array)
        np.testing.assert_array_equal(y.numpy().astype("f2"), -layer[0])
