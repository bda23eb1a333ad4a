"""The five hooks. A plugin is a module that implements any of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from plugdnn.extension.algorithm import Algorithm
    from plugdnn.extension.device import Device
    from plugdnn.operators.base import Operator
    from plugdnn.tensors.dtypes import DType, QuantisedFamily

PROJECT = "plugdnn"
# A plugin states the version that it was written for in a constant of this name; 1 if it has none.
BACKEND_VERSION = 1

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def plugdnn_operators() -> Iterable[Operator]:
    """Operators, which users reach through `dnn.operator(name)`."""
    raise NotImplementedError


@hookspec
def plugdnn_layouts() -> Mapping[str, str]:
    """Names for layouts, each with its spelling in the grammar: {"NCHW4": "NCHW4c"}."""
    raise NotImplementedError


@hookspec
def plugdnn_dtypes() -> Iterable[DType | QuantisedFamily]:
    """Element types."""
    raise NotImplementedError


@hookspec
def plugdnn_algos() -> Iterable[Algorithm]:
    """Algorithms. Listing them must not load a GPU or framework library."""
    raise NotImplementedError


@hookspec
def plugdnn_devices() -> Iterable[type[Device]]:
    """Kinds of device. Each is instantiated when it is first used."""
    raise NotImplementedError
