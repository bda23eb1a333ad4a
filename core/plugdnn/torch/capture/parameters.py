"""Which arguments of a model's `forward` make no difference to it."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

from plugdnn.torch.capture.signature import OTHER_KEYWORDS
from plugdnn.torch.internals import has_hooks

# transformers reads these from the model's config, unless they are given.
_FROM_CONFIG = "return_dict", "output_attentions", "output_hidden_states", "use_cache"
_PLAIN = int, float, str, type(None), torch.dtype


def defaults_of(model: nn.Module) -> dict[str, list[Any]]:
    """For each parameter, the values that mean the same as leaving it out."""
    parameters = inspect.signature(model.forward).parameters
    defaults = {name: [p.default] * _is_plain(p.default) for name, p in parameters.items()}
    if not any(kind.__module__.startswith("transformers.") for kind in type(model).__mro__):
        return defaults
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        defaults[OTHER_KEYWORDS] = [None]
    for name in _FROM_CONFIG:
        if defaults.get(name, defaults.get(OTHER_KEYWORDS)) == [None]:
            defaults[name] = [None, getattr(getattr(model, "config", None), name, None)]
    return defaults


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def unread_parameters(model: nn.Module) -> list[str]:
    """The optional ones that neither `forward` nor its decorators mention, as Whisper's mask."""
    functions = [model.forward]
    while hasattr(functions[-1], "__wrapped__"):
        functions.append(functions[-1].__wrapped__)
    if has_hooks(model) or not all(hasattr(each, "__code__") for each in functions):
        return []
    mentioned = {word for each in functions for word in _words(each.__code__)}
    if mentioned & {"locals", "vars", "eval", "currentframe", "_getframe"}:
        return []
    code = functions[-1].__code__
    own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parameters = inspect.signature(model.forward).parameters.values()
    optional = (p.name for p in parameters if p.default is not p.empty)
    return [name for name in optional if name in own and name not in mentioned]


def _words(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if isinstance(value, CodeType):
            yield from _words(value)
        yield from (
            v for v in (value if isinstance(value, tuple) else [value]) if isinstance(v, str)
        )
