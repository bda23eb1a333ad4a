"""Eager calls reuse launches that check nothing, so no two unlike calls may share one."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import plugdnn as dnn
import plugdnn.torch as pt
from plugdnn.backend import LruCache
from plugdnn.torch.training import launches, layer_cache

FORMS = {
    "channels-last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "misaligned": lambda t: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "broadcast": lambda t: t[:1].expand_as(t),
}


@pytest.fixture
def bound(monkeypatch):
    """The operator and keywords of each launch that gets bound."""

    def spy(name, **keywords):
        seen.append((name, keywords))
        return bind(name, **keywords)

    seen, bind = [], launches.bind
    monkeypatch.setattr(launches, "bind", spy)
    monkeypatch.setattr(layer_cache, "_layers", LruCache(64))
    return seen


def results(conv, x, w, z, dy):
    inputs = [t.detach().requires_grad_() for t in (x, w, z)]
    y = conv(*inputs)
    return y, *torch.autograd.grad(y, inputs, dy)


def assert_right(*tensors):
    ours = results(lambda x, w, z: pt.conv(x, w, padding=1, z=z, activation="silu"), *tensors)
    dense = (t.contiguous().double() for t in tensors)
    theirs = results(lambda x, w, z: F.silu(F.conv2d(x, w, padding=1) + z), *dense)
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4, check_dtype=False)


def tensors(device="cpu"):
    """x, w, z and dy."""
    shapes = (2, 4, 5, 5), (8, 4, 3, 3), (2, 8, 5, 5), (2, 8, 5, 5)
    return [torch.randn(shape, device=device) for shape in shapes]


def test_a_repeated_step_binds_nothing(bound):
    assert_right(*tensors())
    assert len(bound) == 4  # the layer, the layer without its activation, and two gradients
    assert_right(*tensors())
    assert len(bound) == 4


@pytest.mark.parametrize("form", FORMS)
def test_each_tensor_may_change_its_form_between_calls(form, device):
    assert_right(*tensors(device))
    for changed in range(4):
        assert_right(
            *(FORMS[form](t) if i == changed else t for i, t in enumerate(tensors(device)))
        )


def test_hooks_may_return_saved_tensors_in_another_form(device):
    assert_right(*tensors(device))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, FORMS["channels-last"]):
        assert_right(*tensors(device))


def test_a_familiar_shape_does_not_excuse_a_bad_tensor():
    x, w, *_ = tensors()
    pt.conv(x, w)
    with pytest.raises(dnn.DTypeError, match="w is float16"):
        pt.conv(x, w.half())
    w.untyped_storage().resize_(0)
    with pytest.raises(dnn.DeviceError, match="no memory"):
        pt.conv(x, w)


@pytest.mark.parametrize("inference", [False, True])
def test_a_layer_follows_autocast_from_call_to_call(device, inference):
    with torch.inference_mode(inference):
        x, w, *_ = tensors(device)
        for dtype in torch.float32, torch.bfloat16, torch.float16, torch.float32:
            with torch.autocast(device, dtype) if dtype.itemsize == 2 else nullcontext():
                y = pt.conv(x, w)
            expected = F.conv2d(x.to(dtype).float(), w.to(dtype).float()).to(dtype)
            assert_close(y, expected, atol=0.05, rtol=0.01)


def test_weights_that_autocast_casts_are_never_stale(device):
    x, w, *_ = tensors(device)
    with torch.autocast(device, torch.bfloat16):
        before = pt.conv(x, w.requires_grad_())
        w.data.mul_(2)
        assert torch.equal(pt.conv(x, w), 2 * before)


def test_a_frozen_layer_may_start_to_learn():
    x, w, *_ = tensors()
    assert not pt.conv(x, w).requires_grad
    assert pt.conv(x, w.requires_grad_()).requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_modes_and_tracers_see_a_layer_that_has_run_before():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    seen, (x, w, _, dy) = [], tensors()
    y = pt.conv(x, w.requires_grad_(), padding=1)
    torch.autograd.grad(y, w, dy, retain_graph=True)
    with Watcher():
        pt.conv(x, w, padding=1)
        torch.autograd.grad(y, w, dy)
    assert {"plugdnn.conv.default", "aten.convolution_backward.default"} <= set(seen)
    with torch.device("cpu"):
        assert "plugdnn_conv" in type(pt.conv(x, w, padding=1).grad_fn).__name__
    assert "plugdnn::conv" in str(
        torch.jit.trace(lambda x, w: pt.conv(x, w, padding=1), (x, w)).graph
    )


def test_gradients_run_under_their_layers_options(bound):
    x, w = (torch.randn(shape, requires_grad=True) for shape in [(6, 11), (4, 11)])
    pt.linear(x, w)
    with dnn.options(threads=3, algo="reference.inner_product.*"):
        y = pt.linear(x, w)
    (dw,) = torch.autograd.grad(y.sum(), w)
    assert [(keywords["threads"], keywords["algo"]) for _, keywords in bound] == [
        (None, None), (3, "reference.inner_product.*"), (3, None), (3, None),
    ]  # fmt: skip
    assert_close(dw, x.sum(0).expand_as(w))


def test_layers_choose_again_after_tuning(bound, cache_dir):
    x, w = torch.randn(6, 11), torch.randn(4, 11)
    for strategy in "heuristic", "profile", "heuristic", "profile", "heuristic":
        with dnn.options(strategy=strategy):
            pt.linear(x, w)
    assert [keywords["strategy"] for _, keywords in bound] == ["heuristic", "profile", "heuristic"]
