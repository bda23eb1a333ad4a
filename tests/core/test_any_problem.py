"""Every valid problem runs, in any layout, by whatever the installed plugins and wrappers offer."""

import random

import pytest

import plugdnn as dnn
from plugdnn import builtin
from plugdnn.backend import Layout, get_algorithm, get_device
from plugdnn.testing import Domain
from plugdnn.testing.data import sample
from plugdnn.testing.placing import Placer
from plugdnn.testing.runs import Harness, Subject

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]


def placers(operator, rng):
    """For random valid cases. The reference takes every layout and view, so all are drawn."""
    while True:
        try:
            case = Domain.usual(operator).draw(operator, rng)
            yield Placer(get_algorithm(f"reference.{operator}.numpy"), case, *case.posed())
        except (dnn.ShapeError, dnn.DTypeError):
            continue


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("operator", [operator.name for operator in builtin.OPERATORS])
def test_any_problem(operator, device, seed):
    rng, exact = random.Random(seed), get_algorithm(f"reference.{operator}.numpy")
    subject = Subject(exact, get_device(device))
    frugal = Subject(exact, subject.device, options={"workspace_limit": 0})
    for _, placer in zip(range(4), placers(operator, rng), strict=False):
        planned, other = (placer.drawn(Domain.usual(operator), rng) for _ in range(2))
        print(planned, other, sep="\n")
        harness = Harness(sample(planned), subject)
        harness.call(None)
        plan = harness.plan(None)
        harness.run(plan, own_workspace=True)

        # The same plan, on another batch that lies otherwise.
        moving = {name: other.arrays[name] for name in (*plan.inputs, "out")}
        Harness(sample(planned.with_arrays(moving)).at_batch(3), subject).run(
            plan, own_workspace=False
        )

        last = {name: Layout.channels_last(len(a.shape)) for name, a in planned.arrays.items()}
        Harness(sample(placer.tame(last)), frugal).call(None)
