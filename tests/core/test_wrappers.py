"""One kernel for one form serves every other, and no bit changes."""

import re

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import CHANNELS_LAST, Toy, assert_same, quantised
from plugdnn import builtin, testing
from plugdnn.backend import Native

GENERIC = [a.name for a in builtin.plugdnn_algos() if a.name.startswith("generic.")]
REFERENCES = [f"reference.{operator.name}.numpy" for operator in builtin.OPERATORS]


def fussy(operator):
    """Takes only dense, aligned, channels-last operands."""
    toy = Toy(f"toy.{operator}.fussy")
    toy.native = lambda problem, context: Native(
        {
            name: operand.layout.channels_last(operand.rank)
            for name, operand in problem.operands.items()
        },
        alignment=16,
    )
    return toy


@pytest.mark.parametrize("name", GENERIC + REFERENCES)
def test_conformance(name, install):
    technique = name.split(".")[2]
    install(*(fussy(each.name) for each in builtin.OPERATORS if each.name != "relayout"))
    narrowing = {"in_channels": [1, 3, 4, 9], "out_channels": [1, 2, 5, 8]}
    if technique in ("float16", "bfloat16"):
        narrowing["dtypes"] = [technique]
    if technique == "group":
        narrowing["groups"] = [2, 3]
    if name == "generic.relayout.group":
        narrowing |= {"dims": [2], "layouts": {"out": ["GOIHW4i4o", "HWIGO"]}}
    testing.check(name, cases=4, variants=1, guard_pages=True, **narrowing)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCHW4", "CHWN4", "NCHW32"])
@pytest.mark.parametrize("family", [dnn.quint8, dnn.quint4], ids=str)
@pytest.mark.parametrize("groups", [1, 3])
def test_one_narrow_kernel_serves_all(layout, family, groups, install, rng, normal):
    def objects(conv):
        is_bare = conv.is_raw and not conv.post_ops and conv.window.groups == 1
        return not is_bare and "needs one group, raw sums and no tail"

    wide = {"x": "quint8", "w": "qint8"}
    toy = install(Toy(form=Native(CHANNELS_LAST.layouts, wide, 16, 16, 8), objects=objects))
    x = quantised(rng, (2, 9, 6, 5), family(2 / 2 ** family(1).bits, 7), layout)
    w = quantised(rng, (6, 9 // groups, 3, 3), dnn.qint4(rng.uniform(0.02, 0.04, 6), [1, 0] * 3))
    z = quantised(rng, (2, 6, 6, 5), dnn.qint8(0.01, -3), layout)
    call = {"bias": normal(6), "padding": 1, "groups": groups, "z": z, "activation": "hardswish"}
    call["out_dtype"] = family(4 / 2 ** family(1).bits, 3)
    expected, plan = dnn.conv(x, w, algo="reference.*", **call), dnn.conv.plan(x, w, **call)
    assert plan.steps.count(toy.name) == groups and plan.steps[0] == plan.algo
    assert "reference.conv.numpy" not in plan.steps
    for y in (plan(x, z=z), dnn.conv(x, w, **call)):
        assert_same(y.array, expected.array)
    assert toy.launches == 2 * groups


@pytest.mark.parametrize(
    "operator", [o.name for o in builtin.OPERATORS if re.search("conv(?!_pair)|weights", o.name)]
)
def test_channels_are_padded(operator, install):
    toy = install(Toy(f"toy.{operator}.plain", Native(in_channels=8, out_channels=4)))
    channels = {"in_channels": [1, 3, 9], "out_channels": [1, 5], "groups": [1, 1, "depthwise"]}
    testing.check(f"generic.{operator}.relayout:{toy.name}", cases=6, **channels)
    assert {(ins % 8, outs % 4) for ins, outs in (p.channels for p in toy.bound)} == {(0, 0)}


def test_weights_are_converted_once_when_the_plan_is_made(install, normal):
    install(Toy(form=Native({"w": "OIHW4i4o"})))
    plan = dnn.conv.plan(normal(1, 3, 4, 4), normal(5, 3, 3, 3))
    assert plan.steps[1:] == ["toy.conv.plain"] and plan.workspace_bytes == 0


def test_bfloat16_by_a_float32_kernel_is_rounded_once(install, normal):
    toy = install(Toy(objects=lambda conv: conv.out.dtype != "float32" and "needs float32"))
    x, w = (dnn.relayout(a, dtype="bfloat16") for a in (normal(1, 8, 6, 6), normal(4, 8, 3, 3)))
    y = dnn.conv(x, w, activation="silu", algo="generic.conv.bfloat16")
    assert_same(y, dnn.conv(x, w, activation="silu", algo="reference.*"))
    assert toy.launches == 1


def test_other_operators_reach_a_convolution_kernel(install, normal):
    install(Toy(), Toy("toy.conv_transpose.plain"))
    x, w = normal(2, 3, 4, 4), normal(3, 3, 4, 4)
    assert "toy.conv.plain" in dnn.inner_product.plan(x, w).steps
    assert "toy.conv_transpose.plain" in dnn.conv_backward_data.plan(x, w, (2, 3, 7, 7)).steps


def test_the_search_is_bounded_when_nothing_applies(install):
    asked = []
    install(Toy(form=CHANNELS_LAST, objects=lambda problem: asked.append(problem) or "never"))
    x, w = np.ones((1, 4096, 2, 2), np.float16), np.ones((4096, 1, 1, 1), np.float16)
    assert dnn.conv.plan(x, w, groups=4096, activation="relu").steps == ["reference.conv.numpy"]
    assert len(asked) < 200
