"""With default options, a float output depends only on its own window."""

from importlib.util import find_spec

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.windows import LAYERS, spreading
from plugdnn.backend import get_algorithm, pose, store_tuning_results, tuning_results

needs_cudnn = pytest.mark.skipif(not find_spec("cudnn"), reason="needs the cudnn extra")
X, W = dnn.Spec((64, 128, 28, 28), "float32"), dnn.Spec((128, 128, 3, 3), "float32")
GROUPED_W, HALF = dnn.Spec((128, 4, 3, 3), "float32"), dnn.Spec((64, 128, 14, 14), "float32")


@pytest.mark.parametrize(
    ("name", "operands", "window", "may_spread"),
    [
        ("conv.cudnn_fft", (X, W), {}, True),
        ("conv.cudnn", (X, W), {"stride": 2}, False),
        ("conv.cudnn", (X, GROUPED_W), {"groups": 32}, True),
        ("conv.cudnn_fused", (X, GROUPED_W), {"groups": 32}, True),
        ("conv_backward_data.cudnn", (X, W, X.shape), {}, False),
        ("conv_backward_data.cudnn", (HALF, W, X.shape), {"stride": 2}, True),
        ("conv_backward_weights.cudnn", (X, X, W.shape), {}, True),
    ],
)
def test_what_may_spread_runs_only_if_named_or_relaxed(name, operands, window, may_spread):
    algorithm = get_algorithm(f"cuda.{name}")

    def objects(**options):
        posed = pose(algorithm.operator, *operands, padding=1, **window, **options)
        return any("window lacks it" in each for each in algorithm.objections(*posed))

    assert objects() == objects(strategy="profile") == objects(algo="cuda.*") == may_spread
    assert not objects(accumulation="relaxed") and not objects(algo=algorithm.name)
    assert not objects(algo=f"generic.{algorithm.operator}.relayout:{algorithm.name}")


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("operator", ["conv", "conv_backward_data", "conv_backward_weights"])
@pytest.mark.parametrize(("dtype", "layout"), [("float16", "NHWC"), ("float32", "NCHW")])
def test_no_candidate_spreads_an_outlier(operator, layer, dtype, layout):
    found = spreading(operator, layer, dtype, layout)
    assert found and not any(found.values()), found


@pytest.mark.gpu
@needs_cudnn
def test_a_stored_fft_is_passed_over_unless_relaxed(cache_dir):
    shapes = (2, 16, 12, 12), (16, 16, 3, 3)
    x, w = (dnn.Tensor(np.ones(shape, "f4")).to("cuda") for shape in shapes)
    fft = dnn.conv.plan(x, w, algo="cuda.conv.cudnn_fft").algo
    for accumulation in ("strict", "relaxed"):
        dnn.conv.plan(x, w, strategy="profile", accumulation=accumulation)
    assert store_tuning_results([result._replace(algo=fft) for result in tuning_results()])
    assert "fft" not in dnn.conv.plan(x, w).algo
    assert dnn.conv.plan(x, w, accumulation="relaxed").algo == fft
