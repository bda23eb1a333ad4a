"""What int8 costs trained classifiers in accuracy, and what it gains in speed, on one core.

    accuracy.py PHOTOS [MODEL ...] [--quantisers plugdnn onnxruntime nncf] [--plot FILE]

A photo's ImageNet class is the number that its file or its folder is named by. With other names, as
in n01440764/, it is the folder's place in alphabetical order. 64 photos calibrate, and the others
are scored. A model is one of timm's, or with a slash in its name one of transformers'. Every
quantiser gets the same ONNX file, and the settings that its manual advises. What is in the cache is
not made again, but the times of a model are always measured anew, in turns.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

import plugdnn as dnn
from plugdnn.backend import median_seconds

# No telemetry. OpenVINO and NNCF opt out under CI, and use a stub if the client cannot be imported.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "CI": "true", "NNCF_CI": "1"}
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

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


def by_plugdnn(file: Path, calibration: list[Any], to: Path, dtype: str = "int8") -> None:
    dnn.quantize(dnn.load(file), [np.concatenate(calibration)], dtype=dtype).save(to)


def by_onnxruntime(file: Path, calibration: list[Any], to: Path) -> None:
    """Static for convolutions, dynamic for transformers. Without VNNI, its sums can saturate."""
    from onnxruntime import quantization

    quantization.quant_pre_process(file, to, skip_symbolic_shape=True)
    if is_transformer(file):
        quantization.quantize_dynamic(to, to, op_types_to_quantize=["MatMul"], per_channel=True)
        return
    feeds = ({"x": x} for x in calibration)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(to, to, reader, per_channel=True, activation_type=unsigned)


def by_nncf(file: Path, calibration: list[Any], to: Path) -> None:
    import nncf
    import openvino

    nncf.disable_logging()
    kind = nncf.ModelType.TRANSFORMER if is_transformer(file) else None
    model = openvino.Core().read_model(file)
    model.reshape([1, 3, SIZE, SIZE])
    model = nncf.quantize(model, nncf.Dataset(calibration), model_type=kind)
    openvino.save_model(model, to, compress_to_fp16=False)


def is_transformer(file: Path) -> bool:
    import onnx

    return any(node.op_type == "Softmax" for node in onnx.load(file).graph.node)


def on_onnxruntime(file: Path) -> Classifier:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    return lambda x: session.run(None, {"x": x})[0]


def on_openvino(file: Path) -> Classifier:
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    compiled = openvino.Core().compile_model(file, "CPU", settings)
    return lambda x: compiled(x)[0]


class Quantiser(NamedTuple):
    quantise: Callable[[Path, list[Any], Path], None]
    load: Callable[[Path], Classifier]
    suffix: str


QUANTISERS = {
    "plugdnn": Quantiser(by_plugdnn, dnn.load, "safetensors"),
    "float8": Quantiser(partial(by_plugdnn, dtype="float8"), dnn.load, "safetensors"),
    "nncf": Quantiser(by_nncf, on_openvino, "xml"),
    "onnxruntime": Quantiser(by_onnxruntime, on_onnxruntime, "onnx"),
}


class Row(NamedTuple):
    classifier: Classifier
    scores: Any  # (photos, classes)
    seconds: float  # of CPU time to quantise


def float_row(file: Path, key: str, scored: Iterator[Any]) -> Row:
    model = dnn.load(file)
    if not (results := file.with_suffix(f".{key}.npy")).exists():
        np.save(results, np.concatenate([model(x) for x in scored]))
    return Row(model, np.load(results), 0)


def int8_row(file: Path, key: str, name: str, seen: Iterator[Any], scored: Iterator[Any]) -> Row:
    quantise, load, suffix = QUANTISERS[name]
    to, results = (file.with_suffix(f".{key}.{name}.{each}") for each in (suffix, "npz"))
    if results.exists():
        with np.load(results) as found:
            return Row(load(to), found["scores"], float(found["seconds"]))
    calibration, start = list(seen), time.process_time()
    quantise(file, calibration, to)
    seconds, classifier = time.process_time() - start, load(to)
    scores = np.concatenate([classifier(x) for x in scored])
    np.savez(results, scores=scores, seconds=seconds)
    return Row(classifier, scores, seconds)


def distance(a: Any, b: Any) -> float:
    """The mean total variation distance between probabilities, which is less noisy than top-1."""
    p, q = (np.exp(each - np.logaddexp.reduce(each, 1, keepdims=True)) for each in (a, b))
    return float(np.abs(p - q).sum(1).mean() / 2)


def print_rows(model: str, rows: dict[str, Row], labels: Any, x: Any) -> None:
    calls = [partial(row.classifier, x) for row in rows.values()]
    times = median_seconds(calls, seconds=1, prepare=lambda index: calls[index]())
    expected = rows["float"].scores
    was_right = expected.argmax(1) == labels
    for (name, row), seconds in zip(rows.items(), times, strict=True):
        classes, report = row.scores.argmax(1), getattr(row.classifier, "report", None)
        top1, ms = f"{np.mean(classes == labels):.1%}", f"{seconds * 1e3:.1f}"
        if name == "float":
            print(f"| {model} | float | {top1} | | | | | {ms} | |")
            continue
        share = f"{report.int8_share + report.float8_share:.0%}" if report else ""
        changes = (classes == labels).astype(int) - was_right
        lost, won, same = sum(changes < 0), sum(changes > 0), classes == expected.argmax(1)
        print(
            f"| | {name} | {top1} | {lost}, {won} | {same.mean():.1%} | "
            f"{distance(row.scores, expected):.3f} | {share} | {ms} | {row.seconds:.0f} |",
            flush=True,
        )


def plot(models: Sequence[str], distances: dict[str, list[float]], path: Path) -> None:
    from matplotlib import pyplot

    figure, panel = pyplot.subplots(figsize=(8, 1.5 + 0.35 * len(models)), layout="constrained")
    for (name, values), marker in zip(distances.items(), "os^D", strict=False):
        panel.plot(values, [model.split(".")[0] for model in models], marker, label=name)
    panel.set_xscale("log")
    panel.xaxis.set_major_formatter("{x:g}")
    panel.set_xlabel("Distance from the float model's probabilities (less is better)")
    panel.grid(axis="y")
    panel.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(distances))
    figure.savefig(path, facecolor="white")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quantisers", nargs="+", choices=QUANTISERS, default=["plugdnn"])
    parser.add_argument("--calibration", type=int, default=64, help="the number of photos")
    parser.add_argument("--scored", type=int, default=1 << 30, help="score at most so many photos")
    parser.add_argument("--cache", type=Path, help="where to keep the models and their results")
    parser.add_argument("--plot", type=Path, help="draw the distances in this file")
    arguments = parser.parse_intermixed_args()
    photos = labelled_photos(arguments.photos)
    seen = evenly(photos, arguments.calibration)
    scored = evenly([photo for photo in photos if photo not in seen], arguments.scored)
    if not scored:
        parser.error(f"it needs more than {arguments.calibration} photos; got {len(photos)}")
    labels = np.array([label for _, label in scored])
    key = hashlib.sha256(repr((seen, scored)).encode()).hexdigest()[:8]

    print(f"{len(scored)} photos are scored.\n")
    print("| Model | Quantiser | Top-1 | Lost, won | Same class | Distance | int8 | ms | Seconds |")
    print("|-|-|-|-|-|-|-|-|-|")
    distances: dict[str, list[float]] = {name: [] for name in arguments.quantisers}
    with tempfile.TemporaryDirectory() as scratch, dnn.options(threads=1):
        (cache := arguments.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for model in arguments.models:
            file, statistics = exported(model, cache)
            read = partial(images, statistics=statistics)
            rows = {"float": float_row(file, key, read(scored))}
            for name in arguments.quantisers:
                rows[name] = int8_row(file, key, name, read(seen), read(scored))
                distances[name].append(distance(rows[name].scores, rows["float"].scores))
            print_rows(model, rows, labels, next(read(scored)))
    if arguments.plot:
        plot(arguments.models, distances, arguments.plot)


if __name__ == "__main__":
    main()
