"""The tensor maps through which TMA loads pixels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plugdnn.backend import Axis, Operand
from plugdnn_cuda.igemm.descriptors.config import FLOAT8S, SIZES
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.gemm import in_bytes, padded_size, pixel_pitch
from plugdnn_cuda.runtime import driver
from plugdnn_cuda.runtime.device import Cuda

_TYPES = {"f16": "FLOAT16", "bf16": "BFLOAT16", "tf32": "TFLOAT32"}
_TYPES |= dict.fromkeys(("s8", "u8", *FLOAT8S), "UINT8")
_STAND_IN_ADDRESS = 1 << 20
_MAP_BYTES, ALIGNMENT = 128, 64
_SMALL_TENSOR_BYTES = 128 << 10
_LAST_FAULTY_DRIVER = 13010


def encode(
    gpu: Cuda, tensor: Operand, kind: str, box: tuple[int, int], axes: Sequence[Axis], halo: bool
) -> NDArray[np.uint64]:
    """A map but for its address. `box` is pixels by bytes. With no `axes`, they are a flat run."""
    x, (rows, row_bytes) = in_bytes(tensor), box
    channels = row_bytes // SIZES[kind]
    element, common = _element(kind), _options(row_bytes)
    with gpu.current():
        if axes:
            lower = [-axis.before for axis in axes]
            upper = [
                padded_size(a) - a.size - a.before if halo else a.after - a.reach for a in axes
            ]
            made = driver.call(
                "cuTensorMapEncodeIm2col", element, x.rank, _STAND_IN_ADDRESS,
                *_sizes_and_strides(x),
                lower, upper, channels, rows, _narrow((1, *(a.stride for a in axes), 1)), *common,
            )  # fmt: skip
        else:
            made = driver.call(
                "cuTensorMapEncodeTiled", element, 2, _STAND_IN_ADDRESS,
                _wide((x.shape[1], x.size // x.shape[1])),
                _wide([pixel_pitch(x) or _unused_stride(x)]),
                _narrow((channels, rows)), _narrow((1, 1)), *common,
            )  # fmt: skip
    return _words(made, x)


def encode_boxes(
    gpu: Cuda, x: Operand, kind: str, row_bytes: int, extents: Sequence[int]
) -> NDArray[np.uint64]:
    """A map whose loads are boxes with these `extents` in pixels, innermost first."""
    with gpu.current():
        made = driver.call(
            "cuTensorMapEncodeTiled", _element(kind), x.rank, _STAND_IN_ADDRESS,
            *_sizes_and_strides(x), _narrow((row_bytes // SIZES[kind], *extents, 1)),
            _narrow((1,) * x.rank), *_options(row_bytes),
        )  # fmt: skip
    return _words(made, x)


def _sizes_and_strides(x: Operand) -> tuple[list[Any], list[Any]]:
    order = (*range(x.rank - 1, 1, -1), 0)
    strides = (x.logical_strides[axis] or _unused_stride(x) for axis in order)
    return _wide(x.shape[axis] for axis in (1, *order)), _wide(strides)


def _unused_stride(x: Operand) -> int:
    """For an axis of size 1."""
    return x.nbytes + -x.nbytes % 16


def encode_filters(gpu: Cuda, w: Operand, desc: KernelDesc) -> NDArray[np.uint64]:
    """A map of dense weights. Its axes split output channels as `packed_row_of` orders them."""
    terms, run = w.size // w.shape[0], desc.run
    pitch, within_span = terms * w.itemsize, (2, 4, run // 2)
    with gpu.current():
        made = driver.call(
            "cuTensorMapEncodeTiled", _element(desc.wei.type), 5, _STAND_IN_ADDRESS,
            _wide((terms, *within_span, w.shape[0] // (4 * run))),
            _wide(pitch * channels for channels in (1, run, 2, 4 * run)),
            _narrow((desc.iter.ic, *within_span, desc.outputs // (4 * run))), _narrow((1,) * 5),
            *_options(desc.k_tile_bytes),
        )  # fmt: skip
    return _words(made, w)


def _element(kind: str) -> Any:
    return getattr(driver.api().CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES[kind]}")


def _options(row_bytes: int) -> tuple[Any, ...]:
    api = driver.api()
    return (
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{row_bytes}B"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def _words(made: Any, x: Operand) -> NDArray[np.uint64]:
    words = np.array([int(word) for word in made.opaque], np.uint64)
    if x.nbytes < _SMALL_TENSOR_BYTES and driver.driver_version() <= _LAST_FAULTY_DRIVER:
        words[1] &= ~np.uint64(1 << 21)  # These drivers set a bit that makes small tensors fault.
    return words


def _wide(values: Iterable[int]) -> list[Any]:
    return list(map(driver.api().cuuint64_t, values))


def _narrow(values: Iterable[int]) -> list[Any]:
    return list(map(driver.api().cuuint32_t, values))


def address_writer(
    gpu: Cuda, names: Sequence[str], starts: Sequence[int] = (0,)
) -> Callable[[int, Mapping[str, int]], None]:
    """Puts these operands' addresses in the maps that follow each of a record's `starts`.

    A map whose name is empty is not in use.
    """
    api = driver.api()
    maps = [(at + i * _MAP_BYTES, name) for at in starts for i, name in enumerate(names) if name]

    def write(record: int, pointers: Mapping[str, int]) -> None:
        for offset, name in maps:
            tensor_map = api.CUtensorMap(_ptr=record + offset)
            if api.cuTensorMapReplaceAddress(tensor_map, pointers[name])[0]:
                with gpu.current():
                    driver.call("cuTensorMapReplaceAddress", tensor_map, pointers[name])

    return write
