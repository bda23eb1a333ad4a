"""`dnn.tune`: tuning a workload's layers here, or on the workers of any executor."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from concurrent.futures import Executor, as_completed
from dataclasses import asdict, dataclass
from typing import Any

from plugdnn import ArgumentError, Error, PerformanceWarning, backend, workloads
from plugdnn.workloads import LayerInstance, Workload


@dataclass(frozen=True)
class TunedLayer:
    """The fastest way to run a layer on `hardware`. It occurs `count` times in the workload."""

    layer: str
    count: int
    algo: str
    steps: tuple[str, ...]
    seconds: float
    hardware: str


def tune(
    workload: Workload | Iterable[Workload],
    *,
    executor: Executor | None = None,
    dtype: object = None,
    layout: str = "any",
    batch: int | None = None,
    direction: str = "forward",
    device: object = "cpu",
    **options: Any,
) -> list[TunedLayer]:
    """Find each layer's fastest algorithm, and store it in this machine's cache.

    With an executor, its workers do the measuring, each on its own `device`, and workers that
    share a device take turns. If a layer fails, what has been measured is still stored.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise ArgumentError(
            f"executor must be a concurrent.futures.Executor; got {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor()."
        )
    # Results are kept by these, so the workers' own defaults must not come into it.
    terms = asdict(backend.get_options().updated(options).resolved()) | {"strategy": "profile"}
    layers = workloads.load(workload, batch)
    instances = workloads.instances(layers, dtype, layout, direction, device)
    if executor is None:
        return [_keep(*_tune_one(instance, terms)) for instance in instances]
    futures = [executor.submit(_tune_one, instance, terms) for instance in instances]
    try:
        for future in as_completed(futures):
            if future.exception() is None:
                _keep(*future.result())
    finally:
        for future in futures:
            future.cancel()
    return [future.result()[0] for future in futures]


def _keep(layer: TunedLayer, results: list[backend.TuningResult]) -> TunedLayer:
    if not backend.store_tuning_results(results):
        warnings.warn(
            f"{backend.tuning_file()} cannot be written, so later plans will not use this tuning. "
            "Set PLUGDNN_CACHE_DIR to a folder that can be.",
            PerformanceWarning,
            stacklevel=3,
        )
    return layer


def _tune_one(
    instance: LayerInstance, terms: dict[str, Any]
) -> tuple[TunedLayer, list[backend.TuningResult]]:
    """With the results for the layer and its sub-problems, since a worker has its own cache."""
    name, device = instance.layer.name or str(instance.layer), backend.get_device(instance.device)
    try:
        with backend.tuning_turn(device) as results:
            plan = instance.plan(**terms)
    except Error as error:
        raise type(error)(f"{name}: {error}") from None
    own = [result for result in results if "inside=" not in result.options]
    if not own:
        raise MemoryError(f"{name}: {device} has too little free memory to tune it. Free some.")
    steps, count = tuple(plan.steps), instance.layer.count
    return TunedLayer(name, count, plan.algo, steps, own[-1].seconds, own[-1].device), results
