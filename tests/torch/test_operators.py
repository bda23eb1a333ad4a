import inspect
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

import plugdnn as dnn
import plugdnn.torch as pt

# ours, PyTorch's, and the shapes of x and w
LAYERS = {
    "conv1d": (partial(pt.conv, stride=2), partial(F.conv1d, stride=2), (2, 3, 9), (4, 3, 3)),
    "conv2d": (
        partial(pt.conv, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        partial(F.conv2d, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        (2, 4, 6, 5), (6, 2, 3, 2),
    ),
    "conv3d": (
        partial(pt.conv, padding="same"), partial(F.conv3d, padding="same"),
        (1, 2, 3, 4, 3), (3, 2, 3, 3, 1),
    ),
    "uneven": (
        partial(pt.conv, padding=[(0, 1), (2, -1)]),
        lambda x, w, b: F.conv2d(F.pad(x, (2, -1, 0, 1)), w, b),
        (2, 2, 4, 4), (3, 2, 2, 2),
    ),
    "transpose": (
        partial(pt.conv_transpose, stride=2, padding=(1, 0), output_padding=1, groups=2),
        partial(F.conv_transpose2d, stride=2, padding=(1, 0), output_padding=1, groups=2),
        (2, 4, 3, 3), (4, 3, 3, 2),
    ),
    "unbatched": (pt.conv, F.conv2d, (2, 4, 4), (3, 2, 3, 3)),
    "linear": (pt.linear, F.linear, (2, 3, 5), (4, 5)),
    "vector": (pt.linear, F.linear, (5,), (4, 5)),
}  # fmt: skip
ACTIVATIONS = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "sigmoid", "tanh", "hardsigmoid")},
    **{name: getattr(F, name) for name in ("hardswish", "gelu", "silu", "mish", "softplus", "elu")},
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "identity": lambda x: x,
    dnn.Eltwise("relu", 0.25): partial(F.leaky_relu, negative_slope=0.25),
    dnn.Eltwise("relu", -0.5): partial(F.leaky_relu, negative_slope=-0.5),
    dnn.Eltwise("clip", -1, 2): lambda x: x.clamp(-1, 2),
}


def operands(name, **options):
    """x, w, bias and z."""
    _, theirs, x_shape, w_shape = LAYERS[name]
    channels = 6 if name == "transpose" else w_shape[0]
    shapes = [x_shape, w_shape, (channels,)]
    shapes.append(theirs(*map(torch.zeros, shapes)).shape)
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def assert_same_with_gradients(ours, theirs, inputs, tolerance=1e-4):
    dy = torch.randn_like(theirs)
    assert_close(
        (ours, *torch.autograd.grad(ours, inputs, dy)),
        (theirs, *torch.autograd.grad(theirs, inputs, dy)),
        atol=tolerance, rtol=tolerance,
    )  # fmt: skip


@pytest.fixture(params=["eager", "dispatched"])
def route(request):
    """Any function mode, such as a default device, sends calls through torch.ops.plugdnn."""
    with torch.device("cpu") if request.param == "dispatched" else nullcontext():
        yield request.param


def test_the_public_names_and_signatures():
    def parameters(name):
        own = inspect.signature(getattr(pt, name)).parameters.values()
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in own]))[1:-1]

    first, tail = "x, w, bias=None", "*, z=None, activation=None"
    functions = set(pt.__all__) - {"QuantizedModule"}  # Only `quantize` makes one.
    assert {name: parameters(name) for name in functions} == {
        "conv": f"{first}, stride=1, padding=0, dilation=1, groups=1, {tail}",
        "conv_transpose": f"{first}, stride=1, padding=0, output_padding=0, groups=1, "
        f"dilation=1, {tail}",
        "linear": f"{first}, {tail}",
        "accelerate": "model",
        "decelerate": "model",
        "quantize": "model, calibration_batches, *, dtype='int8', keep_float=(), "
        "any_size=False, tolerance=0.05, exact=False, progress=None",
        "export": "model, batch=None, *, any_size=False",
        "report": "module",
    }


def test_the_schemas_that_exported_programs_refer_to():
    factors = "Tensor x, Tensor w, Tensor? bias, Tensor? z"
    window = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups"
    tail = "str? activation=None, float? alpha=None, float? beta=None"
    for name, parameters in {
        "conv": (factors, window, tail),
        "conv_transpose": (factors, window, tail),
        "linear": (factors, tail),
    }.items():
        schema = getattr(torch.ops.plugdnn, name).default._schema
        assert str(schema) == f"plugdnn::{name}({', '.join(parameters)}) -> Tensor"


def test_only_untraced_calls_skip_the_dispatcher(route):
    node = type(pt.conv(*operands("conv1d")[:3]).grad_fn).__name__
    assert ("plugdnn_conv" in node) == (route == "dispatched")


@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients_match_pytorch(name, device, route):
    ours, theirs = LAYERS[name][:2]
    x, w, bias, z = inputs = operands(name, device=device)
    fused = ours(x, w, bias, z=z, activation="silu")
    assert_same_with_gradients(fused, F.silu(theirs(x, w, bias) + z), inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_fused_activations_have_pytorchs_gradients(activation, device):
    x, w, bias, _ = operands("linear", device=device)
    theirs = ACTIVATIONS[activation](F.linear(x, w, bias))
    assert_same_with_gradients(pt.linear(x, w, bias, activation=activation), theirs, (x, w, bias))


@pytest.mark.parametrize("name", ["conv1d", "transpose", "linear"])
def test_second_gradients(name, route):
    def layer(x, w, bias, z):
        return LAYERS[name][0](x, w, bias, z=z, activation="tanh")

    torch.manual_seed(0)
    assert torch.autograd.gradgradcheck(layer, operands(name, dtype=torch.float64), fast_mode=True)


@pytest.mark.parametrize("operator", ["conv", "conv_transpose", "linear"])
def test_opcheck(operator, device):
    def tensor(*shape):
        order = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        return torch.randn(shape, device=device).to(memory_format=order).requires_grad_()

    space, geometry = (5, 5), ([1, 1], [1, 1, 1, 1], [1, 1], 1)
    space, taps, geometry = ((), (), ()) if operator == "linear" else (space, (3, 3), geometry)
    tensors = tensor(2, 4, *space), tensor(4, 4, *taps), tensor(4), tensor(2, 4, *space)
    torch.library.opcheck(getattr(torch.ops.plugdnn, operator), (*tensors, *geometry, "gelu"))


def test_memory_format_follows_pytorchs_rule(device):
    x, w = torch.randn(2, 4, 5, 5, device=device), torch.randn(6, 4, 3, 3, device=device)
    last = partial(torch.Tensor.contiguous, memory_format=torch.channels_last)
    for a, b in (x, w), (last(x), w), (x, last(w)):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        y = pt.conv(a, b)
        assert y.stride() == F.conv2d(a, b).stride()
        gradients = torch.autograd.grad(y.sum(), (a, b))
        assert [gradient.stride() for gradient in gradients] == [a.stride(), b.stride()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["conv2d", "transpose", "linear"])
def test_autocast(name, dtype, device, route):
    ours, theirs = LAYERS[name][:2]
    x, w, bias, _ = operands(name, device=device)
    with torch.autocast(device, dtype):
        results = ours(x, w, bias), theirs(x, w, bias)
        assert torch.is_autocast_enabled(device)
    assert results[0].dtype == dtype
    assert_same_with_gradients(*results, (x, w, bias), tolerance=16 * torch.finfo(dtype).eps)


def test_second_gradients_reach_weights_that_autocast_cast(device):
    def penalty_gradient(linear):
        with torch.autocast(device, torch.bfloat16):
            y = linear(x, w).tanh()
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), w)[0]

    x, w, *_ = operands("linear", device=device)
    ours, theirs = penalty_gradient(pt.linear), penalty_gradient(F.linear)
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_compile_takes_the_whole_graph(device):
    x, w, bias, z = operands("conv2d", device=device)
    up, head = (torch.randn(s, device=device, requires_grad=True) for s in [(6, 2, 2, 2), (3, 2)])
    slope = dnn.Eltwise("relu", 0.1)

    def network(x, z):
        y = LAYERS["conv2d"][0](x, w, bias, z=z, activation=slope)
        y = pt.conv_transpose(y + 1, up, stride=2, activation="gelu")
        return pt.linear(y.mean((2, 3)), head)

    # Inductor needs a C++ compiler and a minute on a CPU; this backend traces the same graphs.
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(network, fullgraph=True, backend=backend)
    for batch in 1, 2:  # The second call makes the batch symbolic.
        inputs = x[:1].expand(batch + 1, -1, -1, -1), z[:1].expand(batch + 1, -1, -1, -1)
        assert_same_with_gradients(compiled(*inputs), network(*inputs), (w, bias, up, head))


def test_tracers_and_transforms_see_the_operator():
    x, w = torch.randn(2, 3, 5), torch.randn(4, 5)
    assert_close(torch.vmap(partial(pt.linear, w=w))(x), F.linear(x, w))
    assert pt.linear(x.to("meta"), w.to("meta")).shape == (2, 3, 4)
    layer = torch.nn.Linear(5, 4)
    layer.forward = lambda x: pt.linear(x, layer.weight)
    program = torch.export.export(layer, (x,))
    assert torch.ops.plugdnn.linear.default in [node.target for node in program.graph.nodes]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_tangents_are_not_dropped_in_silence():
    x = torch.ones(2, 2)
    with forward_ad.dual_level(), pytest.raises(dnn.ArgumentError, match="forward-mode"):
        pt.linear(forward_ad.make_dual(x, x), x)
    with pytest.raises(dnn.ArgumentError, match="forward-mode"):
        torch.func.jvp(pt.linear, (x, x), (x, x))


def test_an_empty_batch_gives_zero_gradients(device):
    w = torch.randn(4, 3, 3, 3, device=device, requires_grad=True)
    y = pt.conv(torch.empty(0, 3, 5, 5, device=device), w)
    assert y.shape == (0, 4, 3, 3)
    assert not torch.autograd.grad(y.sum(), w)[0].any()


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x, w: pt.conv(x[:, :2], w), dnn.ShapeError, "has 2 channels"),
        (lambda x, w: pt.conv(x, w, dilation=4), dnn.ShapeError, "spans 9x9"),
        (lambda x, w: pt.conv(x, w, stride=0), dnn.ShapeError, "at least 1"),
        (lambda x, w: pt.conv(x, w, padding=0.5), dnn.ShapeError, "whole numbers"),
        (lambda x, w: pt.conv(x, w, w[:, :1, :1, 0]), dnn.ShapeError, "one value for each"),
        (lambda x, w: pt.conv(x, w, z=x[..., :1, :1]), dnn.ShapeError, "z.expand"),
        (lambda x, w: pt.conv(x.char(), w.char()), dnn.DTypeError, "floats; got torch.int8"),
        (lambda x, w: pt.linear(x.numpy(), w), dnn.DTypeError, "floats; got ndarray"),
        (lambda x, w: pt.conv(x, w.half()), dnn.DTypeError, "w is float16"),
        (lambda x, w: pt.conv(x, w, activation="rule"), dnn.ArgumentError, "no activation 'rule'"),
        (lambda x, w: pt.conv(x, w, activation="exp"), dnn.ArgumentError, "no fused gradient"),
        (lambda x, w: pt.conv_transpose(x, w, output_padding=1), dnn.ShapeError, "output_padding"),
        (lambda x, w: pt.linear(x, w[0, 0]), dnn.ShapeError, r"\(\.\.\., C\)"),
    ],
)
def test_bad_calls_name_their_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call(torch.ones(1, 3, 5, 5), torch.ones(3, 3, 3, 3, requires_grad=True))


@pytest.mark.gpu
def test_forward_and_backward_in_a_cuda_graph(replayed):
    shapes = (8, 64, 14, 14), (64, 64, 3, 3)
    x, w = (
        torch.randn(s, device="cuda").half().to(memory_format=torch.channels_last) for s in shapes
    )

    def step():
        weight = w.detach().requires_grad_()
        y = pt.conv(x, weight, padding=1, activation="relu")
        return y.detach(), torch.autograd.grad(y.float().mean(), weight)[0]

    results, replay = replayed(step)
    x.normal_(), w.normal_()
    replay()
    assert_close(results, step(), atol=0, rtol=0)
