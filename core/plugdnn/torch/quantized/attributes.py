"""The float module's attributes, as a quantised one shows them: its settings, but no weights.

Each value is pickled by itself and opened when it is read. So a saved model loads without the
classes of the float one.
"""

from __future__ import annotations

import inspect
import io
import pickle
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn

import plugdnn as dnn

# The class's name, the class, the values, and the descriptions of the submodules
Description = tuple[str, bytes | None, dict[str, bytes], dict[str, Any]]
# What the result of `dnn.quantize` has, and so what people look for here.
_OF_MODELS = {
    "save": "Use plugdnn.torch.export(module).save(file).",
    "report": "Use plugdnn.torch.report(module).",
}
_OF_EVERY_MODULE = {*vars(nn.Module()), *dir(nn.Module)}
_LARGEST_VALUE = 1 << 22  # bytes


def describe(model: nn.Module) -> Description:
    pickles: dict[int, bytes | None] = {}  # Submodules often share a config.

    def pickled(value: Any) -> bytes | None:
        if id(value) not in pickles:
            pickles[id(value)] = _pickled(value)
        return pickles[id(value)]

    def described(module: nn.Module) -> Description:
        own = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
        if module is model:  # as a detector's anchors, or the means that inputs are centred by
            own |= dict(module.named_buffers(recurse=False))
        values = {name: data for name, value in own.items() if (data := pickled(value))}
        children = {name: described(child) for name, child in module.named_children()}
        return type(module).__name__, pickled(type(module)), values, children

    return described(model)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> None:
        is_large = isinstance(value, Tensor) and value.numel() * value.itemsize > _LARGEST_VALUE
        if is_large or isinstance(value, nn.Module | nn.Parameter):
            raise pickle.PicklingError


def _pickled(value: Any) -> bytes | None:
    """None for weights, and for what has no pickle."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value.detach().cpu().clone() if type(value) is Tensor else value)
    except Exception:  # An object's own __reduce__ may raise anything.
        return None
    return file.getvalue() if file.tell() <= _LARGEST_VALUE else None


def read(owner: Any, description: Description, name: str) -> Any:
    """The float class's methods and properties are bound to `owner`, so they see no weights."""
    kind_name, kind, values, children = description
    if name in values or name in children:
        value = pickle.loads(values[name]) if name in values else Settings(children[name])
        return vars(owner).setdefault(name, value)
    if kind and not name.startswith("__") and name not in _OF_EVERY_MODULE:
        try:
            opened = pickle.loads(kind)
            found = inspect.getattr_static(opened, name)
        except (ImportError, AttributeError):
            pass
        else:
            is_bound = isinstance(found, FunctionType | property)
            return found.__get__(owner) if is_bound else getattr(opened, name)
    advice = "It keeps the float model's settings, but not its weights."
    raise AttributeError(
        f"this quantised {kind_name} has no attribute {name!r}. {_OF_MODELS.get(name, advice)}"
    )


def check_change(description: Description, name: str, value: Any) -> None:
    """A new threshold or head is how one steers a float model. A graph has frozen both."""
    kind_name, _, values, children = description
    if name in children and not isinstance(value, Settings):
        raise dnn.ArgumentError(
            f"{name} is part of a quantised {kind_name}'s graph, and cannot be replaced. Replace "
            "it in the float model, and quantise that again."
        )
    is_setting = value is None or isinstance(
        value, int | float | str | tuple | list | dict | Tensor
    )
    if (is_setting or callable(value)) and name in values and _pickled(value) != values[name]:
        warnings.warn(
            f"setting {name} does not change what this quantised {kind_name} computes. If forward "
            "reads it, set it on the float model, and quantise that again.",
            dnn.QuantizationWarning,
            stacklevel=3,
        )


class Settings:
    """What is left of a submodule."""

    def __init__(self, description: Description) -> None:
        vars(self)["_description"] = description

    def __getattr__(self, name: str) -> Any:
        if name == "_description":
            raise AttributeError(name)
        return read(self, self._description, name)

    def __setattr__(self, name: str, value: Any) -> None:
        check_change(self._description, name, value)
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise dnn.ArgumentError(
            f"this {self._description[0]} is part of a quantised model, which runs only as a "
            "whole. To call a part, quantise that part."
        )

    def __len__(self) -> int:
        return len(self._description[3])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._description[3])

    def __getitem__(self, key: int | slice | str) -> Any:
        return getattr(self, key) if isinstance(key, str) else list(self)[key]

    def __repr__(self) -> str:
        return f"<settings of a {self._description[0]}>"
