"""Ordinary layers, among which every installed algorithm finds one that it takes.

A test that is parametrised by `ALGORITHMS` thus covers a new algorithm at once. If `job_for` finds
nothing for one, add a layer that suits it to `LAYERS`.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pytest

import plugdnn as dnn
from plugdnn.backend import get_algorithm, get_operator, mismatch, pose

# Channels in, channels out, height and width, filter size, stride, groups.
LAYERS = [
    (32, 32, 48, 3, 1, 1),
    (64, 64, 32, 1, 1, 1),
    (32, 32, 28, 3, 1, 32),
    (32, 32, 40, 13, 1, 32),
    (3, 32, 64, 3, 2, 1),
    (32, 32, 14, 3, 1, 1),
    (3, 32, 64, 16, 16, 1),
    (64, 32, 1, 1, 1, 1),
]
DTYPES = [dnn.qint8(0.5), dnn.float16, dnn.float32, dnn.quint4(0.5, 8)]
WEIGHTS = {"w", "b", "table"}
PRODUCTS = ("inner_product", "matmul")
AUXILIARY = {
    "elementwise": {"expression": "relu(x0 * x1 + 0.5)"},
    "pool": {"kind": "average", "size": 2},
    "reduce": {"kind": "sum", "axes": (2, 3)},
    "resize": {"scale": 0.5, "mode": "linear"},
    "normalize": {"kind": "group", "groups": 4},
    "softmax": {"axis": 1},
    "attention": {},
    "gather": {},
}
OPERATORS = ("conv", "relayout", "epilogue", *PRODUCTS, *AUXILIARY)

ALGORITHMS = [
    pytest.param(record.name, device, marks=[pytest.mark.gpu] * (device == "cuda"))
    for record in dnn.algos()
    for device in ("cpu", "cuda")
    if get_algorithm(record.name).device in (device, None)
    and record.plugin not in ("generic", "reference")
    and record.operator.startswith(OPERATORS)
    and record.operator != "conv_pair"  # It has two results, and tests of its own.
    and (device == "cuda" or not record.unavailable)
]


@dataclass(frozen=True)
class Job:
    """One call, at any batch size. Its values are small, so that float sums are exact."""

    algo: str
    operator: str
    device: str
    dtype: dnn.DType
    layer: tuple[int, ...]
    layout: str = "any"
    out_layout: str | None = None
    has_group_scales: bool = False

    def shapes(self, batch):
        ins, outs, size, taps, stride, groups = self.layer
        x, y = (batch, ins, size, size), (batch, outs, size // stride, size // stride)
        w = (outs, ins // groups, taps, taps)
        if self.operator.startswith(PRODUCTS):
            x, y, w = (batch, 8 * ins), (batch, 8 * outs), (8 * outs, 8 * ins)
        if self.operator.endswith("backward_data"):
            return {"dy": y, "w": w}
        if self.operator.endswith("backward_weights"):
            return {"x": x, "dy": y}
        others = {"conv_transpose": {"x": y, "w": w}, "matmul": {"a": x, "b": w[::-1]}}
        others |= {name: {"x": x} for name in ("relayout", "epilogue", *AUXILIARY)}
        others["elementwise"] = {"x0": x, "x1": x}
        others["attention"] = dict.fromkeys("qkv", (batch, 4, size, ins))
        others["gather"] = {"indices": (batch, size), "table": (5, 8 * ins)}
        return others.get(self.operator, {"x": x, "w": w})

    def dtype_of(self, name, shape):
        if name == "w" and self.has_group_scales:
            return dnn.quint4(np.ones((shape[0], shape[1] // 128)), 8, group_size=128)
        return self.dtype

    def parameters(self, batch):
        ins, outs, size, taps, stride, groups = self.layer
        found = {"out_layout": self.out_layout} | AUXILIARY.get(self.operator, {})
        if self.operator.startswith("conv"):
            found |= {"padding": taps // 2 * (taps > stride), "stride": stride, "groups": groups}
        if self.operator == "conv_pool":
            found |= {"pool_size": 3, "pool_stride": 2, "pool_padding": 1}
        if self.operator == "conv_backward_data":
            found["x_shape"] = (batch, ins, size, size)
        if self.operator == "conv_backward_weights":
            found["w_shape"] = (outs, ins // groups, taps, taps)
        if self.dtype.is_quantised and self.operator != "relayout":
            found["out_dtype"] = replace(self.dtype, scale=np.float32(2))
        return found

    def values(self, batch, seed=0):
        """Host Tensors. The weights are the same for every seed."""
        tensors = {}
        for name, shape in self.shapes(batch).items():
            rng = np.random.default_rng([seed * (name not in WEIGHTS), *name.encode()])
            real = (self.dtype.scale * rng.integers(-2, 3, shape)).astype(np.float32)
            tensors[name] = dnn.relayout(dnn.Tensor(real), dtype=self.dtype_of(name, shape))
            if name == "indices":
                tensors[name] = dnn.Tensor(rng.integers(-2, 3, shape, np.int32))
        return tensors

    def arguments(self, batch):
        """For `plan` and `explain`: Specs, but the weights as data in the algorithm's layout."""
        arguments = self.parameters(batch) | {"algo": self.algo, "reproducible": False}
        for name, shape in self.shapes(batch).items():
            layout = self.layout if len(shape) == 4 and name != "w" else "any"
            dtype = dnn.int32 if name == "indices" else self.dtype_of(name, shape)
            arguments[name] = dnn.Spec(shape, dtype, layout, self.device)
        problem, context = pose(self.operator, **arguments)
        for name in WEIGHTS & arguments.keys():
            wanted = get_algorithm(self.algo).preferred_layouts(problem.form(), [name], context)
            weights = dnn.relayout(self.values(0)[name], wanted.get(name), groups=self.layer[-1])
            arguments[name] = weights.to(self.device)
        return arguments

    def ranking(self, batch):
        return dnn.operator(self.operator).explain(**self.arguments(batch)).ranking

    def plan(self, batch, **options):
        return dnn.operator(self.operator).plan(**self.arguments(batch), **options)

    def inputs(self, plan, batch, seed=0):
        """On the device, in the plan's layouts."""
        values = self.values(batch, seed)
        return {
            name: dnn.relayout(values[name], spec.layout).to(self.device)
            for name, spec in plan.inputs.items()
        }

    def levels(self):
        """By how much a quantised result may differ from the reference's."""
        problem = pose(self.operator, **self.values(1) | self.parameters(1))[0]
        allowed = get_operator(self.operator).allowed_levels(problem)
        return max(allowed, not get_algorithm(self.algo).exact)

    def check(self, result, batch, seed=0, times=1):
        """Holds a result to the reference's, taken so many times."""
        arguments = self.values(batch, seed) | self.parameters(batch)
        expected = dnn.operator(self.operator)(**arguments, algo="reference.*")
        levels = self.levels()
        assert not mismatch(result.numpy(), times * expected.numpy(), expected.dtype, levels)


def job_for(algo, device, batch=3):
    if reason := get_algorithm(algo).unavailable():
        pytest.skip(f"{algo} {reason}")
    operator = algo.split(".")[1]
    out_layouts = [None, "NHWC"] if operator == "relayout" else [None]
    group_scales = [False, True] if operator == "inner_product" else [False]
    for grouped, *usual in product(
        group_scales, DTYPES, LAYERS, ["any", "NHWC", "NCHW"], out_layouts
    ):
        job = Job(algo, operator, device, *usual, has_group_scales=grouped)
        try:
            if job.ranking(batch):
                return job
        except dnn.DTypeError:  # Gradients take floats, and an epilogue takes sums.
            continue
    pytest.fail(f"{algo} takes no layer of the catalogue. Add one that suits it.")
