"""An example plugin. The entry point in pyproject.toml leads plugdnn to these hooks."""

import plugdnn as dnn
from plugdnn.backend import Algorithm, Operator, Reference, RelayoutWrapper, hookimpl

from .pointwise import Pointwise
from .pooling import MaxPool, RunningMaximum

BACKEND_VERSION = 1


@hookimpl
def plugdnn_operators() -> list[Operator]:
    return [MaxPool()]


@hookimpl
def plugdnn_layouts() -> dict[str, str]:
    return {"NC4HW4": "NCHW4c"}


@hookimpl
def plugdnn_dtypes() -> list[dnn.DType]:
    # The reference computes with any type that NumPy can convert, so every operator now takes it.
    return [dnn.DType("float8_e4m3fn", "float", "ml_dtypes:float8_e4m3fn", 8)]


@hookimpl
def plugdnn_algos() -> list[Algorithm]:
    return [Pointwise(), RunningMaximum(), Reference("max_pool"), RelayoutWrapper("max_pool")]
