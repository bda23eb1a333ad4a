"""The general kernels and the generator's against the reference, on seeded random cases."""

import pytest

from cuda_support.descriptors import FORWARD, GRADIENTS, KINDS, descriptor
from plugdnn import testing
from plugdnn.backend import get_device
from plugdnn_cuda.direct import OPERATORS

pytestmark = pytest.mark.gpu
FEATURES = [
    *(("conv", "fwd", *each) for each in FORWARD),
    *(("conv_transpose", "bwd_d", *each) for each in FORWARD[::4] if each[0] != "u4"),
    *(("conv_backward_weights", "bwd_w", *each) for each in GRADIENTS),
]


@pytest.mark.parametrize(
    ("operator", "prop", "kind", "tiling", "domain"),
    FEATURES,
    ids=[" ".join(feature[1:4]) for feature in FEATURES],
)
def test_descriptor(operator, prop, kind, tiling, domain, seed):
    if "wgmma" in tiling and get_device("cuda").hardware.capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    algo = f"cuda.{operator}.jit:{descriptor(prop, kind, tiling)}"
    options = {"allow_tf32": kind == "tf32"}
    testing.check(algo, cases=3, seed=seed, options=options, dtypes=KINDS[kind], **domain)


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("operator", ["conv", "conv_transpose", "conv_backward_weights"])
def test_the_registry_s_choices(operator, part, seed):
    channels = [3, 16, 16, 32, 48, 64, 80, 144]
    options = {"allow_tf32": part % 2 == 1}
    algo = f"cuda.{operator}.jit"
    testing.check(algo, cases=3, seed=4 * seed + part, in_channels=channels, options=options)


@pytest.mark.parametrize("operator", OPERATORS)
def test_direct(operator, seed):
    testing.check(f"cuda.{operator}.direct", cases=8, seed=seed)


@pytest.mark.parametrize("part", range(4))
def test_matmul(part, seed):
    testing.check("cuda.matmul.jit", cases=4, seed=4 * seed + part)
