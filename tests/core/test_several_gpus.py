"""Two GPUs' worth of state is kept apart, and a GPU that is nearly full costs no result.

CuPy is stood in for by host memory, so that the core's own code for its arrays runs anywhere.
"""

import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import Toy, ToyKernel, assert_same
from plugdnn.backend import Device, Native, hookimpl, tuning_results
from plugdnn.builtin.cpu import Cpu
from plugdnn.extension.registry import registry
from plugdnn.tensors import arrays as libraries

STREAMS = (0x100, 0x200)


class Memory:
    def __init__(self, host, index):
        self.host, self.device_id, self.ptr = host, index, host.ctypes.data


class Machine:
    """Two GPUs. It knows on which of them each live allocation lies."""

    def __init__(self):
        self.current, self.room, self.live = 0, np.inf, weakref.WeakSet()
        self.capturing, self.pending = set(), []  # streams; and work that has yet to happen

    def alloc(self, nbytes):
        if nbytes + sum(memory.host.size for memory in self.live) > self.room:
            raise MemoryError(f"no room for {nbytes} bytes")
        self.live.add(memory := Memory(np.empty(max(nbytes, 1), np.uint8), self.current))
        return memory

    @contextmanager
    def on(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def owner(self, address):
        return next(m.device_id for m in self.live if 0 <= address - m.ptr < m.host.size)


class Array:
    def __init__(self, shape, dtype, data, strides=None):
        self.host = np.ndarray(shape, dtype, data.host, 0, strides)
        self.shape, self.dtype, self.strides, self.data = shape, dtype, self.host.strides, data
        self.get, self.fill, self.device = self.host.copy, self.host.fill, Place(data.device_id)

    def __getitem__(self, part):
        host = self.host[part]
        return Array(host.shape, host.dtype, Memory(host, self.data.device_id))


class Place:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        pass

    def __exit__(self, *error):
        pass


class Watchful(Toy):
    """A launch's operands, scratch and stream must be on the GPU that it was built for."""

    def build(self, setup):
        self.built.append(setup)
        kernel, index = ToyKernel(self, setup), setup.context.device.index
        assert {self.machine.owner(at) for at in setup.constants.values()} <= {index}
        bind = kernel.bind

        def checked(problem):
            def launch(at, workspace, stream):
                addresses = [*at.values(), *[workspace] * bool(self.scratch)]
                assert set(map(self.machine.owner, addresses)) == {index}
                assert stream in (0, STREAMS[index])
                self.streams.append(stream)
                run(at, workspace, stream)

            run = bind(problem)
            return launch

        kernel.bind = checked
        return kernel


@pytest.fixture
def machine(install, monkeypatch):
    machine = Machine()

    class Gpu(Device):
        kind, array_module, copy = "cuda", "cupy", Cpu.copy
        description = property(lambda self: f"model {self.index}")
        default_index = classmethod(lambda cls: machine.current)

        def upload(self, values):
            with machine.on(self.index):
                array = Array(values.shape, values.dtype, machine.alloc(values.nbytes))
            array.host[...] = values
            return array

        def is_capturing(self, stream):
            return stream in machine.capturing

        def synchronize(self):
            assert not machine.capturing
            while machine.pending:
                machine.pending.pop()()

        def seconds(self, runs):
            """Each model has another favourite."""
            runs[0](0)
            return float(toy.built[-1].variant != "ab"[self.index])

    cuda = SimpleNamespace(
        alloc=machine.alloc,
        Device=machine.on,
        runtime=SimpleNamespace(getDevice=lambda: machine.current),
        get_current_stream=lambda index: SimpleNamespace(ptr=STREAMS[index]),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array, cuda=cuda))
    monkeypatch.setattr(libraries, "_ARRAY_TYPES", {"cupy": "ndarray"})
    monkeypatch.setattr(libraries, "_BY_TYPE", {np.ndarray: libraries.NUMPY})
    monkeypatch.delitem(dnn.tensors.tensor.KEY_FUNCTIONS, Array, raising=False)
    libraries.library_named.cache_clear()
    devices = SimpleNamespace(plugdnn_devices=hookimpl(lambda: [Gpu]))
    registry().load("gpus", "1", lambda: devices)
    shared = {"device": "cuda", "machine": machine, "streams": []}
    machine.toy = toy = Watchful(delays={"a": 0, "b": 0}, scratch=32, **shared)
    install(toy, Watchful("toy.relayout.plain", **shared))
    yield machine
    libraries.library_named.cache_clear()


@pytest.fixture
def layer(normal):
    x, w = normal(2, 4, 5, 5), normal(6, 4, 3, 3)
    return x, w, dnn.conv(x, w, algo="reference.*")


def on(index, *arrays):
    return [dnn.Tensor(array).to(f"cuda:{index}").array for array in arrays]


@pytest.mark.parametrize(
    "form", [Native(), Native({"x": "NHWC", "w": "OHWI"})], ids=["as is", "NHWC"]
)
def test_like_calls_on_two_gpus_share_nothing(form, machine, layer):
    machine.toy.form = form
    x, w, y = layer
    placed = [on(index, x, w) for index in (0, 1)]
    plans = [dnn.conv.plan(*operands) for operands in placed]
    for index in (0, 1, 1, 0, 1):
        machine.toy.streams.clear()
        for result in (dnn.conv(*placed[index]), plans[index](placed[index][0])):
            assert result.device.id == index and machine.current == 0
            assert_same(result, y)
        assert machine.toy.streams[-1] == STREAMS[index]


def test_a_mix_of_gpus_is_refused_however_like_the_last_call_it_is(machine, layer):
    (x, w, out), (other_x, other_w, other_out) = (on(index, *layer) for index in (0, 1))
    plan = dnn.conv.plan(x, w)
    for call in (
        lambda: dnn.conv(x, other_w, out=out),
        lambda: dnn.conv(x, w, out=other_out),
        lambda: plan(other_x, out=out),
        lambda: plan(x, out=other_out),
    ):
        dnn.conv(x, w, out=out), plan(x, out=out), plan(x, out=out)
        machine.toy.launches = 0
        with pytest.raises(dnn.DeviceError, match=r"is on cuda:1, but .* is on cuda:0"):
            call()
        assert machine.toy.launches == 0


def test_a_misaligned_array_is_told_from_an_aligned_one(machine, layer):
    machine.toy.form = Native({"x": "NCHW"}, alignment=16)
    (x, w), memory = on(0, *layer[:2]), machine.alloc(layer[0].nbytes + 4)
    shifted = Array(x.shape, x.dtype, Memory(memory.host[4:], 0))
    shifted.host[...] = x.host
    plan = dnn.conv.plan(x, w)
    for each in (x, x, shifted):
        assert_same(plan(each), layer[2])
        assert_same(dnn.conv(each, w), layer[2])


def test_a_bare_cuda_is_the_current_gpu(machine, layer):
    with machine.on(1):
        plan = dnn.conv.plan(dnn.Spec(layer[0].shape, "float32", device="cuda"), *on(1, layer[1]))
    assert plan.output.device == "cuda:1"
    assert_same(plan(*on(1, layer[0])), layer[2])


def test_planning_is_refused_during_capture_and_running_waits_for_nothing(machine, layer):
    x, w = on(1, *layer[:2])
    plan = dnn.conv.plan(x, w)
    dnn.conv(x, w)
    machine.capturing.add(STREAMS[1])
    plan(x), dnn.conv(x, w)
    for call in (dnn.conv, dnn.conv.plan):
        with pytest.raises(dnn.DeviceError, match="before the capture begins"):
            call(x, w, padding=1)


def test_planning_waits_for_weights_that_are_still_being_made(machine, layer):
    x, w = on(0, layer[0], np.zeros_like(layer[1]))
    machine.pending.append(lambda: np.copyto(w.host, layer[1]))
    assert_same(dnn.conv.plan(x, w)(x), layer[2])


def test_each_model_of_gpu_has_its_own_tuning(machine, layer):
    def chosen(index, **options):
        return dnn.conv.plan(*on(index, *layer[:2]), **options).algo[-1]

    assert (chosen(1, strategy="profile"), chosen(0), chosen(1)) == ("b", "a", "b")
    assert (chosen(0, strategy="profile"), chosen(1)) == ("a", "b")
    assert [result.device for result in tuning_results()] == ["model 0", "model 1"]


def test_whatever_room_is_left_a_call_is_right_or_raises_and_writes_nothing(machine, layer):
    x, w, out = on(0, *layer)
    outcomes, taken = set(), sum(memory.host.size for memory in machine.live)
    for room in range(0, 6000, 250):
        machine.room = taken + room
        out.fill(7)
        try:
            dnn.conv.plan(x, w, strategy="profile", workspace_limit=1000 + room)(x, out=out)
        except MemoryError:
            outcomes.add("raised")
            assert (out.host == 7).all()
        else:
            outcomes.add("tuned" if tuning_results() else "untuned")
            assert_same(out, layer[2])
    assert outcomes == {"raised", "untuned", "tuned"}
