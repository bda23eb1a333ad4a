"""Each ATen operator gives PyTorch's result, at the traced sizes and at others."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import plugdnn as dnn
import plugdnn.torch as pt
from plugdnn.graph.model import Model
from plugdnn.torch.capture.batches import Forward
from plugdnn.torch.capture.tracing import trace
from plugdnn.torch.importer import import_graph
from plugdnn.torch.importer.calling import caller

W = torch.randn(6, 6, 3, 3, generator=torch.Generator().manual_seed(1)) / 4
V, M = W[0, :, 0, 0].clone(), W[:, :, 0, 0].clone()
INDICES, TENTH = torch.tensor([2, -1, 0]), torch.tensor(0.1, dtype=torch.float64)


def ints(x):
    return (x * 5).long()


def assigned(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def attention(q, k=None, **more):
    k = q.flip(-2) if k is None else k
    return F.scaled_dot_product_attention(q, k, k.cos(), **more)


# Each is a function of x (batch, 6, height, 8). One trace holds a whole family, which is quicker.
NATIVE = {
    "arithmetic": lambda x: [
        2 - x, x.add(x.cos(), alpha=3), x.sub(1, alpha=2), 1 / x, x**2, 2**x, x.abs() ** 0.3,
        x // 0.75, x % -0.75, x.div(0.75, rounding_mode="trunc"), x.abs().rsqrt(), x.round(),
        x.trunc(), x.sign(), (x * 1e-6).log1p() * 1e6, (x * 1e-6).expm1() * 1e6, x.abs().log2(),
        x.addcmul(x, x, value=2), x.lerp(x.sin(), 0.3), x.log().nan_to_num(), x.maximum(V[0]),
        x.clamp(1, -1), x.clamp(min=x.sin()), x / math.sqrt(3) / x.shape[2] ** 0.5, x.erf(),
    ],
    "promotion": lambda x: [
        ints(x) / 2, ints(x) * 0.5, ints(x) // -3, ints(x) % 3, ints(x) ** 2, ints(x).abs(),
        ints(x).div(-3, rounding_mode="trunc"), ints(x).abs().sqrt(), ~ints(x), ints(x) & 5,
        ints(x).clamp(-1.5, 2), ints(x).to(torch.uint8) + 250, (x > 0) + (x > 1), (x > 0) * 3,
        ~(x > 0) | (x > 1), x.logical_xor(ints(x)), ints(x).bool(), ints(x) > 0.5, x.half().float(),
        (x * 0 + 0.1).half() == 0.1, torch.where(x > 0, ints(x), 0.5), x.log().isfinite(),
        ints(x).masked_fill(x > 0, 2.7), x.double() + x, torch.cat([ints(x), x], 1),
        x.type_as(ints(x)), ints(x) + x.shape[2], ints(x).to(torch.uint8) == -1,
    ],
    "roundings": lambda x: [
        ints(x) // 0.1, ints(x) % 0.1, ints(x) % -0.3, (ints(x) * 2**30 + 2**12) % 3.0,
        x % math.inf, ints(x) * 1e30 % 0.7, ints(x) * 1e30 // -0.7, ints(x).double() * 1e200 % 3.3,
        (ints(x) - 1e-5).half().div(1, rounding_mode="floor"),
        (ints(x) * 1e30).fmod(-0.7), ints(x).fmod(-2), ints(x).fmod(0.3),
        x.div(-math.inf, rounding_mode="floor"), ints(x) // TENTH, ints(x).double() % 0.1, x // 0.0,
        x * 0 + 0.1 == TENTH, ints(x) + 2049 == (x * 0 + 2048).half(), (ints(x) + 2**40).relu(),
        ints(x).byte() % 300, ints(x).byte().clamp(max=-3), ints(x).byte() < torch.tensor(257),
        (ints(x) - 1e-5).half().floor(), (x + 1e3).half().mT.float() - 1e3, (x * 1e9).lerp(x, 1.0),
    ],
    "activations": lambda x: [
        F.relu6(x * 9), F.hardswish(x), F.hardsigmoid(x), F.mish(x), F.gelu(x, approximate="tanh"),
        F.elu(x, 2), F.selu(x), F.celu(x, 2), F.leaky_relu(x, 0.3), F.softplus(x, 2), F.glu(x, 1),
        F.softplus(x, 1, 0.5), F.logsigmoid(x), F.prelu(x, V), F.prelu(x, V[:1]), F.hardtanh(x),
        F.threshold(x, 0.5, 7),
    ],
    "products": lambda x: [
        F.conv2d(x, W, V, (2, 1), 2, 2), F.conv2d(x, W[..., :2], padding="same", dilation=3),
        F.conv2d(x[0], W[:, :2], groups=3), F.conv_transpose2d(x, W, V, 2, 1, 1), x @ x.mT,
        x[0, 0, 0] @ x.mT, F.linear(x.movedim(1, -1), V), F.linear(x.movedim(1, -1), M, V[:1]),
        torch.addmm(V, x[..., 0, 0], M, beta=2, alpha=3), torch.outer(V, x[0, 0, 0]),
        torch.baddbmm(V[0] * torch.nan, x[0], x[0].mT, beta=0), torch.einsum("bchw,dc->bhwd", x, M),
        torch.einsum("...ik,...jk", x, x), torch.einsum("bchw,bcgw,c->g", x, x, V) / 100,
    ],
    "attention": lambda x: [
        attention(x), attention(x, x[:, :, 1:], is_causal=True), attention(x[:, 0], scale=0.1),
        attention(x, x[:, :2], enable_gqa=True), attention(x, attn_mask=x[:, :1] @ x[:, :1].mT > 1),
        attention(x.unflatten(1, (2, 3)), attn_mask=(x @ x.mT)[0, :2, None]),
    ],
    "norms": lambda x: [
        F.batch_norm(x, V, V.abs(), V, V), F.instance_norm(x, weight=V), F.group_norm(x, 3, V),
        F.layer_norm(x, x.shape[2:]), F.rms_norm(x * 1e-3, [8]), x.softmax(1), x.log_softmax(-2),
        F.normalize(x, dim=1),
    ],
    "pooling": lambda x: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x[0], 2, 1, dilation=2),
        F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 2, (1, 3), 1, True, False),
        F.avg_pool1d(x[:, 0], 8), F.max_pool1d(x[:, 0], 2), F.adaptive_avg_pool2d(x, (3, 5)),
        F.adaptive_max_pool2d(x, 1), F.avg_pool3d(x[None], 2),
    ],
    "resizing": lambda x: [
        F.interpolate(x, scale_factor=2), F.interpolate(x, (11, 3), mode="nearest-exact"),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x[:, 0], None, 1.7),
        F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=0.5, mode="bilinear", recompute_scale_factor=True),
        F.interpolate(x, (1, 5), mode="bilinear"), F.interpolate(x, (2, 3), mode="area"),
    ],
    "reductions": lambda x: [
        x.sum((0, -1)), x.mean(), x.amax(-2, True), x.min(), (x > 0).sum(1), (x > 1).any(1),
        x.all(), ints(x).argmax(-1), x.log().argmin(), *x.max(2), x.var(1), x.std((1, 2), False),
        *torch.var_mean(x, -1, correction=2), x.norm(1, -1), (x > 0).cumsum(2), x.cumsum(-1),
        x[:, :, 0].repeat(1, 2, 1).flatten(1).cumsum(1), x.sum(1, dtype=torch.int32),
        x.diff(dim=2), (x > 0).diff(prepend=x[..., :1] > 1), x.cumsum(2),
        ints(x).to(torch.int8).flatten().cumsum(0),
    ],
    "views": lambda x: [
        x[:, -2:, 1:-1, ::3], x[:, 5:99, -99:2], x[..., -1, :], x[:, 3:1], x[:1].squeeze(),
        x.narrow(2, -3, 2), *x.chunk(4, 1), *x.split([1, 7], -1), *x.tensor_split(4, 1), x.T,
        *x[:, :2].unbind(1), x.roll((1, -2), (2, 3)), x.roll(5), x.flip(0, 2), x.tile(2),
        x.repeat(2, 1, 2, 1, 3), x.repeat_interleave(2, -2), torch.stack([x, -x], -1),
        x[:, :1].expand(-1, 3, -1, -1), torch.cat([x, x.new_empty(0)], 2), F.channel_shuffle(x, 2),
        F.pixel_shuffle(x[:, :4], 2), F.pixel_unshuffle(x.narrow(2, 0, 4), 2),
        x[:, :, x.shape[2] - 9 :],
        assigned(x, (..., slice(2, 5)), 1), assigned(x, (slice(None), 1), x[:, 2]),
        *(F.pad(x, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (-1, 2, 1, -2), value=3),
    ],
    "indexing": lambda x: [
        x[:, INDICES], x[:, INDICES, :, INDICES], x[:, :, INDICES[:, None], INDICES],
        x.index_select(-1, INDICES.abs()), x.gather(1, ints(x[:, :2, :, :3]) % 6),
        F.embedding(ints(x) % 6, M), assigned(x, x > 0, 2), assigned(x, x[..., 0] > 0, 2),
        x.unfold(2, 3, 2), x.unfold(3, 3, 3), F.unfold(x, (2, 3), 2, 1, 2), (x > 0)[:, INDICES],
        x[:, 0, :, 0][torch.arange(x.shape[0])[:, None, None], torch.arange(x.shape[2] - 1) + 0],
        x[0, :, 0][torch.arange(4), torch.arange(4)], x[:, 0, 0][torch.arange(2), INDICES[:, None]],
    ],
    "creation": lambda x: [
        torch.arange(x.shape[2]), torch.arange(x.shape[2], 1, -2), torch.arange(0, x.shape[2], 0.5),
        torch.linspace(-1, 1, 5) + x.sum(), x.new_full(x.shape[1:], 2.5), torch.ones_like(ints(x)),
        x.triu(1), (x > 0).tril(-1), *torch.meshgrid(x[0, 0, 0], V, indexing="xy"), x.shape[0] * 2,
    ],
}  # fmt: skip
FOREIGN = {
    "plain": lambda x: [x.sort(1)[0] + 1, x.atan2(V[0]), *F.max_pool2d(x, 2, return_indices=True)],
    "no such node": lambda x: [
        F.avg_pool2d(x, 2, divisor_override=3), x.cumprod(2),
        F.batch_norm(x, None, None, training=True), F.interpolate(x, None, 0.7, "bilinear") + 1,
        F.interpolate(x, scale_factor=1.1), x[:, :0].sum(1), assigned(x, (0, INDICES), 3),
        x.roll((1, 2), (3, -1)),
    ],
    "other dtypes": lambda x: [torch.fft.rfft(x) * 1j, torch.fft.fft(x).abs(), x.short() + 1],
    "sizes from data": lambda x: [x[x > 0].exp() * 2, torch.arange((x > 1).sum().item()) + 1],
    "a number": lambda x: [x + 1, (x > 0).sum().item() % 1000],
    "no tensor input": lambda x: [x[0, 0, :, 0] + torch.eye(x.shape[2])],
}  # fmt: skip


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def check(function, device="cpu"):
    """Gives the nodes that are left to PyTorch."""
    torch.manual_seed(0)
    module, x = Function(function), torch.randn(3, 6, 7, 8)
    imported = import_graph(trace(module, Forward(module), {"x": x}, lambda *_: (0, 2)))
    model = Model.from_graph(imported.graph, device)
    call = caller(model, imported.signature, imported.written, [x])
    for each in x, torch.randn(4, 6, 8, 11).mT[:, :, :9]:
        pairs = zip(tree_leaves(call([each.to(device)])), tree_leaves(function(each)), strict=True)
        for place, pair in enumerate(pairs):
            torch.testing.assert_close(
                *pair, rtol=1e-4, atol=1e-4, equal_nan=True, check_device=False,
                msg=lambda text, place=place: f"result {place}: {text}",
            )  # fmt: skip
    return model.fallbacks


@pytest.mark.filterwarnings("ignore:.*(padding='same'|x.T)")
@pytest.mark.parametrize("family", NATIVE)
def test_operators_run_in_plugdnn(family):
    assert check(NATIVE[family]) == []


@pytest.mark.parametrize("family", FOREIGN)
def test_the_rest_run_in_pytorch(family, device):
    assert check(FOREIGN[family], device)


def test_a_running_sum_takes_memory_in_proportion():
    x = torch.ones(2, 5, dtype=torch.bool)
    model = pt.export(Function(lambda x: x.cumsum(1)), x, any_size=True)
    short, long = (torch.ones(1, length, dtype=torch.bool) for length in (500, 5000))
    assert torch.equal(model(long), long.cumsum(1))
    assert model.explain(long).arena_bytes < 12 * model.explain(short).arena_bytes


def test_too_many_axes_are_named():
    with pytest.raises(dnn.ShapeError, match="has 9 axes, and a tensor may have 8"):
        pt.export(Function(torch.clone), torch.ones((2,) * 9))


def test_a_product_of_int64_runs_in_pytorch():
    """PyTorch has it only on the CPU."""
    assert check(lambda x: [ints(x) @ ints(x).mT])


def test_an_index_outside_its_axis_is_refused():
    model = pt.export(Function(lambda x: x[ints(x[0] * 0), ints(x[0])]), torch.zeros(4, 3))
    with pytest.raises(dnn.ShapeError, match="outside the table"):
        model(torch.ones(4, 3))


LOOK_UPS = {
    "embedding": lambda x: F.embedding(x.long(), M),
    "index_select": lambda x: M.index_select(1, x.int().flatten()),
    "gather": lambda x: M.gather(1, x.long()),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_negative_index_is_refused_where_pytorch_refuses_it(name):
    function, x = LOOK_UPS[name], torch.tensor([[0.0, 5], [3, 1]])
    model = pt.export(Function(function), x)
    assert torch.equal(model(x), function(x))
    with pytest.raises(dnn.ShapeError, match="a negative or too large index is outside the table"):
        model(x - 1)


ASSERTIONS = {
    "of a tensor": lambda y: torch._assert_async((y > 0).any(), "none is positive"),
    "of a number": lambda y: torch._check((y > 0).sum().item() >= 2),
    "of a size": lambda y: torch._check(y[y.sort().values > 0].shape[0] >= 2),
}


@pytest.mark.filterwarnings("ignore::plugdnn.PerformanceWarning")
@pytest.mark.parametrize("name", ASSERTIONS)
def test_an_assertion_on_values_still_raises(name):
    def function(x):
        ASSERTIONS[name](y := F.linear(x, M.abs()))
        return y

    x = torch.rand(4, 6) + 0.5
    int8 = pt.quantize(Function(function), [torch.cat([x, -x[:1]])])
    torch.testing.assert_close(int8(x[:3]), function(x[:3]), rtol=0.03, atol=0)
    with pytest.raises(RuntimeError, match=r"none is positive|assertion failed"):
        int8(-x)


def test_a_write_to_one_of_two_inputs_that_overlap_is_refused():
    class Pair(nn.Module):
        def forward(self, a, b):
            return F.linear(a.relu_() + b, M)

    x = torch.randn(8, 6)
    int8 = pt.quantize(Pair(), [(x[:4], x[4:])])
    torch.testing.assert_close(int8(x[:4], x[4:]), Pair()(x[:4], x[4:]), rtol=0, atol=0.1)
    with pytest.raises(dnn.ArgumentError, match="another input shares its memory"):
        int8(x[3:7], x[4:])


class Detector(nn.Module):
    """Split and concatenated branches, a pyramid of pools, and boxes that are decoded in place."""

    def __init__(self):
        super().__init__()
        sizes = (3, 16, 3, 2), (8, 8, 3, 1), (24, 8, 1, 1), (32, 16, 3, 2), (24, 12, 1, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(i, o, k, s, k // 2), nn.BatchNorm2d(o), nn.SiLU())
            for i, o, k, s in sizes
        )

    def forward(self, images):
        a, b = self.layers[0](images).chunk(2, 1)
        pools = [fine := self.layers[2](torch.cat([a, b, b + self.layers[1](b)], 1))]
        pools += (F.max_pool2d(pools[-1], 5, 1, 2) for _ in range(3))
        coarse = F.interpolate(self.layers[3](torch.cat(pools, 1)), scale_factor=2)
        y = self.layers[4](torch.cat([coarse, fine], 1)).unflatten(1, (2, 6)).movedim(2, -1)
        axes = (torch.arange(size) for size in y.shape[2:4])
        y[..., :2] += torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        return {"boxes": y[..., :4].flatten(1, 3), "scores": y[..., 4:].sigmoid()}


def test_an_exported_model_is_fused_named_and_independent(tmp_path):
    net, x = Detector().eval(), torch.randn(2, 3, 16, 16)
    model = pt.export(net, x, any_size=True)
    assert model.inputs["images"].shape == ("batch", 3, "images_2", "images_3")
    assert list(model.outputs) == ["boxes", "scores"]
    layers = [step.name for step in model.explain(x).steps if step.operator == "conv"]
    assert layers == [f"layers.{place}.0" for place in range(5)]
    expected = net(other := torch.randn(1, 3, 24, 32))
    for parameter in net.parameters():
        parameter.data.zero_()
    model.save(tmp_path / "detector.safetensors")
    results = dnn.load(tmp_path / "detector.safetensors").run({"images": other.numpy()})
    torch.testing.assert_close({k: torch.tensor(v) for k, v in results.items()}, expected)


def test_export_lists_all_the_nodes_that_it_lacks():
    net = nn.Sequential(Function(torch.atan), nn.Linear(4, 4), Function(torch.sinh))
    lacking = r"0 \(aten.atan\), 2 \(aten.sinh\)"
    with pytest.raises(dnn.ArgumentError, match=lacking):
        pt.export(net, x := torch.randn(8, 4))
    with pytest.warns(dnn.PerformanceWarning, match=lacking) as warnings:
        (int8 := pt.quantize(net, x))(x)
    assert len([each for each in warnings if "lacks" in str(each.message)]) == 1
    with pytest.raises(dnn.ArgumentError, match=lacking):
        pt.export(int8)
