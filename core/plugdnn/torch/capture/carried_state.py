"""State that a model carries from call to call. A graph keeps only buffers that change in place."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import fx, nn

import plugdnn as dnn
from plugdnn.torch.capture.layouts import written
from plugdnn.torch.capture.model_state import Snapshot, preserved
from plugdnn.torch.capture.recorder import Recorder, is_cache

_CURE = (
    "Keep such state in a registered buffer and change it in place, as in self.past.copy_(...), or "
    "pass it in and out as an argument."
)
_MANY_CALLS = 10**6 + 1


def check_state(model: nn.Module, batch: dict[str, Any]) -> set[str]:
    """Refuses state that a graph would freeze, and names the buffers that change in place.

    A cache, or a record that no result depends on, does no harm.
    """
    with preserved(model) as holders:
        recorder, at_first = Recorder(model), Snapshot(holders)
        first = recorder.run(batch)
        if cache := next((type(each) for each in first.results if is_cache(each)), None):
            raise dnn.ArgumentError(
                f"the model returns a {cache.__name__}, which a captured graph cannot hold. Set "
                "model.config.use_cache = False, or give use_cache=False in each batch and call."
            )
        after_one_call = Snapshot(holders)
        if recorder.run(batch).expressions != first.expressions:
            raise _frozen(at_first.changed_names())
        if counters := after_one_call.advance_numbers(_MANY_CALLS):
            try:
                later = recorder.run(batch)
            except Exception as error:  # The model ran before, so the counters are the cause.
                raise _frozen(counters) from error
            if later.expressions != first.expressions:
                raise _frozen(counters)
    return first.written


def check_writes(model: nn.Module, graph: fx.Graph, names: set[str]) -> None:
    """torch.export misses some writes, such as those through `.data`."""
    tensors = chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    identities = {name: id(tensor) for name, tensor in tensors}
    captured = {identities.get(node.target) for node in written(graph) if node.op == "get_attr"}
    if missed := [name for name in sorted(names) if identities[name] not in captured]:
        listed = ", ".join(name.removeprefix("model.") for name in missed)
        raise dnn.ArgumentError(
            f"forward changes {listed} in a way that torch.export does not capture, such as "
            "through .data. Change the tensor itself, as in self.past.copy_(...)."
        )


def _frozen(names: Iterable[str]) -> dnn.ArgumentError:
    listed = ", ".join(names) or "a tensor that is no buffer, a global variable or a random number"
    return dnn.ArgumentError(
        f"the model's result depends on state that changes from call to call ({listed}), which "
        f"a captured graph would freeze. {_CURE}"
    )
