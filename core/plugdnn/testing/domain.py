"""The space from which cases are drawn."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import plugdnn as dnn
from plugdnn.testing import auxiliary_draws
from plugdnn.testing.cases import BROADCASTS, VALUES, Case
from plugdnn.testing.draws import EXACT, JUMPING, Draw

_CHANNELS = (*range(1, 10), 12, 15, 16, 16, 17, 24, 31, 32, 32, 33, 48, 64, 67)
_TRANSCENDENTAL = ("sigmoid", "tanh", "gelu", "gelu_tanh", "silu", "elu", "softplus", "mish", "exp")
_SQUARED = dnn.Eltwise("pow", 0.5, 2)
_ARITHMETIC = ("add", "sub", "mul", "div", "min", "max", "prelu")


@dataclass(frozen=True)
class Domain:
    """Each field lists what may be drawn; a repeated item is likelier. A lone item will do.

    Kernels, strides, dilations, paddings and sizes are drawn for each axis, unless the item is a
    tuple with one value for each. A matmul's M, K and N are `rows` and the two channel counts.
    """

    dims: Sequence[int] = (0, 0, 1, 2, 2, 2, 3)  # spatial axes; in a matmul, batch axes
    dtypes: Sequence[str] | None = None  # "x/w", or one name for both
    out_dtypes: Sequence[str] | None = None
    zero_points: Sequence[str] = ("x", "w", "z", "out")  # the operands that may have one
    per_channel: Sequence[bool] = (False, True)
    layouts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # else any that it takes
    views: Sequence[str] = (
        *("dense",) * 5,
        *("misaligned", "strided", "reversed") * 2,
        *BROADCASTS,
    )
    values: Sequence[str] = (*("random",) * 5, *VALUES)
    batches: Sequence[int] = (1, 1, 2, 3, 5)
    rows: Sequence[int] = (*range(1, 10), 13, 16, 17, 33, 70)  # an inner product's batch, too
    in_channels: Sequence[int] = _CHANNELS  # in one group; in all, when it is depthwise
    out_channels: Sequence[int] = _CHANNELS
    groups: Sequence[int | str] = (1, 1, 1, 1, 1, 2, 3, "depthwise", "depthwise")
    multipliers: Sequence[int] = (1, 1, 1, 2)  # output channels for each input, when depthwise
    sizes: Sequence[Any] | None = None
    kernels: Sequence[Any] = (1, 1, 2, 3, 3, 3, 3, 4, 5, 7)
    strides: Sequence[Any] = (1, 1, 1, 1, 2, 2, 3)
    dilations: Sequence[Any] = (1, 1, 1, 1, 1, 2, 3)
    paddings: Sequence[Any] = (0, 0, 0, 1, 1, 1, 1, 2, 3, -1, "same")
    flips: Sequence[bool] = (False, False, False, True)
    # "float" is float32 or x's type; "full" is a bias of the output's shape.
    biases: Sequence[str | None] = (None, "float", "float", "int32", "int32", "qint32", "full")
    residuals: Sequence[str | None] = (None, None, None, "z", "out")
    activations: Sequence[Any] = (
        *(None,) * 18, *EXACT, *_TRANSCENDENTAL, _SQUARED, "round", "sqrt", "log"
    )  # fmt: skip
    binaries: Sequence[str | None] = (*(None,) * 60, *_ARITHMETIC * 2, *JUMPING[3:])
    repeats: Sequence[int] = (1, 1, 1, 1, 2, 2, 3)  # of a Binary, or of an exact activation
    unit_axes: Sequence[bool] = (False, False, False, True)  # whether many sizes are 1
    # Of an inner product's weights, whose data is then float, or of either side of a relayout.
    group_sizes: Sequence[int | None] = ()

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name == "layouts":
                value = {name: listed(layouts) for name, layouts in value.items()}
            elif value is not None or each.default is not None:
                value = listed(value)
            object.__setattr__(self, each.name, value)

    @classmethod
    def usual(cls, operator: str) -> Domain:
        """The one that `check` takes if it is given none."""
        return cls(**auxiliary_draws.DEFAULTS) if operator in auxiliary_draws.OPERATORS else cls()

    def draw(self, operator: str, rng: random.Random) -> Case:
        """A case, without layouts or views. Raises dnn.Error if the draws do not go together."""
        return Draw(self, operator, rng).case()


def listed(value: Any) -> Sequence[Any]:
    """A lone value, a string too, as a list of one."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    return value if isinstance(value, Sequence) else sorted(value, key=str)
