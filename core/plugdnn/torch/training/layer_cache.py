"""The eager layers that have run, by their call keys."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch.overrides import has_torch_function

from plugdnn.backend import LruCache, get_options
from plugdnn.torch.training.eager import MOST_ALIKE, EagerPlan
from plugdnn.torch.training.kernels import MOST_REMEMBERED, Tensors

_layers: LruCache[Hashable, list[EagerPlan]] = LruCache(MOST_REMEMBERED)


def find(
    kind: Hashable, tensors: Tensors, settings: tuple[Any, ...]
) -> tuple[Hashable, EagerPlan | None]:
    """The call's key, and a layer that may run it if there is one."""
    # The guards check all sizes, so the key need only tell most layers apart.
    key: Hashable = kind, settings, tensors[0].shape, tensors[1].numel(), get_options().key
    try:
        known = _layers.get(key)
    except TypeError:  # A list cannot be a key.
        known = _layers.get(key := repr(key))
    if known and not has_torch_function(tensors):
        for layer in known:
            if layer.takes(tensors):
                return key, layer
    return key, None


def add(key: Hashable, layer: EagerPlan) -> EagerPlan:
    if layer.options["strategy"] == "profile":  # Its results may outdate untuned choices.
        _layers.discard_if(lambda known: known[0].options["strategy"] != "profile")
    _layers.put(key, [layer, *(_layers.get(key) or ())][:MOST_ALIKE])
    return layer
