"""PyTorch's private APIs, each with a fallback, so that a new PyTorch costs speed, not the import.

Where no public API answers a question, the fallback gives the cautious answer, and the call goes
through the dispatcher or to PyTorch's own layer.
"""

from __future__ import annotations

import pkgutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

import plugdnn as dnn
from plugdnn.backend import library_of


def _private(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


# What is looking on

# True for subclasses, sparse, meta and vmap's tensors, and under any dispatch mode.
is_subclass_like = _private("torch:_C._dispatch_isTensorSubclassLike", lambda tensor: True)
are_transforms_active = _private("torch:_C._are_functorch_transforms_active", lambda: True)
is_zero_tensor = _private("torch:Tensor._is_zerotensor", lambda tensor: not tensor.data_ptr())
_function_modes = _private("torch.overrides:_get_current_function_mode_stack", lambda: [None])
_DefaultDevice = _private("torch.utils._device:DeviceContext", ())
# What torch.compile and torch.export trace with
TRACED_TENSORS = (
    _private("torch._subclasses.fake_tensor:FakeTensor", ()),
    _private("torch._subclasses.functional_tensor:FunctionalTensor", ()),
)


def has_function_mode() -> bool:
    """Other than a default device, which changes no layer."""
    for mode in _function_modes():  # noqa: SIM110 (torch.compile traces this)
        if not isinstance(mode, _DefaultDevice):
            return True
    return False


_has_export_flag = _private("torch.compiler:_is_exporting_flag") is not None


def is_exporting() -> bool:
    """In PyTorch 2.11, the public function also says so under torch.compile."""
    return torch.compiler._is_exporting_flag if _has_export_flag else torch.compiler.is_exporting()


def _has_hooks_by_refusal() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("saved tensor hooks are in use"):
            return False
    except RuntimeError:
        return True


_top_hooks = _private("torch:_C._autograd._top_saved_tensors_default_hooks")
# Whether checkpointing, offloading or the like receives the tensors that autograd saves
saved_tensor_hooks = partial(_top_hooks, True) if _top_hooks else _has_hooks_by_refusal


def _dual_level_by_unpacking() -> int:
    """Outside forward mode, unpacking gives back the tensor itself."""
    unpack: Any = forward_ad.unpack_dual
    return -1 if unpack(probe := torch.empty(0)).primal is probe else 0


# At least 0 in forward mode, where PyTorch would take a custom operator's tangent to be 0
dual_level: Callable[[], int] = _dual_level_by_unpacking
if _private("torch.autograd.forward_ad:_current_level") is not None:
    dual_level = partial(getattr, forward_ad, "_current_level")


# What torch.compile's generated code calls, at a quarter of the public API's host time

_empty_on_cpu = _private("torch:_C._dynamo.guards._empty_strided_cpu")
_empty_on_current_gpu = _private("torch:_C._dynamo.guards._empty_strided_cuda")
_current_gpu = _private("torch:_C._cuda_getDevice", torch.cuda.current_device)


def tensor_guard(tensor: Tensor, is_eager: Callable[[Tensor], bool]) -> Callable[[Tensor], bool]:
    """Whether another is like this eager one, with the same modes, transforms and autocast on."""
    if check := library_of(tensor).own_check(tensor):
        return check
    expected = _metadata(tensor)
    return lambda other: is_eager(other) and _metadata(other) == expected


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    autocast = torch.is_autocast_enabled(tensor.device.type)
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        autocast,
    )


def allocator(like: Tensor) -> Callable[[], Tensor]:
    form, device = (tuple(like.shape), like.stride(), like.dtype), like.device
    public = partial(torch.empty_strided, *form[:2], dtype=like.dtype, device=device)
    if device.type == "cpu":
        return partial(_empty_on_cpu, *form) if _empty_on_cpu else public
    if _empty_on_current_gpu is None:
        return public
    index = device.index
    return lambda: _empty_on_current_gpu(*form) if _current_gpu() == index else public()


def unchecked_apply(function: Any) -> Any:
    """An autograd function's `apply`, without its search for torch.func's tensors."""
    if _private("torch:_C._FunctionBase.apply") is None:
        return function.apply
    return super(torch.autograd.Function, function).apply


# Layers


def _format_by_strides(tensor: Tensor) -> torch.memory_format:
    """Channels-last if strides grow from the channels, over the pixels, to the batch."""
    if tensor.dim() not in (4, 5) or not tensor.numel() or not tensor.stride(1):
        return torch.contiguous_format
    least = 0
    for axis in 1, *range(tensor.dim() - 1, 1, -1), 0:
        if tensor.stride(axis) < least or (axis == 0 and least == tensor.stride(1)):
            return torch.contiguous_format
        least = tensor.stride(axis) * tensor.shape[axis]
    return torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d


suggest_memory_format = _private("torch._prims_common:suggest_memory_format", _format_by_strides)
# None if it is gone. A call with output_size= then goes to PyTorch's layer.
output_padding = _private("torch.nn:ConvTranspose2d._output_padding")


def explicit_padding(conv: nn.Module) -> list[int] | None:
    """What a convolution gives F.pad in a mode other than zeros, or None if it does not say."""
    return getattr(conv, "_reversed_padding_repeated_twice", None)


# Capture

_symbolic_config = _private("torch.fx.experimental._config")
DataDependentBranch = _private(
    "torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode", ()
)


def sizes_of_one_allowed() -> AbstractContextManager[Any]:
    """By default, every traced layer insists that none of its sizes is 1."""
    if not hasattr(_symbolic_config, "backed_size_oblivious"):
        return nullcontext()
    patch: AbstractContextManager[Any] = _symbolic_config.patch(backed_size_oblivious=True)
    return patch


def deferred_guards(size: Any) -> list[Any]:
    """The conditions of the trace that this SymInt is from, as SymPy expressions."""
    by_symbol = size.node.shape_env.deferred_runtime_asserts
    return [guard.expr for guards in by_symbol.values() for guard in guards]


def schema_of(operator: Any) -> list[Any]:
    """An ATen operator's parameters, each with its name, type and default_value."""
    return list(operator._schema.arguments)


def has_hooks(model: nn.Module) -> bool:
    """Whether a hook sees the arguments of the model's own calls."""
    return any(getattr(model, name, True) for name in ("_forward_pre_hooks", "_forward_hooks"))


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside a torch.compile wrapper, or else the model itself."""
    return dict(model.named_children()).get("_orig_mod", model)


# Watching weights

# Whether anything has asked to write to a tensor's memory since it was marked
is_marked = _private("torch:_C._is_cow_tensor", lambda tensor: False)
_lazy_clone = _private("torch:_lazy_clone", lambda tensor: None)


def mark_copy_on_write(tensor: Tensor) -> None:
    with suppress(RuntimeError):  # Its memory is shared, or mapped from a file.
        _lazy_clone(tensor)


_storage_use_count = _private("torch:_C._storage_Use_Count")
_use_count = _private("torch:Tensor._use_count")


def other_holders(storage: torch.UntypedStorage, tensors: Sequence[Tensor]) -> int:
    """How many references C++ has to the storage or to these tensors of it, beyond their own."""
    if _storage_use_count is None or _use_count is None:
        return 1
    views = Counter(id(each._base) for each in tensors)  # A view holds its base.
    of_tensors = sum(max(0, _use_count(each) - 1 - views[id(each)]) for each in tensors)
    return int(_storage_use_count(storage._cdata) - 1 - len(tensors) + of_tensors)


@cache
def replay_counter() -> Callable[[], int]:
    """A function whose result changes whenever PyTorch has replayed a CUDA graph."""
    numbers, last = count(1), [0]

    def note(graph: object) -> None:
        last[0] = next(numbers)

    if register := getattr(torch.cuda.graphs, "register_graph_replay_end_hook", None):
        register(note)
        return lambda: last[0]
    # On the base class, which a `graph.replay` that was bound earlier also reaches.
    base = _private("torch:_C._CUDAGraph")
    if (replay := getattr(base, "replay", None)) is None:
        return numbers.__next__

    def counted(graph: object) -> None:
        replay(graph)
        note(graph)

    base.replay = counted
    return lambda: last[0]


def is_module_state(node: fx.Node, example: Any) -> bool:
    """Whether an input of Dynamo's graph is a parameter or a buffer."""
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, nn.Parameter) or bool(is_static)


def _pytree(name: str) -> Any:
    """Only PyTorch knows the containers that are registered with it, so capture needs these."""

    def missing(*args: Any, **kwargs: Any) -> Any:
        raise dnn.ArgumentError(
            f"PyTorch {torch.__version__} has no pytree.{name}, which capturing a model needs. "
            "Upgrade plugdnn, or use an earlier PyTorch."
        )

    return _private(f"torch.utils._pytree:{name}") or _private(
        f"torch.utils.pytree:{name}", missing
    )


keystr = _pytree("keystr")
tree_leaves = _pytree("tree_leaves")
tree_leaves_with_path = _pytree("tree_leaves_with_path")
tree_map = _pytree("tree_map")
tree_map_only = _pytree("tree_map_only")
tree_structure = _pytree("tree_structure")
tree_unflatten = _pytree("tree_unflatten")
