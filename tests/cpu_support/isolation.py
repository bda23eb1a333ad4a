"""Checks, for both CPU plugins, that a float output depends only on its own window."""

import numpy as np

NO_DATA = (1e8, 1e20, -3.4e38, np.inf, np.nan)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def assert_isolated(operator, x, w, algo, **arguments):
    """Spoils single values of x. The outputs that the reference keeps must stay as they were."""
    plan = operator.plan(x, w, algo=algo, **arguments)
    clean, rng = plan(x), np.random.default_rng(0)
    corners = [(0,) * x.ndim, (-1,) * x.ndim]
    inside = [tuple(rng.integers(x.shape)) for _ in NO_DATA[2:]]
    for value, index in zip(NO_DATA[::-1], [*corners, *inside], strict=True):
        marker = np.zeros(x.shape, np.float32)
        marker[index] = 1
        is_outside = operator(marker, np.ones_like(w), algo="ref*", **arguments) == 0
        spoilt = x.copy(order="K")
        spoilt[index] = value
        np.testing.assert_allclose(
            plan(spoilt)[is_outside], clean[is_outside], atol=2e-5 * abs(clean).max(), rtol=0
        )


def layers():
    """Sizes that leave lanes of a vector, or of a line of taps, to be padded."""
    rng = np.random.default_rng(0)
    for ins, outs, groups, kernel, stride in [
        (3, 20, 1, 7, 2),
        (5, 3, 1, 3, 1),
        (16, 3, 1, 3, 1),
        (19, 21, 1, 1, 1),
        (19, 19, 19, 3, 1),
        (32, 32, 32, 3, 2),
        (20, 20, 20, 5, 2),
        (12, 12, 6, 3, 1),
        (9, 6, 3, 2, 3),
    ]:
        x = rng.standard_normal((2, ins, 9, 11), np.float32)
        w = rng.standard_normal((outs, ins // groups, kernel, kernel), np.float32)
        yield x, w, {"groups": groups, "stride": stride, "padding": kernel // 2}


def products():
    rng = np.random.default_rng(0)
    for rows, depth, columns in [(2, 37, 19), (7, 70, 3), (21, 9, 33)]:
        yield tuple(rng.standard_normal(s, np.float32) for s in [(rows, depth), (depth, columns)])
