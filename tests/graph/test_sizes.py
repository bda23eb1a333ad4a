import pickle

import numpy as np
import pytest

from plugdnn.graph import sizes

A, B = sizes.symbol("a"), sizes.symbol("b")
FUNCTIONS = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: x // 2,
    lambda x, y: (x + y) // -3,
    lambda x, y: x % 4,
    lambda x, y: x // (y * y + 1),
    sizes.minimum,
    sizes.maximum,
]


@pytest.mark.parametrize("seed", range(40))
def test_simplifying_keeps_the_value(seed):
    rng = np.random.default_rng(seed)
    values = {"a": int(rng.integers(1, 50)), "b": int(rng.integers(1, 50))}
    pairs = [(A, values["a"]), (B, values["b"]), (1, 1), (6, 6)]
    for _ in range(8):
        function = FUNCTIONS[rng.integers(len(FUNCTIONS))]
        first, second = pairs[-1 - rng.integers(2)], pairs[rng.integers(4)]
        pairs.append(tuple(map(function, first, second)))
        assert sizes.evaluate(pairs[-1][0], values) == pairs[-1][1]


def test_equal_sizes_compare_equal():
    def halved(size):
        return (size - 1) // 2 + 1

    assert halved(halved(A)) == (A + 3) // 4
    assert (A + 1) * (B + 2) * 6 // (3 * B + 6) == 2 * A + 2
    assert halved(2 * A) == A and sizes.minimum(A, A + B) == A and A - A == 0
    assert pickle.loads(pickle.dumps(halved(A) * B)) == B * halved(A)
    assert str(halved(A) * 2 - 1) == "2*((a + 1) // 2) - 1"


@pytest.mark.parametrize("size", [A, (A + 1) // 2, (A + 15) // 16, 3 * A - B])
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_padding_to_a_multiple_has_known_bounds(size, stride):
    padding = -(-size // stride) * stride - size
    assert -(-size // stride) == (size + stride - 1) // stride
    assert sizes.at_least(padding, 0) and not sizes.at_least(padding, 1)
    assert sizes.at_least(stride - 1, padding) and not sizes.at_least(stride - 2, padding)
