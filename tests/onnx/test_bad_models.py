"""A malformed or oversized model gets a message that names the cause."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node

import plugdnn as dnn
from plugdnn import workloads
from plugdnn.cli import main
from plugdnn.onnx import reading

OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
CONV = make_node("Conv", "xw", "y")


@pytest.fixture
def save(model_of, tmp_path):
    def saved(*nodes, functions=(), **constants):
        constants = {"w": np.ones((4, 4, 1, 1), np.float32)} | constants
        model = model_of(nodes, {"x": np.ones((1, 4, 8, 8), np.float32)}, constants)
        model.opset_import.append(OPSETS[1])
        model.functions.extend(functions)
        onnx.save(model, path := tmp_path / "model.onnx")
        return path

    return saved


def status(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"strides": [1]}, "strides needs 2 integers"),
        ({"strides": [0, 0]}, "strides must be at least 1"),
        ({"strides": 2}, "strides must be of type ints"),
        ({"dilations": [1.5, 1.0]}, "dilations must be of type ints"),
        ({"pads": [1, 1]}, "pads needs 4 integers"),
        ({"group": 0}, "group must be positive"),
        ({"group": 3}, "divide 4"),
        ({"auto_pad": "SAME"}, "auto_pad must be one of"),
        ({"kernel_shape": [3, 3]}, "kernel_shape is [3, 3]"),
    ],
)
def test_a_bad_attribute_is_named(save, capsys, operator, attributes, cause):
    assert status("explain", save(make_node(operator, "xw", "y", "n\x1b", **attributes))) == 2
    error = capsys.readouterr().err
    assert cause in error and rf"node n\x1b ({operator})" in error


def test_a_name_cannot_add_lines_or_be_bytes(save, capsys):
    path = save(make_node("Conv", "xw", "y", "a\ntotal"))
    assert status("explain", path) == 0 and capsys.readouterr().out.startswith(r"a\ntotal: ")
    path.write_bytes(path.read_bytes().replace(b"total", b"\xffotal"))
    assert status("explain", path, "--json") == 0


def test_a_damaged_file_is_read_or_refused(save):
    nodes = [
        make_node("Constant", [], "s", value=numpy_helper.from_array(np.float32(1))),
        make_node("Conv", "xw", "a", pads=[1] * 4, strides=[2, 2], group=1),
        make_node("QuantizeLinear", "asz", "b"),
        make_node("QLinearConv", "bszqszsz", "c"),
        make_node("Reshape", "cr", "d"),
        make_node("MatMulInteger", "dm", "y"),
    ]
    levels = {"z": np.uint8(1), "q": np.ones((2, 4, 1, 1), "u1"), "m": np.ones((25, 1), "u1")}
    path = save(*nodes, r=np.array([-1, 25]), **levels)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    assert len(workloads.load(path)) == 3
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice((0, 1, 2, rng.randrange(256)))
        path.write_bytes(damaged)
        refused += (code := status("explain", path, "--json", "--algo", "reference.*")) == 2
        assert code in (0, 2)
    assert 0 < refused < 150


def call(level, source, target, **attributes):
    return make_node(f"F{level}", source, target, domain="own", **attributes)


def function(level, *nodes, attributes=()):
    return helper.make_function("own", f"F{level}", "a", "c", nodes, OPSETS, attributes)


def doubling(levels, *innermost):
    return [function(0, *innermost, make_node("Relu", "a", "c"))] + [
        function(n + 1, call(n, "a", "b"), call(n, "b", "c")) for n in range(levels)
    ]


def test_functions_within_the_limits_are_read(save):
    path = save(call(4, "x", "t"), make_node("Conv", "tw", "y"), functions=doubling(4))
    assert len(workloads.load(path)) == 1


def test_functions_that_double_at_each_level_are_refused(save):
    with pytest.raises(dnn.ArgumentError, match="over 100000 nodes"):
        workloads.load(save(call(26, "x", "y"), functions=doubling(26)))


def test_so_are_those_that_double_a_graph_passed_to_them(save):
    def branching():
        node = make_node("If", "a", "c")
        for name in "then_branch", "else_branch":
            node.attribute.add(name=name, ref_attr_name="body", type=onnx.AttributeProto.GRAPH)
        return node

    body = helper.make_graph([branching()], "twice", [], [])
    functions = [function(0, branching(), attributes=["body"])] + [
        function(n + 1, call(n, "a", "c", body=body), attributes=["body"]) for n in range(15)
    ]
    leaf = helper.make_graph([make_node("Relu", "x", "r")] * 8, "leaf", [], [])
    with pytest.raises(dnn.ArgumentError, match=r"over 100000 nodes|over 32 deep"):
        workloads.load(save(call(15, "x", "y", body=leaf), functions=functions))


def test_so_are_those_that_copy_a_large_constant(save, monkeypatch):
    monkeypatch.setattr(reading, "MOST_INLINED_BYTES", 1 << 20)
    constant = make_node("Constant", [], "k", value=numpy_helper.from_array(np.ones(1 << 12)))
    with pytest.raises(dnn.ArgumentError, match="Pass large constants"):
        workloads.load(save(call(6, "x", "y"), functions=doubling(6, constant)))


def test_a_function_that_calls_itself_is_refused(save):
    with pytest.raises(dnn.ArgumentError, match="calls itself"):
        workloads.load(save(call(0, "x", "y"), functions=[function(0, call(0, "a", "c"))]))


def test_a_file_over_the_limit_is_not_read(tmp_path):
    with (path := tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(reading.MOST_FILE_BYTES + 1)
    with pytest.raises(dnn.ArgumentError, match="over 2 GiB"):
        workloads.load(path)


def test_a_loop_is_not_run(save):
    body = onnx.parser.parse_graph(
        "body (int64 i, bool go) => (bool again, int64 each) "
        "{ again = Identity(go) each = Identity(i) }"
    )
    loop = make_node("Loop", "ng", "e", body=body)
    assert len(workloads.load(save(loop, CONV, n=np.int64(1 << 60), g=np.True_))) == 1
