import copy
import pickle
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import plugdnn as dnn
import plugdnn.torch as pt

MODES = ["zeros", "reflect", "replicate", "circular"]
LAYERS = [
    *((nn.Conv2d(4, 6, (3, 2), 2, (2, 1), groups=2, padding_mode=m), (2, 4, 7, 6)) for m in MODES),
    *((nn.Conv1d(4, 2, 4, padding="same", padding_mode=mode), (4, 9)) for mode in MODES),
    (nn.Conv3d(2, 3, 2, dilation=2, bias=False), (1, 2, 4, 5, 4)),
    (nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), (2, 4, 5)),
    (nn.ConvTranspose2d(4, 6, 3, 3, groups=2, dilation=2), (2, 4, 3, 3)),
    (nn.ConvTranspose3d(2, 2, 2, 2), (2, 2, 2, 2)),
    (nn.Linear(5, 3), (2, 4, 5)),
    (nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), (2, 2, 6)),
]


def calls_plugdnn(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return any(event.name == "PlugdnnFunction" for event in profile.events())


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True),
        nn.ConvTranspose2d(8, 4, 2, 2), nn.ReLU(inplace=True),
        nn.Flatten(), nn.Linear(4 * 8 * 8, 5), nn.SiLU(inplace=True),
    )  # fmt: skip


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=lambda value: type(value).__name__)
def test_layers_give_the_same_results_and_gradients(layer, shape, device):
    layer, x = (
        copy.deepcopy(layer).to(device),
        torch.randn(shape, device=device, requires_grad=True),
    )

    def results():
        y = layer(x)
        return y, *torch.autograd.grad(y.square().sum(), (x, *layer.parameters()))

    expected = results()
    assert calls_plugdnn(pt.accelerate(layer), x)
    assert_close(results(), expected, atol=1e-4, rtol=1e-4)


def test_output_size_is_honoured():
    layer = pt.accelerate(nn.ConvTranspose2d(2, 2, 3, 2, 1))
    assert layer(torch.ones(1, 2, 4, 4), output_size=(8, 7)).shape == (1, 2, 8, 7)


def test_parameters_and_keys_stay_and_the_model_pickles():
    model, x = network().eval(), torch.randn(2, 3, 4, 4)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert pt.accelerate(pt.accelerate(model)) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    restored = pickle.loads(pickle.dumps(model))
    assert calls_plugdnn(restored, x)
    assert torch.equal(restored(x), model(x))


def test_fx_still_traces_the_model():
    model, x = pt.accelerate(network().eval()), torch.randn(2, 3, 4, 4)
    traced = torch.fx.symbolic_trace(model)
    assert calls_plugdnn(traced, x)
    assert torch.equal(traced(x), model(x))


def test_accelerating_a_copy_leaves_a_parametrised_original_alone():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), torch.ones(1, 2, 4)
    ours = pt.accelerate(copy.deepcopy(layer))
    pt.quantize(ours, x)
    assert calls_plugdnn(ours, x) and not calls_plugdnn(layer, x)
    nn.utils.parametrize.remove_parametrizations(ours, "weight")
    assert calls_plugdnn(ours, x)
    assert_close(ours(x), layer(x))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Centred(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


@pytest.mark.parametrize("layer", [Doubled(3, 2), Centred(2, 2, 3)], ids=type)
def test_subclasses_keep_their_own_methods(layer):
    x = torch.randn(1, 2, 3)
    ours = pt.accelerate(pt.accelerate(copy.deepcopy(layer)))
    for each in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert isinstance(each, type(layer)) and calls_plugdnn(each, x)
        assert_close(each(x), layer(x))
    assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x), layer(x))


def test_lazy_layers_stay_on_plugdnn():
    model, x = pt.accelerate(nn.LazyConv1d(2, 3)), torch.ones(1, 4, 5)
    assert calls_plugdnn(model, x) and calls_plugdnn(model, x)
    assert model.weight.shape == (2, 4, 3)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_complex_and_empty_layers_stay_with_pytorch():
    for layer in nn.Linear(2, 2, dtype=torch.cfloat), nn.Linear(0, 2), nn.Linear(2, 0):
        assert type(pt.accelerate(layer)) is nn.Linear


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse CSR)")
def test_sparse_and_nested_inputs_stay_with_pytorch():
    layer, x = pt.accelerate(nn.Linear(4, 3)), torch.randn(5, 4)
    for sparse in x.to_sparse(), x.to_sparse_csr():
        assert_close(layer(sparse), layer(x))
    for layout in torch.jagged, torch.strided:
        nested = torch.nested.nested_tensor([x[:2], x[2:]], layout=layout)
        assert_close(torch.cat(layer(nested).unbind()), layer(x))


@pytest.mark.parametrize(("channels", "kernel"), [(1, 3), (3, 1), (3, 3)])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_results_lie_as_pytorchs_do(channels, kernel, order):
    theirs = nn.Conv2d(channels, 4, kernel, padding=1).to(memory_format=order)
    ours = pt.accelerate(copy.deepcopy(theirs))
    for axes in permutations(range(4)):
        x = torch.empty_permuted((2, channels, 5, 6), axes).normal_()
        assert_close(ours(x), theirs(x), check_stride=True)
        assert_close(ours(x[0]), theirs(x[0]), check_stride=True)
    (dw,) = torch.autograd.grad(ours(x).sum(), ours.weight)
    assert dw.stride() == ours.weight.stride()  # or DistributedDataParallel warns, and copies


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_decelerate_gives_back_a_model_that_any_tool_takes():
    model, x = network().append(Doubled(5, 2)).eval(), torch.randn(2, 3, 4, 4)
    kinds, expected = [type(module) for module in model.modules()], model(x)
    assert pt.decelerate(pt.accelerate(model)) is model
    assert [type(module) for module in model.modules()] == kinds
    assert torch.equal(model(x), expected)
    with pytest.raises(dnn.ArgumentError, match="is TorchScript"):
        pt.accelerate(torch.jit.script(model[0]))
    with pytest.raises(dnn.ArgumentError, match="got OrderedDict"):
        pt.accelerate(model.state_dict())


def test_tied_weights_and_hooks_stay():
    theirs = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    theirs[2].weight = theirs[0].weight
    theirs[0].register_forward_hook(lambda module, inputs, y: y + 1)
    theirs[2].register_full_backward_hook(lambda module, dx, dy: (3 * dx[0],))
    ours, x = pt.accelerate(copy.deepcopy(theirs)), torch.randn(4, 3)
    for model in ours, theirs:
        model(x).square().sum().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))


def test_weights_changed_in_place_are_never_stale(device):
    layer = pt.accelerate(nn.Conv2d(8, 8, 3, bias=False)).to(device)
    x = torch.randn(1, 8, 5, 5, device=device)
    with torch.inference_mode():
        before = layer(x)
    layer.weight.data.mul_(2)  # This does not even bump the tensor's version.
    with torch.inference_mode():
        assert torch.equal(layer(x), 2 * before)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_training_follows_pytorchs(order, device):
    theirs = network().to(device, memory_format=order)
    ours = pt.accelerate(copy.deepcopy(theirs))
    x, labels = torch.randn(6, 3, 4, 4, device=device), torch.arange(6, device=device) % 5
    for model in ours, theirs:
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(4):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x), labels).backward()
            optimiser.step()
    assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)


def test_distributed_data_parallel_averages_over_two_processes(tmp_path):
    torch.manual_seed(0)
    model, x = network().eval(), torch.randn(4, 3, 4, 4)
    torch.save((pt.accelerate(copy.deepcopy(model)), x), tmp_path / "job")
    script = Path(__file__).with_name("ddp_worker.py")
    workers = [subprocess.Popen([sys.executable, script, tmp_path, rank]) for rank in "01"]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    model(x).square().mean().backward()
    for rank in "01":
        assert_close(torch.load(tmp_path / rank), [p.grad for p in model.parameters()])


@pytest.mark.gpu
def test_a_training_step_under_autocast_in_a_cuda_graph(replayed):
    torch.manual_seed(0)
    theirs = nn.Sequential(
        nn.Conv2d(3, 64, 7, 2, 3), nn.GELU(), nn.Conv2d(64, 128, 3, 2, 1), nn.GELU(),
        nn.Conv2d(128, 64, 1), nn.Flatten(), nn.Linear(64 * 8 * 8, 24),
    ).to("cuda", memory_format=torch.channels_last)  # fmt: skip
    ours = pt.accelerate(copy.deepcopy(theirs))
    x = torch.zeros(8, 32, 32, 3, device="cuda").movedim(-1, 1)

    def gradients(model):
        with torch.autocast("cuda", cache_enabled=False):
            y = model(x)
        return torch.autograd.grad(y.float().square().sum(), list(model.parameters()))

    results, replay = replayed(lambda: gradients(ours))
    x.normal_()
    replay()
    for actual, expected in zip(results, gradients(theirs), strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()
