"""What the quantiser did to a model, and what that cost."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from plugdnn import ArgumentError


@dataclass(frozen=True)
class LayerReport:
    name: str
    precision: str
    multiply_adds: int
    reason: str  # why it is not plain int8


@dataclass(frozen=True)
class Report:
    error: float | None  # against the float model, if that was measured
    int8_share: float  # of the multiply-adds
    layers: tuple[LayerReport, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: Any) -> Report:
        try:
            layers = tuple(LayerReport(**layer) for layer in content["layers"])
            return cls(**{**content, "layers": layers})
        except (TypeError, KeyError) as error:
            raise ArgumentError(f"its report is malformed: {error}.") from None
