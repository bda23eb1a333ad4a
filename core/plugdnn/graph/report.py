"""Which of a model's layers are int8, why the others are not, and what that cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from plugdnn import ArgumentError
from plugdnn.backend import printable
from plugdnn.graph import weighted
from plugdnn.graph.ir import Graph, Node
from plugdnn.graph.sizes import evaluate, name_of
from plugdnn.graph.weighted import FLOAT, FLOAT8, FLOAT8_WEIGHTS, INT4, INT8, PER_ROW, WEIGHTS

_TYPICAL_SIZE = 128  # of an open size other than the batch, if no data has been seen


@dataclass(frozen=True)
class LayerReport:
    name: str
    precision: str  # such as "int8", "int8 per row", "float8", "int4 weights" or "float"
    multiply_adds: int
    reason: str  # why it has more precision than was asked for


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a summary, and for the layers that are not plain int8."""

    error: float | None  # the largest of output_errors, or None if nothing was measured
    int8_share: float  # of the layers' multiply-adds
    layers: tuple[LayerReport, ...]
    other_multiply_adds: int = 0  # of products that have no weights, such as attention's
    tolerance: float | None = None
    samples: int = 0  # that the errors were measured on
    output_errors: dict[str, float] = field(default_factory=dict)
    float_tensors: dict[str, str] = field(default_factory=dict)  # could be int8, and why not

    @classmethod
    def of(
        cls,
        graph: Graph,
        sizes: Mapping[str, int] | None = None,
        choices: Mapping[Node, tuple[str, str]] | None = None,
    ) -> Report:
        """`choices` has a precision and a reason for the layers that the quantiser took."""
        batch = [name_of(node.shape[0]) for node in graph.inputs[:1] if node.rank > 1]
        values = defaultdict(lambda: _TYPICAL_SIZE, sizes or {name: 1 for name in batch if name})
        layers, others = [], 0
        for node in graph.nodes:
            count = max(evaluate(weighted.multiply_adds(node), values), 0)
            if not weighted.is_layer(node):
                others += count
                continue
            precision = weighted.precision_of(node)
            as_given = (
                precision,
                "" if precision in (INT8, FLOAT8, INT4) else "as in the given model",
            )
            precision, reason = (choices or {}).get(node, as_given)
            outputs = evaluate(weighted.weights_of(node).shape[0], {})
            for name, _, part in weighted.merged_parts(graph, node) or [(node.name, 0, outputs)]:
                layers.append(LayerReport(name, precision, count * part // outputs, reason))
        total = sum(layer.multiply_adds for layer in layers)
        int8 = sum(each.multiply_adds for each in layers if each.precision in (INT8, PER_ROW))
        return cls(None, int8 / max(total, 1), tuple(layers), others)

    @property
    def float8_share(self) -> float:
        """Of the layers' multiply-adds."""
        return self._share(FLOAT8)

    @property
    def int4_share(self) -> float:
        """Of the layers' multiply-adds, those whose weights have 4 bits."""
        return self._share(INT4)

    def _share(self, precision: str) -> float:
        part = sum(layer.multiply_adds for layer in self.layers if layer.precision == precision)
        return part / max(sum(layer.multiply_adds for layer in self.layers), 1)

    def __str__(self) -> str:
        counts = Counter(layer.precision for layer in self.layers)
        order = INT8, PER_ROW, FLOAT8, INT4, WEIGHTS, FLOAT8_WEIGHTS, FLOAT
        kinds = [f"{counts[p]} {p}" for p in order if counts[p]]
        is_float8 = counts[FLOAT8] or (counts[FLOAT8_WEIGHTS] and not self.int8_share)
        share, kind = (self.float8_share, FLOAT8) if is_float8 else (self.int8_share, INT8)
        total = max(sum(layer.multiply_adds for layer in self.layers), 1)
        summary = f"{share:.1%} of their multiply-adds are {kind}"
        if self.int4_share > share:
            summary = f"{self.int4_share:.1%} of their multiply-adds have {INT4}"
        lines = [f"Layers: {', '.join(kinds) or 'none'}. {summary}."]
        if self.other_multiply_adds:
            lines.append(
                f"Attention and other products without weights add "
                f"{self.other_multiply_adds / total:.1%} more."
            )
        if self.error is not None:
            limit = "" if self.tolerance is None else f"; the tolerance is {self.tolerance:g}"
            lines.append(f"Error: {self.error:.4f} on {self.samples} calibration samples{limit}.")
        if len(self.output_errors) > 1:
            lines += (f"  {name}: {error:.4f}" for name, error in self.output_errors.items())
        rows = [
            (layer.name, layer.precision, f"{layer.multiply_adds / total:.1%}", layer.reason)
            for layer in self.layers
            if layer.reason
        ]
        rows += ((f"{name} (result)", FLOAT, "", why) for name, why in self.float_tensors.items())
        if rows:
            rows = [("Layer", "Precision", "Share", "Reason"), *rows]
            widths = [max(len(printable(row[column])) for row in rows) for column in range(3)]
            lines.append("")
            lines += (
                f"{printable(name):{widths[0]}}  {kind:{widths[1]}}  {share:>{widths[2]}}  {why}"
                for name, kind, share, why in rows
            )
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: Any) -> Report:
        try:
            layers = tuple(LayerReport(**layer) for layer in content["layers"])
            report = cls(**{**content, "layers": layers})
            str(report)  # This fails on a field of the wrong type.
        except (TypeError, KeyError, ValueError, AttributeError, OverflowError) as error:
            raise ArgumentError(f"its report is malformed: {error}.") from None
        return report
