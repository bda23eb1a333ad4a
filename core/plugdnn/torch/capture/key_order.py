"""Whether a model reads its dicts by position, as in torch.cat(list(features.values()))."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import nn

from plugdnn.torch.capture.model_state import preserved
from plugdnn.torch.capture.recorder import Recorder
from plugdnn.torch.capture.signature import key_orders
from plugdnn.torch.internals import tree_map


def required_orders(
    model: nn.Module, batch: dict[str, Any], named: Collection[str]
) -> dict[str, list[str]]:
    """The batch's `key_orders` if the model computes something else in another order."""
    if not (orders := key_orders(batch, named)):
        return {}
    with preserved(model):
        recorder = Recorder(model)
        expected = recorder.run(batch).expressions
        arguments = {name: _rotated(value) for name, value in batch.items()}
        if first_keyword := next((name for name in batch if name not in named), None):
            arguments[first_keyword] = arguments.pop(first_keyword)
        try:
            return {} if recorder.run(arguments).expressions == expected else orders
        except Exception:  # It ran before, so the order is the cause.
            return orders


def _rotated(value: Any) -> Any:
    """With each dict's first key last. Unlike reversing, that moves every key."""
    if not isinstance(value, dict):
        return tree_map(
            lambda leaf: _rotated(leaf) if isinstance(leaf, dict) else leaf,
            value,
            is_leaf=lambda each: isinstance(each, dict),
        )
    keys, rotated = list(value), value.copy()
    rotated.clear()
    rotated.update({key: _rotated(value[key]) for key in keys[1:] + keys[:1]})
    return rotated
