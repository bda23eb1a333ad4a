"""The epilogues that have loops of their own, on every width of a last panel."""

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import assert_close, assert_same

WIDTHS = [3, 8, 16, 23, 32, 41, 64]
ACTIVATIONS = [None, "hardswish", "silu", "gelu", "gelu_tanh"]


def both(x, w, bias, **arguments):
    ours = dnn.inner_product.plan(x, w, bias, algo="onednn_like.*", **arguments)
    given = {"z": arguments["z"]} if arguments["z"] is not None else {}
    return ours(x, **given), dnn.inner_product(x, w, bias, algo="reference.*", **arguments)


def steps_of(activation, gains):
    steps = [dnn.Eltwise(activation)] if activation else []
    return steps + [dnn.Binary("attenuate", gains)] * (gains is not None)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("scale", [0.03, 0.002])  # They choose different forms of GELU.
def test_levels_have_their_defined_bits(isa, activation, scale):
    rng = np.random.default_rng(0)
    x = dnn.Tensor(rng.integers(-128, 128, (21, 20), np.int8), dtype=dnn.qint8(0.01))
    for turn, width in enumerate(WIDTHS):
        w = dnn.Tensor(rng.integers(-128, 128, (width, 20), np.int8), dtype=dnn.qint8(0.004))
        reals = rng.standard_normal((22, width), np.float32)
        bias = [reals[0], (reals[0] * 9000).astype(np.int32), None][turn % 3]
        residuals = [None, dnn.relayout(reals[1:], dtype=dnn.qint8(0.1, 3)), reals[1:], None]
        gains = rng.random(width, np.float32) if turn % 2 == 0 else None
        ours, defined = both(
            x,
            w,
            bias,
            z=residuals[turn % 4],
            post_ops=steps_of(activation, gains),
            out_dtype=dnn.quint8(scale, 30) if turn < 4 else dnn.qint8(scale),
        )
        assert_same(ours.numpy(), defined.numpy())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_floats(isa, activation):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((21, 20), np.float32)
    for turn, width in enumerate(WIDTHS):
        w = rng.standard_normal((width, 20), np.float32)
        reals = rng.standard_normal((22, width), np.float32)
        steps = steps_of(activation, rng.random(width, np.float32) if turn % 2 == 0 else None)
        assert_close(*both(x, w, reals[0], z=reals[1:] if turn % 3 else None, post_ops=steps))
