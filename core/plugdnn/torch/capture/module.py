"""The module that runs a captured graph in the model's place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

import plugdnn as dnn
from plugdnn.torch.capture.signature import CURE, Signature
from plugdnn.torch.capture.stored import StoredGraph
from plugdnn.torch.internals import tree_map

FORMAT_VERSION = 1  # of the state_dict and of the pickle, for all of a quantised model's modules


class CapturedModel(nn.Module):
    """Takes the arguments that the model took, and returns what it did. For inference only."""

    _is_in_a_cuda_graph = False

    def __init__(
        self, graph: fx.GraphModule, names: list[str], signature: Signature, outputs: Any
    ) -> None:
        """`outputs` is what the model returns, with a number in place of each of the results."""
        super().__init__()
        self.graph, self.signature, self._names, self._outputs = graph, signature, names, outputs
        self.format_version = FORMAT_VERSION
        # It follows .half() and .float(), and float inputs may then follow it.
        like = torch.empty(0, dtype=signature.float_dtype, device=_device_of(graph))
        self.register_buffer("float_like", like, persistent=False)
        self.eval()

    def get_extra_state(self) -> Tensor:
        return torch.tensor(FORMAT_VERSION)

    def set_extra_state(self, state: Tensor) -> None:
        _check_format(int(state))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """PyTorch calls this before it loads any layer, so a refusal changes none of them."""
        if self._is_in_a_cuda_graph:
            raise dnn.ArgumentError(
                "a CUDA graph has captured this quantised model with its packed weights and "
                "scales, and would go on replaying the old ones. Load into "
                "copy.deepcopy(model), and capture that."
            )
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_is_in_a_cuda_graph", None)
        return state | {"_modules": self._modules | {"graph": StoredGraph.of(self.graph)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_format(state["format_version"])
        modules = state["_modules"] | {"graph": state["_modules"]["graph"].module()}
        super().__setstate__(state | {"_modules": modules})  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves = self._inputs(args, kwargs)
        with torch.no_grad(), explained_guards(leaves):
            results = self.graph(*leaves)
        return tree_map(results.__getitem__, self._outputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise dnn.ArgumentError(
                "a quantised model cannot be traced, exported or quantised again. Start from the "
                "float model, or keep this one with torch.save."
            )
        if len(args) > len(self._names):
            raise dnn.ArgumentError(
                f"the model takes {', '.join(self._names)}; got {len(args)} arguments."
            )
        # Unlike a union of dicts, a call refuses an argument that is given twice.
        arguments = dict(**dict(zip(self._names, args, strict=False)), **kwargs)
        like = self._buffers.get("float_like")  # Release 0.1 stored none.
        leaves = self.signature.leaves(arguments, None if like is None else like.dtype)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            self._is_in_a_cuda_graph = True
        return leaves


def _device_of(module: nn.Module) -> torch.device | None:
    return next((t.device for t in chain(module.parameters(), module.buffers())), None)


def _check_format(version: int) -> None:
    if version != FORMAT_VERSION:
        raise dnn.ArgumentError(
            f"this quantised model has format {version}, and this plugdnn reads {FORMAT_VERSION}. "
            "Load it with the plugdnn that saved it, or quantise the float model again."
        )


@contextmanager
def explained_guards(leaves: list[Any]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("Runtime assertion failed"):
            raise
        shapes = ", ".join(str(tuple(leaf.shape)) for leaf in leaves if isinstance(leaf, Tensor))
        raise dnn.ShapeError(
            f"for sizes {shapes}, the model or PyTorch takes another branch than the one that was "
            f"captured. {CURE}"
        ) from error
