from itertools import combinations

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import graph_of
from plugdnn.graph import ops
from plugdnn.graph.execution.memory import Lifetimes


@pytest.mark.parametrize("seed", range(5))
def test_live_buffers_never_meet_as_their_sizes_change(seed):
    rng = np.random.default_rng(seed)
    spans = [(first, first + int(rng.integers(4))) for first in range(30)]
    lifetimes, factors = Lifetimes(spans), rng.choice([0, 1, 1, 4], 30) << 14
    for length in range(10, 70):
        if length % 4 == 0:  # One buffer appears, vanishes or changes its proportion.
            factors[rng.integers(30)] = rng.choice([0, 2]) << 14
        sizes = (factors * length + (factors > 0)).tolist()
        offsets, arena = lifetimes.plan(sizes)
        assert max(lifetimes.live(sizes)) <= max(np.add(offsets, sizes)) <= arena
        for a, b in combinations(np.flatnonzero(sizes), 2):
            low, high = sorted((a, b), key=offsets.__getitem__)
            assert spans[a][1] < spans[b][0] or offsets[low] + sizes[low] <= offsets[high]


@pytest.mark.parametrize("reader", [None, "x", "later"])
def test_a_result_overwrites_its_residual_unless_that_is_still_needed(reader, rng):
    def product(x, **more):
        return ops.make("inner_product", x=x, w=ops.constant(w), **more)

    w, x = (rng.integers(-2, 3, (rows, 64)).astype(np.float32) for rows in (64, 8))
    given = ops.graph_input("x", x.shape, "float32")
    z = product(given)
    y = product(z if reader == "x" else given, z=z)
    last = z if reader == "later" else None
    model = dnn.Model(graph_of(product(y, **({"z": last} if last else {}))))

    z = x @ w.T
    expected = ((z if reader == "x" else x) @ w.T + z) @ w.T + (z if last else 0)
    assert np.array_equal(model(x), expected)
    assert model.explain(x).live_bytes == x.nbytes * (2 if reader else 1)
