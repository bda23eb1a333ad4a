"""MobileNetV3-small, which one range for each tensor ruins. The first run downloads its weights."""

from importlib.resources import files

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

import plugdnn as dnn
from graph_support.quantizing import apply, batched, model_of
from plugdnn.graph import ops

BLOCKS = ("0.0", "1.0", "1.1", "2.0", "2.1", "2.2", "3.0", "3.1", "4.0", "4.1", "4.2")
STRIDED = ("0.0", "1.0", "2.0", "4.0")


def mobilenet():
    state = load_file(hf_hub_download("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors"))

    def layer(x, name, norm=None, activation="identity", stride=1):
        w, bias = state[f"{name}.weight"], state.get(f"{name}.bias")
        if norm:
            gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
            w = w * gain[:, None, None, None]
            bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
        window = {"stride": stride, "padding": w.shape[2] // 2, "groups": x.shape[1] // w.shape[1]}
        y = ops.make("conv", None, name, x=x, w=ops.constant(w), bias=ops.constant(bias), **window)
        return y if activation == "identity" else apply(f"{activation}(x0)", y)

    def mean(x):
        return ops.reduce(x, "mean", (2, 3), keepdims=True)

    x = layer(batched(3, 224, 224), "conv_stem", "bn1", "hardswish", 2)
    for block in BLOCKS:
        y, name, activation = x, f"blocks.{block}", "relu" if block < "2" else "hardswish"
        norms = iter(f"{name}.bn{number}" for number in (1, 2, 3))
        if block != "0.0":
            y = layer(y, f"{name}.conv_pw", next(norms), activation)
        y = layer(y, f"{name}.conv_dw", next(norms), activation, 1 + (block in STRIDED))
        if f"{name}.se.conv_reduce.weight" in state:
            gate = layer(mean(y), f"{name}.se.conv_reduce", None, "relu")
            y = apply("x0 * x1", y, layer(gate, f"{name}.se.conv_expand", None, "hardsigmoid"))
        y = layer(y, f"{name}.conv_pw{'l' * (block != '0.0')}", next(norms))
        x = apply("x0 + x1", x, y) if x.shape == y.shape else y
    x = mean(layer(x, "blocks.5.0.conv", "blocks.5.0.bn1", "hardswish"))
    x = ops.reshape(layer(x, "conv_head", None, "hardswish"), (-1, 1024))
    w, bias = (ops.constant(state[f"classifier.{part}"]) for part in ("weight", "bias"))
    return model_of(ops.make("inner_product", None, "classifier", x=x, w=w, bias=bias))


def crops(rng, names, count):
    found = []
    for name in names * (count // len(names)):
        photo = Image.open(str(files("skimage") / "data" / name)).convert("RGB")
        side = min(photo.size) * rng.uniform(0.7, 1)
        left, top = ((size - side) * rng.random() for size in photo.size)
        found.append(photo.resize((224, 224), box=(left, top, left + side, top + side)))
    normal = (np.stack(found) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return normal.astype(np.float32).transpose(0, 3, 1, 2)


def test_it_keeps_its_classes(rng):
    model, scored = mobilenet(), ["chelsea.png", "coffee.png"]
    seen = crops(rng, [*scored, "rocket.jpg", "astronaut.png"], 16)
    int8, x = dnn.quantize(model, [seen]), crops(rng, scored, 20)
    expected, actual = model(x), int8(x)
    assert {285, 967} <= set(expected.argmax(1))  # Egyptian cat and espresso
    assert np.mean(actual.argmax(1) == expected.argmax(1)) >= 0.9
    assert int8.report.int8_share > 0.5 and int8.report.error <= int8.report.tolerance
