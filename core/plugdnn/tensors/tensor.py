"""Tensor, which describes an array, and Spec, which describes one that will come later."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from plugdnn.errors import DTypeError, LayoutError, ShapeError
from plugdnn.tensors import storage
from plugdnn.tensors.arrays import ArrayLibrary, find_library, library_of
from plugdnn.tensors.arrays.base import KeyFunction
from plugdnn.tensors.dtypes import DType, Values, as_dtype
from plugdnn.tensors.layouts import MAX_RANK, Layout, as_layout
from plugdnn.tensors.names import device_name, tables
from plugdnn.tensors.operand import Operand, alignment_of

MAX_ELEMENTS = 1 << 40
_ANY_BATCH = "Give every size: a plan for a typical batch takes any other."


def as_shape(shape: Any, name: str = "a shape") -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise ShapeError(
            f"{name} must be a sequence of ints; got {shape!r}. {_ANY_BATCH}"
        ) from None
    if any(size < 0 for size in sizes):
        raise ShapeError(f"{name} cannot hold negative sizes; got {sizes}. {_ANY_BATCH}")
    if len(sizes) > MAX_RANK or math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise ShapeError(
            f"{name} may have at most {MAX_RANK} axes and 2^40 elements; got {sizes}. "
            "Check the sizes, or split the work."
        )
    return sizes


def fit_dtype(dtype: DType, shape: tuple[int, ...]) -> DType:
    """The dtype with its channel axis counted from the front, once it is seen to fit the shape."""
    if dtype.bits == 4 and not shape:
        raise ShapeError("a 4-bit tensor needs an axis to pack along. Reshape the scalar to (1,).")
    if dtype.axis is None:
        return dtype
    if dtype.group_size is not None:
        return _fit_groups(dtype, dtype.group_size, shape)
    count = np.size(dtype.scale)
    if not -len(shape) <= dtype.axis < len(shape) or shape[dtype.axis] != count:
        raise DTypeError(
            f"{dtype.name} has {count} scales along axis {dtype.axis}, but the tensor's shape is "
            f"{shape}. Give one scale per channel, and set axis= to the channels' axis."
        )
    return dtype.along(dtype.axis % len(shape))


def _fit_groups(dtype: DType, size: int, shape: tuple[int, ...]) -> DType:
    if len(shape) != 2:
        raise DTypeError(
            f"{dtype.name} with a group_size is for matrices (OC, C), but the tensor's shape is "
            f"{shape}. Flatten the axes after the first."
        )
    if np.shape(dtype.scale) != (wanted := (shape[0], -(-shape[1] // size))):
        raise DTypeError(
            f"{dtype.name} has scales of shape {np.shape(dtype.scale)}, but a tensor of shape "
            f"{shape} in groups of {size} needs {wanted}. Check group_size, and that the weights "
            "are (OC, C)."
        )
    return dtype


class Tensor:
    """An array with its layout and dtype. Making one changes no byte; `relayout` converts.

    `layout` names the array's axes. Pass the logical `shape` when blocks or nibbles hide it.
    """

    __slots__ = ("_array", "_described", "_key", "_library")

    def __init__(
        self,
        array: Any,
        layout: str | None = None,
        dtype: object = None,
        shape: Iterable[int] | None = None,
    ) -> None:
        if isinstance(array, Tensor):
            shape = array.shape if shape is None and layout is None else shape
            array, layout, dtype = array.array, layout or array.layout, dtype or array.dtype
        library = library_of(array)
        facts = library.facts(array)
        stored = as_dtype(facts.dtype)
        element = stored if dtype is None else as_dtype(dtype)
        if element.storage != stored.storage:
            raise DTypeError(
                f"{element.name} is stored in a {element.storage} array, but this one holds "
                f"{stored}. A Tensor changes no byte: to convert, use relayout(x, dtype=...)."
            )
        if layout is not None and not isinstance(layout, str):
            as_layout(layout)
        logical = None if shape is None else as_shape(shape)
        self._array, self._library = array, library
        # The cache would keep megabytes of scales alive.
        describe = _describe.__wrapped__ if element.per_group else _describe
        self._described, self._key = describe(facts.shape, layout, element, logical)

    @staticmethod
    def _known(array: Any, library: ArrayLibrary, described: Operand, key: Hashable) -> Tensor:
        """A Tensor of an array that is known to fit, for results."""
        self = object.__new__(Tensor)
        self._array, self._library, self._described, self._key = array, library, described, key
        return self

    @property
    def array(self) -> Any:
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        """N, C, then space; for weights OC, IC / groups, then space."""
        return self._described.shape

    @property
    def layout(self) -> Layout:
        return self._described.layout

    @property
    def dtype(self) -> DType:
        return self._described.dtype

    @property
    def device(self) -> str:
        return self._library.facts(self._array).device

    def to(self, device: object) -> Tensor:
        """The tensor on "cpu", "cuda" or "cuda:1". NumPy arrays go to CuPy and back."""
        target = tables().device(device)
        if target.name == self.device:
            return self
        array = self._library.moved(self._array, target.name)
        if array is None:
            array = target.upload(self._library.to_numpy(self._array))
        return Tensor._known(array, library_of(array), self._described, self._key)

    def numpy(self) -> Values:
        """The stored values on the host, unpacked, in logical order."""
        return storage.unpack(self._library.to_numpy(self._array), self._described)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        """Without this, NumPy would quietly make an array that holds one Python object."""
        raise DTypeError(
            f"{self} is not an array. For its stored values in logical order use .numpy(), and for "
            "the array as it lies use .array."
        )

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        description, stored = (self.layout, self.dtype, self.shape), self.dtype.storage
        if not stored.name.startswith(self._library.pickled_as_bits):
            return Tensor, (self.array, *description)
        bits = self._library.reinterpreted(self.array, np.dtype(f"int{8 * stored.itemsize}"))
        return Tensor._from_bits, (bits, *description)

    @staticmethod
    def _from_bits(bits: Any, layout: Layout, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        """Pickles refer to it by this name."""
        return Tensor(library_of(bits).reinterpreted(bits, dtype.storage), layout, dtype, shape)

    def __repr__(self) -> str:
        return f"<Tensor {self.shape} {self.dtype} {self.layout} on {self.device}>"


@lru_cache(maxsize=1024)  # Programs wrap a new array of the same kind on every call.
def _describe(
    array_shape: tuple[int, ...], layout: str | None, dtype: DType, shape: tuple[int, ...] | None
) -> tuple[Operand, Hashable]:
    if dtype.axis is None and (form := dtype.form()) is not dtype:  # Only the scale may be new.
        described = _describe(array_shape, layout, form, shape)[0].rescaled(dtype)
        return described, key_of(described)
    parsed = _layout_of(as_shape(array_shape) if layout is None else array_shape, layout)
    full, groups = _shape_of(array_shape, parsed, dtype)
    if shape is None:
        shape = as_shape(full)
    else:
        groups = _groups_of(shape, array_shape, as_layout(parsed, len(shape)), groups)
    described = Operand(shape, fit_dtype(dtype, shape), parsed, groups=groups)
    if described.array_shape != array_shape:
        raise ShapeError(
            f"a {dtype.name} tensor of shape {shape} in layout {parsed} is stored as "
            f"{described.array_shape}, but the array's shape is {array_shape}. "
            "Give the logical shape: N, C, then space."
        )
    return described, key_of(described)


def key_of(described: Operand) -> Hashable:
    """What a Tensor adds to its array, as one string, which remembers its hash."""
    return repr((described.shape, str(described.layout), described.groups, described.dtype._key))


def _tensor_key(tensor: Tensor) -> tuple[Hashable, int]:
    key, address = tensor._library.metadata_key(tensor._array)
    return (key, tensor._key), address


# By type: gives a quick key, equal for values that a plan treats alike, and the address.
KEY_FUNCTIONS: dict[type, KeyFunction] = {Tensor: _tensor_key}


def find_key_function(value: object) -> KeyFunction | None:
    """The `metadata_key` of an array or Tensor, which KEY_FUNCTIONS holds from then on."""
    kind = type(value)
    if kind not in KEY_FUNCTIONS:
        if isinstance(value, Tensor):
            KEY_FUNCTIONS[kind] = _tensor_key
        elif library := find_library(value):
            KEY_FUNCTIONS[kind] = library.metadata_key
    return KEY_FUNCTIONS.get(kind)


def metadata_key(value: Any, name: str) -> tuple[Hashable, int]:
    look = KEY_FUNCTIONS.get(type(value)) or find_key_function(value)
    return (look or library_of(value, name).metadata_key)(value)


def guard(value: Any) -> Callable[[Any], int]:
    """Gives the address of an array or Tensor with this one's key, and 0 for any other value."""
    if not isinstance(value, Tensor):
        return library_of(value).guard(value)
    key, inner = value._key, value._library.guard(value._array)
    return lambda other: inner(other._array) if type(other) is Tensor and other._key == key else 0


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    library_of(value, name)
    try:
        return Tensor(value)
    except DTypeError as error:
        raise DTypeError(f"{name}: {error}") from None


def operand_of(tensor: Tensor) -> Operand:
    """Where a Tensor's elements lie, with the layout that they have in memory."""
    library, array, described = tensor._library, tensor.array, tensor._described
    facts = library.facts(array)
    stored = as_dtype(facts.dtype).storage
    if (facts.shape, stored) != (described.array_shape, described.dtype.storage):
        raise ShapeError(
            f"the array of {tensor} has been changed in place, to {facts.shape} {stored}. "
            "Make a new Tensor of it."
        )
    alignment = alignment_of(library.metadata_key(array)[1])
    placed = _placed(described.form(), tuple(facts.strides), alignment)
    return placed.rescaled(described.dtype) if described.dtype.is_quantised else placed


@lru_cache(maxsize=256)
def _placed(form: Operand, strides: tuple[int, ...], alignment: int) -> Operand:
    return form.replace(alignment=alignment).with_strides(strides).in_memory_order()


def array_operand(value: Any, name: str) -> Operand:
    """The Operand of an array or Tensor, which must be one that can be read as it is."""
    tensor = as_tensor(value, name)
    tensor._library.check_usable(tensor.array, name)
    return operand_of(tensor)


def _layout_of(array_shape: tuple[int, ...], layout: str | None) -> Layout:
    if layout is None:
        return Layout.logical(len(array_shape))
    rank = None
    if isinstance(layout, str) and ("x" in layout.lower() or not array_shape):
        rank = len(array_shape) - len(re.findall("[0-9]+[a-zA-Z]", layout))
    parsed = as_layout(layout, rank)
    if (axes := len(parsed.order) + len(parsed.blocks)) != len(array_shape):
        raise LayoutError(
            f"layout {parsed} names {axes} axes, but the array's shape is {array_shape}. "
            "A Tensor's layout says what the array already is: to reorder, use relayout(x, layout)."
        )
    return parsed


def _shape_of(
    array_shape: tuple[int, ...], layout: Layout, dtype: DType
) -> tuple[tuple[int, ...], int]:
    """The largest logical shape that the array can hold, and its number of groups."""
    sizes = [0] * len(layout.order)
    for axis, extent in zip(layout.order, array_shape, strict=False):
        sizes[axis] = extent * layout.block(axis)
    if dtype.bits == 4 and sizes and not layout.blocks:
        sizes[layout.order[-1]] *= 2
    return ((sizes[0] * sizes[1], *sizes[2:]), sizes[0]) if layout.grouped else (tuple(sizes), 1)


def _groups_of(
    shape: tuple[int, ...], array_shape: tuple[int, ...], layout: Layout, most: int
) -> int:
    """The number of groups, where blocks of G leave it open: the most that fit the array."""
    if not layout.grouped:
        return 1
    outer = layout.order.index(1)
    for groups in range(most, max(most - 2 * layout.block(0), 0), -1):
        if (
            shape[0] % groups == 0
            and layout.digits(shape, groups)[outer].extent <= array_shape[outer]
        ):
            return groups
    return most


@dataclass(frozen=True, init=False)
class Spec:
    """A tensor without its data. A plan takes it at run time; layout "any" lets the plan choose."""

    shape: tuple[int, ...]
    dtype: DType
    layout: Layout | str
    device: str

    def __init__(
        self, shape: Iterable[int], dtype: object, layout: str = "any", device: object = "cpu"
    ) -> None:
        sizes = as_shape(shape)
        is_any = isinstance(layout, str) and layout.strip().lower() == "any"
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", fit_dtype(as_dtype(dtype), sizes))
        object.__setattr__(self, "layout", "any" if is_any else as_layout(layout, len(sizes)))
        object.__setattr__(self, "device", device_name(device))
