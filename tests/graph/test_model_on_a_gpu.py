"""A model on a GPU: streams, graphs, threads and memory."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.libraries import STALL_CYCLES, CuPy, PyTorch
from graph_support.building import (
    assert_close,
    conv,
    every_operator,
    graph_of,
    interpret,
    random_inputs,
)
from plugdnn.backend import get_device
from plugdnn.graph import ops
from plugdnn.graph.execution import executor
from plugdnn.graph.sizes import symbol

pytestmark = pytest.mark.gpu


def residual_blocks(rng):
    x = ops.graph_input("x", (symbol("n"), 32, 8, 8), "float32")
    for _ in range(5):
        x = ops.elementwise("relu(x0 + x1)", conv(rng, x, 32), x)
    return graph_of(ops.make("pool", x=x, kind="max", size=2))


@pytest.fixture(scope="module")
def graph():
    return residual_blocks(np.random.default_rng(100))


@pytest.fixture
def model(graph):
    return dnn.Model.from_graph(graph, "cuda", "float16")


@pytest.fixture(params=[CuPy, PyTorch], ids=lambda library: library.__name__)
def gpu(request):
    return request.param()


def on_host(array):
    return dnn.Tensor(array).numpy()


def test_each_library_gets_its_own_kind_back(graph, model, rng):
    import cupy
    import torch

    for place in np.asarray, torch.from_numpy, cupy.asarray, lambda x: torch.from_numpy(x).cuda():
        inputs = [random_inputs(graph, rng, n=2)[0] for _ in range(4)]
        placed = [place(x) for x in inputs]
        for x, given, result in zip(inputs, placed, [model(x) for x in placed], strict=True):
            assert (
                type(result) is type(given)
                and dnn.Tensor(result).device == dnn.Tensor(given).device
            )
            assert_close(dnn.Tensor(result).numpy(), interpret(graph, [x]), 5e-3)
    with pytest.raises(dnn.DeviceError, match="x is on cuda:0, but the model is on cpu"):
        model.to("cpu")(given)


def test_many_threads_and_streams(graph, model):
    import torch

    def serve(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = torch.randn(20, batch, 32, 8, 8, device="cuda")
            return inputs.cpu(), torch.stack([model(x) for x in inputs]).cpu()

    with ThreadPoolExecutor(6) as pool:
        served = list(pool.map(serve, [1, 2, 2, 3, 3, 3]))
    for inputs, results in served:
        assert torch.equal(results, torch.stack([model(x) for x in inputs]))


def test_threads_on_their_own_streams_bind_evict_and_grow_arenas_at_once(gpu, rng, monkeypatch):
    monkeypatch.setattr(executor, "_MOST_BOUND_NODES", 1)  # so that it keeps only 16 sizes
    graph = every_operator(rng)
    alone, model = (dnn.Model.from_graph(graph, "cuda", "float16") for _ in range(2))
    inputs = [random_inputs(graph, rng, n=n, w=w)[0] for n in (2, 3) for w in range(33, 42)]
    expected, placed = [alone(x) for x in inputs], [gpu.upload(x) for x in inputs]
    assert_close(expected[0], interpret(graph, inputs[:1]), 5e-3)
    gpu.wait()

    def serve(start):
        order = [(start + i // 3) % len(inputs) for i in range(3 * len(inputs))]
        with gpu.side_stream():
            return [(i, model(placed[i])) for i in order]

    with ThreadPoolExecutor(6) as pool:
        served = [each for results in pool.map(serve, (0, 0, 1, 7, 7, 15)) for each in results]
    gpu.wait()
    assert all(np.array_equal(on_host(result), expected[i]) for i, result in served)


def test_it_follows_a_slow_producer_on_its_stream_and_the_host_does_not_wait(
    gpu, graph, model, rng
):
    (x,) = random_inputs(graph, rng, n=2)
    source, late = gpu.upload(x), gpu.upload(np.zeros_like(x))

    def consume(cycles):
        gpu.stall(cycles)
        late[...] = source
        return [model(late) for _ in range(3)]

    with gpu.side_stream() as is_idle:
        gpu.wait(), consume(1)
        late[...] = 0
        gpu.wait()
        results = consume(STALL_CYCLES)
        assert not is_idle()
    gpu.wait()
    assert_close([*map(on_host, results)], 3 * interpret(graph, [x]), 5e-3)


def test_a_model_that_is_dropped_while_its_work_is_pending(gpu, graph, rng):
    """Another then asks for memory of the very same sizes, on another stream."""
    (x,) = random_inputs(graph, rng, n=2)
    model, other = (
        dnn.Model.from_graph(g, "cuda", "float16") for g in (graph, residual_blocks(rng))
    )
    placed, alive, expected = gpu.upload(x), weakref.ref(model), model(x)
    with gpu.side_stream() as is_idle:
        [model(placed) for _ in range(3)], gpu.stall(1), gc.collect(), gpu.wait()
        gpu.stall(3 * STALL_CYCLES)
        results = [model(placed) for _ in range(3)]
        del model
        gc.collect()
        assert alive() is None and not is_idle()
    other(placed)
    gpu.wait()
    assert all(np.array_equal(on_host(result), expected) for result in results)


def test_graphs_of_one_model_replay_side_by_side_after_other_sizes(gpu, graph, rng, monkeypatch):
    monkeypatch.setattr(executor, "_MOST_BOUND_NODES", 1)
    model, results = dnn.Model.from_graph(graph, "cuda", "float16"), []
    inputs = [random_inputs(graph, rng, n=2)[0] for _ in range(2)]
    placed = [gpu.upload(np.zeros_like(x)) for x in inputs]
    model(placed[0]), gpu.wait()
    replays = [gpu.captured(lambda x=x: results.append(model(x))) for x in placed]
    for batch in range(3, 21):  # These evict the captured size, and grow the arena.
        model(gpu.upload(random_inputs(graph, rng, n=batch)[0]))
    for given, x in zip(placed, inputs, strict=True):
        given[...] = gpu.upload(x)
    gc.collect(), gpu.wait()
    with gpu.side_stream():
        for _ in range(20):
            replays[0]()
            with gpu.side_stream():
                replays[1]()
    gpu.wait()
    assert all(np.array_equal(on_host(y), model(x)) for x, y in zip(inputs, results, strict=True))


def test_a_recording_that_another_thread_breaks_costs_only_the_graph():
    cupy, device = CuPy().module, get_device("cuda")
    x = cupy.ones(8, "f4")
    device.synchronize()

    def wait_for_the_device():
        with suppress(cupy.cuda.runtime.CUDARuntimeError):
            cupy.cuda.runtime.deviceSynchronize()

    def run(stream):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(wait_for_the_device).result()
        device.copy(y.data.ptr, x.data.ptr, x.nbytes, stream)

    y = cupy.zeros_like(x)
    device.record(run)(0)
    assert y.get().all()
    y[...] = 0
    device.record(lambda stream: device.copy(y.data.ptr, x.data.ptr, x.nbytes, stream))(0)
    assert y.get().all()


def test_any_array_is_read_where_it_lies(graph, model, rng):
    cupy, (x,) = CuPy().module, random_inputs(graph, rng, n=3)
    placed, padded = cupy.asarray(x), cupy.asarray(np.append(np.float32(np.nan), x))
    for view, same in [
        (placed[::-1, :, ::-1], x[::-1, :, ::-1]),
        (padded[1:].reshape(x.shape), x),
        (cupy.broadcast_to(placed[:1, :, :1], x.shape), np.broadcast_to(x[:1, :, :1], x.shape)),
        (placed[:0], x[:0]),
    ]:
        assert_close(on_host(model(view)), interpret(graph, [same]), 5e-3)


@pytest.mark.parametrize("pool", ["weights", "arena"])
def test_a_full_gpu_raises_memory_error_and_harms_no_later_call(graph, rng, pool):
    """A limit on a pool stands in for it, since other tests may be using the GPU."""
    cupy, (x,) = CuPy().module, random_inputs(graph, rng, n=64)
    full = get_device("cuda")._pool if pool == "weights" else cupy.get_default_memory_pool()
    placed, expected = cupy.asarray(x), dnn.Model.from_graph(graph, "cuda", "float16")(x)
    model, hoard, failures = dnn.Model.from_graph(graph, "cuda", "float16"), [], 0
    gc.collect(), full.free_all_blocks()
    try:
        full.set_limit(size=full.total_bytes() or 1)
        with suppress(MemoryError):  # what is free in blocks that are partly in use
            while True:
                hoard.append(full.malloc(512))
        while True:  # It gets a little further each time.
            try:
                result = model(placed)
                break
            except MemoryError:
                failures += 1
                full.set_limit(size=full.get_limit() + (4096 << failures // 2))
    finally:
        full.set_limit(size=0)
    assert failures > 3
    assert all(np.array_equal(y.get(), expected) for y in (result, model(placed), model(placed)))


def test_memory_levels_off_however_many_sizes_come(rng, monkeypatch):
    monkeypatch.setattr(executor, "_MOST_BOUND_NODES", 1)
    cupy, device, graph = CuPy().module, get_device("cuda"), every_operator(rng)
    model, x = dnn.Model.from_graph(graph, "cuda", "float16"), cupy.ones(1 << 18, "f4")

    def held_after(batches):
        for n in batches:
            for w in range(40, 32, -1):
                [model(x[: n * 96 * w].reshape(n, 16, 6, w)) for _ in range(3)]
        gc.collect()
        return cupy.get_default_memory_pool().used_bytes() + device._pool.used_bytes()

    before = held_after([])
    early = held_after(range(64, 60, -1))
    kernels = len(device._functions)
    assert held_after(range(60, 48, -1)) - early < 0.02 * (early - before)
    assert len(device._functions) <= kernels + 8
    model = None
    assert held_after([]) <= before


def test_inside_the_callers_capture(model):
    import torch

    x = torch.randn(2, 32, 8, 8, device="cuda")
    model(x), model(x)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        y = model(x)
    for _ in range(2):
        x.normal_()
        captured.replay()
        assert torch.equal(y, model(x))
    larger = torch.zeros(5, 32, 8, 8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(dnn.DeviceError, match="captur"):
        x.zero_()
        model(larger)


def test_profile(model):
    steps = model.profile(np.zeros((1, 32, 8, 8), "f4")).steps
    assert all(0 < step.seconds < 1e-3 for step in steps)
