"""How far an output is from the float model's, from 0 to 1. docs/quantization.md defines it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from plugdnn.graph.ir import PRODUCTS, Node
from plugdnn.graph.quantization.interpreter import Values
from plugdnn.graph.quantization.storage import behind_views

_SHORTEST_ROW = 8
# Of the top class, on average, and above that of a blind guess. Language models are less sure.
_LEAST_CONFIDENCE, _LEAST_AMONG_MANY, _MANY = 0.25, 0.1, 500
_MOST_MARGIN = 2  # times the mean, for a handful of samples


class Measure:
    """Class scores are compared as probabilities, and anything else by its relative distance."""

    def __init__(self, output: Node, expected: Sequence[Values]) -> None:
        source = behind_views(output)
        self._is_float = output.dtype.is_float
        self._is_probability = source.op == "softmax" and not source["log"]
        self._axis = 1 if source.op in ("conv", "conv_transpose") and source is output else -1
        if source.op == "softmax" and source is output:
            self._axis = source["axis"]
        is_linear = source.op in PRODUCTS and "z" not in source.inputs
        is_linear = is_linear and all(isinstance(step, str) for step in source["post_ops"])
        self.is_scores = self._may_be_values = False
        if (is_linear or source.op == "softmax") and self._is_float and output.rank:
            tops, winners = [], set()
            for rows in (self._probabilities(each) for each in expected if each.size):
                tops.append(rows.max(-1))
                winners.update(np.unique(rows.argmax(-1)).tolist())
            classes = max(expected[0].shape[self._axis], 1)
            least = 1 / classes + (_LEAST_CONFIDENCE if classes < _MANY else _LEAST_AMONG_MANY)
            self.is_scores = bool(tops) and np.concatenate(tops).mean() > least
            # Boxes in pixels or features with an offset saturate a softmax, which hides all errors.
            self._may_be_values = is_linear and (classes < _SHORTEST_ROW or len(winners) == 1)

    def errors(self, actual: Values, expected: Values) -> Values:
        """One for each row of class scores, or else just one."""
        if not self.is_scores or actual.shape != expected.shape or not expected.size:
            return np.array([self.distance(actual, expected)])
        gaps = np.abs(self._probabilities(actual) - self._probabilities(expected))
        variations = np.nan_to_num(gaps.sum(-1) / 2, nan=1)
        if (
            self._may_be_values
            and (distance := self.distance(actual, expected)) > variations.mean()
        ):
            return np.full(len(variations), distance)
        return np.asarray(variations)

    def overall(self, pieces: Sequence[Values], samples: Sequence[int]) -> float:
        """From each piece's `errors`.

        Most of the error of class scores comes from a few doubtful rows, and a small sample often
        has fewer than its share. So this is the highest mean from which theirs would lie two
        standard errors, if the variance grows with the mean, as that of rare events does.
        """
        mean = float(np.average([each.mean() for each in pieces], weights=samples))
        rows = np.concatenate(pieces)
        if not self.is_scores or len(rows) < 2 or not mean:
            return mean
        spread = float(rows.var(ddof=1)) / mean / len(rows)
        return min((math.sqrt(spread) + math.sqrt(spread + mean)) ** 2, _MOST_MARGIN * mean, 1.0)

    def distance(self, actual: Values, expected: Values) -> float:
        """|a - b| / (|a| + |b|) of a row that is worse than most. For integers, the share off."""
        if actual.shape != expected.shape or not expected.size:
            return float(actual.shape != expected.shape)
        if not self._is_float:
            return float(np.mean(actual != expected))
        is_finite = np.isfinite(expected)
        if not is_finite.all():  # as in masked scores
            actual, expected = np.where(is_finite, actual, 0), np.where(is_finite, expected, 0)
        a, b = _rows(actual), _rows(expected)
        if b.shape[1] >= _SHORTEST_ROW:
            # An offset that a whole row shares would hide its errors.
            offset = b.mean(1, keepdims=True)
            a, b = a - offset, b - offset
        with np.errstate(all="ignore"):
            sizes = _norms(a) + _norms(b)
            # A row that is nearly zero, such as padding, is not judged by its own size.
            sizes = np.maximum(sizes, max(np.median(sizes) / 4, 1e-30))
            distances = np.nan_to_num(_norms(a - b) / sizes, nan=1, posinf=1)
        # The mean alone would hide a few ruined rows among many easy ones.
        return min(float(distances.mean() + distances.std()), 1)

    def _probabilities(self, scores: Values) -> Values:
        rows = np.moveaxis(scores, self._axis, -1).reshape(-1, scores.shape[self._axis])
        if self._is_probability:
            return rows
        with np.errstate(all="ignore"):
            powers = np.exp(rows - rows.max(1, keepdims=True))
            return np.asarray(powers / powers.sum(1, keepdims=True))


def _rows(values: Values) -> Values:
    """Vectors along the last axis. If they are short, or in an image, then whole samples."""
    if values.ndim in (2, 3) and values.shape[-1] >= _SHORTEST_ROW:
        return values.reshape(-1, values.shape[-1])
    return values.reshape(len(values) if values.ndim > 2 else 1, -1)


def _norms(rows: Values) -> Values:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))
