"""Nodes for ONNX's evaluator, in place of those of its own that give wrong results in silence.

Its recurrent layers ignore the sequences' lengths, the activations and the clip. At a stride of 1,
its MaxPool gives wrong indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from onnx.reference.op_run import OpRun

from plugdnn.backend import pooled_size
from plugdnn.onnx.geometry import is_ceil_mode, window_geometry

Array = Any
Activation = Callable[[Array], Array]
# Each with the defaults of its alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "affine": (lambda a, b, x: a * x + b, (1, 0)),
    "scaledtanh": (lambda a, b, x: a * np.tanh(b * x), (1, 1)),
    "hardsigmoid": (lambda a, b, x: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda a, x: np.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: np.where(x > a, x, 0), (1,)),
    "elu": (lambda a, x: np.where(x < 0, a * np.expm1(x), x), (1,)),
}


class _Recurrent(OpRun):
    usual_activations: ClassVar[tuple[str, ...]]

    def _run(self, x: Array, *inputs: Array, **given: Any) -> Any:
        given_inputs: list[Array] = [*inputs, *[None] * (7 - len(inputs))]
        w, r, bias, lengths, h, c, peepholes = given_inputs
        is_batch_first, dtype = bool(given.get("layout")), x.dtype
        x = (x.swapaxes(0, 1) if is_batch_first else x).astype(np.result_type(dtype, np.float32))
        y = np.zeros((len(x), len(w), x.shape[1], r.shape[2]), x.dtype)
        states = np.zeros((2, *y.shape[1:]), x.dtype)  # h and c, of each direction
        for state, initial in zip(states, (h, c), strict=True):
            if initial is not None:
                state[...] = initial.swapaxes(0, 1) if is_batch_first else initial
        bias = np.zeros((len(w), 2 * w.shape[1]), x.dtype) if bias is None else bias
        activations = _activations(given, self.usual_activations * len(w))
        for way, state in enumerate(states.swapaxes(0, 1)):
            cell = given | {"activations": [next(activations) for _ in self.usual_activations]}
            cell |= {"r": r[way].T, "bias": bias[way, w.shape[1] :]}
            cell["peepholes"] = [0, 0, 0] if peepholes is None else np.split(peepholes[way], 3)
            projected = x @ w[way].T + bias[way, : w.shape[1]]
            for time in range(len(x))[:: -1 if way or given["direction"] == "reverse" else 1]:
                running = slice(None) if lengths is None else time < lengths
                h, c = state[:, running]
                state[:, running] = self._step(projected[time, running], h, c, cell)
                y[time, way, running] = state[0, running]
        if is_batch_first:
            y, states = y.transpose(2, 0, 1, 3), states.swapaxes(1, 2)
        return (y.astype(dtype), *states.astype(dtype))[: len(self.onnx_node.output)]

    def _step(self, x: Array, h: Array, c: Array, cell: Mapping[str, Any]) -> tuple[Array, Array]:
        """The next h and c, from the projected input."""
        raise NotImplementedError


def _activations(given: Mapping[str, Any], usual: Sequence[str]) -> Iterator[Activation]:
    """Those that have parameters take them in turn."""
    numbers = [iter(given.get(f"activation_{name}") or ()) for name in ("alpha", "beta")]
    for name in given.get("activations") or usual:
        function, defaults = _ACTIVATIONS[name.lower()]
        yield partial(function, *map(next, numbers, defaults))


def _clipped(x: Array, cell: Mapping[str, Any]) -> Array:
    return x if cell.get("clip") is None else np.clip(x, -cell["clip"], cell["clip"])


class RNN(_Recurrent):
    usual_activations = ("Tanh",)

    def _step(self, x: Array, h: Array, c: Array, cell: Mapping[str, Any]) -> tuple[Array, Array]:
        return cell["activations"][0](_clipped(x + h @ cell["r"] + cell["bias"], cell)), c


class GRU(_Recurrent):
    usual_activations = "Sigmoid", "Tanh"

    def _step(self, x: Array, h: Array, c: Array, cell: Mapping[str, Any]) -> tuple[Array, Array]:
        (f, g), r, bias = cell["activations"], cell["r"], cell["bias"]
        gates, last = np.s_[..., : -h.shape[1]], np.s_[..., -h.shape[1] :]
        update, reset = np.split(f(_clipped(x[gates] + h @ r[gates] + bias[gates], cell)), 2, 1)
        if cell.get("linear_before_reset"):
            earlier = reset * (h @ r[last] + bias[last])
        else:
            earlier = (reset * h) @ r[last] + bias[last]
        return (1 - update) * g(_clipped(x[last] + earlier, cell)) + update * h, c


class LSTM(_Recurrent):
    usual_activations = "Sigmoid", "Tanh", "Tanh"

    def _step(self, x: Array, h: Array, c: Array, cell: Mapping[str, Any]) -> tuple[Array, Array]:
        (f, g, squash), peepholes = cell["activations"], cell["peepholes"]
        enter, leave, forget, new = np.split(x + h @ cell["r"] + cell["bias"], 4, 1)
        enter = f(_clipped(enter + peepholes[0] * c, cell))
        forget = 1 - enter if cell["input_forget"] else f(_clipped(forget + peepholes[2] * c, cell))
        c = forget * c + enter * g(_clipped(new, cell))
        return f(_clipped(leave + peepholes[1] * c, cell)) * squash(c), c


class MaxPool(OpRun):
    def _run(self, x: Array, **given: Any) -> Any:
        stated = {key: value for key, value in given.items() if value is not None}
        sizes, kernel = x.shape[2:], tuple(stated["kernel_shape"])
        window = window_geometry(stated, sizes, kernel)
        axes = []  # For each, the pixel that each output reads at each tap.
        for size, taps, stride, padding, step in zip(sizes, kernel, *window.values(), strict=True):
            extent = (taps - 1) * step + 1
            count = pooled_size(size, extent, stride, padding, is_ceil_mode(stated))
            axes.append(
                np.add.outer(np.arange(taps) * step, np.arange(count) * stride) - padding[0]
            )
        shape = (*x.shape[:2], *(each.shape[1] for each in axes))
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
        y, places = np.full(shape, lowest, x.dtype), np.full(shape, -1)
        planes = np.arange(math.prod(shape[:2])).reshape(shape[:2] + (1,) * len(sizes))
        order: Any = "F" if stated.get("storage_order") else "C"
        for tap in np.ndindex(*kernel):
            pixels = np.ix_(*(each[place] for each, place in zip(axes, tap, strict=True)))
            nearest = tuple(np.clip(each, 0, n - 1) for each, n in zip(pixels, sizes, strict=True))
            is_inside = math.prod(map(np.equal, pixels, nearest)) > 0
            values = x[..., *nearest]
            wins = is_inside & ((values > y) | (values != values) | (places < 0))
            place = planes * math.prod(sizes) + np.ravel_multi_index(nearest, sizes, order=order)
            y, places = np.where(wins, values, y), np.where(wins, place, places)
        return (y, places)[: len(self.onnx_node.output)]


CORRECTED: list[type[OpRun]] = [RNN, GRU, LSTM, MaxPool]
