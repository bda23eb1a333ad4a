"""What int8 costs trained classifiers in accuracy, and what it gains in speed, on one core.

    accuracy.py PHOTOS [MODEL ...] [--quantisers plugdnn onnxruntime nncf] [--scored N]

A photo's ImageNet class is the number that its file or its folder is named by. With other names, as
in n01440764/, it is the folder's place in alphabetical order. 64 photos calibrate, and the others
are scored. A model is one of timm's, or with a slash in its name one of transformers'. Every
quantiser gets the same ONNX file, and its default settings.
"""

import argparse
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import plugdnn as dnn

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["CI"] = "true"  # OpenVINO and NNCF then send no telemetry, and store no consent.

MODELS = (
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "mobilenetv2_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet50.a1_in1k",
    "convnext_tiny.fb_in1k",
    "google/vit-base-patch16-224",
)
SIZE = 224
Classifier = Callable[[Any], Any]
Quantised = tuple[Classifier, str]  # with the share of int8, if it says


def labelled_photos(folder: Path) -> list[tuple[Path, int]]:
    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg", ".png"))
    folders = sorted({file.parent for file in files})
    if len(folders) == 1 and all(file.stem.isdecimal() for file in files):
        return [(file, int(file.stem)) for file in files]
    if len(folders) > 1 and all(each.name.isdecimal() for each in folders):
        return [(file, int(file.parent.name)) for file in files]
    if len(folders) == 1000:
        return [(file, folders.index(file.parent)) for file in files]
    raise SystemExit(f"{folder} has no photos named by class. See --help.")


def evenly(items: Sequence[Any], count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[place * len(items) // count] for place in range(count)]


def exported(name: str, cache: Path) -> tuple[Path, Any]:
    """The ONNX file, and the mean and deviation of its pixels."""
    file = cache / f"{name.replace('/', '--')}.onnx"
    if not file.with_suffix(".json").exists():
        import torch

        if "/" in name:
            import transformers

            model = transformers.AutoModelForImageClassification.from_pretrained(name)
            processor = transformers.AutoImageProcessor.from_pretrained(name)
            statistics = processor.image_mean, processor.image_std
        else:
            import timm

            model = timm.create_model(name, pretrained=True, exportable=True)
            statistics = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
        example, axes = (torch.zeros(2, 3, SIZE, SIZE),), {"x": {0: "batch"}}
        torch.onnx.export(
            model.eval(), example, file, dynamo=False, input_names=["x"], dynamic_axes=axes
        )
        file.with_suffix(".json").write_text(json.dumps(statistics))
    return file, np.float32(json.loads(file.with_suffix(".json").read_text()))


def images(photos: Sequence[tuple[Path, int]], statistics: Any) -> Iterator[Any]:
    """Batches of one, since NNCF takes each batch for a sample."""
    for file, _ in photos:
        image = ImageOps.fit(ImageOps.exif_transpose(Image.open(file)).convert("RGB"), (SIZE, SIZE))
        normal = (np.asarray(image, np.float32) / 255 - statistics[0]) / statistics[1]
        yield np.ascontiguousarray(normal.transpose(2, 0, 1)[None])


def by_plugdnn(file: Path, calibration: list[Any]) -> Quantised:
    int8 = dnn.quantize(dnn.load(file), [np.concatenate(calibration)])
    file.with_suffix(".txt").write_text(f"{int8.report}\n")
    return int8, f"{int8.report.int8_share:.0%}"


def by_onnxruntime(file: Path, calibration: list[Any]) -> Quantised:
    """With a scale for each channel, and unsigned weights, whose sums never saturate."""
    import onnxruntime
    from onnxruntime import quantization

    feeds = ({"x": x} for x in calibration)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    unsigned, result = quantization.QuantType.QUInt8, file.with_suffix(".onnxruntime")
    quantization.quantize_static(
        file, result, reader, per_channel=True, activation_type=unsigned, weight_type=unsigned
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(result, options)
    return lambda x: session.run(None, {"x": x})[0], ""


def by_nncf(file: Path, calibration: list[Any]) -> Quantised:
    import nncf
    import openvino

    core = openvino.Core()
    kind = nncf.ModelType.TRANSFORMER if "vit" in file.name else None
    model = core.read_model(file)
    model.reshape([1, 3, SIZE, SIZE])
    model = nncf.quantize(model, nncf.Dataset(calibration), model_type=kind)
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1})
    return lambda x: compiled(x)[0], ""


def classify(classifier: Classifier, batches: Iterator[Any]) -> Any:
    """For each photo, its class and the CPU time that it took."""
    results = []
    for x in batches:
        start = time.process_time()
        results.append((classifier(x).argmax(), time.process_time() - start))
    return np.array(results).T


def main() -> None:
    quantisers = {"plugdnn": by_plugdnn, "onnxruntime": by_onnxruntime, "nncf": by_nncf}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quantisers", nargs="+", choices=quantisers, default=["plugdnn"])
    parser.add_argument("--calibration", type=int, default=64, help="the number of photos")
    parser.add_argument("--scored", type=int, default=1 << 30, help="score at most so many photos")
    parser.add_argument("--cache", type=Path, help="where to keep models, reports, float results")
    arguments = parser.parse_intermixed_args()
    photos = labelled_photos(arguments.photos)
    seen = evenly(photos, arguments.calibration)
    scored = evenly([photo for photo in photos if photo not in seen], arguments.scored)
    if not scored:
        parser.error(f"it needs more than {arguments.calibration} photos; got {len(photos)}")
    labels = np.array([label for _, label in scored])
    key = hashlib.sha256(repr(scored).encode()).hexdigest()[:8]

    print(f"{len(scored)} photos are scored.\n")
    print("| Model | Quantiser | Top-1 | Same class | int8 | ms | Seconds to quantise |")
    print("|-|-|-|-|-|-|-|")
    with tempfile.TemporaryDirectory() as scratch, dnn.options(threads=1):
        (cache := arguments.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in arguments.models:
            file, statistics = exported(name, cache)
            if not (floats := file.with_suffix(f".{key}.npy")).exists():
                np.save(floats, classify(dnn.load(file), images(scored, statistics)))
            expected, times = np.load(floats)
            top1, ms = np.mean(expected == labels), np.median(times) * 1e3
            print(f"| {name} | float | {top1:.1%} | | | {ms:.1f} | |", flush=True)
            for quantiser in arguments.quantisers:
                calibration, start = list(images(seen, statistics)), time.process_time()
                classifier, share = quantisers[quantiser](file, calibration)
                seconds = time.process_time() - start
                classes, times = classify(classifier, images(scored, statistics))
                print(
                    f"| | {quantiser} | {np.mean(classes == labels):.1%} | "
                    f"{np.mean(classes == expected):.1%} | {share} | "
                    f"{np.median(times) * 1e3:.1f} | {seconds:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
