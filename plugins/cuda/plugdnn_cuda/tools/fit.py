"""Fitting the cost model's networks to measurements."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plugdnn.backend import replacing
from plugdnn_cuda.igemm.cost_model import MODEL_FILE, Floats, Network, estimate, networks
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.tools.measure import shape_of

_SHAPES, _TIMES_EACH = 32, 8  # in a batch
_STEPS, _RATE, _DECAY, _OUTLIER = 60000, 4e-3, 0.03, 0.05
_FORGIVEN = 0.8  # of the error that a shape's times have in common, since it changes no choice


class Samples(NamedTuple):
    shapes: Floats  # the number of each one's shape
    first: Floats
    features: Floats
    times: Floats


def fit(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Replace the networks of the templates that were timed, and report on each one's choices."""
    stored = json.loads(MODEL_FILE.read_text(encoding="utf-8"))
    for family, samples in sorted(_by_family(rows).items()):
        held_out = samples.shapes % 10 == 0
        wanted = np.log(samples.times / samples.first)
        network = trained(samples.shapes[~held_out], samples.features[~held_out], wanted[~held_out])
        stored[family] = {
            "low": _rounded(network.low),
            "high": _rounded(network.high),
            "layers": [[_rounded(part) for part in layer] for layer in network.layers],
        }
        errors = network(samples.features) - wanted
        losses = [
            samples.times[mine][(np.log(samples.times) + errors)[mine].argmin()]
            / samples.times[mine].min()
            for mine in (samples.shapes == shape for shape in set(samples.shapes[held_out]))
        ]
        yield (
            f"{family}: {len(wanted)} times. On {len(losses)} shapes left out, the mean error is "
            f"{np.abs(errors[held_out]).mean():.1%}, and its choice is {np.mean(losses) - 1:.1%} "
            "slower than the best that was timed."
        )
    with replacing(MODEL_FILE) as file:
        file.write(json.dumps(stored, separators=(",", ":")).encode() + b"\n")
    networks.cache_clear()


def _rounded(values: Floats) -> Any:
    return np.round(values.astype(np.float64), 3).tolist()


def _by_family(rows: Iterable[dict[str, Any]]) -> dict[str, Samples]:
    found, parse = defaultdict(list), cache(KernelDesc.parse)
    for number, row in enumerate(rows):
        task = shape_of(row).task()
        for text, time in row["times"].items():
            desc = parse(text)
            estimated = estimate(desc, task, task.gemm.passes[0])
            found[desc.family].append((number, *estimated, time))
    return {name: Samples(*map(np.array, zip(*each, strict=True))) for name, each in found.items()}


def trained(shapes: Floats, features: Floats, wanted: Floats) -> Network:
    """AdamW on a Huber loss, which a disturbed measurement cannot pull far."""
    rng, width = np.random.default_rng(0), 96 if len(wanted) > 10000 else 16
    sizes = [features.shape[1], width, width // 2, 1]
    layers = [
        (rng.normal(0, 0.5 / np.sqrt(ins), (ins, outs)), np.zeros(outs))
        for ins, outs in pairwise(sizes)
    ]
    network = Network(np.log(features).min(0), np.log(features).max(0), layers)
    scaled, parameters = network.scaled(features), [part for layer in layers for part in layer]
    means, squares = ([np.zeros_like(part) for part in parameters] for _ in range(2))
    steps = min(_STEPS, 3 * len(wanted))
    _, starts, counts = np.unique(shapes, return_index=True, return_counts=True)
    for step in range(steps):
        drawn, rate = rng.integers(len(starts), size=(_SHAPES, 1)), _RATE * (1 - step / steps)
        batch = (starts[drawn] + rng.integers(counts[drawn], size=(_SHAPES, _TIMES_EACH))).ravel()
        gradients = _gradients(layers, scaled[batch], wanted[batch])
        for part, gradient, mean, square in zip(parameters, gradients, means, squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            part -= rate * (mean / (np.sqrt(square) + 1e-8) + _DECAY * part)
    return network


def _gradients(layers: list[tuple[Floats, Floats]], inputs: Floats, wanted: Floats) -> list[Floats]:
    values = [inputs]
    for weights, bias in layers[:-1]:
        values.append(np.tanh(values[-1] @ weights + bias))
    by_shape = (values[-1] @ layers[-1][0][:, 0] + layers[-1][1] - wanted).reshape(-1, _TIMES_EACH)
    by_shape -= _FORGIVEN * by_shape.mean(1, keepdims=True)
    error = np.clip(by_shape.reshape(-1, 1), -_OUTLIER, _OUTLIER)
    gradients: list[Floats] = []
    for (weights, _), value in zip(reversed(layers), reversed(values), strict=True):
        gradients[:0] = value.T @ error, error.sum(0)
        error = error @ weights.T * (1 - value**2)
    return gradients
