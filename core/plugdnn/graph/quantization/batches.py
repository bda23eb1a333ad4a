"""Reading the calibration batches once, and keeping a bounded, even sample of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import pairwise
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import array_operand, printable
from plugdnn.graph.execution.arguments import check_dtypes, in_logical_order, solve_sizes
from plugdnn.graph.ir import PRODUCTS, Graph
from plugdnn.graph.quantization.interpreter import Batch
from plugdnn.graph.sizes import evaluate, name_of, symbols

_MOST_SAMPLES = 128
_MOST_ELEMENTS = 1 << 26  # of the largest tensor, over all the samples that are kept
_PIECE_SAMPLES = 8
_PIECE_ELEMENTS = 1 << 21


def read(graph: Graph, batches: Iterable[Any], device: str) -> Iterator[Batch]:
    """The batches that are not empty, checked and on the device."""
    is_array = hasattr(batches, "shape") and hasattr(batches, "dtype")
    if is_array or isinstance(batches, Mapping | str) or not _is_iterable(batches):
        raise dnn.ArgumentError(
            f"calibration_batches must be a list or other iterable of batches; got "
            f"{type(batches).__name__}. For a single batch, write [batch]."
        )
    count = 0
    for number, given in enumerate(batches):
        try:
            batch = _checked(graph, _ordered(graph, given), device)
        except dnn.Error as error:
            raise type(error)(f"calibration batch {number}: {error}") from None
        if batch.samples:
            count += 1
            yield batch
    if not count:
        raise dnn.ArgumentError(
            "there is no calibration data. Give at least one batch of typical inputs, and "
            "remember that a generator can be read only once."
        )


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _ordered(graph: Graph, batch: Any) -> list[Any]:
    """Other keys, and what follows the inputs in a tuple, are a data loader's labels."""
    names = [node.name for node in graph.inputs]
    if isinstance(batch, Mapping):
        if set(names) <= batch.keys():
            return [batch[name] for name in names]
        got = f"the keys {', '.join(map(str, batch))}"
    else:
        arrays = list(batch) if isinstance(batch, list | tuple) else [batch]
        if arrays and isinstance(arrays[0], Mapping | list | tuple):
            return _ordered(graph, arrays[0])
        if len(names) <= len(arrays) <= len(names) + 1:
            return arrays[: len(names)]
        got = f"{len(arrays)} arrays"
    raise dnn.ArgumentError(printable(f"the model takes the inputs {', '.join(names)}; got {got}."))


def _checked(graph: Graph, given: list[Any], device: str) -> Batch:
    given = [np.asarray(array) if isinstance(array, np.generic) else array for array in given]
    operands = [
        array_operand(array, printable(node.name))
        for array, node in zip(given, graph.inputs, strict=True)
    ]
    check_dtypes(graph.inputs, operands)
    if not any(operand.size for operand in operands) or operands[0].shape[:1] == (0,):
        return Batch((), {}, 0)
    sizes = solve_sizes(graph.inputs, [operand.shape for operand in operands], {})
    if reason := _refusal(graph, sizes):
        raise dnn.ShapeError(f"the model cannot run with the sizes {sizes}: {reason}.")
    tensors = (dnn.Tensor(in_logical_order(array)) for array in given)
    samples = operands[0].shape[0] if operands[0].rank > 1 else 1
    return Batch([tensor.to(device).array for tensor in tensors], sizes, samples)


def _refusal(graph: Graph, sizes: Mapping[str, int]) -> str | None:
    for margin, reason in graph.requirements:
        if symbols(margin) <= sizes.keys() and evaluate(margin, sizes) < 0:
            return reason
    return None


def batch_symbols(graph: Graph, sizes: Mapping[str, int]) -> frozenset[str]:
    """The names of the batch size, which importers may give each input its own of.

    There are none if cutting the batch might change what the inputs mean.
    """
    first = graph.inputs[0]
    if first.rank < 2 or (name := name_of(first.shape[0])) is None:
        return frozenset()
    leading = [name_of(node.shape[0]) if node.rank else None for node in graph.inputs]
    names = frozenset(each for each in leading if each and sizes[each] == sizes[name])
    for node, each in zip(graph.inputs, leading, strict=True):
        if symbols(node.shape[1:]) & names or (symbols(node.shape) and each not in names):
            return frozenset()
    return names


class Reservoir:
    """Copies of small pieces of the batches. Every piece has the same chance to be kept."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._shapes = {node.shape for node in graph.nodes if node.op in (*PRODUCTS, "input")}
        self._random = np.random.default_rng(0)
        self._kept: list[tuple[float, float, Batch]] = []  # key, share of the budget, piece
        self._highest_key = 1.0

    @property
    def pieces(self) -> list[Batch]:
        return [piece for _, _, piece in self._kept]

    def cut(self, batch: Batch) -> Iterator[Batch]:
        """All its pieces, of which none is kept."""
        names = batch_symbols(self._graph, batch.sizes)
        for start, stop in self._spans(batch, names, self._per_sample(batch)):
            yield self._piece(batch, names, start, stop)

    def add(self, batch: Batch) -> None:
        names, per_sample = batch_symbols(self._graph, batch.sizes), self._per_sample(batch)
        for start, stop in self._spans(batch, names, per_sample):
            if (key := self._random.random()) < self._highest_key:
                share = (stop - start) * max(1 / _MOST_SAMPLES, per_sample / _MOST_ELEMENTS)
                self._kept.append((key, share, self._piece(batch, names, start, stop)))
                self._kept.sort(key=lambda entry: entry[0])
                while len(self._kept) > 1 and sum(entry[1] for entry in self._kept) > 1:
                    self._highest_key = self._kept.pop()[0]

    def _per_sample(self, batch: Batch) -> float:
        """The elements of the largest tensor."""
        known = (shape for shape in self._shapes if symbols(shape) <= batch.sizes.keys())
        largest = max(math.prod(evaluate(size, batch.sizes) for size in shape) for shape in known)
        return max(largest / batch.samples, 1)

    def _spans(self, batch: Batch, names: Set[str], per_sample: float) -> list[tuple[int, int]]:
        # Never a piece of one sample, for which a model may have another path.
        size = min(max(int(_PIECE_ELEMENTS / per_sample), 2), _PIECE_SAMPLES)
        count = max(batch.samples // size, 1) if names else 1
        ends = [batch.samples * place // count for place in range(count + 1)]
        spans = list(pairwise(ends))
        for samples in {stop - start for start, stop in spans}:
            if _refusal(self._graph, {**batch.sizes, **dict.fromkeys(names, samples)}):
                return [(0, batch.samples)]
        return spans

    def _piece(self, batch: Batch, names: Set[str], start: int, stop: int) -> Batch:
        """A copy, since a data loader may fill the same array again."""
        arrays = []
        for node, array in zip(self._graph.inputs, batch.arrays, strict=True):
            part = array[start:stop] if names & symbols(node.shape) else array
            arrays.append(dnn.operator("elementwise")(part, expression="x0", out_dtype=part.dtype))
        arrays = [array.array if isinstance(array, dnn.Tensor) else array for array in arrays]
        sizes = {**batch.sizes, **dict.fromkeys(names, stop - start)}
        return Batch(arrays, sizes, stop - start)
