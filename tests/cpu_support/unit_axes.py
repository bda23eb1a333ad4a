"""Batched products with axes of size 1, whose strides mean nothing, for both CPU plugins."""

from itertools import permutations, product

import numpy as np

import plugdnn as dnn

SHAPES = [(1, 5, 19), (3, 1, 19), (3, 5, 1), (1, 1, 1)]  # rows, depth, columns


def check_products(algo, shape, dtype):
    """In each order of a's outer axes, with and without an operand that is broadcast over heads."""
    rng, (rows, depth, columns) = np.random.default_rng(0), shape
    b = rng.integers(-9, 10, (2, 3, depth, columns)).astype(dtype)
    mask = rng.integers(-9, 10, (2, 1, 1, columns)).astype(np.float32)
    for outer, masked in product(permutations(range(3)), (False, True)):
        order = [*outer, 3]
        stored = rng.integers(-9, 10, np.take((2, 3, rows, depth), order)).astype(dtype)
        a = stored.transpose(np.argsort(order))
        steps = [dnn.Binary("add", mask)] * masked
        y = dnn.matmul(a, b, post_ops=steps, out_dtype="float32", algo=algo)
        np.testing.assert_array_equal(y, a.astype(np.float32) @ b + mask * masked)
