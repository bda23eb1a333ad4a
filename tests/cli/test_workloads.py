import pickle
from dataclasses import replace

import numpy as np
import pytest

import plugdnn as dnn
from plugdnn import workloads
from plugdnn.backend import mismatch


def only(text):
    (layer,) = workloads.load(text)
    return layer


@pytest.mark.parametrize(
    ("name", "layers", "giga_multiply_adds"),
    [
        ("resnet50", 54, 4.09),
        ("mobilenet_v2", 53, 0.30),
        ("convnext_tiny", 59, 4.46),
        ("bert_base", 97, 11.17),
    ],
)
def test_networks_have_their_published_size(name, layers, giga_multiply_adds):
    found = workloads.load(name)
    assert sum(layer.count for layer in found) == layers
    operations = sum(layer.count * layer.operations for layer in found)
    assert round(operations / 2e9, 2) == giga_multiply_adds
    assert (
        sum(layer.count * layer.operations for layer in workloads.load(name, 3)) == 3 * operations
    )


def test_network_names_are_read_as_people_type_them():
    assert workloads.load("ResNet-50") == workloads.load("resnet50")
    assert workloads.load(" MobileNetV2") == workloads.load("mobilenet_v2")


@pytest.mark.parametrize(
    ("text", "x", "w", "out", "padding"),
    [
        ("ic3oc8iw10kw3", (2, 3, 10), (8, 3, 3), (2, 8, 8), ((0, 0),)),
        ("ic3oc8ih224oh112kh7sh2", (2, 3, 224, 224), (8, 3, 7, 7), (2, 8, 112, 112), ((2, 3),) * 2),
        ("ic3oc8ih224kh7sh2ph3", (2, 3, 224, 224), (8, 3, 7, 7), (2, 8, 112, 112), ((3, 3),) * 2),
        ("ic1oc1iw10ow4kw3sw2", (2, 1, 10), (1, 1, 3), (2, 1, 4), ((0, 0),)),
        ("ic1oc1iw10ow5kw3", (2, 1, 10), (1, 1, 3), (2, 1, 5), ((-1, -2),)),
        ("g4mb0ic8oc4id5kd2dd1", (0, 8, 5, 5, 5), (4, 2, 2, 2, 2), (0, 4, 3, 3, 3), ((0, 0),) * 3),
        ("ic2oc2ih5kh3_iw7kw1pw1", (2, 2, 5, 7), (2, 2, 3, 1), (2, 2, 3, 9), ((0, 0), (1, 1))),
        ("ic2oc2iw7kw1sh1dh0ph0", (2, 2, 7), (2, 2, 1), (2, 2, 7), ((0, 0),)),
        ("mb9mb4IC6oc5", (4, 6), (5, 6), (4, 5), ()),
        ("ic6oc5ih3", (2, 6, 3, 3), (5, 6, 3, 3), (2, 5), ()),
    ],
)  # fmt: skip
def test_problem_strings(text, x, w, out, padding):
    layer = only(text)
    assert (layer.x_shape, layer.w_shape, layer.out_shape, layer.padding) == (x, w, out, padding)
    assert workloads.cases([layer])[0].plan(algo="reference.*").output.shape == out
    assert only(str(layer)) == layer


@pytest.mark.parametrize("name", ['n"res2/a.b*3"', 'n"res2/a.b"*3', "Nres2/a.b*3"])
def test_names_carry_the_count(name):
    layer = only(f"ic4oc4ih8kh1{name}")
    assert (layer.name, layer.count) == ("res2/a.b", 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ic4oc4ih8kh3xx2", "no key 'xx'"),
        ("ic4oc4ih8kh3ph-1", "ph needs a number"),
        ("ic4ih8kh3", "oc is missing"),
        ("g3ic4oc6ih8kh3", "g3 does not divide"),
        ("ic4oc4kh3", "ih, the input"),
        ("ic4oc4ih8sh2", "kh, the kernel"),
        ("ic4oc4ih8kh3sh0", "sh, the stride"),
        ("ic4oc4ih2kh5", "spans 5"),
        ("g1ic4oc4", "needs an axis"),
        ("ic4oc4id3kd1ih3kh1", "both h and w"),
        ("ic4oc4,ih8", "expected a key at ',ih8'"),
        ("resnet5", "built-in networks"),
        ("missing/file", "not a file"),
    ],
)
def test_bad_problems_name_their_cause(text, cause):
    with pytest.raises(dnn.ArgumentError, match=cause):
        workloads.load(text)


CLEAN = 'mb1ic4oc8ih9kh3ph1n"a b*2"\nic16oc10\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace("mb1ic4oc8ih9kh3ph1n", "MB1IC4OC8IH9KH3PH1N"),
        CLEAN.replace("\n", "  # it's a \"note\n\n\t"),
        "# ic1oc1\n" + CLEAN.replace("\n", " "),
        CLEAN.replace("ih9", "_\\\r\n  ih9"),
        CLEAN.replace('"a b*2"', "\u201ca b*2\u201d"),
    ],
)
def test_shape_files_read_the_same_however_they_are_saved(tmp_path, saved):
    (tmp_path / "shapes").write_bytes(saved.encode())
    first, second = workloads.load(tmp_path / "shapes")
    assert first == replace(only("mb1ic4oc8ih9kh3ph1"), name="a b", count=2)
    assert second == only("ic16oc10")


def test_shape_file_options(tmp_path):
    (tmp_path / "Inner").write_text("ic2oc2 --mb=7")
    (tmp_path / "outer").write_text("--MB=3,4 --batch=Inner ic3oc3 --reset --dir=FWD_B ic4oc4")
    with pytest.warns(UserWarning, match="line 1: ignoring --dir=FWD_B"):
        layers = workloads.load(tmp_path / "outer")
    assert [layer.x_shape for layer in layers] == [(3, 2), (4, 2), (7, 3), (2, 4)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"ic1oc1\n\nic4oc4zz3", "shapes, line 3: 'ic4oc4zz3': there is no key 'zz'"),
        (b"--batch=shapes", "line 1: shapes includes itself"),
        (b"--batch=32", "for a batch size, write --mb"),
        (b"--mb=two", "--mb takes batch sizes"),
        (b"# nothing", "holds no problems"),
        ("ic1oc1".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_bad_shape_files_name_the_place(tmp_path, content, cause):
    (tmp_path / "shapes").write_bytes(content)
    with pytest.raises(dnn.ArgumentError, match=cause):
        workloads.load(tmp_path / "shapes")


@pytest.mark.parametrize("dtype", ["f32", "bfloat16", "INT8", "uint8", "u4", "u8:s4:f32"])
def test_cases_give_outputs_that_spread_over_their_range(dtype):
    layer = replace(only("mb3ic16oc24ih9kh3ph1"), residual=True)
    (case,) = pickle.loads(pickle.dumps(workloads.cases([layer], dtype, "NHWC")))
    plan = case.plan()
    y = plan(**case.inputs(plan), out=case.output(plan))
    expected = case.expected()
    assert str(plan.inputs["x"].layout) == "NHWC"
    assert mismatch(y.numpy(), expected, y.dtype) is None
    assert np.array_equal(case.expected([2]), expected[2:])
    _, counts = np.unique(expected.astype(np.float32), return_counts=True)
    assert counts.max() < expected.size / 3
