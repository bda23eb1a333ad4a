import pickle
import random
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import plugdnn as dnn
from plugdnn import workloads
from plugdnn.backend import mismatch, pose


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
    assert workloads.instances([layer])[0].plan(algo="reference.*").output.shape == out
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
        CLEAN.replace('"', "'"),
        CLEAN.replace("\n", "#note\n", 1),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ";;\n;;\n\ufeff"),
        '"mb1ic4oc8ih9kh3ph1n""a b*2"""\r\n"ic16oc10"\r\n',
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


def test_shape_files_that_would_never_end_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("plugdnn.workloads.shape_files._MOST_LAYERS", 5000)
    for depth in range(30):  # 2^30 reads, with no cycle
        (tmp_path / f"f{depth}").write_text(f"--batch=f{depth + 1} " * 2)
    (tmp_path / "f30").write_text("# nothing")
    (tmp_path / "many").write_text(f"--mb={','.join(['1'] * 2000)} " + "ic1oc1 " * 2000)
    (tmp_path / "ping").write_text("--batch=pong")
    (tmp_path / "pong").write_text("--batch=link")
    (tmp_path / "link").symlink_to("ping")
    with open(tmp_path / "huge", "wb") as sparse:
        sparse.truncate(1 << 36)
    causes = {
        "f0": "over 2000 times",
        "many": "over 5000 problems",
        "ping": "itself",
        "huge": "16 MiB",
    }
    for name, cause in causes.items():
        with pytest.raises(dnn.ArgumentError, match=cause):
            workloads.load(tmp_path / name)


def mangled(seeds, pieces, count):
    rng = random.Random(0)
    for _ in range(count):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(["", *pieces]) + text[at + rng.randint(0, 2) :]
        yield text


PROBLEMS = ['g2mb3ic8oc12ih7oh4kh3sh2ph1dh1n"a*2"', "ic4oc4id5kd3iw9kw2ih3kh1", "mb0ic9oc2ih2"]
PIECES = [*"0123456789" * 3, *"gn_-*\"'\\ \0\u0663\u00df", "ic", "ih", "ow", "kw", "sd", "pw", "dh"]
PIECES += ["9" * 11, "9" * 5000]


def test_any_problem_string_gives_a_layer_or_one_of_our_errors():
    layers = set()
    for text in mangled(PROBLEMS, PIECES, 4000):
        with suppress(dnn.Error):
            layers.add(replace(only(text), name="", count=1))
    assert len(layers) > 150
    for layer in layers:
        with suppress(dnn.Error):  # Its own string may pass a limit, but must mean the same.
            assert only(str(layer)).out_shape == layer.out_shape, layer
        with suppress(dnn.Error):  # What the parser lets by, the operator takes or refuses.
            x, w = (dnn.Spec(shape, "float32") for shape in (layer.x_shape, layer.w_shape))
            assert pose(layer.operator, x, w, **layer.parameters)[0].out.shape == layer.out_shape


def test_any_shape_file_gives_layers_or_one_of_our_errors(tmp_path):
    (tmp_path / "other").write_text("ic2oc2")
    seeds = [f"# note\n--mb=1,2 {PROBLEMS[0]} \\\n --batch=other --reset {PROBLEMS[2]}"]
    pieces = [*PIECES, *"#\n\r=,/~\ufeff\u201c\ud800", "--", "--batch=", "..", "shapes"]
    read = 0
    for text in mangled(seeds, pieces, 500):
        (tmp_path / "shapes").write_bytes(text.encode(errors="surrogatepass"))
        with suppress(dnn.Error), warnings.catch_warnings(action="ignore"):
            read += bool(workloads.load(tmp_path / "shapes"))
    assert read > 50


@pytest.mark.parametrize("dtype", ["f32", "bfloat16", "INT8", "uint8", "u4", "u8:s4:f32"])
def test_cases_give_outputs_that_spread_over_their_range(dtype):
    layer = replace(only("mb3ic16oc24ih9kh3ph1"), residual=True)
    (case,) = pickle.loads(pickle.dumps(workloads.instances([layer], dtype, "NHWC")))
    plan = case.plan()
    y = plan(**case.inputs(plan), out=case.output(plan))
    expected = case.expected()
    assert str(plan.inputs["x"].layout) == "NHWC"
    assert mismatch(y.numpy(), expected, y.dtype) is None
    assert np.array_equal(case.expected([2]), expected[2:])
    _, counts = np.unique(expected.astype(np.float32), return_counts=True)
    assert counts.max() < expected.size / 3
