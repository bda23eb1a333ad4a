"""dnn.quantize: calibrate, equalise, correct biases, and check against the float model."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from plugdnn import ArgumentError, PerformanceWarning, QuantizationWarning
from plugdnn.backend import get_device, printable
from plugdnn.graph import exactness
from plugdnn.graph.ir import Graph, Node
from plugdnn.graph.model import Model
from plugdnn.graph.quantization import batches, selection, storage, weight_only
from plugdnn.graph.quantization.calibration import Ranges, calibrate
from plugdnn.graph.quantization.candidate import Builder, Candidate, Choices
from plugdnn.graph.quantization.equalisation import equalise
from plugdnn.graph.quantization.interpreter import Batch, Interpreter
from plugdnn.graph.quantization.ranking import Progress
from plugdnn.graph.quantization.refinement import refine
from plugdnn.graph.report import Report
from plugdnn.graph.weighted import FLOAT, FLOAT8, INT8, WEIGHTS, in_float8

DEFAULT_TOLERANCE = 0.05
DTYPES = (INT8, FLOAT8, "int4")


def quantize(
    model: Model,
    calibration_batches: Iterable[Any],
    *,
    dtype: str = "int8",
    keep_float: Iterable[str] | str = (),
    tolerance: float | None = DEFAULT_TOLERANCE,
    exact: bool = False,
    progress: Progress | None = None,
) -> Model:
    """A quantised model with the same inputs and outputs, on the same device. See its `report`.

    Each batch is an array, or a tuple or dict of the inputs. `dtype` is "int8" or "float8", or
    "int4" for 4-bit weights with float data. `keep_float` names layers, or modules that hold them,
    with globs. While an output's error is above `tolerance`, the most harmful layers get more
    precision; None skips that. With `exact`, it gives the same bits on every device.
    `progress` is called with a line of text as the work goes on.
    """
    _check_arguments(model, dtype, tolerance, exact)
    progress = progress or (lambda _: None)
    patterns = selection.checked_patterns(model.graph, keep_float)
    graph = selection.prepare(model.graph, patterns)
    if exact:
        _refuse_inexact(n for n in graph.nodes if _stays_inexact(n, patterns))
    interpreter = Interpreter(get_device(model.device), model.current_options())

    def read() -> Iterator[Batch]:
        for number, batch in enumerate(batches.read(graph, calibration_batches, model.device), 1):
            progress(f"calibrating on batch {number}")
            yield batch

    choices = _first_choices(graph, patterns, exact)
    with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
        if dtype == "int4":
            builder = weight_only.fitted(graph, choices, read(), interpreter, progress)
        else:
            builder, choices = _calibrated(
                graph, choices, read(), interpreter, progress, dtype == FLOAT8, exact
            )
        candidate = first = builder.build(choices)
        progress(f"error {candidate.error:.4f}")
        if tolerance is not None:
            candidate = refine(builder, candidate, tolerance, exact, progress)

    report = _report(builder, candidate, tolerance)
    result = Model.from_graph(candidate.graph, model.device, report=report)
    if exact:
        _refuse_inexact(node for node in result.graph.nodes if not exactness.is_exact(node))
    _warn(report, dtype, first.error)
    return result


def _calibrated(
    graph: Graph,
    choices: Choices,
    given: Iterable[Batch],
    interpreter: Interpreter,
    progress: Progress,
    is_float8: bool,
    exact: bool,
) -> tuple[Builder, Choices]:
    """The steps for quantised data. The choices that it gives are for the equalised graph."""
    reservoir = batches.Reservoir(graph)

    def kept() -> Iterator[Batch]:
        for batch in given:
            reservoir.add(batch)
            yield batch

    layers, stored = _int8_parts(graph, choices)
    axes = storage.observed_axes(graph, layers, stored)
    ranges = calibrate(graph, kept(), axes, interpreter)
    interpreter.forget()

    _keep_unseen_in_float(choices, ranges)
    if not is_float8:  # FP8's relative error is the same for large and small channels.
        progress("equalising channels")
        graph, nodes, ranges, late = equalise(graph, ranges, *_int8_parts(graph, choices))
        choices = _renamed(choices, nodes)
        if not exact:
            choices.float_tensors |= _with_outliers(graph, ranges, choices)
            choices.float_tensors |= dict.fromkeys(map(storage.behind_views, late), "")

    progress("correcting biases")
    builder = Builder(graph, ranges, choices.precisions, reservoir.pieces, interpreter, is_float8)
    return builder, choices


def _check_arguments(model: object, dtype: object, tolerance: object, exact: bool) -> None:
    if not isinstance(model, Model):
        raise ArgumentError(
            f"quantize takes a Model; got {type(model).__name__}. Use dnn.load for a file, and "
            "plugdnn.torch.quantize for a PyTorch module."
        )
    if not model.inputs:
        raise ArgumentError("the model has no input, so there is nothing to calibrate.")
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ArgumentError(f"dtype must be one of {', '.join(map(repr, DTYPES))}; got {dtype!r}.")
    if exact and dtype != INT8:
        raise ArgumentError(f"exact=True needs integer sums, which {dtype} has not. Leave one out.")
    is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= float(tolerance) < math.inf):  # type: ignore[arg-type]
        raise ArgumentError(
            f"tolerance must be a number from 0 on, such as {DEFAULT_TOLERANCE}, or None; got "
            f"{tolerance!r}."
        )


def _first_choices(graph: Graph, patterns: list[str], exact: bool) -> Choices:
    kept = {node for node in graph.nodes if selection.is_named(node, patterns)}
    choices = Choices({}, float_readers=kept)
    for layer in filter(selection.is_quantisable, graph.nodes):
        if layer in kept:
            choices.precisions[layer], choices.reasons[layer] = FLOAT, "named in keep_float"
        else:
            choices.precisions[layer] = WEIGHTS if layer.op == "gather" else INT8
    if exact:
        choices.required = {each for node in graph.nodes for each in _needed_for_exactness(node)}
    return choices


def _int8_parts(graph: Graph, choices: Choices) -> tuple[Collection[Node], set[Node]]:
    layers = {layer: None for layer, precision in choices.precisions.items() if precision == INT8}
    stored = storage.stored_as_int8(
        graph, layers, lambda _: True, choices.float_readers, choices.required
    )
    return layers, stored


def _keep_unseen_in_float(choices: Choices, ranges: Mapping[Node, Ranges]) -> None:
    for layer, precision in choices.precisions.items():
        if precision == INT8 and layer.x not in ranges:
            choices.precisions[layer] = FLOAT
            choices.reasons[layer] = "calibration did not see its range, only zeros"


def _renamed(choices: Choices, nodes: Mapping[Node, Node]) -> Choices:
    return Choices(
        {nodes[layer]: precision for layer, precision in choices.precisions.items()},
        {nodes[layer]: reason for layer, reason in choices.reasons.items()},
        float_readers={nodes[node] for node in choices.float_readers},
        required={nodes[node] for node in choices.required},
    )


def _with_outliers(
    graph: Graph, ranges: Mapping[Node, Ranges], choices: Choices
) -> dict[Node, str]:
    """The streams in which a typical channel would be smaller than one level."""
    found = {}
    for node in _int8_parts(graph, choices)[1] & ranges.keys():
        each = ranges[node]
        is_stream = any(
            user.x is not node or user not in choices.precisions
            for user in graph.users[node]
            if user.op not in storage.VIEWS
        )
        typical = np.sqrt(np.median(each.square[each.square > 0])) if each.square.any() else 0
        if is_stream and each.step > typical:
            found[node] = "has outliers"
    return found


def _needed_for_exactness(node: Node) -> list[Node]:
    """Float sums have no defined bits, and nor have transcendental functions that give floats."""
    if node.op in ("pool", "reduce") and not exactness.is_exact(node):
        return [storage.behind_views(node.x)]
    return [] if exactness.has_defined_functions(node) else [node]


def _stays_inexact(node: Node, patterns: list[str]) -> bool:
    if selection.is_quantisable(node):
        return selection.is_named(node, patterns) and not exactness.is_exact(node)
    return node.op not in ("pool", "reduce", "elementwise") and not exactness.is_exact(node)


def _refuse_inexact(nodes: Iterable[Node]) -> None:
    if labels := [f"{node.name} ({node.op})".lstrip() for node in nodes]:
        raise ArgumentError(
            printable(
                f"exact=True needs defined bits in every step, but these have none: "
                f"{', '.join(dict.fromkeys(labels))}. Leave exact out, and their last bits may "
                "differ between devices."
            )
        )


def _report(builder: Builder, candidate: Candidate, tolerance: float | None) -> Report:
    choices, sizes = candidate.choices, builder.pieces[0].sizes
    sizes = {**sizes, **dict.fromkeys(batches.batch_symbols(builder.graph, sizes), 1)}
    layers = {
        node: (in_float8(each) if builder.is_float8 else each, choices.reasons.get(node, ""))
        for node, each in choices.precisions.items()
    }
    tensors = ((node, choices.float_tensors.get(node)) for node in builder.graph.nodes)
    return replace(
        Report.of(builder.graph, sizes, layers),
        error=candidate.error,
        tolerance=None if tolerance is None else float(tolerance),
        samples=sum(piece.samples for piece in builder.pieces),
        output_errors=candidate.errors,
        float_tensors={node.name or node.op: reason for node, reason in tensors if reason},
    )


def _warn(report: Report, dtype: str, plain_error: float) -> None:
    """`plain_error` is that before any layer got more precision."""
    if report.tolerance is not None and report.error and report.error > report.tolerance:
        name = max(report.output_errors, key=report.output_errors.__getitem__)
        message = (
            f"the tolerance of {report.tolerance:g} cannot be met: the output {name!r} has the "
            f"error {report.error:.4f}. Check the {dtype} model on your own task before you use it."
        )
    elif dtype == "int4" and report.int4_share < 0.5 and plain_error > (report.error or 0):
        message = (
            f"only {report.int4_share:.0%} of the multiply-adds can have 4-bit weights within the "
            f"tolerance of {report.tolerance:g}. With every linear layer in 4 bits, the error is "
            f"{plain_error:.3f}. For a smaller model, raise the tolerance towards that."
        )
    elif not (report.int8_share or report.float8_share or report.int4_share):
        reasons = {layer.reason for layer in report.layers if layer.reason}
        cause = "the model has no layer with constant weights"
        if any(reason.startswith("caused") for reason in reasons):
            cause = f"none could within the tolerance of {report.tolerance:g}"
        elif report.layers:
            cause = "; ".join(sorted(reasons)) or "the model has only embeddings"
        message = f"no layer runs in {dtype} ({cause}). The report lists the layers."
    else:
        return
    warnings.warn(printable(message), QuantizationWarning, stacklevel=3)
