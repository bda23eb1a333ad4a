"""Whole models: `plugdnn run`, and what explain, bench and tune add for a model file."""

import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

import plugdnn as dnn
from plugdnn.backend import median_seconds, printable
from plugdnn.cli.arguments import SharedArguments
from plugdnn.cli.arrays import read_feeds, split_argument, write_results
from plugdnn.cli.output import AsJson, print_json, print_message, print_table, working
from plugdnn.workloads.instances import dtype_names
from plugdnn.workloads.model_files import ModelFile

Record = dict[str, Any]
_DEFAULT_OUTPUT = Path("outputs.npz")
_INPUTS = "x.npy for the next input, NAME=x.npy, or an .npz file of inputs by name."
_OUTPUT = f"An .npz file, or .npy for one output. By default {_DEFAULT_OUTPUT}, if there is none."
_FLOATS = ("float32", "float16", "bfloat16")


def run(
    model: Annotated[Path, Argument(help="An ONNX file, or one that Model.save wrote.")],
    inputs: Annotated[list[str] | None, Argument(help=_INPUTS, show_default=False)] = None,
    output: Annotated[Path | None, Option("--output", "-o", dir_okay=False, help=_OUTPUT)] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    dtype: Annotated[str | None, Option(help=f"Of the float parts: {', '.join(_FLOATS)}.")] = None,
    threads: Annotated[int | None, Option(help="On a CPU. By default, all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model on arrays from .npy or .npz files, and write its outputs."""
    sources = [model.expanduser(), *(split_argument(each)[1] for each in inputs or ())]
    target = output_file(output, sources)
    with dnn.options(threads=threads):
        loaded = load_model(model, device, dtype and dtype_names(dtype)[0])
        if target.suffix.lower() == ".npy" and len(loaded.outputs) > 1:
            raise dnn.ArgumentError(
                f"the model has {len(loaded.outputs)} outputs, and {target} can hold one. "
                "Name an .npz file."
            )
        feeds = read_feeds(loaded, inputs or ())
        with working(f"running {model}"):
            results = {name: dnn.Tensor(y).numpy() for name, y in loaded.run(feeds).items()}
    write_results(results, target)
    outputs = [{"name": n, "dtype": y.dtype.name, "shape": y.shape} for n, y in results.items()]
    if as_json:
        print_json({"file": str(target), "outputs": outputs})
    else:
        print_table(("output", "dtype", "shape"), [list(each.values()) for each in outputs])
        print(printable(f"Wrote {target}"))


def output_file(given: Path | None, sources: list[Path]) -> Path:
    target = (given or _DEFAULT_OUTPUT).expanduser()
    if not target.exists():
        if not target.parent.is_dir():
            raise dnn.ArgumentError(f"there is no folder {target.parent} for the output.")
    elif given is None:
        raise dnn.ArgumentError(f"{target} exists. Name the output with -o, which may replace it.")
    elif any(source.exists() and target.samefile(source) for source in sources):
        raise dnn.ArgumentError(f"the output {target} is the model or an input. Name another file.")
    return target


def load_model(path: Path, device: str, dtype: str | None) -> "dnn.Model":
    with working(f"loading {path}"):
        model = dnn.load(path, device, dtype)
    if fallbacks := model.fallbacks:
        some = ", ".join(fallbacks[:3]) + ", ..." * (len(fallbacks) > 3)
        print_message("warning", f"ONNX's evaluator runs {len(fallbacks)} of the nodes: {some}")
    return model


def describe(given: SharedArguments, has_layers: bool, strategy: str | None = None) -> list[Record]:
    """Each model file's steps and memory and, given a strategy, its time."""
    records = []
    dtypes: list[str | None] = [*given.dtype] if given.dtype else [None]
    for file in given.model_files:
        for dtype in dtypes:
            try:
                records.append(_describe(given, file, dtype, strategy))
            except dnn.Error as error:
                if not has_layers:  # Otherwise their figures still hold.
                    raise
                warnings.warn(f"{file.path} was not run as a whole: {error}", stacklevel=1)
    return records


def _describe(
    given: SharedArguments, file: ModelFile, dtype: str | None, strategy: str | None
) -> Record:
    if given.algo or given.activation or given.direction != "forward":
        raise dnn.ArgumentError("--algo, --activation and --direction apply only to its layers.")
    if dtype and (dtype := dtype_names(dtype)[0]) not in _FLOATS:
        raise dnn.DTypeError(f"for {dtype}, quantise it first, with `plugdnn quantize`.")
    with dnn.options(**given.options, strategy=strategy or "heuristic"):
        model = load_model(file.path, given.device, dtype)
        arrays = _sample_inputs(model, file, given.batch)
        with working(f"{'timing' if strategy else 'explaining'} {file.path}"):
            found = model.profile(*arrays) if strategy else model.explain(*arrays)
            call, wait = partial(model, *arrays), given.processor.synchronize
            times = median_seconds([call], seconds=1, wait=wait) if strategy else [None]
    return {
        "file": str(file.path),
        "dtype": dtype,
        "inputs": {name: x.shape for name, x in zip(model.inputs, arrays, strict=True)},
        "seconds": times[0],
        "steps": [step._asdict() for step in found.steps],
        "weight_bytes": found.weight_bytes,
        "arena_bytes": found.arena_bytes,
        "fallbacks": model.fallbacks,
        "text": str(found),
    }


def _sample_inputs(model: "dnn.Model", file: ModelFile, batch: int | None) -> list[Any]:
    """Random floats, masks of ones, and indices of 0, which every table has."""
    from plugdnn.graph.sizes import evaluate
    from plugdnn.workloads.models import input_sizes

    sizes, rng = input_sizes(file, model.graph.inputs, batch), np.random.default_rng(0)
    arrays = []
    for node in model.graph.inputs:
        shape = tuple(evaluate(size, sizes) for size in node.shape)
        if node.dtype.is_float:
            values = rng.standard_normal(shape, np.float32)
        else:
            values = np.full(shape, "mask" in node.name.lower())
        arrays.append(dnn.Tensor(values.astype(node.dtype.unpacked)).to(model.device).array)
    if batch is not None and arrays and arrays[0].shape[:1] != (batch,):
        raise dnn.ShapeError(f"its first input is fixed at the shape {arrays[0].shape}.")
    return arrays


def print_described(records: list[Record]) -> None:
    for record in records:
        inputs = ", ".join(f"{name} {shape}" for name, shape in record["inputs"].items())
        dtype = f" in {record['dtype']}" if record["dtype"] else ""
        print("", printable(f"The whole of {record['file']}{dtype}, on {inputs}:"), sep="\n")
        print(record["text"])
        if record["seconds"] is not None:
            print(f"One call takes {1e3 * record['seconds']:.3f} ms")
