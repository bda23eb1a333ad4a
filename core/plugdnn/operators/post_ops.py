"""Activations and binary operations: their names, parameters and exact definitions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from plugdnn.errors import ArgumentError
from plugdnn.operators.transcendental import COARSE, DEFINED
from plugdnn.tensors.dtypes import DType, Values


class PostOp(NamedTuple):
    """One step of a tail, as kernels see it: a key of ELTWISE, or of BINARY with its operand."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0
    operand: str | None = None

    @property
    def is_transcendental(self) -> bool:
        return self.name in TRANSCENDENTAL

    @property
    def is_relu(self) -> bool:
        return self == RELU

    @property
    def keeps_errors(self) -> bool:
        """Whether it never makes an error larger."""
        is_attenuation = (self.name, self.alpha) == ("mul", 1)
        return is_attenuation or self.name in ("clip", "add", "sub", "min", "max")

    def __repr__(self) -> str:
        return f"{self.name}({self.operand or f'{self.alpha!r}, {self.beta!r}'})"


def _sigmoid(x: Values) -> Any:
    return 1 / (1 + np.exp(-x))


def _erfc(x: Values) -> Any:
    return np.asarray(np.frompyfunc(math.erfc, 1, 1)(x), np.float64)


# f(x, alpha, beta). These are computed in float32 just as written, each operation rounded.
EXACT: dict[str, Callable[[Values, Any, Any], Any]] = {
    "clip": lambda x, a, b: np.minimum(np.maximum(x, a), b),
    "leaky_relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "hardswish": lambda x, a, b: (x * np.clip(x + 3, 0, 6)) * (x.dtype.type(1) / 6),
    "scaled_hardswish": lambda x, a, b: x * np.clip(a * x + b, 0, 1),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "linear": lambda x, a, b: a * x + b,
    "round": lambda x, a, b: np.rint(x),
    "abs": lambda x, a, b: np.abs(x),
    "sqrt": lambda x, a, b: np.sqrt(x),
    "square": lambda x, a, b: x * x,
}
# The true functions, in float64. Quantised outputs take those of transcendental.py instead.
TRANSCENDENTAL: dict[str, Callable[[Values, Any, Any], Any]] = {
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "sigmoid": lambda x, a, b: _sigmoid(x),
    "silu": lambda x, a, b: x * _sigmoid(a * x),
    "gelu": lambda x, a, b: 0.5 * x * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x, a, b: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "softplus": lambda x, a, b: np.logaddexp(0, a * x) / a,
    "mish": lambda x, a, b: x * np.tanh(np.logaddexp(0, x)),
    "pow": lambda x, a, b: np.where(np.isnan(x), x, a * x**b),
    "tanh": lambda x, a, b: np.tanh(x),
    "exp": lambda x, a, b: np.exp(x),
    "log": lambda x, a, b: np.log(x),
}
ELTWISE = EXACT | TRANSCENDENTAL
# min and max give NaN if either side is NaN; the comparisons give 1 or 0.
BINARY: dict[str, Callable[[Values, Values], Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "prelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
}
RELU = PostOp("clip", 0.0, math.inf)


def activate(name: str, x: Values, alpha: float, beta: float, defined: bool) -> Any:
    """A transcendental function has its defined bits if `defined`, and its true value if not."""
    real, function = x.dtype.type, ELTWISE[name]
    if name in TRANSCENDENTAL and defined:
        function = DEFINED[name]
    elif name in TRANSCENDENTAL:
        x = x.astype(np.float64)
    return function(x, real(alpha), real(beta))


def defined_steps(steps: Sequence[PostOp], out: DType) -> tuple[PostOp, ...]:
    """The steps, with one in its coarse form if out's levels and the steps after it allow that."""
    last = max((i for i, step in enumerate(steps) if not step.keeps_errors), default=None)
    if last is None or not out.holds_integers:
        return tuple(steps)
    # silu(x, a) is silu(a x, 1) / a, so its levels are in effect a times as wide.
    scale = float(out.scale) * (steps[last].alpha if steps[last].name == "silu" else 1)
    for name in (f"coarse_{steps[last].name}", f"medium_{steps[last].name}"):
        if name in COARSE and COARSE[name].finest_scale <= scale <= _LARGEST_FLOAT:
            coarse = PostOp(name, float(np.float32(COARSE[name].slope * scale)))
            return (*steps[:last], coarse, *steps[last + 1 :])
    return tuple(steps)


_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_SIXTH = float(np.float32(1) / 6)
_DEFAULTS: dict[str, tuple[float, ...]] = {  # of the parameters that each one has
    "clip": (-math.inf, math.inf),
    "relu": (0.0,),
    "leaky_relu": (0.01,),
    "hardswish": (_SIXTH, 0.5),
    "hardsigmoid": (_SIXTH, 0.5),
    "linear": (1.0, 0.0),
    "pow": (1.0, 1.0),
    "elu": (1.0,),
    "silu": (1.0,),
    "softplus": (1.0,),
}
_SYNONYMS = {
    "logistic": "sigmoid",
    "swish": "silu",
    "gelu_erf": "gelu",
    "soft_relu": "softplus",
    "clip_v2": "clip",
    "clamp": "clip",
    "h_swish": "hardswish",
    "hard_swish": "hardswish",
    "hard_sigmoid": "hardsigmoid",
    "leakyrelu": "leaky_relu",
}
ACTIVATIONS = sorted({*ELTWISE, "relu", "relu6", "identity"} - {"scaled_hardswish"})


def _known(name: object, kind: str, names: list[str]) -> str:
    spelt = str(name).strip().lower().replace("-", "_")
    spelt = _SYNONYMS.get(spelt, spelt)
    if isinstance(name, str) and spelt in names:
        return spelt
    given = repr(name) if isinstance(name, str) else f"of type {type(name).__name__}"
    cure = f"Use one of: {', '.join(names)}."
    if names is ACTIVATIONS and (spelt in BINARY or not isinstance(name, str)):
        cure += " To combine the result with a tensor, use post_ops=[dnn.Binary(name, tensor)]."
    raise ArgumentError(f"there is no {kind} {given}. {cure}")


@dataclass(frozen=True, init=False)
class Eltwise:
    """An activation with parameters, as in Eltwise("relu", 0.1) or Eltwise("clip", -1, 1)."""

    name: str
    alpha: float
    beta: float

    def __init__(self, name: str, alpha: float | None = None, beta: float | None = None) -> None:
        name = _known(name, "activation", ACTIVATIONS)
        object.__setattr__(self, "name", name)
        defaults = _DEFAULTS.get(name, ())
        for place, (field, given) in enumerate({"alpha": alpha, "beta": beta}.items()):
            if given is not None and (not isinstance(given, Real) or math.isnan(given)):
                raise ArgumentError(f"{name}'s {field} must be a number; got {given!r}.")
            if given and place >= len(defaults):
                raise ArgumentError(
                    f"{name} has no {field}; got {given}. Leave it out, or add a step such as "
                    'Eltwise("linear", a, b) or Eltwise("clip", low, high) to post_ops.'
                )
            value = (*defaults, 0.0, 0.0)[place] if given is None else given
            with np.errstate(over="ignore"):
                object.__setattr__(self, field, float(np.float32(value)))
        if name == "clip" and self.alpha > self.beta:
            raise ArgumentError(f"clip's bounds are reversed: {alpha} is above {beta}. Swap them.")
        if name == "softplus" and self.alpha == 0:
            raise ArgumentError("softplus divides by its alpha, which is 0. Leave it out for 1.")

    @property
    def parameters(self) -> tuple[float, ...]:
        """Alpha and beta, as far as it has them."""
        return (self.alpha, self.beta)[: len(_DEFAULTS.get(self.name, ()))]

    def steps(self) -> tuple[PostOp, ...]:
        """What kernels see: ReLU and its kin are all `clip`."""
        name, parameters = self.name, (self.alpha, self.beta)
        if name == "identity":
            return ()
        if name in ("relu", "leaky_relu"):
            return (PostOp("leaky_relu", self.alpha) if self.alpha else RELU,)
        if name == "relu6":
            return (PostOp("clip", 0.0, 6.0),)
        if name == "hardswish" and parameters != _DEFAULTS[name]:
            name = "scaled_hardswish"
        return (PostOp(name, *parameters),)


@dataclass(frozen=True, eq=False)
class Binary:
    """Combines the result with a tensor, which broadcasts against it by NumPy's rules."""

    name: str
    tensor: Any

    def __post_init__(self) -> None:
        names = [*BINARY, "attenuate"]
        object.__setattr__(self, "name", _known(self.name, "binary operation", names))
        if isinstance(self.tensor, Real):
            raise ArgumentError(
                f"Binary takes an array; got the number {self.tensor}. Use "
                'Eltwise("linear", a, b) to scale and shift, Eltwise("clip", low, high) to bound, '
                "or an array of shape ()."
            )

    def step(self, operand: str) -> PostOp:
        """Kernels see "attenuate" as a mul. Its alpha is the most that its factors may be."""
        if self.name == "attenuate":
            return PostOp("mul", 1.0, operand=operand)
        return PostOp(self.name, operand=operand)
