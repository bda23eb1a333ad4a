"""What is registered, by name."""

from collections.abc import Mapping
from typing import TypeVar

from plugdnn.errors import ArgumentError
from plugdnn.extension.algorithm import Algorithm
from plugdnn.extension.device import Device
from plugdnn.extension.registry import registry
from plugdnn.operators.base import Operator
from plugdnn.tensors.dtypes import DType, QuantisedFamily

T = TypeVar("T")


def _named(kind: str, table: Mapping[str, T], name: str) -> T:
    if not isinstance(name, str) or name not in table:
        raise ArgumentError(
            f"there is no {kind} {name!r}.{registry().failures()} Installed: {', '.join(table)}."
        )
    return table[name]


def get_operator(name: str) -> Operator:
    return _named("operator", registry().operators, name)


def get_algorithm(name: str) -> Algorithm:
    return _named("algorithm", registry().algorithms, name)


def get_dtype(name: str) -> DType | QuantisedFamily:
    dtype: DType | QuantisedFamily = _named("dtype", registry().dtypes, name)
    return dtype


def get_device(device: object) -> Device:
    return registry().device(device)
