"""The general kernels and the generator's against the reference, on seeded random cases."""

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.descriptors import FEATURES, KINDS, descriptor
from plugdnn import testing
from plugdnn.backend import get_device
from plugdnn_cuda.direct.algorithm import OPERATORS

pytestmark = pytest.mark.gpu


def check_descriptor(operator, prop, kind, tiling, domain, seed, cases):
    algo = f"cuda.{operator}.jit:{descriptor(prop, kind, tiling)}"
    options = {"allow_tf32": kind == "tf32"}
    testing.check(algo, cases=cases, seed=seed, options=options, **{"dtypes": KINDS[kind]} | domain)


@pytest.mark.parametrize(
    ("operator", "prop", "kind", "tiling", "domain"),
    FEATURES,
    ids=[" ".join(feature[1:4]) for feature in FEATURES],
)
def test_descriptor(operator, prop, kind, tiling, domain, seed):
    if "wgmma" in tiling and get_device("cuda").hardware.capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    check_descriptor(operator, prop, kind, tiling, domain, seed, cases=3)


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("operator", ["conv", "conv_transpose", "conv_backward_weights"])
def test_the_catalogue_s_choices(operator, part, seed):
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


def test_stream_k_repeats_its_bits_on_two_streams_whatever_the_workspace_held():
    import cupy

    if get_device("cuda").hardware.capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    rng = np.random.default_rng(0)
    x, w = (
        rng.standard_normal(s, np.float32).astype("f2")
        for s in ((8, 14, 14, 256), (256, 3, 3, 256))
    )
    x, w = dnn.Tensor(x, "NHWC").to("cuda"), dnn.Tensor(w, "OHWI").to("cuda")
    algo = descriptor("fwd", "f16", "fma=wgmma iter=ic64oc128ow64 tg=ow2 2d=tma stream_k=1")
    plan = dnn.conv.plan(x, w, padding=1, activation="relu", algo=f"cuda.conv.jit:{algo}")
    whole = dnn.conv(x, w, padding=1, activation="relu", workspace_limit=0).numpy().astype("f4")
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], []
    junk = [cupy.asarray(rng.integers(0, 256, plan.workspace_bytes, np.uint8)) for _ in streams]
    cupy.cuda.Device().synchronize()
    for stream, workspace in list(zip(streams, junk, strict=True)) * 20:
        with stream:
            results.append(plan(x, workspace=workspace))
    cupy.cuda.Device().synchronize()
    assert len({result.numpy().tobytes() for result in results}) == 1
    assert np.linalg.norm(results[0].numpy() - whole) < 1e-3 * np.linalg.norm(whole)
