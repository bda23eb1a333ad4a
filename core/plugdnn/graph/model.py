"""Model: a whole network on a device."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from plugdnn import ArgumentError, DeviceError, DType, DTypeError, PerformanceWarning
from plugdnn.backend import Options, as_dtype, get_device, get_options, printable
from plugdnn.graph import document, exactness, explanation, validation
from plugdnn.graph.execution.executor import Executor
from plugdnn.graph.execution.fusion import fuse_layers
from plugdnn.graph.file import write
from plugdnn.graph.ir import Graph, Node
from plugdnn.graph.passes import optimize
from plugdnn.graph.passes.channel_padding import pad_channels
from plugdnn.graph.passes.precision import with_float_dtype
from plugdnn.graph.report import Report

_DEFAULT_OPTIONS = Options().key


class TensorInfo(NamedTuple):
    dtype: DType
    shape: tuple[int | str, ...]  # an open size is its name, or its formula


class Model:
    """Call it with its inputs, by position or by name. It gives one result, or a tuple of them.

    Get one from `dnn.load`, `dnn.quantize` or `plugdnn.torch.export`. It never changes, and many
    threads may call it at once. It uses the options of the `dnn.options` block that it is called
    in or, outside any, of the one that it was made in.
    """

    def __init__(self, graph: Graph, device: object = "cpu", report: Report | None = None) -> None:
        """For importers. The graph is run as it is: `from_graph` optimises it first."""
        self.graph, self._report, self._options = graph, report, get_options()
        target = get_device(device)
        padded = pad_channels(graph, target.vector_bytes)
        self._executor = Executor(fuse_layers(padded, target), target)
        self._names = [node.name for node in graph.inputs]
        if self.device != "cpu":
            self.refuse_fallbacks(f"run on {self.device}", DeviceError, only_host=True)

    @classmethod
    def from_graph(
        cls,
        graph: Graph,
        device: object = "cpu",
        dtype: object = None,
        report: Report | None = None,
    ) -> Model:
        """Optimise and check a graph that an importer or the quantiser built."""
        graph = optimize(graph)
        if dtype is not None:
            if not (wanted := as_dtype(dtype)).is_float or wanted.bits > 32:
                raise DTypeError(
                    f"dtype is that of the float parts: float32, float16 or bfloat16; got "
                    f"{wanted}. For integers, use dnn.quantize."
                )
            graph = optimize(with_float_dtype(graph, wanted))
        validation.check(graph)
        return cls(graph, device, report)

    @property
    def device(self) -> str:
        return self._executor.device.name

    @property
    def inputs(self) -> Mapping[str, TensorInfo]:
        return MappingProxyType({node.name: _info(node) for node in self.graph.inputs})

    @property
    def outputs(self) -> Mapping[str, TensorInfo]:
        return MappingProxyType({name: _info(node) for name, node in self.graph.outputs.items()})

    @property
    def fallbacks(self) -> list[str]:
        """The nodes that plugdnn does not run itself, each as "name (operator)"."""
        return [_label(node) for node in self.graph.nodes if node.op == "foreign"]

    @property
    def exact(self) -> bool:
        """Whether it gives the same bits on every device."""
        return all(map(exactness.is_exact, self.graph.nodes))

    @property
    def is_captured(self) -> bool:
        """Whether a caller's CUDA graph has recorded its launches, and so holds its weights."""
        return self._executor.is_captured

    @property
    def report(self) -> Report:
        """Which layers are int8 and, if it came from the quantiser, why and at what error."""
        return self._report or Report.of(self.graph)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != len(self._names):
            inputs = self._ordered(inputs, named)
        results = self._executor(inputs, self.current_options())
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, for the inputs by name."""
        if not isinstance(feeds, Mapping):
            raise ArgumentError(
                f"run takes a dict of the inputs by name; got {type(feeds).__name__}."
            )
        results = self._executor(self._ordered((), feeds), self.current_options())
        return dict(zip(self.graph.outputs, results, strict=True))

    def to(self, device: object = None, dtype: object = None) -> Model:
        """A model on another device, or with another dtype for its float parts."""
        device = self.device if device is None else device
        if dtype is None and get_device(device).name == self.device:
            return self
        if dtype is None:
            moved = Model(self.graph, device, self._report)
        else:
            moved = Model.from_graph(self.graph, device, dtype, self._report)
        moved._options = self.current_options()
        return moved

    def explain(self, /, *inputs: Any, **named: Any) -> explanation.ModelExplanation:
        """The steps for these inputs, with their algorithms, dtypes and memory. It runs once."""
        return explanation.explain(
            self._executor, self._ordered(inputs, named), self.current_options(), False
        )

    def profile(self, /, *inputs: Any, **named: Any) -> explanation.ModelExplanation:
        """`explain`, with each step's time."""
        return explanation.explain(
            self._executor, self._ordered(inputs, named), self.current_options(), True
        )

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `dnn.load` runs on any device."""
        self.refuse_fallbacks("be saved", ArgumentError)
        write(self.encode(), Path(file).expanduser())

    def encode(self) -> document.Document:
        """What its file or its pickle holds."""
        return document.encode(self.graph, self._report and self._report.to_json())

    @classmethod
    def decode(cls, content: document.Document, device: object = "cpu") -> Model:
        graph, report = document.decode(content)
        return cls(graph, device, None if report is None else Report.from_json(report))

    def warn_of_fallbacks(self, framework: str, stacklevel: int = 2) -> None:
        if fallbacks := self.fallbacks:
            warnings.warn(
                f"{framework} runs the nodes that plugdnn lacks, {len(fallbacks)} in all: "
                f"{', '.join(fallbacks[:8])}{', ...' * (len(fallbacks) > 8)}. "
                "`fallbacks` lists them all.",
                PerformanceWarning,
                stacklevel=stacklevel + 1,
            )

    def refuse_fallbacks(
        self, action: str, error: type[Exception], only_host: bool = False
    ) -> None:
        # A foreign call says, by `runs_on_devices`, whether it takes a GPU's arrays too.
        foreign = [node for node in self.graph.nodes if node.op == "foreign"]
        lacking = [
            n for n in foreign if not (only_host and getattr(n["call"], "runs_on_devices", False))
        ]
        if lacking:
            raise error(
                f"this model cannot {action}, since plugdnn lacks these nodes: "
                f"{', '.join(map(_label, lacking))}."
            )

    def current_options(self) -> Options:
        options = get_options()
        return self._options if options.key == _DEFAULT_OPTIONS else options

    def _ordered(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        rest = self._names[len(inputs) :]
        if len(inputs) > len(self._names) or set(named) != set(rest):
            given = ", ".join([f"{len(inputs)} by position"] * bool(inputs) + [*map(str, named)])
            raise ArgumentError(
                printable(
                    f"the model takes the inputs {', '.join(self._names)}; got {given or 'none'}."
                )
            )
        arrays = (*inputs, *(named[name] for name in rest))
        return tuple(
            np.asarray(array) if isinstance(array, np.generic) else array for array in arrays
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (*self.encode(), self.device)

    def __deepcopy__(self, memo: object = None) -> Model:
        return self  # Nothing that a caller can see of it ever changes.

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        ends = (
            ", ".join(f"{name}: {dtype} {shape}" for name, (dtype, shape) in side.items())
            for side in (self.inputs, self.outputs)
        )
        return printable(f"<Model on {self.device}: {' -> '.join(ends)}>")


def unpickle(text: str, tensors: document.Tensors, calls: Sequence[Any], device: str) -> Model:
    """Pickles name this function, so it must stay where it is."""
    return Model.decode(document.Document(text, tensors, calls), device)


def _info(node: Node) -> TensorInfo:
    return TensorInfo(
        node.dtype, tuple(size if isinstance(size, int) else str(size) for size in node.shape)
    )


def _label(node: Node) -> str:
    return printable(f"{node.name} ({node['kind']})")
