"""Element types, with the scale and zero point of the quantised ones."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib import import_module
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from plugdnn.caching import cached_property
from plugdnn.errors import DTypeError
from plugdnn.forking import delaying_fork
from plugdnn.tensors.names import tables

Values: TypeAlias = NDArray[Any]
_ONE = np.float32(1)
_FLOAT8_HIGHEST = {"qfloat8_e4m3": 448, "qfloat8_e5m2": 57344}
_forms: dict[object, DType] = {}  # One object for each, so that forms compare at a glance.


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. One that is not quantised has scale 1 and zero point 0.

    `scalar` is the NumPy type of one value, or "module:name" to import it when it is first needed.
    `scale` and `zero_point` are scalars, or both vectors along `axis`. With a `group_size` they
    are (rows, groups) matrices, `axis` is 0, and the zero points have the type of a value.
    """

    name: str
    kind: Literal["float", "integer", "quantised"]
    scalar: DTypeLike
    bits: int
    scale: Any = _ONE
    zero_point: Any = 0
    axis: int | None = None
    group_size: int | None = None
    _key: tuple[object, ...] = field(init=False)

    def __post_init__(self) -> None:
        parameters: tuple[object, ...]
        if self.group_size is None:
            parameters = self.scale.tobytes(), np.asarray(self.zero_point, np.int32).tobytes()
        else:  # These are megabytes, and keys are compared, spelt out and kept.
            digest = hashlib.sha256(np.ascontiguousarray(self.scale).data)
            digest.update(np.ascontiguousarray(self.zero_point).data)
            parameters = self.group_size, np.shape(self.scale), digest.digest()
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
    def is_float8(self) -> bool:
        """Whether it is FP8. That is quantised, and not `is_float`, because it has a scale."""
        return self.name in _FLOAT8_HIGHEST

    @property
    def holds_integers(self) -> bool:
        """Whether its stored values are whole numbers, plain or quantised."""
        return self.kind != "float" and self.name not in _FLOAT8_HIGHEST

    @property
    def is_signed(self) -> bool:
        return self.unpacked.kind not in "ub"

    @property
    def per_channel(self) -> bool:
        """Whether it has more than one scale. That includes scales for groups."""
        return self.axis is not None

    @property
    def per_group(self) -> bool:
        return self.group_size is not None

    @cached_property
    def has_zero_point(self) -> bool:
        zero_point = self.zero_point
        return bool(zero_point if type(zero_point) is int else np.count_nonzero(zero_point))

    @property
    def lowest(self) -> int:
        """The lowest finite stored value of an integer or FP8 type."""
        if self.is_float8:
            return -self.highest
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int:
        """The highest finite stored value of an integer or FP8 type."""
        return _FLOAT8_HIGHEST.get(self.name) or self.lowest + (1 << self.bits) - 1

    def form(self) -> DType:
        """The stand-in for all dtypes like this one: per channel or not, zero point or not."""
        return self._form if self.kind == "quantised" else self

    @cached_property
    def _form(self) -> DType:
        key = self.name, self.axis, self.group_size, self.has_zero_point
        if key not in _forms:
            _forms.setdefault(key, replace(self, scale=_ONE, zero_point=int(self.has_zero_point)))
        return _forms[key]

    def _rescaled(self, scale: np.float32, zero_point: int) -> DType:
        """Quick, since a program may find a new scale for each call. It keeps what is cached."""
        other = object.__new__(DType)
        state = other.__dict__
        state.update(self.__dict__, scale=scale, zero_point=zero_point, storage=self.storage)
        state["has_zero_point"] = bool(zero_point)
        state.pop("_form", None)
        other.__post_init__()
        return other

    @property
    def unscaled(self) -> DType:
        """The same element type with scale 1 and zero point 0, for values that only move."""
        return replace(self, scale=_ONE, zero_point=0, axis=None, group_size=None)

    def stored_as(self, name: str) -> DType:
        """The same scale and zero point in another element type, such as qint4's in qint8."""
        other: DType | QuantisedFamily = tables().dtypes[name]
        if isinstance(other, DType):
            return other
        if name == self.name:
            return self
        element = other.unscaled
        return replace(self, name=name, scalar=element.scalar, bits=element.bits)

    def channels(self, start: int, count: int) -> DType:
        """The dtype of `count` channels from `start`. Channels past the end repeat the last."""
        if np.ndim(self.scale) == 0:
            return self
        chosen = np.arange(start, start + count)
        scale, zero_point = (v.take(chosen, 0, mode="clip") for v in (self.scale, self.zero_point))
        return replace(self, scale=scale, zero_point=zero_point)

    def along(self, axis: int) -> DType:
        """The same dtype with its per-channel parameters, if it has any, on another axis."""
        return replace(self, axis=axis) if self.axis not in (None, axis) else self

    def broadcast(self, rank: int) -> tuple[Any, Any]:
        """The scale and zero point, shaped to broadcast against a tensor of this rank."""
        if self.axis is None:
            return self.scale, self.zero_point
        if self.per_group:
            raise DTypeError(
                f"this {self.name} has scales for groups, which only inner_product's weights may "
                'have. Convert it with dnn.relayout(..., dtype="float32").'
            )
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        return np.reshape(self.scale, shape), np.reshape(self.zero_point, shape)

    def parameters(self, shape: tuple[int, ...]) -> tuple[Any, Any]:
        """As `broadcast`, for a tensor of this shape, whose scales may be for groups."""
        if self.group_size is None:
            return self.broadcast(len(shape))
        groups = np.arange(shape[1]) // self.group_size
        return self.scale[:, groups], self.zero_point[:, groups]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self._key == other._key
        return not self.is_quantised and self.name == _name_of(other)

    def __hash__(self) -> int:
        return hash(self._key if self.kind == "quantised" else self.name)

    def __repr__(self) -> str:
        if not self.is_quantised:
            return self.name
        if self.per_group:
            count = "x".join(map(str, np.shape(self.scale)))
            tables = f"{count} scales".lstrip() + " and zero points" * self.has_zero_point
            return f"{self.name}({tables}, group_size={self.group_size})"
        scale, zero_point = (
            np.array2string(np.asarray(value), threshold=4, edgeitems=2, separator=", ")
            for value in (self.scale, self.zero_point)
        )
        zero = f", zero_point={zero_point}" * self.has_zero_point
        return f"{self.name}({scale}{zero}{f', axis={self.axis}' * self.per_channel})"


class QuantisedFamily:
    """Makes quantised dtypes: `qint8(0.02)`, or `qint8(scales, axis=0)` for one scale a channel.

    `quint4(scales, zero_points, group_size=128)` is for weights (OC, C) with a scale and a zero
    point for each run of 128 inputs. Both are (OC, groups), and the last group may be short.
    """

    def __init__(self, name: str, scalar: DTypeLike, bits: int) -> None:
        self.name = name
        self.unscaled = DType(name, "quantised", scalar, bits)

    def __call__(
        self,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        axis: int = 0,
        *,
        group_size: int | None = None,
    ) -> DType:
        if group_size is None and self._are_usual(scale, zero_point):
            return self.unscaled._rescaled(np.float32(cast(float, scale)), cast(int, zero_point))
        read = self._vector if group_size is None else self._matrix
        scales, zero_points = read("scale", scale), read("zero point", zero_point)
        with np.errstate(over="ignore"):
            rounded = scales.astype(np.float32)
        if (bad := scales[~(np.isfinite(rounded) & (rounded > 0))]).size:
            raise DTypeError(
                f"a {self.name} scale must be positive and finite in float32; got {bad[0]}. "
                "For a channel that is all zero, use a scale of 1."
            )
        if self.unscaled.is_float8 and zero_points.any():
            raise DTypeError(f"{self.name} takes no zero point; got {zero_point!r}.")
        lowest, highest = self.unscaled.lowest, self.unscaled.highest
        if (bad := zero_points[zero_points != np.clip(np.rint(zero_points), lowest, highest)]).size:
            raise DTypeError(
                f"a {self.name} zero point must be a whole number from {lowest} to {highest}; "
                f"got {bad[0]:g}."
            )
        if group_size is not None:
            return self._in_groups(rounded, zero_points, axis, group_size)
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

    def _are_usual(self, scale: Any, zero_point: Any) -> bool:
        """Whether both are single numbers, and sure to pass every check."""
        if not isinstance(scale, (float, np.float32)) or type(zero_point) is not int:
            return False
        own = self.unscaled
        fits = not zero_point or (
            own.unpacked.kind in "iu" and own.lowest <= zero_point <= own.highest
        )
        return fits and 1e-37 < float(scale) < 1e38

    def _in_groups(self, scales: Values, zero_points: Values, axis: int, size: object) -> DType:
        if self.name not in ("qint4", "quint4", "qint8", "quint8"):
            raise DTypeError(f"{self.name} takes no group_size. Use a 4-bit or 8-bit integer type.")
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or not 0 < size < 2**31:
            raise DTypeError(f"group_size must be an int from 1 to 2^31 - 1; got {size!r}.")
        if axis != 0:
            raise DTypeError(
                f"groups run along the inputs of weights (OC, C), so axis must be 0; got {axis!r}. "
                "Transpose the weights, the scales and the zero points."
            )
        if scales.ndim != 2 or zero_points.shape not in ((), scales.shape):
            raise DTypeError(
                f"{self.name} with a group_size got scales of shape {scales.shape} and zero points "
                f"of shape {zero_points.shape}. Give (OC, groups) of each, or a single zero point."
            )
        scales = np.ascontiguousarray(scales)
        scales.flags.writeable = False
        whole = np.broadcast_to(zero_points.astype(self.unscaled.unpacked, "C"), scales.shape)
        return replace(self.unscaled, scale=scales, zero_point=whole, axis=0, group_size=int(size))

    def _vector(self, what: str, given: ArrayLike) -> Values:
        numbers = _numbers(given)
        if numbers.size == 0 or numbers.squeeze().ndim > 1:
            cure = " For (OC, groups) of them, give group_size=." * (numbers.ndim == 2)
            raise DTypeError(
                f"a {self.name} {what} must be a number or a vector; got {given!r}.{cure}"
            )
        return numbers.reshape(-1)

    def _matrix(self, what: str, given: ArrayLike) -> Values:
        if (numbers := _numbers(given)).size == 0:
            raise DTypeError(f"a {self.name} {what} must be a matrix of numbers; got {given!r}.")
        return numbers

    def __repr__(self) -> str:
        return self.name


def _numbers(given: ArrayLike) -> Values:
    """Any library's array, on any device, in float64. Empty if it holds no numbers."""
    is_foreign = hasattr(given, "tolist") and not isinstance(given, np.ndarray)
    try:
        return np.asarray(given.tolist() if is_foreign else given, np.float64)  # type: ignore[union-attr]
    except (TypeError, ValueError):
        return np.empty(0)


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
qfloat8_e4m3 = QuantisedFamily("qfloat8_e4m3", "ml_dtypes:float8_e4m3fn", 8)
qfloat8_e5m2 = QuantisedFamily("qfloat8_e5m2", "ml_dtypes:float8_e5m2", 8)
# An array of these, with no Tensor around it, has scale 1.
_BARE_FLOAT8 = {"float8_e4m3fn": qfloat8_e4m3.unscaled, "float8_e5m2": qfloat8_e5m2.unscaled}


# Not "float", which is 64 bits to NumPy and 32 to PyTorch.
_OTHER_NAMES = {"half": "float16", "single": "float32", "double": "float64"}
_numpy_name = lru_cache(maxsize=64)(str)  # NumPy takes microseconds to spell a name.


def _name_of(dtype: Any) -> str:
    """The name that a NumPy, JAX or PyTorch dtype, or a string, stands for."""
    if isinstance(dtype, np.dtype):
        return _numpy_name(dtype)
    if isinstance(dtype, type):
        with suppress(TypeError):  # an abstract one, such as numpy.floating
            return _numpy_name(np.dtype(dtype))
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _OTHER_NAMES.get(name, name)


def as_dtype(dtype: object) -> DType:
    """A DType from itself, or from the NumPy, PyTorch or string name of one."""
    if isinstance(dtype, DType):
        return dtype
    name, known = _name_of(dtype), tables().dtypes
    found: DType | QuantisedFamily | None = known.get(name) or _BARE_FLOAT8.get(name)
    if isinstance(found, QuantisedFamily):
        raise DTypeError(f"{name} needs a scale. Write {name}(scale) or {name}(scale, zero_point).")
    if found is None:
        raise DTypeError(f"{name} is not a supported dtype. Convert to one of: {', '.join(known)}.")
    return found
