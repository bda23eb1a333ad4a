"""Element types, with the scale and zero point of the quantised ones."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib import import_module
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from plugdnn.caching import cached_property
from plugdnn.errors import DTypeError
from plugdnn.forking import delaying_fork
from plugdnn.tensors.names import tables

Values: TypeAlias = NDArray[Any]
_ONE = np.float32(1)
_forms: dict[object, DType] = {}  # One object for each, so that forms compare at a glance.


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. One that is not quantised has scale 1 and zero point 0.

    `scalar` is the NumPy type of one value, or "module:name" to import it when it is first needed.
    `scale` and `zero_point` are scalars, or both vectors along `axis`.
    """

    name: str
    kind: Literal["float", "integer", "quantised"]
    scalar: DTypeLike
    bits: int
    scale: Any = _ONE
    zero_point: Any = 0
    axis: int | None = None
    _key: tuple[object, ...] = field(init=False)

    def __post_init__(self) -> None:
        parameters = self.scale.tobytes(), np.asarray(self.zero_point, np.int32).tobytes()
        object.__setattr__(self, "_key", (self.name, self.axis, *parameters))

    @cached_property
    def unpacked(self) -> np.dtype[Any]:
        """The NumPy dtype of one value."""
        scalar: Any = self.scalar
        if isinstance(scalar, str) and ":" in scalar:
            module, name = scalar.split(":")
            with delaying_fork():
                scalar = getattr(import_module(module), name)
        return np.dtype(scalar)  # type: ignore[no-any-return]

    @cached_property
    def storage(self) -> np.dtype[Any]:
        """The NumPy dtype of an array that holds such values."""
        return np.dtype(np.uint8) if self.bits < 8 else self.unpacked

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_quantised(self) -> bool:
        return self.kind == "quantised"

    @property
    def is_signed(self) -> bool:
        return self.unpacked.kind not in "ub"

    @property
    def per_channel(self) -> bool:
        return self.axis is not None

    @cached_property
    def has_zero_point(self) -> bool:
        return bool(np.count_nonzero(self.zero_point))

    @property
    def lowest(self) -> int:
        """The lowest value of an integer type."""
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int:
        """The highest value of an integer type."""
        return self.lowest + (1 << self.bits) - 1

    def form(self) -> DType:
        """The stand-in for all dtypes like this one: per channel or not, zero point or not."""
        return self._form if self.kind == "quantised" else self

    @cached_property
    def _form(self) -> DType:
        key = self.name, self.axis, self.has_zero_point
        if key not in _forms:
            _forms.setdefault(key, replace(self, scale=_ONE, zero_point=int(self.has_zero_point)))
        return _forms[key]

    def stored_as(self, name: str) -> DType:
        """The same scale and zero point in another element type, such as qint4's in qint8."""
        other: DType | QuantisedFamily = tables().dtypes[name]
        if isinstance(other, DType):
            return other
        if name == self.name:
            return self
        return replace(other.unscaled, scale=self.scale, zero_point=self.zero_point, axis=self.axis)

    def channels(self, start: int, count: int) -> DType:
        """The dtype of `count` channels from `start`. Channels past the end repeat the last."""
        if np.ndim(self.scale) == 0:
            return self
        chosen = np.arange(start, start + count)
        scale, zero_point = (v.take(chosen, mode="clip") for v in (self.scale, self.zero_point))
        return replace(self, scale=scale, zero_point=zero_point)

    def along(self, axis: int) -> DType:
        """The same dtype with its per-channel parameters, if it has any, on another axis."""
        return replace(self, axis=axis) if self.axis not in (None, axis) else self

    def broadcast(self, rank: int) -> tuple[Any, Any]:
        """The scale and zero point, shaped to broadcast against a tensor of this rank."""
        if self.axis is None:
            return self.scale, self.zero_point
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        return np.reshape(self.scale, shape), np.reshape(self.zero_point, shape)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self._key == other._key
        return not self.is_quantised and self.name == _name_of(other)

    def __hash__(self) -> int:
        return hash(self._key if self.kind == "quantised" else self.name)

    def __repr__(self) -> str:
        if not self.is_quantised:
            return self.name
        scale, zero_point = (
            np.array2string(np.asarray(value), threshold=4, edgeitems=2, separator=", ")
            for value in (self.scale, self.zero_point)
        )
        zero = f", zero_point={zero_point}" * self.has_zero_point
        return f"{self.name}({scale}{zero}{f', axis={self.axis}' * self.per_channel})"


class QuantisedFamily:
    """Makes quantised dtypes: `qint8(0.02)`, or `qint8(scales, axis=0)` for one scale a channel."""

    def __init__(self, name: str, scalar: type[np.integer[Any]], bits: int) -> None:
        self.name = name
        self.unscaled = DType(name, "quantised", scalar, bits)

    def __call__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int = 0) -> DType:
        scales, zero_points = self._numbers("scale", scale), self._numbers("zero point", zero_point)
        with np.errstate(over="ignore"):
            rounded = scales.astype(np.float32)
        if (bad := scales[~(np.isfinite(rounded) & (rounded > 0))]).size:
            raise DTypeError(
                f"a {self.name} scale must be positive and finite in float32; got {bad[0]}. "
                "For a channel that is all zero, use a scale of 1."
            )
        lowest, highest = self.unscaled.lowest, self.unscaled.highest
        if (bad := zero_points[zero_points != np.clip(np.rint(zero_points), lowest, highest)]).size:
            raise DTypeError(
                f"a {self.name} zero point must be a whole number from {lowest} to {highest}; "
                f"got {bad[0]:g}."
            )
        if scales.size == zero_points.size == 1:
            return replace(self.unscaled, scale=rounded[0], zero_point=int(zero_points[0]))
        if scales.size != zero_points.size and 1 not in (scales.size, zero_points.size):
            raise DTypeError(
                f"{self.name} got {scales.size} scales but {zero_points.size} zero points. "
                "Give one of each per channel, or a single one."
            )
        if not isinstance(axis, int | np.integer):
            raise DTypeError(f"a {self.name} axis must be an int; got {axis!r}.")
        length = (max(scales.size, zero_points.size),)
        rounded, whole = np.resize(rounded, length), np.resize(zero_points.astype(np.int32), length)
        rounded.flags.writeable = whole.flags.writeable = False
        return replace(self.unscaled, scale=rounded, zero_point=whole, axis=int(axis))

    def _numbers(self, what: str, given: ArrayLike) -> Values:
        try:
            numbers = np.asarray(given.tolist() if hasattr(given, "tolist") else given, np.float64)
        except (TypeError, ValueError):
            numbers = np.empty(0)
        if numbers.size == 0 or numbers.squeeze().ndim > 1:
            raise DTypeError(f"a {self.name} {what} must be a number or a vector; got {given!r}.")
        return numbers.reshape(-1)

    def __repr__(self) -> str:
        return self.name


float64 = DType("float64", "float", np.float64, 64)
float32 = DType("float32", "float", np.float32, 32)
float16 = DType("float16", "float", np.float16, 16)
bfloat16 = DType("bfloat16", "float", "ml_dtypes:bfloat16", 16)  # It is slow to import.
int8 = DType("int8", "integer", np.int8, 8)
uint8 = DType("uint8", "integer", np.uint8, 8)
int32 = DType("int32", "integer", np.int32, 32)
int64 = DType("int64", "integer", np.int64, 64)
bool_ = DType("bool", "integer", np.bool_, 8)
qint8 = QuantisedFamily("qint8", np.int8, 8)
quint8 = QuantisedFamily("quint8", np.uint8, 8)
qint4 = QuantisedFamily("qint4", np.int8, 4)
quint4 = QuantisedFamily("quint4", np.uint8, 4)
qint32 = QuantisedFamily("qint32", np.int32, 32)


# Not "float", which is 64 bits to NumPy and 32 to PyTorch.
_OTHER_NAMES = {"half": "float16", "single": "float32", "double": "float64"}
_numpy_name = lru_cache(maxsize=64)(str)  # NumPy takes microseconds to spell a name.


def _name_of(dtype: Any) -> str:
    """The name that a NumPy, JAX or PyTorch dtype, or a string, stands for."""
    if isinstance(dtype, type | np.dtype):
        with suppress(TypeError):  # an abstract one, such as numpy.floating
            return _numpy_name(np.dtype(dtype))
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _OTHER_NAMES.get(name, name)


def as_dtype(dtype: object) -> DType:
    """A DType from itself, or from the NumPy, PyTorch or string name of one."""
    if isinstance(dtype, DType):
        return dtype
    name, known = _name_of(dtype), tables().dtypes
    found: DType | QuantisedFamily | None = known.get(name)
    if isinstance(found, QuantisedFamily):
        raise DTypeError(f"{name} needs a scale. Write {name}(scale) or {name}(scale, zero_point).")
    if found is None:
        raise DTypeError(f"{name} is not a supported dtype. Convert to one of: {', '.join(known)}.")
    return found
