"""What a plan keeps, what it takes at run time, and what it refuses."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import plugdnn as dnn
from core.toys import (
    CHANNELS_LAST,
    PLAIN_CALL_TABLES,
    Toy,
    assert_close,
    assert_same,
    channels_last,
    definition,
    python,
    quantised,
)
from plugdnn.backend import Native, bind
from plugdnn.runtime import plan as plan_module


@pytest.fixture
def x(normal):
    return channels_last(normal(2, 4, 5, 5))


@pytest.fixture
def w(normal):
    return channels_last(normal(4, 4, 3, 3))


def reference(*operands, **arguments):
    return dnn.conv(*operands, algo="reference.*", **arguments)


@pytest.mark.parametrize("algo", [None, "reference.*"])
def test_a_plan_copies_what_it_is_given_and_keeps_none_of_it_alive(algo, normal):
    x, w, bias, gain, padding = normal(2, 4, 5, 5), normal(4, 4, 3, 3), normal(4), normal(5), [1, 0]
    arguments = {"padding": padding, "post_ops": [dnn.Binary("mul", gain[:3])]}
    plan, expected = (
        dnn.conv.plan(x, w, bias, algo=algo, **arguments),
        dnn.conv(x, w, bias, **arguments),
    )
    w[...] = bias[...] = gain[...] = np.nan
    padding[0] = (2, 0)
    assert_close(plan(x), expected)
    alive = [weakref.ref(array) for array in (x, w, bias, gain)]
    del x, w, bias, gain, arguments
    gc.collect()
    assert not any(array() is not None for array in alive)


def test_any_batch_scale_and_zero_point_without_repacking(install, rng):
    toy = install(Toy())
    w = quantised(rng, (4, 4, 3, 3), dnn.qint8(rng.uniform(0.001, 0.002, 4)))
    tail = {"bias": np.int32([5, -500, 0, 900]), "padding": 1, "out_dtype": dnn.quint8(0.05, 100)}
    plan = dnn.conv.plan(dnn.Spec((2, 4, 5, 5), dnn.quint8(0.02), "NCHW"), w, **tail)
    for batch, dtype in [(2, (0.02,)), (2, (0.03,)), (7, (0.02, 114)), (0, (1,)), (1, (0.02, 255))]:
        x = quantised(rng, (batch, 4, 5, 5), dnn.quint8(*dtype))
        y = plan(x)
        assert y.dtype == plan.output.dtype
        assert_same(y, reference(x, w, **tail))
    assert len(toy.built) == 1


def test_a_plan_may_be_copied_but_says_why_it_cannot_be_pickled(x, w):
    plan = dnn.conv.plan(x, w)
    assert_same(copy.deepcopy([plan])[0](x), copy.copy(plan)(x))
    with pytest.raises(dnn.ArgumentError, match=r"plan again there with algo=plan\.algo"):
        pickle.dumps(plan)


def test_a_qint32_bias_pins_the_scale(rng):
    x, w = (quantised(rng, (2, 4), dnn.qint8(0.5)) for _ in range(2))
    plan = dnn.inner_product.plan(x, w, dnn.Tensor(np.int32([1, 2]), dtype=dnn.qint32(0.25)))
    with pytest.raises(dnn.DTypeError, match=r"scale sx \* sw = 0.5"):
        plan(dnn.Tensor(x.array, dtype=dnn.qint8(1)))


def test_a_plan_binds_its_kernel_as_it_is_made(install, x, w):
    toy = install(Toy(form=CHANNELS_LAST))
    plan, out = dnn.conv.plan(x, w), channels_last(reference(x, w))
    assert len(toy.bound) == 1  # The first call can then be captured in a graph.
    plan(x), plan(x, out=out)
    assert len(toy.bound) == 1


def test_a_call_of_a_known_kind_touches_no_registry_cache_or_algorithm(x, w, monkeypatch):
    plan, out = dnn.conv.plan(x, w), reference(x, w)
    calls = [partial(plan, x), partial(plan, x.copy()), partial(plan, x, out=out)]
    calls += [partial(dnn.conv, x, w), partial(dnn.conv, x.copy(), w)]
    expected = [call().copy() for call in calls]
    with monkeypatch.context() as broken:
        broken.setattr("plugdnn.extension.registry._registry", None)
        broken.setattr("plugdnn.tuning.store.cache_directory", None)
        broken.setattr("plugdnn.runtime.steps.Step.bind", None)
        results = [call() for call in calls]
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)


def test_specs_are_passed_by_name_in_the_layouts_chosen(install, x, w, normal):
    install(Toy(form=Native({"x": "NCHW4c", "w": "HWIO", "out": "NHWC"})))
    specs = [dnn.Spec(shape, "float32") for shape in (x.shape, w.shape, (4,), (4, 1, 1))]
    plan = dnn.conv.plan(*specs[:3], post_ops=[dnn.Binary("add", specs[3])])
    assert plan.steps == ["toy.conv.plain"] and plan.workspace_bytes == 0
    layouts = {name: str(spec.layout) for name, spec in plan.inputs.items()}
    assert layouts == {"x": "NCHW4c", "w": "HWIO", "bias": "C", "binary0": "NCW"}
    assert plan.output == dnn.Spec((2, 4, 3, 3), "float32", "NHWC")
    rest = {"bias": normal(4), "binary0": normal(4, 1, 1)}
    expected = reference(x, w, rest["bias"], post_ops=[dnn.Binary("add", rest["binary0"])])
    assert_same(plan(dnn.relayout(x, "NCHW4c"), w=dnn.relayout(w, "HWIO"), **rest), expected)
    assert_same(plan(x=x, w=w, **rest), expected)  # converted on the way


def test_gradient_plans_take_any_batch(normal, w):
    def spec(*shape):
        return dnn.Spec(shape, "float32")

    for_x = dnn.conv_backward_data.plan(spec(2, 4, 3, 3), spec(*w.shape), (2, 4, 5, 5))
    for_w = dnn.conv_backward_weights.plan(spec(2, 4, 5, 5), spec(2, 4, 3, 3), w, with_bias=True)
    x, dy = normal(3, 4, 5, 5), normal(3, 4, 3, 3)
    assert_close(for_x(dy, w=w), dnn.conv_backward_data(dy, w, x.shape))
    expected = dnn.conv_backward_weights(x, dy, w.shape, with_bias=True)
    for out in (None, np.zeros_like(w)):
        for actual, wanted in zip(for_w(x, dy=dy, out=out), expected, strict=True):
            assert_close(actual, wanted)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, dnn.Tensor])
@pytest.mark.parametrize("planned", [True, False])
def test_each_call_is_checked_however_like_the_last_it_is(planned, convert, install, normal, w):
    install(Toy(form=CHANNELS_LAST))
    memory = normal(1024)

    def image(start, order=(0, 3, 1, 2), dtype=np.float32, batch=1):
        view = memory[start : start + 64 * batch].view(dtype).reshape(batch, 4, 4, 4)
        return convert(view.transpose(order))

    x, z, out = image(0), image(128), image(256)
    plan = dnn.conv.plan(x, w, padding=1, z=z) if planned else partial(dnn.conv, w=w, padding=1)
    unlike = [
        {"x": image(64)}, {"x": image(1)}, {"x": image(0, (0, 1, 2, 3))}, {"z": out}, {"z": x},
        {"z": image(256)}, {"z": image(129)}, {"out": image(321)}, {"out": None},
        {"x": image(0, batch=2), "z": image(128, batch=2), "out": image(256, batch=2)},
    ]  # fmt: skip
    for change in unlike:
        call = {"x": x, "z": z, "out": out} | change
        plan(x, z=z, out=out), plan(x, z=z, out=out)
        for _ in range(2):
            expected = reference(call["x"], w, padding=1, z=call["z"])
            assert_same(plan(call["x"], z=call["z"], out=call["out"]), expected)
    invalid = [
        {"x": image(256)}, {"x": image(196)}, {"x": image(316)}, {"z": image(260)}, {"x": out},
        {"x": None}, {"x": image(0, dtype=np.int32)}, {"out": [1]}, {"out": image(256, batch=2)},
        {"z": dnn.Spec((1, 4, 4, 4), "float32")}, *[{"z": None}, {"w": w}] * planned,
    ]  # fmt: skip
    for change in invalid:
        plan(x, z=z, out=out), plan(x, z=z, out=out)
        before = memory.copy()
        with pytest.raises(dnn.Error):
            call = {"x": x, "z": z, "out": out} | change
            plan(call.pop("x"), **call)
        assert_same(memory, before)


def test_a_call_that_the_plan_was_not_made_for(x, w):
    plan, out = dnn.conv.plan(x, w), reference(x, w)
    plan(x, out=out), plan(x, out=out)
    with pytest.raises(dnn.ShapeError, match=r"shape \(2, 4, 5, 5\), with any batch size"):
        plan(x[:, :, 1:])
    with pytest.raises(dnn.DTypeError, match="takes x in float32; got float16"):
        plan(x.astype(np.float16))
    with pytest.raises(dnn.ArgumentError, match="takes x; got x, z"):
        plan(x, z=out.copy("K"), out=out)
    with pytest.raises(dnn.ArgumentError, match=r"got stride\. Give all else to \.plan"):
        plan(x, stride=2)
    out.flags.writeable = False
    with pytest.raises(dnn.ArgumentError, match="read-only"):
        plan(x, out=out)


def test_what_a_plan_has_built_in_cannot_change(rng, normal):
    x, w = (quantised(rng, (2, 4), dnn.qint8(0.5)) for _ in range(2))
    plan = dnn.inner_product.plan(x, dnn.Spec(w.shape, w.dtype))
    with pytest.raises(dnn.DTypeError, match=r"has w in qint8\(0.5\); this call has qint8\(1"):
        plan(x, w=dnn.Tensor(w.array, dtype=dnn.qint8(1)))
    with pytest.raises(dnn.ShapeError, match="Only the batch size may change"):
        plan(x, w=quantised(rng, (3, 4), w.dtype))
    with pytest.raises(dnn.DTypeError, match="has out in float32; this call has float16"):
        plan(x, w=w, out=np.zeros((2, 2), np.float16))
    with pytest.raises(dnn.ShapeError, match="does not broadcast"):  # A full bias pins the batch.
        dnn.inner_product.plan(x, w, normal(2, 2))(quantised(rng, (3, 4), x.dtype))


def test_a_quantised_sum_in_place(rng):
    x, w = quantised(rng, (3, 8), dnn.qint8(0.02)), quantised(rng, (5, 8), dnn.qint8(0.003))
    z = quantised(rng, (3, 5), dnn.quint8(0.04, 120))
    expected, bare = dnn.inner_product(x, w, z=z, out_dtype=z.dtype), z.array.copy()
    assert dnn.inner_product(x, w, z=bare, out=bare, out_dtype=z.dtype) is bare
    assert dnn.inner_product.plan(x, w, z=z, out=z)(x, z=z, out=z) is z
    assert_same(z, expected)
    assert_same(bare, expected)


@pytest.mark.parametrize("planned", [True, False])
def test_a_bare_z_has_the_outputs_scale_only_while_it_is_the_output(planned, rng):
    x, w = quantised(rng, (3, 8), dnn.qint8(0.02)), quantised(rng, (5, 8), dnn.qint8(0.003))
    z, out, dtype = np.full((3, 5), 2, np.int8), np.full((3, 5), 2, np.int8), dnn.qint8(0.1)
    run = partial(dnn.inner_product, w=w, out_dtype=dtype)
    run = dnn.inner_product.plan(x, w, z=z, out_dtype=dtype) if planned else run
    expected = definition("inner_product", x=x, w=w, z=z, out_dtype=dtype)
    assert_same(run(x, z=z, out=out), expected)
    if planned:
        with pytest.raises(dnn.DTypeError, match="takes z in int8; got qint8"):
            run(x, z=out, out=out)
    else:
        scaled = dnn.Tensor(z, dtype=dtype)
        expected = definition("inner_product", x=x, w=w, z=scaled, out_dtype=dtype)
        assert_same(run(x, z=z, out=z), expected)


def test_z_at_outs_address_must_lie_as_out_does(normal):
    x, w, out = normal(4, 3), normal(4, 3), normal(4, 4)
    for z in (out.T, out.view(np.float16)[:, :4]):
        with pytest.raises(dnn.LayoutError, match="out overlaps z"):
            dnn.inner_product(x, w, z=z, out=out)


def test_a_larger_batch_keeps_to_the_workspace_limit(install, x, w, normal):
    toy, larger = install(Toy(form=CHANNELS_LAST, scratch=100)), channels_last(normal(5, 4, 5, 5))
    plan = dnn.conv.plan(x, w, workspace_limit=250)
    assert_same(plan(larger), reference(larger, w))
    assert toy.launches == 3


def test_a_bound_call_runs_on_other_addresses(x, w, normal):
    out = channels_last(normal(2, 4, 3, 3))
    launch = bind("conv", x, w, out=out, activation="relu")
    others = {"x": -x, "w": 2 * w, "out": np.zeros_like(out)}
    launch({name: array.ctypes.data for name, array in others.items()})
    assert_close(others["out"], reference(-x, 2 * w, activation="relu"))
    with pytest.raises(dnn.ArgumentError, match="bind needs out="):
        bind("conv", x, w)


def test_the_callers_workspace(install, x, w, normal):
    install(Toy(form=CHANNELS_LAST, scratch=100))
    plan = dnn.conv.plan(x, w)
    memory = np.zeros(plan.workspace_bytes + 16, np.uint8)
    larger = channels_last(normal(5, 4, 5, 5))  # It is taken a planned batch at a time.
    for each in (x, larger):
        assert_same(plan(each, workspace=memory[:-16]), reference(each, w))
        assert memory[:-16].all() and not memory[-16:].any()
    with pytest.raises(dnn.ArgumentError, match=r"needs 200 bytes of workspace.*allows 199"):
        plan(x, workspace=memory[:199])
    with pytest.raises(dnn.LayoutError, match="aligned to 16"):
        plan(x, workspace=memory[1:])
    with pytest.raises(dnn.LayoutError, match="workspace overlaps x"):
        plan(x, workspace=x.base)
    memory.flags.writeable = False
    with pytest.raises(dnn.ArgumentError, match="read-only"):
        plan(x, workspace=memory[:-16])


def test_a_layout_that_suited_only_the_planned_batch(install, normal):
    toy, w = install(Toy()), normal(2, 4, 3)
    toy.native = lambda conv, context: Native({} if conv.x.is_dense_in("NWC") else {"x": "NWC"})
    one, three = (dnn.Tensor(normal(5, 4, batch), "WCN") for batch in (1, 3))
    plan = dnn.conv.plan(one, w)
    assert plan.steps == [toy.name]
    assert_same(plan(three), reference(three, w))
    assert toy.bound[-1].x.is_dense_in("NWC")


def test_a_batch_too_large_for_the_kernel_is_cut(install, x, w, normal):
    toy = install(Toy(objects=lambda problem: problem.x.shape[0] > 2 and "needs at most 2 images"))
    larger = normal(5, 4, 5, 5)
    assert_same(dnn.conv.plan(x, w)(larger), reference(larger, w))
    assert toy.launches == 3
    with pytest.raises(dnn.NoAlgorithmError, match=r"cannot take the call.*Make a plan"):
        dnn.conv.plan(dnn.relayout(x, "NCHW4n"), w, algo="generic.*")(
            dnn.relayout(larger, "NCHW4n")
        )


def test_a_sum_over_a_batch_too_large_for_the_kernel_goes_to_another(install, x, w, normal):
    name = "toy.conv_backward_weights.plain"
    install(Toy(name, objects=lambda problem: problem.x.shape[0] > 2 and "needs at most 2 images"))
    x_spec, dy_spec = dnn.Spec(x.shape, "float32"), dnn.Spec((2, 4, 3, 3), "float32")
    x, dy = normal(5, 4, 5, 5), normal(5, 4, 3, 3)
    plan = dnn.conv_backward_weights.plan(x_spec, dy_spec, w.shape)
    assert plan.algo == name
    assert_close(plan(x, dy=dy), dnn.conv_backward_weights(x, dy, w.shape))
    with pytest.raises(dnn.NoAlgorithmError, match="needs at most 2 images"):
        dnn.conv_backward_weights.plan(x_spec, dy_spec, w.shape, algo=name)(x, dy=dy)


def test_memory_levels_off_over_many_shapes(install, monkeypatch, normal):
    for table in PLAIN_CALL_TABLES:
        table.clear()
        monkeypatch.setattr(table, "capacity", 8)
    monkeypatch.setattr(plan_module, "MOST_BINDINGS", 8)
    w = normal(2, 3)
    plan = dnn.inner_product.plan(normal(1, 3), w)
    for batch in range(1, 40):
        x = normal(batch, 3)
        assert_same(plan(x), dnn.inner_product(x, w))
        tables = *PLAIN_CALL_TABLES, plan._bindings
        assert max(map(len, tables)) <= 8


def test_one_plan_from_many_threads(normal, w):
    plan = dnn.conv.plan(normal(2, 4, 9, 9), w, padding=1)
    inputs = [normal(1 + index % 3, 4, 9, 9) for index in range(8)]
    expected = [plan(x) for x in inputs]

    def repeat(index):
        x, out = inputs[index], np.empty_like(expected[index])
        results = (plan(x, out=out if turn % 2 else None) for turn in range(200))
        return all(np.array_equal(result, expected[index]) for result in results)

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(repeat, range(len(inputs))))


def test_a_plan_outlives_fork_and_operators_cross_to_spawned_processes():
    script = """
        import multiprocessing, os, numpy as np, plugdnn as dnn
        x, w = np.ones((4, 32, 28, 28), "b"), np.ones((32, 32, 3, 3), "b")
        plan = dnn.conv.plan(x, w, threads=2)
        plan(x)
        if (child := os.fork()) == 0:
            os._exit(int((plan(x) != 288).any() or (dnn.conv(x, w, stride=2) != 288).any()))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(os.waitpid(child, 0)[1], pool.apply(dnn.conv, (dnn.Tensor(x), w)).numpy().min())
    """
    assert python(script) == "0 288"


def test_every_new_scale_is_checked_and_used(rng):
    levels = rng.integers(0, 256, (3, 8), dtype=np.uint8)
    w = dnn.Tensor(rng.integers(-127, 128, (4, 8), dtype=np.int8), dtype=dnn.qint8(0.25))
    bias = dnn.Tensor(np.arange(4, dtype=np.int32), dtype=dnn.qint32(0.125))
    first = dnn.Tensor(levels, dtype=dnn.quint8(0.5, 3))
    plan, with_bias = dnn.inner_product.plan(first, w), dnn.inner_product.plan(first, w, bias)
    with_bias(first)
    for scale, zero_point in [(0.5, 3), (0.1, 3), (0.1, 200), (2, 0), (3, 0), (0.5, 3)]:
        x = dnn.Tensor(levels, dtype=dnn.quint8(scale, zero_point))
        assert_same(plan(x), dnn.inner_product(x, w, algo="reference.*"))
    with pytest.raises(dnn.DTypeError, match="must have the scale"):
        with_bias(dnn.Tensor(levels, dtype=dnn.quint8(0.1, 3)))
    with pytest.raises(dnn.DTypeError, match="takes x in quint8"):
        plan(dnn.Tensor(levels.view(np.int8), dtype=dnn.qint8(0.1, 3)))
