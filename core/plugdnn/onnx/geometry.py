"""A convolution's or a pooling's attributes, as the keywords of plugdnn's operators."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from plugdnn import ShapeError
from plugdnn.graph.sizes import Shape, Size, maximum

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def conv_geometry(
    attributes: Mapping[str, Any], x_shape: Shape, w_shape: Shape, transposed: bool
) -> dict[str, Any]:
    """Stride, padding, dilation and groups. Padding is written out, and takes in output_padding.

    An attribute that is None counts as absent. Raises ShapeError for one that is not valid.
    """
    given = {name: value for name, value in attributes.items() if value is not None}
    groups = given.get("group", 1)
    _check_shapes(x_shape, w_shape, groups, transposed)
    sizes, kernel = x_shape[2:], tuple(w_shape[2:])
    stated = _ints(given, "kernel_shape", kernel, lowest=1)
    if any(isinstance(k, int) and k != n for k, n in zip(kernel, stated, strict=True)):
        raise ShapeError(f"kernel_shape is {given['kernel_shape']}, but the weights' is {kernel}.")
    return window_geometry(given, sizes, kernel, transposed) | {"groups": groups}


def window_geometry(
    given: Mapping[str, Any], sizes: Shape, kernel: Shape, transposed: bool = False
) -> dict[str, Any]:
    """Stride, padding and dilation, of a convolution or a pooling."""
    rank = len(sizes)
    stride = _ints(given, "strides", (1,) * rank, lowest=1)
    dilation = _ints(given, "dilations", (1,) * rank, lowest=1)
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    axes = list(zip(sizes, stride, extents, strict=True))
    extras = _ints(given if transposed else {}, "output_padding", (0,) * rank, lowest=0)
    mode = _auto_pad(given)

    if transposed and (mode.startswith("SAME") or "output_shape" in given):
        wanted = _output_sizes(given, tuple(n * step for n, step, _ in axes))
        totals = [
            (n - 1) * step + extent + extra - out
            for (n, step, extent), extra, out in zip(axes, extras, wanted, strict=True)
        ]
        pads = [_split(total, mode) for total in totals]
    elif mode.startswith("SAME"):
        totals = [(n - 1) // step * step + extent - n for n, step, extent in axes]
        pads = [_split(maximum(total, 0), mode) for total in totals]
    else:
        flat = _ints(given if mode == "NOTSET" else {}, "pads", (0,) * 2 * rank)
        pads = list(zip(flat[:rank], flat[rank:], strict=True))
    padding = tuple((a, b - extra) for (a, b), extra in zip(pads, extras, strict=True))
    return {"stride": stride, "padding": padding, "dilation": dilation}


def is_ceil_mode(given: Mapping[str, Any]) -> bool:
    """SAME padding gives the same windows in either mode."""
    return bool(given.get("ceil_mode")) and not _auto_pad(given).startswith("SAME")


def _split(total: Size, mode: str) -> tuple[Size, Size]:
    """Before and after. A negative total is split too; ONNX's own tests round its half down."""
    less, more = total // 2, total - total // 2
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def _check_shapes(x_shape: Shape, w_shape: Shape, groups: Any, transposed: bool) -> None:
    if len(x_shape) < 3 or len(x_shape) != len(w_shape):
        raise ShapeError(
            f"the input is {x_shape} and the weights are {w_shape}. A convolution needs the same "
            "number of axes in both, and at least 3."
        )
    if not isinstance(groups, Integral) or groups < 1 or _is_left_over(w_shape[0] % int(groups)):
        raise ShapeError(f"group must be positive and divide {w_shape[0]}; got {groups!r}.")
    channels = w_shape[0] if transposed else w_shape[1] * int(groups)
    if isinstance(channels - x_shape[1], int) and channels != x_shape[1]:
        raise ShapeError(
            f"the input has {x_shape[1]} channels, but weights of {w_shape} in {groups} groups "
            f"take {channels}."
        )


def _is_left_over(remainder: Size) -> bool:
    return isinstance(remainder, int) and remainder != 0


def _auto_pad(given: Mapping[str, Any]) -> str:
    mode = given.get("auto_pad") or "NOTSET"
    mode = mode.decode(errors="replace") if isinstance(mode, bytes) else mode
    if mode not in _AUTO_PADS:
        raise ShapeError(f"auto_pad must be one of {', '.join(_AUTO_PADS)}; got {mode!r}.")
    return str(mode)


def _output_sizes(given: Mapping[str, Any], default: Shape) -> Shape:
    wanted = given.get("output_shape", ())
    if isinstance(wanted, list | tuple) and len(wanted) == len(default) + 2:
        wanted = wanted[2:]  # Some exporters put the batch and the channels first.
    return _ints({"output_shape": wanted}, "output_shape", default, lowest=1)


def _ints(given: Mapping[str, Any], name: str, default: Shape, lowest: int | None = None) -> Shape:
    values = given.get(name, ())
    is_whole = isinstance(values, list | tuple) and all(isinstance(n, Integral) for n in values)
    if is_whole and not values:
        return default
    if not is_whole or len(values) != len(default):
        raise ShapeError(f"{name} needs {len(default)} integers; got {values!r:.200}.")
    if lowest is not None and min(values) < lowest:
        raise ShapeError(f"{name} must be at least {lowest}; got {values}.")
    return tuple(map(int, values))
