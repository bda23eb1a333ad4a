from itertools import combinations

import numpy as np
import pytest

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
