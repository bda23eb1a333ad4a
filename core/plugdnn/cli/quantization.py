"""`plugdnn quantize`: from a float model and typical inputs to a quantised model's file."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import plugdnn as dnn
from plugdnn.backend import printable
from plugdnn.cli.arrays import Arrays, read_feeds, split_argument
from plugdnn.cli.models import load_model, output_file
from plugdnn.cli.output import AsJson, print_json, print_message

_BATCH = 8
_SECONDS_BETWEEN_LINES = 2
_DATA = (
    "Typical inputs, with samples along the first axis: x.npy for the next input, NAME=x.npy, or "
    "an .npz file of inputs by name. Or a folder of such files, one for each batch."
)
_KEEP = "A layer or module to leave in float, with globs. Give it again for more."
_TOLERANCE = "The error allowed in each output, or none to quantise every layer. [default: 0.05]"


def quantize(
    model: Annotated[Path, Argument(help="An ONNX file, or one that Model.save wrote.")],
    data: Annotated[list[str], Argument(help=_DATA, show_default=False)],
    output: Annotated[Path, Option("--output", "-o", dir_okay=False, help="A .safetensors file.")],
    dtype: Annotated[str, Option(help="int8, float8, or int4 for the weights alone.")] = "int8",
    keep_float: Annotated[list[str] | None, Option(help=_KEEP, show_default=False)] = None,
    tolerance: Annotated[str | None, Option(help=_TOLERANCE, show_default=False)] = None,
    exact: Annotated[bool, Option("--exact", help="Give the same bits on every device.")] = False,
    device: Annotated[str, Option(help="Where to calibrate: cpu, cuda or cuda:N.")] = "cpu",
    threads: Annotated[int | None, Option(help="On a CPU. By default, all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Quantise a model, check it against the float one, and save it."""
    sources = _sources(data)
    files = [split_argument(each)[1] for source in sources for each in source]
    target = output_file(output, [model.expanduser(), *files])
    if target.suffix.lower() == ".onnx":
        raise dnn.ArgumentError(f"the result is no ONNX file. Name it {target.stem}.safetensors.")
    limit = {} if tolerance is None else {"tolerance": _as_tolerance(tolerance)}
    with dnn.options(threads=threads):
        loaded = load_model(model, device, None)
        loaded.refuse_fallbacks("be saved", dnn.ArgumentError)
        with _progress() as progress:
            result = dnn.quantize(
                loaded,
                (batch for source in sources for batch in _batches(loaded, source)),
                dtype=dtype,
                keep_float=keep_float or (),
                exact=exact,
                progress=progress,
                **limit,
            )
    result.save(target)
    if as_json:
        print_json({"file": str(target), "exact": result.exact, **result.report.to_json()})
    else:
        print(result.report, end="\n\n")
        print(printable(f"Wrote {target} ({target.stat().st_size / 1e6:.1f} MB)"))


def _as_tolerance(text: str) -> float | None:
    try:
        return None if text.strip().lower() == "none" else float(text)
    except ValueError:
        raise dnn.ArgumentError(
            f"--tolerance takes a number such as 0.05, or none; got {text!r}."
        ) from None


def _sources(data: Sequence[str]) -> list[Sequence[str]]:
    """The arguments for each reading of all inputs."""
    if len(data) > 1 or not (folder := Path(data[0]).expanduser()).is_dir():
        return [data]
    files = (f for f in sorted(folder.iterdir()) if f.suffix.lower() in (".npy", ".npz"))
    if not (sources := [(str(file),) for file in files if not file.name.startswith(".")]):
        raise dnn.ArgumentError(
            printable(
                f"{folder} has no .npy or .npz file. Prepare some inputs as the model takes them, "
                "and write them with numpy.save."
            )
        )
    return list(sources)


def _batches(model: dnn.Model, source: Sequence[str]) -> Iterator[Arrays]:
    """Of the model's own batch size, if that is fixed."""
    feeds = read_feeds(model, source)
    for name, (_, shape) in model.inputs.items():
        if feeds[name].ndim == len(shape) - 1:  # one sample, saved without its batch axis
            feeds[name] = feeds[name][None]
    first, (_, shape) = next(iter(model.inputs.items()))
    if len(shape) < 2 or feeds[first].ndim < 2:
        yield feeds
        return
    count, size = len(feeds[first]), shape[0]
    if isinstance(size, int) and 0 < size <= count:
        if left := count % size:
            print_message("warning", f"the last {left} samples fill no batch of {size}.")
        spans = [(start, start + size) for start in range(0, count - left, size)]
    else:
        parts = max(count // _BATCH, 1)
        spans = [(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    is_cut = {
        name: x.shape[:1] == (count,) and model.inputs[name].shape[:1] != (count,)
        for name, x in feeds.items()
    }
    for start, stop in spans:
        yield {name: x[start:stop] if is_cut[name] else x for name, x in feeds.items()}


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """One line that changes on a terminal. In a log, a line every few seconds."""
    if sys.stderr.isatty():
        from rich.console import Console

        with Console(stderr=True).status("quantising") as status:
            yield status.update
        return
    last = time.monotonic()

    def log(message: str) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(message, file=sys.stderr)

    yield log
