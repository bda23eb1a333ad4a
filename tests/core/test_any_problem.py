"""Every valid problem runs, in any layout, by whatever the installed plugins and wrappers offer."""

import random

import pytest

import plugdnn as dnn
from plugdnn import builtin
from plugdnn.backend import Layout, get_algorithm, get_device
from plugdnn.testing import Domain
from plugdnn.testing.data import sample
from plugdnn.testing.placing import Placer
from plugdnn.testing.runs import Bench, Terms

DOMAIN = Domain(values=["random", "extremes"])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]


def placers(operator, rng):
    """For random valid cases. The reference takes every layout and view, so all are drawn."""
    while True:
        try:
            case = DOMAIN.draw(operator, rng)
            yield Placer(get_algorithm(f"reference.{operator}.numpy"), case, *case.posed())
        except (dnn.ShapeError, dnn.DTypeError):
            continue


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("operator", [operator.name for operator in builtin.OPERATORS])
def test_any_problem(operator, device, seed):
    rng, exact = random.Random(seed), get_algorithm(f"reference.{operator}.numpy")
    terms = Terms(exact, get_device(device))
    frugal = Terms(exact, terms.device, options={"workspace_limit": 0})
    for _, placer in zip(range(4), placers(operator, rng), strict=False):
        planned, other = placer.drawn(DOMAIN, rng), placer.drawn(DOMAIN, rng)
        print(planned, other, sep="\n")
        bench = Bench(sample(planned), terms)
        bench.call(None)
        plan = bench.plan(None)
        bench.run(plan, own_workspace=True)

        # The same plan, on another batch that lies otherwise.
        moving = {name: other.arrays[name] for name in (*plan.inputs, "out")}
        Bench(sample(planned.with_arrays(moving)).at_batch(3), terms).run(plan, own_workspace=False)

        last = {name: Layout.channels_last(len(a.shape)) for name, a in planned.arrays.items()}
        Bench(sample(placer.tame(last)), frugal).call(None)
