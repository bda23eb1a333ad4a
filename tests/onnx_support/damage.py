"""Random changes to an ONNX model, and to the graph and the tensors of a model file."""

import json
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

INTEGERS = -(2**63), -(2**31), -5, -2, -1, 0, 0, 1, 2, 3, 7, 2**31, 2**40, 2**63 - 1
REALS = -1.0, 0.0, 1e-45, 0.5, 3e38, math.inf, -math.inf, math.nan
DTYPES = "float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"
QUANTISED = "qint8", "quint8", "qint4", "quint4", "qint32", "qfloat8_e4m3", "qfloat8_e5m2"
JUNK = (
    *INTEGERS, 1 << 70, 0.5, None, True, "", "\x1b[2J", "d0", "conv", "bfloat16",
    *DTYPES, [], [0], [[1, 1]], {}, {"float": "nan"},
    {"sum": [[1, "d0"]]}, {"sum": [[1, ["floor_div", 1, 0]]]},
    *({"name": name, "scale": 1, "zero_point": 0} for name in QUANTISED), *QUANTISED,
)  # fmt: skip


def damaged_array(draw, array):
    match draw.randrange(4):
        case 0:
            return array.astype(draw.choice(DTYPES))
        case 1:
            return np.resize(array, [draw.randrange(4) for _ in range(draw.randrange(4))])
    array, values = array.copy(), REALS if array.dtype.kind == "f" else INTEGERS
    if array.size:
        array.flat[draw.randrange(array.size)] = np.array(draw.choice(values)).astype(array.dtype)
    return array


def damage_onnx(draw, model):
    graph, choice = model.graph, draw.random()
    node = draw.choice(graph.node)
    if choice < 0.35 and graph.initializer:
        tensor = draw.choice(graph.initializer)
        array = damaged_array(draw, numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    elif choice < 0.45:
        names = ["", *(name for each in graph.node for name in each.input)]
        node.input[draw.randrange(len(node.input))] = draw.choice(names)
    elif choice < 0.55:
        draw.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = draw.choice(INTEGERS)
    else:
        _damage_attribute(draw, node, model.opset_import[0].version)


def _damage_attribute(draw, node, opset):
    types = {each.name: each.type for each in node.attribute}
    if onnx.defs.has(node.op_type, opset, node.domain):
        attributes = onnx.defs.get_schema(node.op_type, opset, node.domain).attributes
        types = {name: int(each.type) for name, each in attributes.items()}
    if not types:
        return
    name, kinds = draw.choice(sorted(types)), onnx.AttributeProto
    old = [each for each in node.attribute if each.name == name]
    ints = list(old[0].ints) if old and old[0].ints else [1] * draw.randint(1, 4)
    ints[draw.randrange(len(ints))] = draw.choice(INTEGERS)
    values = {kinds.INT: draw.choice(INTEGERS), kinds.FLOAT: draw.choice(REALS), kinds.INTS: ints}
    values[kinds.STRING] = draw.choice(["", "linear", "VALID", "a...a,b->", b"\xff"])
    is_typed = types[name] in values and draw.random() < 0.9
    for each in old:
        node.attribute.remove(each)
    value = values[types[name] if is_typed else draw.choice([*values])]
    node.attribute.append(helper.make_attribute(name, value))


def damaged_document(draw, content):
    if content.tensors and draw.random() < 0.2:
        name = draw.choice(sorted(content.tensors))
        changed = {name: damaged_array(draw, content.tensors[name])}
        return content._replace(tensors=content.tensors | changed)
    parsed = json.loads(content.text)
    places = list(_places(parsed))
    (container, key), choice = draw.choice(places), draw.random()
    if choice < 0.1:
        del container[key]
    elif choice < 0.2 and isinstance(container, list):
        draw.shuffle(container)
    elif choice < 0.5:  # A value from a like place is most often taken.
        container[key] = json.loads(json.dumps(draw.choice([c[k] for c, k in places if k == key])))
    elif choice < 0.7 and type(container[key]) is int:
        container[key] += draw.choice([-2, -1, 1, 2])
    else:
        container[key] = draw.choice(JUNK)
    return content._replace(text=json.dumps(parsed))


def _places(value):
    """Every (container, key) in some JSON."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
