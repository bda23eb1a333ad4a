"""What the conformance draws do not ask of the operators between the layers."""

import mmap

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import assert_close, assert_same, channels_last
from plugdnn.backend import Setup, conversion, get_algorithm, pose, values_at
from plugdnn.runtime.planner import selector_for
from plugdnn.runtime.steps import Step
from plugdnn.tuning.trial import Trial
from plugdnn_onednn_like.common.operators import base
from plugdnn_onednn_like.x86 import machine

NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE
RELAYOUT = "onednn_like.relayout.tiles"
# For a size, the shapes of the inputs; and the other arguments.
CALLS = {
    "elementwise": (lambda n: [(1, 24, n, 5), (24, 1, 1)], {"expression": "relu(x0 * x1 + 1)"}),
    "pool": (lambda n: [(1, 70, n + 2, 9)], {"kind": "average", "size": 3}),
    "reduce": (lambda n: [(1, 200, n, 9)], {"kind": "mean", "axes": (2, 3)}),
    "resize": (lambda n: [(1, 5, n, n)], {"scale": 2, "mode": "linear"}),
    "normalize": (lambda n: [(1, 96, n, 11)], {"kind": "group", "groups": 8}),
    "softmax": (lambda n: [(2, 3, n, n)], {}),
    "attention": (lambda n: [(1, 2, 3 * n, 32)] * 3, {"causal": True}),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def ours(operator, *inputs, **arguments):
    return dnn.operator(operator)(*inputs, **arguments, algo=f"onednn_like.{operator}.tiles")


def defined(operator, *inputs, **arguments):
    return dnn.operator(operator)(*inputs, **arguments, algo="reference.*")


@pytest.mark.parametrize("operator", CALLS)
def test_one_kernel_is_bound_to_other_sizes_and_strides(operator, rng):
    shapes, arguments = CALLS[operator]
    algorithm, kernel = get_algorithm(f"onednn_like.{operator}.tiles"), None
    for size, arranged in [(1, np.asarray), (40, channels_last), (7, np.flip)]:
        inputs = [rng.standard_normal(shape, np.float32) for shape in shapes(size)]
        inputs[0] = arranged(inputs[0])
        problem, context = pose(operator, *inputs, **arguments)
        kernel = kernel or algorithm.build(Setup(problem, "", context, {}))
        out = np.empty(problem.out.nbytes, np.uint8)
        workspace = np.empty(algorithm.workspace(problem, "", context), np.uint8)
        addresses = (array.ctypes.data for array in (*inputs, out))
        pointers = dict(zip(problem.operands, addresses, strict=True))
        kernel.bind(problem)(pointers, workspace.ctypes.data, 0)
        result = values_at(out.ctypes.data, problem.out)
        assert_close(result, defined(operator, *inputs, **arguments))


@pytest.mark.parametrize("operator", CALLS)
def test_results_do_not_depend_on_the_threads(operator, rng, monkeypatch):
    monkeypatch.setattr(base, "_GRAIN", 1)
    shapes, arguments = CALLS[operator]
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes(61)]
    inputs[0] = channels_last(inputs[0])
    alone = ours(operator, *inputs, **arguments, threads=1)
    for threads in (2, 5):
        assert_same(ours(operator, *inputs, **arguments, threads=threads), alone)


@pytest.mark.parametrize("kind", ["mean", "max", "min"])
@pytest.mark.parametrize("channels", [5, 40, 150])
@pytest.mark.parametrize("dtype", [dnn.float32, dnn.float16, dnn.quint8(0.02, 99)], ids=str)
def test_threads_share_the_rows_of_a_global_pooling(kind, channels, dtype, rng, monkeypatch):
    monkeypatch.setattr(base, "_GRAIN", 1)
    x = dnn.relayout(rng.standard_normal((1, channels, 19, 23), np.float32), "NHWC", dtype=dtype)
    alone, shared = (ours("reduce", x, kind, (2, 3), threads=n).numpy() for n in (1, 3))
    assert_same(shared, alone)


@pytest.mark.parametrize("operator", CALLS)
def test_offsets_beyond_32_bits(operator, rng):
    shapes, arguments = CALLS[operator]
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes(3)]
    x, pitch = inputs[0], 1 << 31
    unreserved = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE
    room = mmap.mmap(-1, x.shape[2] * pitch, unreserved)
    strides = (*x.strides[:2], pitch, x.strides[3])
    far = np.ndarray(x.shape, x.dtype, room, strides=strides)
    far[...] = x
    expected = defined(operator, *inputs, **arguments)
    assert_close(ours(operator, far, *inputs[1:], **arguments), expected)


@pytest.mark.parametrize("operator", [*CALLS, "gather", "masked attention"])
def test_the_tuner_has_valid_data_and_accepts_the_result(operator):
    shapes, arguments = CALLS.get(operator.split()[-1], (lambda n: [(7, 20)], {}))
    inputs = [dnn.Spec(shape, dnn.float32, "any") for shape in shapes(9)]
    if operator == "gather":
        inputs.insert(0, dnn.Spec((50,), "int64", "any"))
    if operator == "masked attention":
        inputs.append(dnn.Spec((1, 1, 27, 27), "bool", "any"))
    name = operator.split()[-1]
    problem, context = pose(name, *inputs, **arguments, algo=f"onednn_like.{name}.tiles")
    selector = selector_for(context)
    choice = selector.require(selector.query(problem))
    assert Trial(problem.form(), context, Step).seconds(choice) > 0


@pytest.mark.parametrize("arranged", [np.asarray, channels_last])
@pytest.mark.parametrize(
    "arguments", [{"kind": "group", "groups": 4}, {"axis": 1}, {"axis": -1}], ids=str
)
def test_a_large_mean_costs_normalize_no_accuracy(arguments, arranged, rng):
    x = arranged(rng.standard_normal((2, 32, 30, 40), np.float32) + 10_000)
    assert_close(ours("normalize", x, **arguments), defined("normalize", x, **arguments))


@pytest.mark.parametrize("shape", [(1, 1, 3000, 3000), (1, 8, 600, 600)])
def test_long_sums_of_levels_are_exact(shape):
    x = dnn.Tensor(channels_last(np.full(shape, 255, np.uint8)), dtype=dnn.quint8(1))
    total = ours("reduce", x, "sum", (2, 3)).numpy()
    assert (total == np.float32(255 * shape[2] * shape[3])).all()
    assert (ours("pool", x, "average", output_size=2).numpy() == 255).all()


@pytest.mark.parametrize("index", [5, -6, 1 << 40])
def test_a_bad_index_raises_before_anything_is_written(index):
    table, out = np.ones((5, 16), np.float32), np.zeros((3, 16), np.float32)
    with pytest.raises(dnn.ShapeError, match=f"index {index} is outside the table"):
        ours("gather", np.array([0, -5, index]), table, out=out)
    assert not out.any()


def test_the_lowest_float_hides_keys_but_is_no_infinity(rng):
    q, k, v = rng.standard_normal((3, 1, 2, 20, 32), np.float32)
    mask = np.zeros((20, 20), np.float32)
    mask[:, 15:] = mask[3] = np.finfo(np.float32).min
    assert_close(ours("attention", q, k, v, mask), defined("attention", q, k, v, mask))


@pytest.mark.parametrize(
    "expression", ["x0 // x1", "x0 % x1", "x0 * x1 - x0", "abs(x0) > x1", "int(x0 / x1)"]
)
def test_integers_at_their_limits(expression):
    limits = np.iinfo(np.int64)
    x = np.array([limits.min, limits.min + 1, -7, -1, 0, 1, 2, (1 << 24) + 1, 1 << 24, limits.max])
    call = ("elementwise", x[:, None], x)
    assert_same(ours(*call, expression=expression), defined(*call, expression=expression))


def test_the_longest_expression(rng):
    x = rng.standard_normal(3000, np.float32)
    steps = [f"t = t % {2 + index / 64} * x0" for index in range(42)]
    text = "; ".join(["t = x0", *steps, "t"])
    assert_same(ours("elementwise", x, expression=text), defined("elementwise", x, expression=text))


@pytest.mark.parametrize("dtype", [np.int64, np.bool_, np.float64])
def test_relayout_moves_what_it_cannot_convert(dtype, rng):
    x = (rng.integers(-(1 << 62), 1 << 62, (2, 19, 5, 7)) * rng.integers(0, 2, 7)).astype(dtype)
    out = channels_last(np.zeros_like(x))
    posed, context = pose("elementwise", x, expression="x0", out=out)
    problem, algorithm = conversion(posed.x, posed.out, "cpu"), get_algorithm(RELAYOUT)
    assert not list(algorithm.objections(problem, context))
    launch = algorithm.build(Setup(problem, "", context, {})).bind(problem)
    launch({"x": x.ctypes.data, "out": out.ctypes.data}, 0, 0)
    assert_same(out, x)


@pytest.mark.parametrize("expression", ["clip(x0, 0.0, 255.0)", "clip(x0 * 2, 0.5, 200.5)"])
def test_clipped_reals_are_truncated_to_bytes(expression):
    x = np.float32([*np.linspace(-3, 300, 1001), np.nan, np.inf, -np.inf, 254.9999])
    arguments = {"expression": expression, "out_dtype": "uint8"}
    assert_same(ours("elementwise", x, **arguments), defined("elementwise", x, **arguments))


@pytest.mark.parametrize("channels", [32, 40, 97])
@pytest.mark.parametrize("expression", ["x0 * x1", "x1 * x0", "relu(x0 * x1 + x2)"])
@pytest.mark.parametrize("given", [dnn.float32, dnn.qint8(0.03, -5), dnn.quint8(0.02, 99)], ids=str)
def test_gates_and_batch_norms_have_their_defined_bits(isa, given, expression, channels, rng):
    # Sizes differ, so that no call finds another instruction set's kernel already bound.
    shape = 2, channels, 9 + machine.INSTRUCTION_SETS.index(isa), 5
    x = dnn.relayout(rng.standard_normal(shape, np.float32), "NHWC", dtype=given)
    gates, terms = rng.standard_normal((2, 2, channels, 1, 1), np.float32)
    gates[0, :4, 0, 0] = np.nan, np.inf, -3e38, 0
    inputs = [x, gates, terms][: 2 + ("x2" in expression)]
    for dtype in dnn.qint8(0.011, 7), dnn.quint8(0.004):
        arguments = {"expression": expression, "out_dtype": dtype, "out_layout": "NHWC"}
        expected = defined("elementwise", *inputs, **arguments).numpy()
        assert_same(ours("elementwise", *inputs, **arguments).numpy(), expected)


@pytest.mark.parametrize("queries", [1, 16, 17, 48, 49, 64, 65, 197])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_a_partial_panel_of_queries(isa, queries, causal, rng):
    size = 24 + machine.INSTRUCTION_SETS.index(isa)
    q, k, v = rng.standard_normal((3, 1, 2, queries, size), np.float32)
    mask = rng.standard_normal((queries, queries), np.float32)
    call = ("attention", q, k, v, mask)
    assert_close(ours(*call, causal=causal), defined(*call, causal=causal))
