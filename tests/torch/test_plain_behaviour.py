"""An accelerated model does all that the plain one does."""

import copy
import io
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import plugdnn as dnn
import plugdnn.torch as pt
from plugdnn.backend import LruCache
from plugdnn.torch.training import accelerated, launches, layer_cache

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(torch.jit|Sparse CSR|padding='same'|performance drop)"
)
# Data and weights have one shape, so that mixing them up raises no error.
LAYERS = {
    "linear": (lambda: nn.Linear(4, 4), (4, 4)),
    "tokens": (lambda: nn.Linear(4, 4), (2, 3, 4)),
    "conv": (lambda: nn.Conv2d(4, 4, (3, 2), padding="same"), (4, 4, 3, 2)),
    "transpose": (lambda: nn.ConvTranspose1d(4, 4, 3, 2, 1, 1, groups=2), (4, 4, 3)),
}
PRODUCTS = F.linear, F.conv2d, F.conv_transpose1d
USES = []


def use(function):
    USES.append(function)
    return function


class Tagged(torch.Tensor):
    pass


class Tripling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 3 * result if function in PRODUCTS else result


class TriplingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 3 * result if function in PRODUCTS else result


def gradients(model, y, dy=None):
    y.square().sum().backward() if dy is None else y.backward(dy)
    return [p.grad.as_subclass(torch.Tensor) for p in model.parameters()]


def ran_on_plugdnn(y):
    nodes = y.grad_fn, y.grad_fn.next_functions[0][0]
    return any("plugdnn" in type(node).__name__.lower() for node in nodes)


@use
def checkpointed_subclass(model, x):
    return gradients(model, checkpoint(model, x.as_subclass(Tagged), use_reentrant=False))


@use
def checkpointed_under_modes_in_one_pass(model, x):
    for mode in partial(torch.device, x.device), partial(FlopCounterMode, display=False):
        for forward, backward in (mode, nullcontext), (nullcontext, mode):
            with forward():
                y = checkpoint(model, x, use_reentrant=False)
            with backward():
                found = gradients(model, y)
    return found


@use
def overriding_weight_bias_input_and_mode(model, x):
    results = [model(x.as_subclass(Tripling))]
    with TriplingMode():
        results.append(model(x))
    for name, value in model.named_parameters():
        results.append(torch.func.functional_call(model, {name: value.as_subclass(Tripling)}, x))
    return [y.as_subclass(torch.Tensor) for y in results]


@use
def zero_gradients_in_a_penalty(model, x):
    (dx,) = torch.autograd.grad(model(x.requires_grad_()).abs().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), model[1].weight)


@use
def negated_input_and_gradient(model, x):
    y = model(x)
    return model[1](torch.complex(x, x).conj().imag), gradients(
        model, y, torch.complex(y, y).detach().conj().imag
    )


@use
def batched_gradients(model, x):
    y = model(x)
    dys = torch.stack([y, y.cos()]).detach()
    find = partial(torch.autograd.grad, y, model[1].weight, retain_graph=True)
    return find(dys, is_grads_batched=True), torch.vmap(find)(dys)


@use
def transforms(model, x):
    def loss(parameters, one):
        return torch.func.functional_call(model, parameters, one[None]).square().sum()

    per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    closed_over = torch.func.grad(lambda gain: (gain * model(x)).sum())(x.new_ones(()))
    return per_sample, closed_over, torch.func.jacfwd(model)(x), torch.func.functionalize(model)(x)


@use
def forward_mode_and_forward_over_reverse(model, x):
    y = model(x)
    with forward_ad.dual_level():
        dual = model(forward_ad.make_dual(x, x.cos()))
        dy = forward_ad.make_dual(y.detach(), y.detach().cos())
        (dw,) = torch.autograd.grad(y, model[1].weight, dy)
        return forward_ad.unpack_dual(dual).tangent, forward_ad.unpack_dual(dw).tangent


@use
def counted_operations(model, x):
    with FlopCounterMode(display=False) as counter:
        gradients(model, model(x))
    return counter.get_total_flops()


@use
def other_dtypes_and_devices(model, x):
    shape = copy.deepcopy(model).to("meta")(x.to("meta")).shape
    y = model.double()(x.double())
    return shape, y, gradients(model, y)


@use
def traced_scripted_and_exported(model, x):
    program = torch.export.export(model, (x,))
    traced = torch.jit.trace(model, x)
    for each in program, torch.export.export(model, (x,), strict=True):
        assert "plugdnn" not in each.graph_module.code
    assert "plugdnn::" not in str(traced.inlined_graph)
    torch.jit.save(scripted := torch.jit.script(model), io.BytesIO())
    return program.module()(x), traced(x), scripted(x), model(x)


@use
def errors(model, x):
    for bad in x[:, :3, ...][..., :3], x.half(), x.long(), x.new_ones(()):
        with pytest.raises(RuntimeError) as caught:
            model[1](bad)
        assert not isinstance(caught.value, dnn.Error)


def pair(name, device="cpu"):
    make, shape = LAYERS[name]
    plain = nn.Sequential(nn.PReLU(), make(), nn.Tanh(), make()).to(device)
    return plain, pt.accelerate(copy.deepcopy(plain)), torch.randn(shape, device=device)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("use", USES)
def test_the_same_results(use, name, device):
    plain, ours, x = pair(name, device)
    gradients(ours, y := ours(x))  # so that the launches for these sizes are at hand
    ours.zero_grad()
    assert ran_on_plugdnn(y)
    assert_close(use(ours, x.clone()), use(plain, x.clone()), atol=1e-4, rtol=1e-4)


def test_the_operators_under_checkpointing_with_a_mode_in_one_pass():
    x, w = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    with torch.device("cpu"):
        y = checkpoint(partial(pt.linear, activation="tanh"), x, w, use_reentrant=False)
    assert_close(*(torch.autograd.grad(each.sum(), (x, w)) for each in (y, F.linear(x, w).tanh())))


@pytest.mark.parametrize("name", LAYERS)
def test_a_default_device_and_torch_compile_stay_on_plugdnn(name, device):
    def backend(graph, inputs):
        seen.append(graph.code)
        return graph

    (plain, ours, x), seen = pair(name, device), []
    with torch.device(device):
        assert ran_on_plugdnn(ours(x))
    torch.compiler.reset()
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    assert_close(gradients(ours, compiled(x)), gradients(plain, plain(x)), atol=1e-4, rtol=1e-4)
    assert "plugdnn" in seen[0]
    slopes = [torch.func.grad(lambda x, model=model: model(x).sum()) for model in (ours, plain)]
    assert_close(torch.compile(slopes[0], backend="aot_eager", fullgraph=True)(x), slopes[1](x))
    with TriplingMode():
        expected = torch.compile(plain, backend=backend)(x)
        assert_close(compiled(x), expected, atol=1e-4, rtol=1e-4)


def test_settings_may_be_changed_afterwards():
    plain, ours, x = pair("conv")
    for model in plain, ours:
        model[1].stride, model[1].padding, model[1].dilation = 2, [2, 1], (1,)
    for each in x, x.as_subclass(Tagged):
        assert_close(ours(each), plain(each))


def test_the_input_of_a_frozen_layer_may_change_in_place():
    layer, x = pt.accelerate(nn.Linear(4, 4)).requires_grad_(False), torch.randn(3, 4)
    hidden = x.requires_grad_() * 1
    hidden += layer(hidden)
    assert_close(torch.autograd.grad(hidden.sum(), x)[0], (1 + layer.weight.sum(0)).expand(3, 4))


def test_sparse_weights_and_gradients():
    def run(model, is_sparse):
        found = gradients(model, F.embedding(torch.tensor([0, 2]), model(x), sparse=is_sparse))
        model[1].weight, model[1].bias = nn.Parameter(model[1].weight.data.to_sparse_csr()), None
        return found, model(x)

    plain, ours, x = pair("linear")
    assert_close(run(ours, True), run(plain, False))


@pytest.fixture
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def test_tensor_parallel_and_sharded_models(mesh):
    from torch.distributed.fsdp import FSDPModule, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    plain, ours, x = pair("tokens")
    parallel = parallelize_module(copy.deepcopy(ours), mesh, {"1": ColwiseParallel()})
    expected = gradients(plain, plain(x))[1]
    parallel(x).square().sum().backward()
    assert_close(parallel[1].weight.grad.full_tensor(), expected)
    fully_shard(ours[1], mesh=mesh)
    for change in pt.accelerate, pt.decelerate, pt.accelerate, pt.decelerate:
        change(ours).zero_grad()
        ours(x).square().sum().backward()
        assert isinstance(ours[1], FSDPModule)
        assert_close(ours[1].weight.grad.full_tensor(), expected)


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_classes_that_other_tools_put_on_top(first):
    layer, mixin, x = nn.Linear(4, 4), type("Mixin", (), {}), torch.randn(2, 4)
    parametrizations.weight_norm(pt.accelerate(layer) if first else layer)
    expected, removable = layer(x), copy.deepcopy(layer)
    layer.__class__ = type("Sharded", (mixin, type(layer)), {})
    for change in pt.accelerate, pt.decelerate, pt.accelerate:
        for each in layer, removable:
            assert_close(y := change(each)(x), expected)
            assert ran_on_plugdnn(y) == (change is pt.accelerate)
        assert isinstance(layer, mixin)
    parametrize.remove_parametrizations(pt.decelerate(removable), "weight")
    assert type(removable) is nn.Linear


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("slow", ["", "backward_data", "backward_weights"])
def test_what_a_last_resort_kernel_would_run_goes_to_pytorch(name, slow, monkeypatch):
    def bind(operator, **keywords):
        assert slow not in operator
        return real_bind(operator, **keywords)

    real_bind, (plain, ours, x) = launches.bind, pair(name)
    monkeypatch.setattr(layer_cache, "_layers", LruCache(64))
    monkeypatch.setattr(accelerated, "_typical_layers", LruCache(64))
    monkeypatch.setattr(launches, "last_resort", lambda operator, **_: slow in operator)
    monkeypatch.setattr(launches, "bind", bind)
    for _ in range(2):
        y = ours(x)
        assert ran_on_plugdnn(y) == bool(slow)
        assert_close(gradients(ours, y), gradients(plain, plain(x)), atol=1e-4, rtol=1e-4)
    with torch.device("cpu"):
        assert ran_on_plugdnn(ours(x)) == bool(slow)


def test_the_reference_runs_a_layer_only_when_it_is_named():
    layer, x = pt.accelerate(nn.Conv2d(64, 64, 3).double()), torch.randn(2, 64, 20, 20).double()
    with warnings.catch_warnings():
        warnings.simplefilter("error", dnn.PerformanceWarning)
        assert not ran_on_plugdnn(layer(x))
    with dnn.options(algo="reference.*"):
        assert ran_on_plugdnn(layer(x))
