"""What dnn.quantize's defaults cost trained transformers, each on its own task, and their speed.

    accuracy_transformers.py [TASK ...] [--dtype int4] [--photos FOLDER] [--cache FOLDER]

Needs transformers. The text is Python's own documentation, and espeak-ng speaks it for the speech
models. The samples are small: they compare with float, and say little about the models.
"""

import io
import re
import subprocess
import tempfile
import time
import timeit
import wave
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import plugdnn as dnn

Pair = tuple[dnn.Model, dnn.Model]


class Called(torch.nn.Module):
    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: torch.Tensor) -> Any:
        return self.call(self.model, x)


def float_and_quantised(
    given: Namespace,
    name: str,
    module: Callable[[], Called],
    batches: Sequence[Any],
    open_axes: int,
) -> Pair:
    """Prints what is common to all tasks."""
    if not (file := given.cache / f"{name}.onnx").exists():
        axes = {"x": dict(enumerate(["batch", "length"][:open_axes]))}
        example = (torch.from_numpy(batches[0]),)
        torch.onnx.export(
            module().eval(), example, file, dynamo=False, input_names=["x"], dynamic_axes=axes
        )
    model, start = dnn.load(file), time.process_time()
    quantised = dnn.quantize(model, batches, dtype=given.dtype, tolerance=given.tolerance)
    print(f"{name}: quantised in {time.process_time() - start:.0f} s\n{quantised.report}")
    quantised.save(saved := given.cache / f"{name}.safetensors")
    print(f"The file is {saved.stat().st_size / file.stat().st_size:.1%} of the float one")
    before, after = (cpu_milliseconds(each, batches[0][:1]) for each in (model, quantised))
    print(f"One input: {before:.1f} ms in float, {after:.1f} ms in {given.dtype}")
    return model, quantised


def cpu_milliseconds(model: dnn.Model, x: Any) -> float:
    return 1e3 * min(timeit.repeat(lambda: model(x), timer=time.process_time, repeat=3, number=1))


def sentences(count: int) -> tuple[list[str], list[str]]:
    """For calibration, and others for scoring."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){7,16}\.", text)
    unique = list(dict.fromkeys(found))
    chosen = unique[:: max(len(unique) // (2 * count), 1)][: 2 * count]
    return chosen[::2], chosen[1::2]


def minilm(given: Namespace) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    seen, unseen = ([np.array([tokenizer.encode(s)]) for s in part] for part in sentences(64))

    def module() -> Called:
        return Called(transformers.AutoModel.from_pretrained(name), lambda m, x: m(x)[0])

    models = float_and_quantised(given, "minilm", module, seen, 2)
    a, b = (np.concatenate([model(x).mean(1) for x in unseen]) for model in models)
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    print(f"Mean cosine {cosines.mean():.4f}")


def distilgpt2(given: Namespace) -> None:
    language_model(given, "distilbert/distilgpt2")


def smollm2(given: Namespace) -> None:
    language_model(given, "HuggingFaceTB/SmolLM2-135M-Instruct")


def language_model(given: Namespace, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = (np.array(tokenizer.encode(" ".join(part))[:1024]) for part in sentences(96))
    seen, unseen = (np.split(each.reshape(-1, 64), 8) for each in tokens)

    def module() -> Called:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return Called(model, lambda m, x: m(x, attention_mask=x >= 0, use_cache=False).logits)

    for model in float_and_quantised(given, name.partition("/")[2], module, seen, 1):
        losses = [
            torch.nn.functional.cross_entropy(
                torch.from_numpy(model(x))[:, :-1].flatten(0, 1), torch.from_numpy(x[:, 1:]).ravel()
            )
            for x in unseen
        ]
        print(f"Perplexity {np.exp(np.mean(losses)):.2f}")


def speech(text: str) -> Any:
    """At 16 kHz."""
    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", "--stdin"]
    data = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(data)) as file:
        samples = np.frombuffer(file.readframes(len(data)), np.int16) / 32768
        count = len(samples) * 16000 // file.getframerate()
    return (np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)).astype(np.float32)


def word_errors(heard: Sequence[str], spoken: Sequence[str]) -> str:
    errors = total = 0
    for guess, truth in zip(heard, spoken, strict=True):
        a, b = (re.findall(r"[a-z']+", text.lower()) for text in (guess, truth))
        row = list(range(len(b) + 1))
        for i, word in enumerate(a, 1):
            above, row = row, [i]
            for j, other in enumerate(b):
                row.append(min(above[j] + (word != other), above[j + 1] + 1, row[j] + 1))
        errors, total = errors + row[-1], total + len(b)
    return f"Word errors {errors / total:.1%} of {total}"


def whisper(given: Namespace) -> None:
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name)
    whole = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    seen, unseen = ([" ".join(part[i : i + 3]) for i in range(0, 24, 3)] for part in sentences(24))

    def features(text: str) -> Any:
        return processor(speech(text), sampling_rate=16000, return_tensors="np").input_features

    def module() -> Called:
        return Called(whole.model.encoder, lambda m, x: m(x)[0])

    for model in float_and_quantised(given, "whisper", module, [*map(features, seen)], 1):
        states = torch.from_numpy(np.concatenate([model(features(text)) for text in unseen]))
        encoded = transformers.modeling_outputs.BaseModelOutput(states)
        tokens = whole.generate(encoder_outputs=encoded, language="en", max_new_tokens=70)
        print(word_errors(processor.batch_decode(tokens, skip_special_tokens=True), unseen))


def wav2vec2(given: Namespace) -> None:
    name = "facebook/wav2vec2-base-960h"
    processor = transformers.AutoProcessor.from_pretrained(name)
    seen, unseen = sentences(12)

    def features(text: str) -> Any:
        return processor(speech(text), sampling_rate=16000, return_tensors="np").input_values

    def module() -> Called:
        return Called(transformers.AutoModelForCTC.from_pretrained(name), lambda m, x: m(x).logits)

    batches = [features(text)[:, :32000] for text in seen[:8]]
    for model in float_and_quantised(given, "wav2vec2", module, batches, 2):
        heard = [processor.decode(model(features(text))[0].argmax(1)) for text in unseen]
        print(word_errors(heard, unseen))


def detr(given: Namespace) -> None:
    name = "facebook/detr-resnet-50"
    files = sorted(given.photos.rglob("*.jpg"))
    files = files[:: max(len(files) // 48, 1)][:48]
    pixels = np.array([Image.open(file).convert("RGB").resize((320, 320)) for file in files])
    normal = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    images = list(normal.astype(np.float32).transpose(0, 3, 1, 2)[:, None])

    def module() -> Called:
        model = transformers.AutoModelForObjectDetection.from_pretrained(name)
        return Called(model, lambda m, x: m(x, return_dict=False)[:2])

    model, quantised = float_and_quantised(given, "detr", module, images[::3], 0)
    counts = np.zeros((2, 2), int)
    for image in (each for place, each in enumerate(images) if place % 3):
        a, b = model(image), quantised(image)
        counts += [found_again(a, b), found_again(b, a)]
    print("It finds {} of float's {} detections, and float {} of its {}".format(*counts.flat))


def found_again(first: Any, second: Any) -> tuple[int, int]:
    """Of those above 0.9, how many the other has above 0.5, with boxes that overlap by 0.8."""
    found = []
    for (logits, boxes), least in zip((first, second), (0.9, 0.5), strict=True):
        scores, labels = torch.from_numpy(logits[0]).softmax(1)[:, :-1].max(1)
        kept = (scores > least).numpy()
        centres, sizes = boxes[0, kept, :2], boxes[0, kept, 2:]
        found.append((labels.numpy()[kept], centres - sizes / 2, centres + sizes / 2))
    (labels_a, low_a, high_a), (labels_b, low_b, high_b) = found
    sides = np.minimum(high_a[:, None], high_b) - np.maximum(low_a[:, None], low_b)
    shared = sides.clip(0).prod(2)
    union = (high_a - low_a).prod(1)[:, None] + (high_b - low_b).prod(1) - shared
    is_same = (shared > 0.8 * union) & (labels_a[:, None] == labels_b)
    return int(is_same.any(1).sum()), len(labels_a)


def main() -> None:
    tasks = {task.__name__: task for task in (minilm, distilgpt2, smollm2, whisper, wav2vec2, detr)}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(tasks)}")
    parser.add_argument("--dtype", default="int8", help="as for dnn.quantize")
    parser.add_argument("--tolerance", type=float, default=0.05, help="1 changes no layer")
    parser.add_argument("--photos", type=Path, help="a folder of JPEG files, for detr")
    parser.add_argument("--cache", type=Path, help="where to keep the exported models")
    arguments = parser.parse_args()
    chosen = arguments.tasks or [name for name in tasks if name != "detr" or arguments.photos]
    if not set(chosen) <= tasks.keys() or ("detr" in chosen and not arguments.photos):
        parser.error(f"the tasks are {', '.join(tasks)}, and detr needs --photos")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), dnn.options(threads=1):
        arguments.cache = arguments.cache or Path(scratch)
        arguments.cache.mkdir(parents=True, exist_ok=True)
        for name in chosen:
            tasks[name](arguments)


if __name__ == "__main__":
    main()
