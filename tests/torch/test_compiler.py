"""torch.compile's backend gives the eager results, whatever happens to the weights."""

import copy
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import plugdnn as dnn
from plugdnn.torch import internals
from plugdnn.torch.compiler import aliases, backend, weights


@pytest.fixture
def runs(monkeypatch):
    """The Models that have been called, in order."""
    torch.compiler.reset()
    called, call = [], dnn.Model.__call__
    monkeypatch.setattr(dnn.Model, "__call__", lambda m, *x: (called.append(m), call(m, *x))[1])
    with torch.no_grad():
        yield called


def network(device):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers).to(device).eval(), torch.randn(2, 3, 8, 8, device=device)


def test_the_entry_point():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert resolve_name(project["entry-points"]["torch_dynamo_backends"]["plugdnn"]) is backend


def test_sizes_and_layouts(runs, device):
    net, x = network(device)
    compiled = torch.compile(net, backend=backend)
    batches = x, x[:, :, :6], x[:, :, :5], x[:1], x.to(memory_format=torch.channels_last)
    for batch in batches:
        assert_close(compiled(batch), net(batch), check_stride=True)
    assert len(runs) == len(batches) and runs[1] is runs[2]
    assert [step.operator for step in runs[0].explain(x).steps].count("conv") == 2
    assert not any(node.op == "elementwise" for node in runs[0].graph.nodes)


def test_no_change_to_the_weights_is_missed(runs, device):
    net, x = network(device)
    first, second = (torch.compile(lambda x, k=k: net(x) * k, backend=backend) for k in (1, 2))
    addresses, w, views = [each.data_ptr() for each in net.parameters()], net[0].weight, []
    changes = [
        lambda: w.mul_(2),
        lambda: w.data.neg_(),
        lambda: net[1].running_mean.data.add_(1),
        lambda: net.load_state_dict(network(device)[0].state_dict()),
        lambda: assert_close(
            [each.data_ptr() for each in net.parameters()], addresses, rtol=0, atol=0
        ),
        lambda: setattr(w, "data", w.data.flip(0)),
        lambda: setattr(net[3], "bias", nn.Parameter(net[3].bias + 1)),
        lambda: views.append(w.detach().cpu().numpy()),
        lambda: views[0].fill(0.25),
    ]
    for change in lambda: None, *changes:
        change()
        for _ in range(2):
            runs.clear()
            assert_close((first(x), second(x)), (net(x), 2 * net(x)))
        assert len(runs) == 2


@pytest.fixture
def comparisons(monkeypatch):
    """An entry for each time that weights have been read to see whether they changed."""
    made, differ = [], weights._differ
    monkeypatch.setattr(weights, "_differ", lambda *pair: (made.append(1), differ(*pair))[1])
    return made


def assert_follows(compiled, net, x, runs):
    """Both the call that notices a change, and the next, which has packed the weights again."""
    for _ in range(2):
        runs.clear()
        assert_close(compiled(x), net(x))
    assert len(runs) == 1


@pytest.mark.parametrize("is_made_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("lent", ["detached", "buffer", "state_dict", "slice"])
def test_writes_through_dlpack_are_seen(runs, comparisons, device, lent, is_made_first):
    net, x = network(device)
    # An array that is older than the first search of a GPU's tensors counts as lent for good.
    aliases.search([x])
    compiled, state = torch.compile(net, backend=backend), net.state_dict()
    if not is_made_first:
        compiled(x)
    library = np if device == "cpu" else pytest.importorskip("cupy")
    array = library.from_dlpack(
        {
            "detached": lambda: net[0].weight.detach(),
            "buffer": lambda: net[1].running_mean,
            "state_dict": lambda: state["3.weight"],
            "slice": lambda: net[0].weight.data[2:],
        }[lent]()
    )
    for _ in range(2):
        assert_follows(compiled, net, x, runs)
        array += 0.25
    del array
    assert_follows(compiled, net, x, runs)
    comparisons.clear()
    compiled(x)
    assert not comparisons


def test_harmless_aliases_cost_no_comparison(runs, comparisons, device, monkeypatch):
    net, x = network(device)
    net[3].weight = nn.Parameter(torch.randn(5, 8, 1, 1, device=device)[1:])
    held = net.state_dict(), torch.optim.Adam(net.parameters()), net[0].weight.flatten()
    first, second = (torch.compile(lambda x, k=k: net(x) * k, backend=backend) for k in (1, 2))
    first(x), second(x)
    monkeypatch.setattr(aliases, "_all_tensors", None)  # One search is enough.
    for _ in range(2):
        held[0]["0.weight"].add_(0.25)
        for _ in range(3):
            comparisons.clear()
            results = first(x), second(x)
        assert not comparisons
        assert_close(results, (net(x), 2 * net(x)))


def test_a_snapshot_sees_each_tensor_and_a_replay(device, comparisons):
    replays = [0]
    tensors = [
        torch.randn(3, 5, 2, 2, device=device).to(memory_format=torch.channels_last),
        torch.full([3], torch.nan, device=device),
        torch.randn(7, device=device).half()[1:],
        torch.randn(4, 6, device=device)[:, ::2],
        torch.randn(200, 100, device=device),
        torch.randn(5, 3, device=device).bfloat16().t(),
        torch.randn(3, device=device, dtype=torch.complex128),
        torch.tensor(3, device=device),
        torch.tensor(0.5),
        torch.zeros(3, dtype=torch.bool, device=device),
        torch.zeros(0, 2, device=device),
    ]
    for tensor in tensors[:-1]:
        snapshot = weights.Snapshot(tensors)
        snapshot._count_replays, snapshot._replays = lambda: replays[0], replays[0]
        assert_close(snapshot.values, tensors, rtol=0, atol=0, equal_nan=True)
        for is_replayed in False, True, False:
            comparisons.clear()
            replays[0] += is_replayed
            assert snapshot.matches(tensors) and bool(comparisons) == is_replayed
        tensor[(-1,) * tensor.dim()] = 1
        assert not snapshot.matches(tensors)


def test_replays_are_counted_without_a_public_hook(monkeypatch):
    class Base:
        def replay(self):
            self.has_run = True

    class Graph(Base):
        def replay(self):
            super().replay()

    monkeypatch.setattr(torch._C, "_CUDAGraph", Base)
    monkeypatch.delattr(torch.cuda.graphs, "register_graph_replay_end_hook", raising=False)
    replay = (graph := Graph()).replay
    counter = internals.replay_counter.__wrapped__()
    before = counter()
    assert counter() == before
    replay()
    assert counter() != before and graph.has_run


def test_an_array_that_already_has_a_tensors_address_is_found():
    class Array:
        __cuda_array_interface__ = property(lambda self: {"data": (address, False)})

    lent, other, arrays = torch.ones(4), torch.ones(4), [Array()]
    address = lent[3:].data_ptr()
    aliases._note_earlier_exports()
    aliases.search([lent, other])
    assert arrays and aliases.is_lent(lent) and not aliases.is_lent(other)


@pytest.mark.gpu
@pytest.mark.parametrize("is_made_first", [True, False], ids=["before", "after"])
def test_a_cuda_graph_that_writes_the_weights(runs, comparisons, replayed, is_made_first):
    net, x = network("cuda")
    compiled, target = torch.compile(net, backend=backend), torch.randn_like(net[0].weight)
    if not is_made_first:
        compiled(x)
    _, average = replayed(lambda: net[0].weight.lerp_(target, 0.2))
    _, unrelated = replayed(lambda: x + 1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(3):
            assert_follows(compiled, net, x, runs)
            average()
    compiled(x), compiled(x)
    runs.clear(), comparisons.clear()
    unrelated()
    compiled(x), compiled(x)
    assert len(runs) == 2 and len(comparisons) <= 2  # once for each dtype
    torch.cuda.set_sync_debug_mode("error")
    try:
        compiled(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


# In a process of its own, since the first array must be older than any compiled graph.
THROUGH_THE_INTERFACE = """
import cupy, torch
from plugdnn.torch.compiler import backend

class Lender:  # CuPy might prefer DLPack.
    def __init__(self, tensor):
        self.description = tensor.__cuda_array_interface__
    __cuda_array_interface__ = property(lambda self: self.description)

for _ in range(2):
    net = torch.nn.Linear(16, 16).cuda().requires_grad_(False)
    x, array = torch.randn(8, 16, device="cuda"), cupy.asarray(Lender(net.weight))
    compiled = torch.compile(net, backend=backend)
    for _ in range(3):
        array += 0.25
        for _ in range(3):
            torch.testing.assert_close(compiled(x), net(x))
"""


@pytest.mark.gpu
def test_writes_through_the_cuda_array_interface_are_seen():
    command = [sys.executable, "-c", THROUGH_THE_INTERFACE]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_modules_that_share_a_graph_keep_their_own_weights(runs):
    (a, x), (b, _) = network("cpu"), network("cpu")
    for net in a, b, a, b:
        assert_close(torch.compile(net, backend=backend)(x), net(x))
    assert len(runs) == 4 and len(set(runs)) == 2


def test_gradients_are_pytorchs(runs):
    net, x = network("cpu")
    compiled = torch.compile(net, backend=backend)
    compiled(x)
    with torch.enable_grad(), pytest.warns(dnn.PerformanceWarning, match="needs gradients"):
        assert_close(*(torch.autograd.grad(m(x).sum(), net[0].weight) for m in (compiled, net)))
    assert len(runs) == 1


def test_buffers_that_change_and_results_that_are_views(runs):
    net, x = network("cpu")
    other = copy.deepcopy(net.train())
    compiled = torch.compile(net, backend=backend)
    for _ in range(3):
        assert_close(compiled(x), other(x))
    assert_close(net.state_dict(), other.state_dict())
    assert len(runs) == 3
    y, part = torch.compile(lambda x: ((y := net[0](x)), y[0]), backend=backend)(x)
    part.zero_()
    assert not y[0].any()


def test_a_write_shows_in_an_input_that_overlaps(runs):
    layer, x = nn.Linear(4, 4), torch.randn(6, 4)

    def function(a, b):
        return layer(a.add_(1) + b)

    compiled = torch.compile(function, backend=backend)
    for start in 3, 1:
        ours, theirs = x.clone(), x.clone()
        assert_close(compiled(ours[:3], ours[start:][:3]), function(theirs[:3], theirs[start:][:3]))
        assert_close(ours, theirs)
    assert len(runs) == 1


@pytest.mark.filterwarnings("ignore::plugdnn.PerformanceWarning")
def test_an_assertion_on_values_still_raises(runs):
    layer, x = nn.Linear(4, 4), torch.rand(3, 4)

    def function(x):
        torch._assert_async((x >= 0).all(), "x is negative")
        return layer(x)

    compiled = torch.compile(function, backend=backend)
    assert_close(compiled(x), function(x))
    with pytest.raises(RuntimeError, match="x is negative"):
        compiled(-x)
    assert len(runs) == 2


def test_graph_breaks_autocast_and_inference_mode(runs, device):
    net, x = network(device)

    def function(x):
        y = net[0](x)
        return net[3](y.sort(1).values if y.abs().sum() > 0 else y)

    compiled = torch.compile(function, backend=backend)
    with torch.inference_mode():
        assert_close(compiled(x), function(x))
    with torch.autocast(device, torch.bfloat16):
        assert_close(compiled(x), function(x), rtol=0.03, atol=0.03)
    assert len(runs) == 4
