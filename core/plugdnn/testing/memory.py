"""Tensors placed in poisoned memory, so that a stray read or write shows."""

from __future__ import annotations

import ctypes
import math
import mmap
from dataclasses import replace

import numpy as np

import plugdnn as dnn
from plugdnn.backend import Device, Operand, array_at, as_layout, pack, unpack
from plugdnn.testing.cases import Array
from plugdnn.testing.windows import Values

POISON = 0xFF  # NaN in every float type
_MARGIN = 256
_ALIGNMENT = 16


def operand_of(array: Array, dtype: dnn.DType, groups: int) -> Operand:
    """Where an Array's elements lie."""
    layout = as_layout(array.layout, len(array.shape))
    dense = Operand(array.shape, dtype, layout, groups=groups if layout.grouped else 1)
    shape, strides = dense.array_shape, list(dense.array_strides)
    if array.view == "misaligned":
        return replace(dense, alignment=dense.itemsize)
    if array.view == "strided":  # part of a larger array, and every other element if rows are odd
        step = 1 + (shape or (0,))[-1] % 2
        strides = [
            step * dense.itemsize * math.prod(n + 1 for n in shape[axis + 1 :])
            for axis in range(len(shape))
        ]
    elif array.view == "sliced" and strides:  # of a buffer with longer rows, which stay aligned
        wider = (*shape[:-1], shape[-1] + _ALIGNMENT)
        strides = [dense.itemsize * math.prod(wider[axis + 1 :]) for axis in range(len(shape))]
    elif array.view == "reversed":
        strides = [stride if axis % 3 == 1 else -stride for axis, stride in enumerate(strides)]
    elif array.view == "constant":
        strides = [0] * len(strides)
    elif array.view.startswith("broadcast") and strides:
        axes = {"broadcast_first": 0, "broadcast": len(strides) // 2, "broadcast_last": -1}
        strides[axes[array.view]] = 0
    return dense.with_strides(strides)


class Placed:
    """A tensor on a device, with poison around it, between its elements and in its padding lanes.

    With `guard` "before" or "after", the page on that side faults when it is touched.
    """

    def __init__(
        self, operand: Operand, values: Values | None, device: Device, guard: str | None = None
    ) -> None:
        self.operand, self._device = operand, device
        (low, high), skew = operand.span, operand.alignment % _ALIGNMENT
        if guard:
            host = _fenced(high - low + 2 * _MARGIN)
        else:
            host = np.empty(high - low + 2 * _MARGIN, np.uint8)
        if guard == "after":  # A misaligned tensor ends at the very fence.
            self._origin = host.size - high - (0 if skew else -high % _ALIGNMENT)
        else:
            self._origin = -low + low % _ALIGNMENT + skew + (0 if guard else _MARGIN)
        host[...] = POISON
        if values is not None:
            # In a broadcast view a padding lane may lie on a value, and must not poison it.
            used = self._value_bits()
            np.copyto(self._stored(host), _bits(pack(values, operand)) | ~used, where=used != 0)
        self._before = host.copy()
        self._raw = host if guard else device.upload(host)
        array = device.library.view(
            self._raw,
            self._origin,
            operand.array_shape,
            operand.array_strides,
            operand.dtype.storage,
        )
        self.tensor = dnn.Tensor(array, operand.layout, operand.dtype, operand.shape)

    def _stored(self, host: Values) -> Values:
        """The tensor in a host copy of the memory, as unsigned integers."""
        return _bits(array_at(host.ctypes.data + self._origin, self.operand))

    def _value_bits(self) -> Values:
        """The stored array with every bit set, but for the padding."""
        unpacked = self.operand.dtype.unpacked
        ones = np.full(self.operand.shape, -1, f"i{unpacked.itemsize}").view(unpacked)
        return _bits(pack(ones, self.operand))

    def _now(self) -> Values:
        self._device.synchronize()
        return np.array(self._device.library.to_numpy(self._raw))

    def values(self) -> Values:
        host = self._now()
        return unpack(self._stored(host).view(self.operand.dtype.storage), self.operand).copy()

    def erase(self) -> None:
        self._raw.fill(POISON)
        self._before[...] = POISON

    def damage(self, written: bool) -> str | None:
        """What has changed that must not. If it was `written`, its padding lanes must be 0."""
        host = self._now()
        if written:
            if np.any(self._stored(host) & ~self._value_bits()):
                return "its padding lanes are not 0"
            self._stored(host)[...] = self._stored(self._before)
        changed = np.flatnonzero(host != self._before) - self._origin
        if changed.size == 0:
            return None
        return (
            f"{changed.size} bytes that may not change did, at offsets {changed[0]} to "
            f"{changed[-1]}; it spans {self.operand.span}"
        )


def _bits(array: Values) -> Values:
    return np.asarray(array).view(f"u{array.itemsize}")


def _fenced(nbytes: int) -> Values:
    """Whole pages of bytes between two pages that cannot be touched."""
    page = mmap.PAGESIZE
    nbytes += -nbytes % page
    whole = np.frombuffer(mmap.mmap(-1, nbytes + 2 * page), np.uint8)
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    for start in (0, page + nbytes):
        if protect(ctypes.c_void_p(whole.ctypes.data + start), ctypes.c_size_t(page), 0):
            raise OSError(ctypes.get_errno(), "mprotect could not make a guard page")
    return whole[page:-page]
