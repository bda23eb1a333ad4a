"""torch.compile's backend gives the eager results, whatever happens to the weights."""

import copy
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import plugdnn as dnn
from plugdnn.torch.compiler import backend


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
