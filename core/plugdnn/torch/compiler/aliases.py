"""Whether another library may have an array over a tensor's memory, and so write to it unseen.

DLPack holds the tensor from C++, which shows in PyTorch's use counts. So do the tensors of a
state_dict, which are harmless because PyTorch sees their writes. The garbage collector finds those.
`__cuda_array_interface__` gives out a bare address, so each use of it is noted.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, UntypedStorage, nn

from plugdnn.torch.internals import other_holders

_INTERFACE = "__cuda_array_interface__"


@dataclass
class _Holders:
    tensors: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)
    unexplained: int = 0  # by the last search, which is repeated only if there are more
    is_exported: bool = False


_storages: WeakKeyDictionary[UntypedStorage, _Holders] = WeakKeyDictionary()
_lock = threading.RLock()


def _holders(tensor: Tensor) -> _Holders:
    storage = tensor.untyped_storage()
    return _storages.get(storage) or _storages.setdefault(storage, _Holders())


def known(tensor: Tensor) -> Tensor:
    """Record a tensor that Python holds, and return it."""
    with _lock:
        _holders(tensor).tensors[id(tensor)] = tensor
    return tensor


def _unexplained(tensor: Tensor) -> int:
    with _lock:
        return other_holders(tensor.untyped_storage(), [*_holders(tensor).tensors.values()])


def is_lent(tensor: Tensor) -> bool:
    return _holders(tensor).is_exported or _unexplained(tensor) > 0


def search(tensors: Sequence[Tensor]) -> None:
    """Find the harmless aliases of these tensors, if they have new holders. That takes 30 ms."""
    for tensor in tensors:
        known(tensor)
        if tensor.is_cuda:
            _watch_exports()
    if any(_unexplained(each) > _holders(each).unexplained for each in tensors):
        for tensor in _all_tensors():
            if tensor.untyped_storage() in _storages:
                known(tensor)
    for tensor in tensors:
        _holders(tensor).unexplained = _unexplained(tensor)


def _instances(*types: type) -> list[Any]:
    return [each for each in gc.get_referrers(*types) if type(each) in types]


def _all_tensors() -> Iterator[Tensor]:
    for tensor in _instances(Tensor, nn.Parameter):
        with suppress(RuntimeError):  # It is sparse, or one of torch.func's.
            tensor.untyped_storage()
            yield tensor


@cache
def _watch_exports() -> None:
    describe = getattr(Tensor, _INTERFACE).__get__

    def noted(tensor: Tensor) -> Any:
        description = describe(tensor)
        _holders(tensor).is_exported = True
        return description

    setattr(Tensor, _INTERFACE, property(noted))
    _note_earlier_exports()


def _note_earlier_exports() -> None:
    """Their arrays have the interface too, and so say where they point."""
    types = [
        kind
        for kind in set(map(type, gc.get_objects()))
        if any(_INTERFACE in vars(base) for base in kind.__mro__) and not issubclass(kind, Tensor)
    ]
    addresses = set()
    for array in _instances(*types):
        with suppress(Exception):  # Each library has its own error for an array that has none.
            addresses.add(int(getattr(array, _INTERFACE)["data"][0]))
    for tensor in _all_tensors() if addresses else ():
        storage = tensor.untyped_storage()
        with suppress(RuntimeError):  # It has no memory.
            start, size = storage.data_ptr(), storage.nbytes()
            if any(start <= address < start + size for address in addresses):
                _holders(tensor).is_exported = True
