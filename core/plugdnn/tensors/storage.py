"""Between stored arrays and logical values, on the host. The definition of every layout."""

from types import SimpleNamespace

import numpy as np

from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import Operand


def array_at(address: int, operand: Operand) -> Values:
    """The stored array at an address, as a NumPy view that does not keep the memory alive."""
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": operand.array_shape,
        "strides": operand.array_strides,
        "typestr": f"|V{operand.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(operand.dtype.storage)


def values_at(address: int, operand: Operand) -> Values:
    """The values at a host address, in logical order. It may be a view, so copy what you keep."""
    return unpack(array_at(address, operand), operand)


def unpack(array: Values, operand: Operand) -> Values:
    """The stored values in logical order, one to an element, without padding."""
    if operand.dtype.bits == 4:
        nibbles = np.stack([array << 4, array], axis=-1).view(operand.dtype.unpacked) >> 4
        row = nibbles.reshape(*array.shape[:-1], 2 * array.shape[-1])
        array = row[..., : operand.digits[-1].extent]
    sizes, padded = _sizes(operand)
    whole = array.transpose(_significance(operand)).reshape(padded)
    return np.asarray(whole[tuple(map(slice, sizes))]).reshape(operand.shape)


def pack(values: Values, operand: Operand) -> Values:
    """The stored array for logical values. Padding lanes are 0."""
    sizes, padded = _sizes(operand)
    values = values.reshape(sizes)
    if sizes != padded:
        values = np.pad(values, [(0, to - size) for size, to in zip(sizes, padded, strict=True)])
    order = _significance(operand)
    array = values.reshape([operand.digits[i].extent for i in order]).transpose(np.argsort(order))
    if operand.dtype.bits == 4:
        even = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, array.shape[-1] % 2)])
        array = (even[..., 0::2] & 15 | even[..., 1::2] << 4).astype(np.uint8)
    return array


def _significance(operand: Operand) -> list[int]:
    """The stored axes, sorted by logical axis. Within one, they are most significant first."""
    return sorted(range(len(operand.digits)), key=lambda i: operand.digits[i].axis)


def _sizes(operand: Operand) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = operand.layout.axis_sizes(operand.shape, operand.groups)
    return sizes, tuple(n + -n % operand.layout.block(axis) for axis, n in enumerate(sizes))
