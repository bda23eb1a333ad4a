"""Running an instance: choosing what to run, checking its result, and timing it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import plugdnn as dnn
from plugdnn.backend import cached_property, get_algorithm, get_device, get_operator, mismatch
from plugdnn.workloads import LayerInstance

# Accuracy is promised for sums of this length. Beyond it, errors grow as a random walk does.
FLOAT32_TOLERANCE, PROMISED_TERMS = 2e-5, 1e5
_MOST_COPIES = 16


class Runner:
    """With `sampled`, only the first and last of a batch are compared with the reference."""

    def __init__(
        self, instance: LayerInstance, options: dict[str, Any], sampled: bool = False
    ) -> None:
        self._instance, self._options = instance, options
        self._admits_inexact = not options["exact"]
        batch = instance.layer.x_shape[0]
        is_sampled = sampled and batch > 2 and instance.samples_are_independent
        self._samples = [0, batch - 1] if is_sampled else None

    def applicable(self, patterns: Iterable[str | None], variants: bool = False) -> list[str]:
        """Values for algo=, best first. The reference is left out, unless it is the best."""
        found: list[str] = []
        for pattern in patterns:
            for candidate in self._candidates(pattern):
                found += candidate.variants if variants else [candidate.algo]
        return list(dict.fromkeys(found))

    def _candidates(self, pattern: str | None) -> Iterator[Any]:
        """A ranking is for the layouts that suit the best, so each other is asked by its name."""
        overall = self._instance.explain(algo=pattern, **self._options)
        yield from overall.ranking[:1]
        names = [candidate.info.name for candidate in overall.ranking[1:]]
        # To name an inexact algorithm is to admit it.
        names += (n for n in overall.objections if get_algorithm(n).exact or self._admits_inexact)
        variant = (pattern or "").partition(":")[2]
        for name in names:
            if not name.startswith("reference."):
                yield from self._instance.explain(algo=f"{name}:{variant}", **self._options).ranking

    def plan(self, algo: str | None) -> dnn.Plan:
        return self._instance.plan(algo=algo, **self._options)

    def mismatch(self, plan: dnn.Plan) -> str | None:
        out = self._instance.output(plan)
        plan(**self._instance.inputs(plan), out=out)
        actual = out.numpy() if self._samples is None else out.numpy()[self._samples]
        is_exact = all(get_algorithm(step.partition(":")[0]).exact for step in plan.steps)
        operator = get_operator(plan.problem.operator)
        levels = max(operator.allowed_levels(plan.problem), not is_exact)
        terms = plan.problem.operations / max(2 * math.prod(out.shape), 1)
        tolerance = FLOAT32_TOLERANCE * math.sqrt(terms / PROMISED_TERMS) * (terms > PROMISED_TERMS)
        tolerance = max(tolerance, operator.allowed_error(plan.problem))
        # Forward sums are of unit size, though the few of a small layer may cancel to nothing.
        magnitude = 0.5 * (self._instance.direction == "forward")
        tf32 = self._options["allow_tf32"]
        return mismatch(actual, self._expected, out.dtype, levels, tolerance, magnitude, tf32)

    def seconds(self, plan: dnn.Plan) -> float:
        """Of one call, on buffers that rotate until they outgrow the device's cache."""
        device = get_device(self._instance.device)
        tensors = self._instance.inputs(plan) | {"out": self._instance.output(plan)}
        workspace = device.allocate(plan.workspace_bytes).array if plan.workspace_bytes else None
        nbytes = sum(tensor.array.nbytes for tensor in tensors.values())
        copies = min(_MOST_COPIES, math.ceil(3 * device.cache_bytes / max(nbytes, 1)))
        sets = [tensors, *({n: _copy(t) for n, t in tensors.items()} for _ in range(1, copies))]

        def run_on(operands: dict[str, dnn.Tensor]) -> Callable[[int], object]:
            return lambda stream: plan(**operands, workspace=workspace)

        runs = [run_on(operands) for operands in sets]
        runs[0](0)
        device.synchronize()
        return device.seconds(runs)

    @cached_property
    def _expected(self) -> Any:
        return self._instance.expected(self._samples)


def _copy(tensor: dnn.Tensor) -> dnn.Tensor:
    stored = tensor.array.dtype  # CuPy copies FP8 only as integers.
    array = tensor.array.view(f"u{stored.itemsize}").copy("K").view(stored)
    return dnn.Tensor(array, tensor.layout, tensor.dtype, tensor.shape)
