"""Kernel arguments as NumPy records, laid out from the structs' own declarations."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from plugdnn import DType
from plugdnn.backend import Operand
from plugdnn_cuda.runtime.compiler import included_files, read_source

NARROW_LIMIT = 1 << 31  # Fast division holds below this.
_SCALARS = {
    "int": np.int32,
    "u32": np.uint32,
    "i64": np.int64,
    "u64": np.uint64,
    "float": np.float32,
}
_TYPES = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_TYPES |= {"int32": "s32", "int8": "s8", "uint8": "u8", "int4": "s4", "uint4": "u4"}
_TYPES |= {"int64": "s64", "bool": "u8", "float8_e4m3": "e4m3", "float8_e5m2": "e5m2"}


def type_of(operand: Operand | None) -> str:
    """The kernels' name for an operand's element type: "none" if it is absent, "" if unknown."""
    return type_name(operand.dtype) if operand else "none"


def type_name(dtype: DType) -> str:
    return _TYPES.get(dtype.name.removeprefix("q"), "")


@cache
def struct_type(template: str, name: str) -> np.dtype[Any]:
    text = re.sub(r"//.*", "", "".join(map(read_source, included_files(template))))
    sizes = dict(re.findall(r"\b(MOST_\w+) = (\d+)", text))
    body = re.search(rf"struct (?:__align__\(\d+\) )?{name} {{(.*?)}};", text, re.DOTALL)
    assert body, f"{template} declares no struct {name}"
    fields = []
    for kind, declarators in re.findall(r"(?:const )?(\w+)([^;]+);", body[1]):
        for pointer, field, length in re.findall(r"(\*?) ?(\w+)(?:\[(\w+)\])?", declarators):
            element = np.uint64 if pointer else _SCALARS.get(kind) or struct_type(template, kind)
            fields.append((field, element, (int(sizes.get(length, length)),) if length else ()))
    return np.dtype(fields, align=True)


def record(template: str, name: str, values: Mapping[str, Any]) -> Any:
    """A struct that is zero but for these fields. Nested structs are mappings, and arrays lists."""
    result = np.zeros((), struct_type(template, name))
    _assign(result, values)
    return result


def _assign(target: Any, value: Any) -> None:
    if isinstance(value, Mapping):
        for field, item in value.items():
            _assign(target[field], item)
    elif isinstance(value, Sequence) and target.dtype.names:
        for index, item in enumerate(value):
            _assign(target[index, ...], item)
    elif isinstance(value, Sequence):
        target[: len(value)] = value
    else:
        target[...] = value


def offset_of(field: Any, whole: Any) -> int:
    """Where a field, which is a view of a record, lies in it."""
    return int(field.ctypes.data - whole.ctypes.data)


def has_fast_division(dtype: DType) -> bool:
    """A reciprocal and two FMAs round correctly only where no step overflows or underflows."""
    return dtype.holds_integers and dtype.bits == 8 and 2.0**-60 < float(dtype.scale) < 2.0**60


def divisor(size: int) -> dict[str, int]:
    """n // size is (n * magic // 2^32 + n) >> shift, for n below 2^31."""
    shift = min((size - 1).bit_length(), 31)
    magic = (((1 << shift) - size) << 32) // size + 1 if size <= NARROW_LIMIT else 0
    return {"size": size, "magic": magic, "shift": shift}


def address_strides(operand: Operand) -> tuple[int, ...]:
    """An unblocked operand's strides in logical order: in bytes or, with 4 bits, in nibbles."""
    if operand.dtype.bits >= 8:
        return operand.logical_strides
    nibbles = (*(2 * stride for stride in operand.array_strides[:-1]), 1)
    by_axis = dict(zip(operand.layout.order, nibbles, strict=True))
    return tuple(by_axis[axis] * (size > 1) for axis, size in enumerate(operand.shape))
