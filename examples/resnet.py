"""A ResNet built by hand from plans, in float32 and in int8. quickstart.py shows the easy way.

    python examples/resnet.py                                  # ResNet-18, three sample photos
    python examples/resnet.py --model resnet50 --save r50.npz my/*.jpg
    python examples/resnet.py --load r50.npz --device cuda my/*.jpg

Once the photos are quantised, all is defined to the bit. So a saved int8 model prints the same
digest of its logits on every device.
"""

import argparse
import hashlib
import math
import time
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import replacing

# Arrays by name: "<layer>.weight" and "<layer>.bias"; in int8 also "<layer>.weight_scale", and
# "<tensor>.scale" and "<tensor>.zero_point" for the input, each layer's output and the pool's.
Model = dict[str, Any]

FORMAT_VERSION = 1
SIZE, CROP = 224, 0.95
MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
HUB_MODELS = {name: f"timm/{name}.a1_in1k" for name in ("resnet18", "resnet50")}


class ResNet:
    """Takes float32 NHWC images on its device, and gives float32 logits.

    The first call plans each layer. Later calls only launch kernels, with no synchronisation, so
    they can be captured in a CUDA graph. `options` are plugdnn's, such as strategy="profile".
    """

    def __init__(self, model: Model, device: str = "cpu", **options: Any) -> None:
        self.model, self.device, self.options = model, device, options
        self.is_int8 = "input.scale" in model
        self.plans: dict[str, dnn.Plan] = {}
        blocks = {key.partition(".conv1")[0] for key in model if ".conv1." in key}
        self.blocks = sorted(blocks, key=lambda name: [int(n) for n in name[5:].split(".")])

    def __call__(self, images: dnn.Tensor) -> dnn.Tensor:
        x = self.max_pool(self.layer("conv1", self.quantise(images), stride=2))
        for block in self.blocks:
            stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
            shortcut = x
            if f"{block}.downsample.0.weight" in self.model:
                shortcut = self.layer(f"{block}.downsample.0", x, stride, activation=None)
            if f"{block}.conv3.weight" in self.model:
                x = self.layer(f"{block}.conv2", self.layer(f"{block}.conv1", x), stride)
                x = self.layer(f"{block}.conv3", x, z=shortcut)
            else:
                x = self.layer(f"{block}.conv1", x, stride)
                x = self.layer(f"{block}.conv2", x, z=shortcut)
        return self.layer("fc", self.average_pool(x), activation=None)

    def layer(
        self,
        name: str,
        x: dnn.Tensor,
        stride: int = 1,
        z: dnn.Tensor | None = None,
        activation: str | None = "relu",
    ) -> dnn.Tensor:
        """One kernel: the products, the bias, the residual z, ReLU, and rounding to int8."""
        if name not in self.plans:
            w, bias = self.model[f"{name}.weight"], self.model[f"{name}.bias"]
            w_dtype = dnn.qint8(self.model[f"{name}.weight_scale"]) if self.is_int8 else None
            operands = (
                x,
                *(t.to(self.device) for t in (dnn.Tensor(w, dtype=w_dtype), dnn.Tensor(bias))),
            )
            if name == "fc":
                self.plans[name] = dnn.inner_product.plan(*operands, **self.options)
            else:
                self.plans[name] = dnn.conv.plan(
                    *operands, stride=stride, padding=w.shape[-1] // 2, z=z,
                    activation=activation, out_dtype=self.dtype(name), **self.options,
                )  # fmt: skip
        y: dnn.Tensor = self.plans[name](x, z=z)
        return y

    def dtype(self, tensor: str) -> dnn.DType:
        if not self.is_int8:
            return dnn.float32
        return dnn.quint8(self.model[f"{tensor}.scale"], self.model[f"{tensor}.zero_point"])

    def quantise(self, images: dnn.Tensor) -> dnn.Tensor:
        if self.is_int8 and "input" not in self.plans:
            self.plans["input"] = dnn.relayout.plan(images, dtype=self.dtype("input"))
        return self.plans["input"](images) if self.is_int8 else images

    # Your own code may run between plans. NumPy's functions pool here, for CuPy arrays too.

    def max_pool(self, x: dnn.Tensor) -> dnn.Tensor:
        """3x3 with stride 2, over rows and then over columns. Levels order as their values do."""
        rows = np.maximum(x.array[:, ::2], x.array[:, 1::2])
        np.maximum(rows[:, 1:], x.array[:, 1:-1:2], out=rows[:, 1:])
        pooled = np.maximum(rows[:, :, ::2], rows[:, :, 1::2])
        np.maximum(pooled[:, :, 1:], rows[:, :, 1:-1:2], out=pooled[:, :, 1:])
        return dnn.Tensor(pooled, "NHWC", x.dtype)

    def average_pool(self, x: dnn.Tensor) -> dnn.Tensor:
        if not self.is_int8:
            return dnn.Tensor(x.array.mean((1, 2)))
        # Means are far smaller than peaks, so they get a finer scale: a whole number of sum steps.
        step = float(x.dtype.scale) / math.prod(x.shape[2:])
        divisor = math.ceil(float(self.model["pool.scale"]) / step)
        sums = x.array.sum((1, 2), dtype=np.int32)
        levels = np.minimum((sums + divisor // 2) // divisor, 255).astype(np.uint8)
        return dnn.Tensor(levels, dtype=dnn.quint8(step * divisor))


def load_float(source: str) -> Model:
    """timm's or torchvision's weights, each batch norm folded into the convolution before it."""
    from huggingface_hub import hf_hub_download
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if repository := HUB_MODELS.get(source.lower().replace("-", "")):
        source = hf_hub_download(repository, "model.safetensors")
    try:
        state = {name: array.astype(np.float32) for name, array in load_file(source).items()}
    except (OSError, SafetensorError) as error:
        raise ValueError(
            f"{source} is not {', '.join(HUB_MODELS)} or a .safetensors file ({error})"
        ) from None
    model = {"fc.weight": state["fc.weight"], "fc.bias": state["fc.bias"]}
    for key, weight in state.items():
        if weight.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
            model[key] = weight * gain[:, None, None, None]
            model[f"{name}.bias"] = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
    return model


class Calibration(ResNet):
    """Runs a float model once, and builds its int8 model from the ranges that it sees."""

    def quantised(self, images: dnn.Tensor) -> Model:
        self.int8: Model = {"format_version": FORMAT_VERSION}
        self.scales: dict[dnn.Tensor, float] = {}
        self(self.observe("input", images))
        return self.int8

    def observe(self, name: str, x: dnn.Tensor) -> dnn.Tensor:
        low, high = min(float(x.array.min()), 0), max(float(x.array.max()), 1e-6)
        self.scales[x] = scale = (high - low) / 255
        self.int8 |= {f"{name}.scale": scale, f"{name}.zero_point": round(-low / scale)}
        return x

    def layer(self, name: str, x: dnn.Tensor, *args: Any, **kwargs: Any) -> dnn.Tensor:
        w, bias, x_scale = self.model[f"{name}.weight"], self.model[f"{name}.bias"], self.scales[x]
        # One scale for each output channel, coarse enough that its bias fits in int32.
        peaks = np.abs(w).reshape(len(w), -1).max(1)
        w_scale = np.maximum(peaks / 127, np.abs(bias) / (x_scale * 2**30) + 1e-20)
        self.int8[f"{name}.weight_scale"] = w_scale
        self.int8[f"{name}.weight"] = dnn.relayout(w, dtype=dnn.qint8(w_scale)).numpy()
        if name == "fc":  # Its input's scale is settled when it runs, so its bias stays in float.
            self.int8["fc.bias"] = bias
        else:
            self.int8[f"{name}.bias"] = np.rint(bias / (x_scale * w_scale)).astype(np.int32)
        return self.observe(name, super().layer(name, x, *args, **kwargs))

    def max_pool(self, x: dnn.Tensor) -> dnn.Tensor:
        self.scales[pooled := super().max_pool(x)] = self.scales[x]
        return pooled

    def average_pool(self, x: dnn.Tensor) -> dnn.Tensor:
        return self.observe("pool", super().average_pool(x))


def load_int8(path: str) -> Model:
    with open(path, "rb") as file:
        model: Model = dict(np.load(path)) if zipfile.is_zipfile(file) else {}
    if model.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} is not an int8 model of format {FORMAT_VERSION}, as --save writes"
        )
    return model


def load_photos(path: str) -> Any:
    """uint8 (N, 224, 224, 3), from an image file or from an .npy file of such an array."""
    if path.lower().endswith(".npy"):
        photos = np.load(path)
        if photos.dtype != np.uint8 or photos.shape[-3:] != (SIZE, SIZE, 3) or not photos.size:
            raise ValueError(
                f"{path} must hold uint8 (N, {SIZE}, {SIZE}, 3), as --save-photos writes"
            )
        return photos.reshape(-1, SIZE, SIZE, 3)
    from PIL import Image, ImageOps

    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    side = min(photo.size) * CROP
    left, top = (photo.width - side) / 2, (photo.height - side) / 2
    box = (left, top, left + side, top + side)
    return np.asarray(photo.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box))[None]


def sample_photos() -> list[str]:
    from importlib.resources import files

    return [str(files("skimage") / "data" / n) for n in ("chelsea.png", "coffee.png", "rocket.jpg")]


def normalise(photos: Any, device: str) -> dnn.Tensor:
    return dnn.Tensor((photos / np.float32(255) - MEAN) / STD, "NHWC").to(device)


def report(network: ResNet, images: dnn.Tensor, names: list[str]) -> None:
    network(images).numpy()  # The first call plans.
    start = time.perf_counter()
    logits = network(images).numpy()
    milliseconds = 1e3 * (time.perf_counter() - start)
    print(f"{'int8' if network.is_int8 else 'float32'} on {images.device}: {milliseconds:.1f} ms")
    for name, row in zip(names, logits, strict=True):
        print(f"  {name}: top classes", *np.argsort(-row, kind="stable")[:5])
    steps = Counter(step.split(":")[0] for plan in network.plans.values() for step in plan.steps)
    print("  algorithms:", ", ".join(f"{name} x{count}" for name, count in steps.most_common()))
    if network.is_int8:
        print("  logits digest:", hashlib.sha256(logits.tobytes()).hexdigest()[:16])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", nargs="*", help="image or .npy files; int8 is calibrated on them")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model", default="resnet18", help="resnet18, resnet50 or a .safetensors file"
    )
    source.add_argument("--load", metavar="FILE", help="run only this saved int8 model")
    parser.add_argument("--save", metavar="FILE", help="save the int8 model")
    parser.add_argument("--save-photos", metavar="FILE.npy", help="save the cropped photos")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    args = parser.parse_args()
    try:
        files = [(Path(path).stem, load_photos(path)) for path in args.photos or sample_photos()]
        names = [n + f"[{i}]" * (len(each) > 1) for n, each in files for i in range(len(each))]
        photos = np.concatenate([each for _, each in files])
        images = normalise(photos, args.device)
        if args.load:
            int8 = load_int8(args.load)
        else:
            model = load_float(args.model)
            report(ResNet(model, args.device), images, names)
            int8 = Calibration(model, args.device).quantised(images)
        report(ResNet(int8, args.device), images, names)
        if args.save:
            with replacing(args.save) as file:
                np.savez(file, **int8)
        if args.save_photos:
            with replacing(args.save_photos.removesuffix(".npy") + ".npy") as file:
                np.save(file, photos)
    except KeyError as error:
        parser.exit(1, f"error: the model has no {error}. Use a ResNet with timm's names.\n")
    except (OSError, ValueError, dnn.Error) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
