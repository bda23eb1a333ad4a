"""Channel slices of wider channels-last buffers, as concatenations and splits make them."""

import numpy as np
import pytest

import plugdnn as dnn

LEVELS = dnn.quint8(0.05, 9)
GAP = 77


def channels_of_wider(shape, storage, rng, extra):
    """The wider buffer, and its slice as (N, C, space...)."""
    batch, channels, *space = shape
    wider = np.full((batch, *space, channels + extra), GAP, storage)
    wider[..., 1 : 1 + channels] = rng.integers(0, 60, (batch, *space, channels))
    return wider, np.moveaxis(wider[..., 1 : 1 + channels], -1, 1)


@pytest.mark.parametrize(
    ("algo", "is_float", "w_shape", "arguments"),
    [
        ("conv.igemm", False, (40, 24, 1, 1), {}),
        ("conv.igemm", False, (16, 8, 3, 3), {"padding": 1}),
        ("conv.igemm", False, (5, 13, 3, 3), {"padding": 1}),
        ("conv.igemm", True, (17, 45, 1, 3), {}),
        ("conv.winograd_f23", False, (16, 9, 3, 3), {"padding": 1}),
        ("conv.depthwise", True, (20, 1, 3, 5), {"groups": 20, "padding": 1}),
        ("conv.depthwise_3x3", False, (36, 1, 3, 3), {"groups": 36, "padding": 1}),
        ("conv_transpose.igemm", False, (8, 16, 4, 4), {"stride": 2, "padding": 1}),
        ("matmul.gemm", True, (10, 24), {}),
    ],
)
def test_they_are_read_and_written_in_place(algo, is_float, w_shape, arguments):
    """Small whole numbers make even the float sums exact."""
    rng, storage = np.random.default_rng(0), np.float32 if is_float else np.uint8
    name = algo.partition(".")[0]
    operator, ins = getattr(dnn, name), w_shape[name == "conv"] * arguments.get("groups", 1)

    def operand(array):
        array = np.moveaxis(array, 1, -1) if name == "matmul" else array
        return array if is_float else dnn.Tensor(array, dtype=LEVELS)

    x = operand(channels_of_wider((2, ins, 6, 7), storage, rng, 3)[1])
    w = rng.integers(-9, 10, w_shape).astype(np.float32 if is_float else np.int8)
    w = w if is_float else dnn.Tensor(w, dtype=dnn.qint8(0.01))
    shape = operator(x, w, **arguments, algo="reference.*").shape
    shape = (shape[0], shape[-1], *shape[1:-1]) if name == "matmul" else shape
    for z in (None, operand(channels_of_wider(shape, storage, rng, 2)[1])):
        (wider, out), (expected, its_out) = (
            channels_of_wider(shape, storage, rng, 5) for _ in "ab"
        )
        operator(x, w, **arguments, z=z, out=operand(out), algo=f"arm.{algo}")
        operator(x, w, **arguments, z=z, out=operand(its_out), algo="reference.*")
        np.testing.assert_array_equal(wider, expected)
