"""Noticing that weights have changed since they were packed, without reading them on each call.

A tensor's version counter misses writes through `.data`. But PyTorch can mark memory as
copy-on-write, and takes the mark off whenever anything asks to write there. With no second owner,
that copies nothing. Where the mark is off, or proves nothing, the values themselves are compared.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from plugdnn.torch.internals import is_marked, mark_copy_on_write

_markings = count(1)
_last_marking = 0  # A mark may be newer than a snapshot, if another one has put it on again.


class Snapshot:
    """The values that some tensors had at one time. Once they differ, take a new snapshot."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._watch(tensors)
        self.values = [tensor.detach().clone() for tensor in tensors]

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        is_untouched = (
            self._marking == _last_marking
            and all(map(Tensor.is_set_to, tensors, self._views))
            and all(
                is_marked(tensors[place]) and tensors[place].grad is None for place in self._marked
            )
        )
        if not is_untouched:
            self._watch(tensors)
        places = self._unmarked if is_untouched else range(len(tensors))
        return all(_are_equal(tensors[place], self.values[place]) for place in places)

    def _watch(self, tensors: Sequence[Tensor]) -> None:
        global _last_marking
        self._views = [tensor.detach() for tensor in tensors]
        self._marked, self._unmarked = list[int](), list[int]()
        for place, tensor in enumerate(tensors):
            # NumPy may write to memory that it was once given, and a CUDA graph of a training step
            # to what it captured.
            is_private = tensor.untyped_storage().resizable() and tensor.grad is None
            if is_private and not is_marked(tensor):
                mark_copy_on_write(self._views[place])
                _last_marking = next(_markings) if is_marked(tensor) else _last_marking
            (self._marked if is_private and is_marked(tensor) else self._unmarked).append(place)
        self._marking = _last_marking


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """As bits, since NaN is not equal to itself."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    if a.is_floating_point():
        a, b = (each.detach().view(getattr(torch, f"int{8 * a.itemsize}")) for each in (a, b))
    return torch.equal(a, b)
