"""Noticing that weights have changed since they were packed, without reading them on each call.

A tensor's version counter misses writes through `.data`. But PyTorch can mark memory as
copy-on-write, and takes the mark off whenever anything asks for its address. With no second owner,
that copies nothing. The mark proves nothing if the address was taken before it was put on, by
another library's array or by a CUDA graph. Then, or where it is off, the values are compared.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count

import torch
from torch import Tensor

from plugdnn.torch.compiler import aliases
from plugdnn.torch.internals import is_marked, mark_copy_on_write, replay_counter

# Weights are joined into copies of up to this size, so that comparing them takes few launches.
_GROUP_BYTES = {"cpu": 64 << 10, "cuda": 64 << 20}

_markings = count(1)
_last_marking = 0  # A mark may be newer than a snapshot, if another one has put it on again.


class Snapshot:
    """The values that some tensors had at one time. Once they differ, take a new snapshot."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count_replays = replay_counter() if any(each.is_cuda for each in tensors) else int
        self._replays = self._count_replays()
        self._groups = _grouped(tensors)
        self._view(tensors)
        self._mark(tensors)
        self._copies = [self._joined(group).clone() for group in self._groups]
        values: dict[int, Tensor] = {}
        for group, copy in zip(self._groups, self._copies, strict=True):
            offset = 0
            for place in group:
                like = tensors[place]
                is_flat = _is_dense(like)
                values[place] = (
                    copy.as_strided(like.shape, like.stride(), offset) if is_flat else copy
                )
                offset += like.numel()
        self.values = [values[place] for place in range(len(tensors))]

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        has_moved = not all(map(Tensor.is_set_to, tensors, self._views))
        if has_moved:
            if [*map(_form, tensors)] != [*map(_form, self._views)]:
                return False
            self._view(tensors)
        replays, self._replays = self._replays, self._count_replays()
        is_untouched = (
            not has_moved
            and self._marking == _last_marking
            and all(
                is_marked(tensors[place]) and tensors[place].grad is None for place in self._marked
            )
            and all(tensors[place].grad is not None for place in self._trained)
            and all(aliases.is_lent(tensors[place]) for place in self._lent)
        )
        if not is_untouched:
            self._mark(tensors)
        if is_untouched and replays == self._replays:
            return not self._unmarked_groups or self._are_equal(self._unmarked_groups)
        return self._are_equal(range(len(self._groups)))

    def _view(self, tensors: Sequence[Tensor]) -> None:
        self._views = [aliases.known(each.detach()) for each in tensors]
        self._flat_views = [
            aliases.known(each.as_strided([each.numel()], [1]).detach())
            if _is_dense(each)
            else each
            for each in self._views
        ]

    def _mark(self, tensors: Sequence[Tensor]) -> None:
        global _last_marking
        # NumPy may write to memory that it was once given, and an optimiser may keep addresses.
        self._trained = [place for place, each in enumerate(tensors) if each.grad is not None]
        own = [
            place
            for place, each in enumerate(tensors)
            if each.untyped_storage().resizable() and each.grad is None
        ]
        unmarked = [place for place in own if not is_marked(tensors[place])]
        aliases.search([tensors[place] for place in unmarked])
        self._lent: list[int] = []
        for place in unmarked:
            if aliases.is_lent(tensors[place]):
                self._lent.append(place)
            else:
                mark_copy_on_write(self._views[place])
                _last_marking = next(_markings) if is_marked(tensors[place]) else _last_marking
        self._marked = {place for place in own if is_marked(tensors[place])}
        self._unmarked_groups = [
            index for index, group in enumerate(self._groups) if not self._marked.issuperset(group)
        ]
        self._marking = _last_marking

    def _joined(self, group: Sequence[int]) -> Tensor:
        parts = [self._flat_views[place] for place in group]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _are_equal(self, groups: Iterable[int]) -> bool:
        """The host waits for a GPU only once."""
        flags = defaultdict(list)
        for index in groups:
            copy = self._copies[index]
            flags[copy.device].append(_differ(self._joined(self._groups[index]), copy))
        return not any(torch.stack(each).any() for each in flags.values())


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _grouped(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The places of the tensors that can be joined: dense ones of one dtype and device."""
    groups: list[list[int]] = []
    filling: dict[object, tuple[list[int], float]] = {}
    for place, tensor in enumerate(tensors):
        kind, most = (tensor.dtype, tensor.device), _GROUP_BYTES[tensor.device.type]
        if not _is_dense(tensor) or tensor.nbytes > most:
            groups.append([place])
            continue
        group, size = filling.get(kind, ([], math.inf))
        if size + tensor.nbytes > most:
            group, size = [], 0
            groups.append(group)
        group.append(place)
        filling[kind] = group, size + tensor.nbytes
    return groups


def _differ(tensor: Tensor, copy: Tensor) -> Tensor:
    """As bits, since NaN is not equal to itself, and in the widest words that fit."""
    width = tensor.itemsize
    if tensor.stride() == (1,) and tensor.numel():
        width = math.gcd(8, tensor.nbytes, int(tensor.storage_offset()) * width)
    if word := getattr(torch, f"int{8 * width}", None):
        tensor, copy = tensor.view(word), copy.view(word)
    return (tensor != copy).any()
