"""Fitting the cost model's networks to measurements."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plugdnn.backend import replacing
from plugdnn_cuda.igemm.cost_model import (
    MODEL_FILE,
    REVISIONS,
    Floats,
    Network,
    estimate,
    field_of,
    network_for,
    networks,
)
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


def fit(rows: Iterable[dict[str, Any]], afresh: bool = False) -> Iterator[str]:
    """Refit the networks that have times of today's kernels, and report on each one's choices."""
    stored = json.loads(MODEL_FILE.read_text(encoding="utf-8"))
    for (family, field), samples in sorted(_by_network(rows).items()):
        held_out = samples.shapes % 10 == 0
        if held_out.all() or not held_out.any():
            yield f"{family} {field}: {len(held_out)} times are too few."
            continue
        wanted, present = np.log(samples.times / samples.first), network_for(family, field)
        taught = samples.shapes[~held_out], samples.features[~held_out], wanted[~held_out]
        network = trained(*taught, None if afresh else present)
        stored[f"{family} {field}"] = {
            "revision": REVISIONS[family],
            "low": _rounded(network.low),
            "high": _rounded(network.high),
            "layers": [[_rounded(part) for part in layer] for layer in network.layers],
        }
        left_out = Samples(*(part[held_out] for part in samples))
        (error, loss), before = _quality(network, left_out), _quality(present, left_out)
        yield (
            f"{family} {field}: {len(wanted)} times. On {len(set(left_out.shapes))} shapes left "
            f"out, the mean error is {error:.1%}, and its choice is {loss:.1%} slower than the "
            f"best that was timed. These were {before[0]:.1%} and {before[1]:.1%}."
        )
    with replacing(MODEL_FILE) as file:
        file.write(json.dumps(stored, separators=(",", ":")).encode() + b"\n")
    networks.cache_clear()


def _quality(network: Network, samples: Samples) -> tuple[float, float]:
    """The mean error of its times, and the mean loss of its choices."""
    predicted, times = samples.first * np.exp(network(samples.features)), samples.times
    shapes = (samples.shapes == shape for shape in set(samples.shapes))
    losses = [times[mine][predicted[mine].argmin()] / times[mine].min() - 1 for mine in shapes]
    return float(np.abs(np.log(predicted / times)).mean()), float(np.mean(losses))


def _rounded(values: Floats) -> Any:
    return np.round(values.astype(np.float64), 3).tolist()


def _by_network(rows: Iterable[dict[str, Any]]) -> dict[tuple[str, str], Samples]:
    found, parse = defaultdict(list), cache(KernelDesc.parse)
    for number, row in enumerate(rows):
        task = shape_of(row).task()
        for text, time in row["times"].items():
            desc, gemm = parse(text), task.gemm
            is_one_launch = desc.phases == len(gemm.passes)
            if is_one_launch and row["revisions"][desc.family] == REVISIONS[desc.family]:
                estimated = estimate(desc, task, gemm.passes[0])
                found[desc.family, field_of(gemm)].append((number, *estimated, time))
    return {key: Samples(*map(np.array, zip(*each, strict=True))) for key, each in found.items()}


def _random(features: Floats) -> Network:
    rng, width = np.random.default_rng(0), 96 if len(features) > 10000 else 16
    layers = [
        (rng.normal(0, 0.5 / np.sqrt(ins), (ins, outs)), np.zeros(outs))
        for ins, outs in pairwise([features.shape[1], width, width // 2, 1])
    ]
    return Network(np.log(features).min(0), np.log(features).max(0), layers)


def widened(network: Network, features: Floats) -> Network:
    """A copy whose ranges also take in these features. Within the old ranges it is the same."""
    low = np.minimum(network.low, np.log(features).min(0))
    high = np.maximum(network.high, np.log(features).max(0))
    (weights, bias), *rest = network.layers
    old = network.high - network.low
    per_unit = np.divide(1, old, out=np.zeros_like(old), where=old > 0)
    shift = (low + high - network.low - network.high) * per_unit
    first = weights * ((high - low) * per_unit)[:, None], bias + shift @ weights
    return Network(low, high, [first, *((w.copy(), b.copy()) for w, b in rest)])


def trained(
    shapes: Floats, features: Floats, wanted: Floats, start: Network | None = None
) -> Network:
    """AdamW on a Huber loss, which a disturbed measurement cannot pull far.

    The weights decay towards those of `start`, so it keeps what these times do not contradict.
    """
    network = widened(start, features) if start else _random(features)
    rng, layers = np.random.default_rng(0), network.layers
    scaled, parameters = network.scaled(features), [part for layer in layers for part in layer]
    means, squares = ([np.zeros_like(part) for part in parameters] for _ in range(2))
    anchors = [part * bool(start) for part in parameters]
    # Few times would be overfitted if they could pull a network far from its start.
    steps = min(_STEPS, max(len(wanted) // 3, 1000) if start else 3 * len(wanted))
    decay = _DECAY * (10 if start else 1)
    _, starts, counts = np.unique(shapes, return_index=True, return_counts=True)
    for step in range(steps):
        drawn, rate = rng.integers(len(starts), size=(_SHAPES, 1)), _RATE * (1 - step / steps)
        batch = (starts[drawn] + rng.integers(counts[drawn], size=(_SHAPES, _TIMES_EACH))).ravel()
        gradients = _gradients(layers, scaled[batch], wanted[batch])
        for part, gradient, mean, square, anchor in zip(
            parameters, gradients, means, squares, anchors, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            part -= rate * (mean / (np.sqrt(square) + 1e-8) + decay * (part - anchor))
    return network


def _gradients(
    layers: Sequence[tuple[Floats, Floats]], inputs: Floats, wanted: Floats
) -> list[Floats]:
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
