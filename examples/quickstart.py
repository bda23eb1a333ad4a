"""Quantise a trained ResNet-18, save it, load it again, and classify photos by name.

    python examples/quickstart.py                            # three sample photos
    python examples/quickstart.py --device cuda my/*.jpg

This is what `make run` runs. It needs the `example` extra, and downloads 47 MB the first time.
PyTorch would take minutes to install, so the network is written here as an ONNX file. With a file
of your own, start at `dnn.load`. From PyTorch, see classify.py.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from onnx import helper, numpy_helper
from resnet import MEAN, SIZE, STD, load_float, load_photos

import plugdnn as dnn
from plugdnn.backend import median_seconds, printable

SAMPLES = Path(str(files("skimage") / "data"))
SHOWN = "chelsea.png", "coffee.png", "motorcycle_left.png"
FOR_CALIBRATION = (
    "astronaut.png", "brick.png", "camera.png", "coins.png", "grass.png", "ihc.png", "retina.jpg",
    "rocket.jpg",
)  # fmt: skip


def resnet18() -> onnx.ModelProto:
    """It takes (batch, 3, SIZE, SIZE) normalised pixels, and gives each class's probability."""
    weights, nodes = load_float("resnet18"), []

    def node(op: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(name: str, x: str, stride: int = 1) -> str:
        pads = [weights[f"{name}.weight"].shape[-1] // 2] * 4
        inputs = x, f"{name}.weight", f"{name}.bias"
        return node("Conv", name, *inputs, strides=[stride] * 2, pads=pads)

    def relu(x: str) -> str:
        return node("Relu", f"{x}.relu", x)

    x = relu(conv("conv1", "images", 2))
    x = node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        shortcut = conv(f"{block}.downsample.0", x, stride) if stride == 2 else x
        x = conv(f"{block}.conv2", relu(conv(f"{block}.conv1", x, stride)))
        x = relu(node("Add", block, x, shortcut))
    x = node("Flatten", "flatten", node("GlobalAveragePool", "pool", x))
    node("Softmax", "scores", node("Gemm", "fc", x, "fc.weight", "fc.bias", transB=1))

    images, scores = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in [("images", ("batch", 3, SIZE, SIZE)), ("scores", ("batch", 1000))]
    )
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "resnet18", [images], [scores], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def class_names() -> list[str]:
    """ImageNet's. timm keeps them in its code, so these come from another publisher's ResNet."""
    config = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())
    return [config["id2label"][str(index)].partition(",")[0] for index in range(1000)]


def pixels(photo: Path) -> Any:
    return ((load_photos(str(photo)) / np.float32(255) - MEAN) / STD).transpose(0, 3, 1, 2)


def calibration_batches() -> Iterator[Any]:
    """Enough for a demonstration. For real use, take about 64 photos that are typical of yours."""
    for name in FOR_CALIBRATION:
        image = pixels(SAMPLES / name)
        yield np.concatenate([image, image[..., ::-1]])


def demonstrate(photos: list[Path], device: str, folder: Path) -> None:
    images = [pixels(photo) for photo in photos]

    print("Fetching a trained ResNet-18", flush=True)
    names = class_names()
    onnx.save(resnet18(), folder / "resnet18.onnx")
    model = dnn.load(folder / "resnet18.onnx", device)

    print(f"Quantising it on {model.device}", flush=True)
    int8 = dnn.quantize(model, calibration_batches())
    print(int8.report)
    int8.save(file := folder / "resnet18.safetensors")
    print(f"\nSaved it in {file.stat().st_size / 1e6:.1f} MB, and loaded it again", flush=True)
    int8 = dnn.load(file, device)

    for photo, image in zip(photos, images, strict=True):
        for scores in int8(image):
            print(f"  {printable(photo.name)}: {names[scores.argmax()]} ({scores.max():.0%})")
    calls = [partial(each, images[0][:1]) for each in (model, int8)]
    in_float, in_int8 = (1e3 * seconds for seconds in median_seconds(calls, rounds=21))
    print(f"One photo takes {in_float:.1f} ms in float32, and {in_int8:.1f} ms in int8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path, nargs="*", default=[SAMPLES / name for name in SHOWN])
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    args = parser.parse_args()
    disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory() as folder:
            demonstrate(args.photos, args.device, Path(folder))
    except (dnn.Error, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
