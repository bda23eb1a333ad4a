"""The module that takes a float one's place."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

import plugdnn as dnn
from plugdnn.graph.model import Model
from plugdnn.graph.report import Report
from plugdnn.torch.capture.model_state import frozen_copy
from plugdnn.torch.capture.signature import CURE, Signature
from plugdnn.torch.importer import Imported
from plugdnn.torch.importer.calling import Caller, caller
from plugdnn.torch.internals import is_exporting
from plugdnn.torch.quantized import attributes, formats, migration
from plugdnn.torch.quantized.variants import Content

_PLAIN = {bool, int, float, str, type(None)}
_MOST_ROUTES = 64
_CACHES = "_models", "_routes", "_in_cuda_graphs"


class _Route(NamedTuple):
    """How to run all calls whose arguments have the same names, dtypes and plain values."""

    places: list[int]  # of the graph's inputs among the arguments
    call: Caller


def _detached(tensor: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        warnings.warn(
            "an input requires a gradient, but none flows back through a quantised model. Use the "
            "float model for that, or else call this one under torch.no_grad().",
            dnn.QuantizationWarning,
            stacklevel=2,
        )
    return tensor.detach()


class QuantizedModule(nn.Module):
    """Takes the float model's arguments, and returns what that did. For inference only."""

    __module__ = "plugdnn.torch"  # Pickles name it so, wherever this file may move.

    def __init__(
        self, imported: Imported, report: Report, description: attributes.Description,
        float_like: Tensor, outline: str,
    ) -> None:  # fmt: skip
        super().__init__()
        self._content = Content(imported.graph, report, float_like.dtype)
        self._signature, self._written = imported.signature, imported.written
        self._description, self._outline = description, outline
        self._state_names = [name.replace(".", "_") for name in imported.state]
        for name, tensor in zip(self._state_names, imported.state.values(), strict=True):
            self._buffers[name] = frozen_copy(tensor.detach())
        # It follows .to() and .half(), and is what next(model.parameters()) gives.
        self.float_like = nn.Parameter(float_like.new_empty(0), requires_grad=False)
        self._forget()
        self.eval()

    def _forget(self) -> None:
        self._models: dict[Hashable, Model] = {}
        self._routes: dict[Hashable, _Route] = {}
        self._in_cuda_graphs: list[Model] = []

    @property
    def device(self) -> torch.device:
        return self.float_like.device

    @property
    def dtype(self) -> torch.dtype:
        return self.float_like.dtype

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_description" not in vars(self):
                raise
        return attributes.read(self, self._description, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_description" in vars(self) and name not in self._buffers:
            attributes.check_change(self._description, name, value)
        super().__setattr__(name, value)

    def __getitem__(self, key: int | slice | str) -> Any:
        return attributes.Settings(self._description)[key]

    def extra_repr(self) -> str:
        return f"{self._description[0]}\n{self._content.report}"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_tracing():  # type: ignore[no-untyped-call]
            return self._untraced(args, kwargs)
        return self._run(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_exporting() or is_tracing():  # type: ignore[no-untyped-call]
            raise dnn.ArgumentError(
                "a quantised model cannot be traced, exported or quantised again. Start from the "
                "float model, or keep this one with torch.save or plugdnn.torch.export."
            )
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        like: Any = self._parameters["float_like"]
        key: list[Any] = [like.get_device(), like.dtype, *kwargs]
        for value in values:
            kind = type(value)
            key.append(value.dtype if kind is Tensor else (kind, kind in _PLAIN and value))
        if (route := self._routes.get(tuple(key))) is None:
            inputs, call = self._new_route(
                tuple(key), values, self._signature.arguments(args, kwargs)
            )
        else:
            inputs, call = [values[place] for place in route.places], route.call
        if self._state_names:
            inputs += map(self.get_buffer, self._state_names)
        try:
            return call([_detached(each) if each.requires_grad else each for each in inputs])
        except dnn.ShapeError as error:
            if "outside the table" in str(error):
                raise
            check = "Check that they agree with each other. " * (len(self._signature.tensors) > 1)
            raise dnn.ShapeError(f"{error} {check}{CURE}") from None

    def _new_route(
        self, key: Hashable, values: Sequence[Any], arguments: dict[str, Any]
    ) -> tuple[list[Tensor], Caller]:
        inputs = self._signature.inputs(arguments, self.dtype)
        every = [*inputs, *map(self.get_buffer, self._state_names)]
        model = self._model([each.dtype for each in every])
        call = caller(model, self._signature, self._written, every)
        is_flat = all(type(value) is Tensor or type(value) in _PLAIN for value in values)
        pairs = zip(inputs, self._signature.tensors.values(), strict=True)
        needs_autocast = any(each.dtype not in (traced, self.dtype) for each, traced in pairs)
        if is_flat and not needs_autocast and len(self._routes) < _MOST_ROUTES:
            self._routes[key] = _Route([*map([*arguments].index, self._signature.tensors)], call)
        return inputs, call

    def _model(self, input_dtypes: Sequence[torch.dtype]) -> Model:
        key = self.device, self.dtype, tuple(input_dtypes)
        if key not in self._models:
            self._models.setdefault(key, self._content.model(*key))
        return self._models[key]

    def _own_model(self) -> Model:
        """For inputs of the module's present float type."""
        dtypes = [
            self.dtype if each == self._content.float_dtype else each
            for each in self._signature.tensors.values()
        ]
        return self._model([*dtypes, *(self.get_buffer(name).dtype for name in self._state_names)])

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """After .to(), the packed weights for the old device or dtype are freed."""
        before = self.device, self.dtype
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        if (self.device, self.dtype) != before:
            captured = self._captured_models()
            self._forget()
            self._in_cuda_graphs = captured
        return self

    def _captured_models(self) -> list[Model]:
        return self._in_cuda_graphs + [each for each in self._models.values() if each.is_captured]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}float_like"]
        for name, tensor in formats.to_tensors(self._content, self._signature).items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str],
        unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        """A refusal leaves it as it was."""
        if self._captured_models():
            raise dnn.ArgumentError(
                "a CUDA graph has captured this quantised model with its packed weights and "
                "scales, and would go on replaying the old ones. Load into "
                "copy.deepcopy(model), and capture that."
            )
        names = (key.removeprefix(prefix) for key in list(state) if key.startswith(prefix))
        own = {name: state.pop(prefix + name) for name in names if formats.is_own(name)}
        try:
            if formats.version_of(own) == 1:
                migrated = migration.from_state_dict(
                    own, self._outline, self._content.graph, self._signature
                )
                self._content = self._content._replace(
                    graph=migrated.graph, report=Report.of(migrated.graph)
                )
                values = zip(self._state_names, migrated.state.values(), strict=True)
                state.update({prefix + name: value for name, value in values})
            else:
                self._content = formats.from_tensors(own, self._content, self._signature)
            self._forget()
        except formats.MissingKeys as error:
            missing += (prefix + name for name in error.args)
        state[f"{prefix}float_like"] = self.float_like
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def _lasting_state(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {
            name: value
            for name, value in state.items()
            if name not in _CACHES and not isinstance(value, attributes.Settings)
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedModule:
        other = memo[id(self)] = object.__new__(type(self))
        vars(other).update(copy.deepcopy(self._lasting_state(), memo))
        other._forget()
        return other

    def __getstate__(self) -> dict[str, Any]:
        stored = {
            "_content": formats.to_plain(self._content),
            "_signature": self._signature._asdict(),
        }
        return self._lasting_state() | stored | {"format_version": formats.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        formats.check_version(state.pop("format_version"))
        opened = {
            "_content": formats.from_plain(state["_content"]),
            "_signature": Signature(**state["_signature"]),
        }
        super().__setstate__(state | opened)  # type: ignore[no-untyped-call]
        self._forget()
