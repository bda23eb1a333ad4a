"""Lists of layers to explain, check, time or tune: networks, problem strings and files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

from plugdnn import ArgumentError
from plugdnn.workloads.instances import DIRECTIONS, LayerInstance, instances
from plugdnn.workloads.layers import Layer, merged
from plugdnn.workloads.model_files import ModelFile
from plugdnn.workloads.networks import NETWORKS
from plugdnn.workloads.problem_strings import parse_problem
from plugdnn.workloads.shape_files import read_shape_file

__all__ = ["DIRECTIONS", "NETWORKS", "Layer", "LayerInstance", "Workload", "instances", "load"]

Workload = str | os.PathLike[str] | Layer


def load(workload: Workload | Iterable[Workload], batch: int | None = None) -> list[Layer]:
    """The layers of a built-in network, a problem string, a shape file or a model file.

    Several may be given in a list. `batch` replaces their own batch size, which is 1 for networks.
    """
    if batch is not None and (not isinstance(batch, Integral) or batch < 0):
        raise ArgumentError(f"batch must be a whole number, 0 or more; got {batch!r}.")
    is_several = isinstance(workload, Iterable) and not isinstance(workload, str)
    parts: Iterable[Any] = workload if is_several else [workload]  # type: ignore[assignment]
    layers = [layer for part in parts for layer in _layers_of(part)]
    return layers if batch is None else [layer.at_batch(batch) for layer in layers]


def _layers_of(workload: Workload) -> list[Layer]:
    if isinstance(workload, Layer):
        return [workload]
    text = str(os.fspath(workload) if isinstance(workload, os.PathLike) else workload).strip()
    if isinstance(workload, str):
        for name, network in NETWORKS.items():
            if name.replace("_", "") == re.sub("[-_ ]", "", text.lower()):
                return merged(network())
    if model := ModelFile.named(text):
        from plugdnn.workloads.models import read_layers

        return merged(read_layers(model))
    if os.path.exists(path := os.path.expanduser(text)):
        return read_shape_file(Path(path))
    if isinstance(workload, str) and re.match(r"(g|mb|[iokspd][cdhw])-?\d[^./]*($|n)", text, re.I):
        return [parse_problem(text)]
    raise ArgumentError(
        f"{text[:200]!r} is not a file, a problem string such as mb1ic64oc64ih56kh3ph1, or one of "
        f"the built-in networks: {', '.join(NETWORKS)}."
    )
