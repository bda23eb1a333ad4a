"""The program that compute-sanitizer runs: python -m cuda_support.sanitized SEED SAMPLE..."""

import sys
import time

import numpy as np

import plugdnn as dnn
from cuda_support import auxiliary_cases, family_cases, fusions
from cuda_support.descriptors import DENSE, FEATURES, KINDS, MANY_TILES, descriptor
from graph_support.building import assert_close, every_operator, interpret, random_inputs
from plugdnn import testing
from plugdnn.backend import get_device
from plugdnn_cuda.direct.algorithm import OPERATORS

# racecheck is thousands of times slower than the GPU, and most of all on long scalar loops.
SMALL = {"sizes": [5, 9, 12], "batches": [2], "kernels": [1, 3], "dims": [1, 2, 2]}

# For a GPU that imitates a T4. The models have flash attention.
TURING = [
    *(f"catalogue:conv:{dtype}" for dtype in ("quint8/qint8", "float16", "qfloat8_e4m3")),
    *("catalogue:conv_backward_weights:float16", "model:float16", "model:int8"),
    *("conv.chanwise_large", "conv.chanwise_diagonal", "conv.imma_nchw32", "conv.patches"),
]


def check_feature(index, seed):
    operator, prop, kind, tiling, domain = FEATURES[index]
    if "wgmma" in tiling and get_device("cuda").hardware.capability != (9, 0):
        return
    # The wgmma kernels are persistent: only with many tiles does a block reuse its stages.
    keeps_tiles = "wgmma" in tiling and domain.get("sizes") == MANY_TILES["sizes"]
    smaller = {"sizes": [40], "batches": [6]} if keeps_tiles else SMALL
    narrowed = {"dtypes": KINDS[kind]} | smaller | domain
    narrowed |= {name: smaller[name] for name in ("sizes", "batches")}
    algo = f"cuda.{operator}.jit:{descriptor(prop, kind, tiling)}"
    options = {"allow_tf32": kind == "tf32"}
    testing.check(algo, cases=1, seed=seed, options=options, **narrowed)


def check_model(dtype, seed):
    """Each size is launched, recorded and replayed. The arena is one allocation, with no slack."""
    rng = np.random.default_rng(seed)
    graph = every_operator(rng)
    model = dnn.Model.from_graph(graph)
    if dtype != "float16":
        batch = random_inputs(graph, rng, n=8, w=9)
        model = dnn.quantize(model, batch, dtype=dtype, tolerance=None)
    model = model.to("cuda", "float16")
    for n, w in (1, 5), (3, 9):
        inputs = random_inputs(graph, rng, n=n, w=w)
        assert_close([model(*inputs) for _ in range(3)], 3 * interpret(graph, inputs), 0.05)


def check(sample, seed):
    if sample.isdigit():
        check_feature(int(sample), seed)
    elif sample.startswith("model:"):
        check_model(sample.removeprefix("model:"), seed)
    elif sample.startswith("catalogue:"):
        _, operator, dtype = sample.split(":")
        domain = DENSE | SMALL | {"dtypes": [dtype]}
        testing.check(f"cuda.{operator}.jit", cases=1, seed=seed, variants=3, **domain)
    elif sample == "nibbles":
        for name in auxiliary_cases.NIBBLES:
            auxiliary_cases.check_nibbles(name)
    elif sample in fusions.FUSIONS:
        fusions.check(sample)
    elif sample.endswith(".direct"):
        testing.check(f"cuda.{sample}", cases=1, seed=seed, **SMALL | {"dims": [2]})
    else:
        family_cases.check(sample)


def our_samples():
    """The generator's features by number, and all else by name."""
    general = (f"{operator}.direct" for operator in OPERATORS)
    models = (f"model:{dtype}" for dtype in ("float16", "int8", "float8"))
    features = map(str, range(len(FEATURES)))
    return [*features, *family_cases.OURS, *fusions.FUSIONS, *general, "nibbles", *models]


if __name__ == "__main__":
    import cupy

    # Without CuPy's pool each array is an allocation of its own, whose bounds the sanitizer knows.
    cupy.cuda.set_allocator(None)
    sys.modules["torch"] = None  # cuDNN's package would import it, which takes seconds.
    for sample in sys.argv[2:]:
        start = time.monotonic()
        print(sample, end=" ", flush=True)
        check(sample, int(sys.argv[1]))
        print(f"took {time.monotonic() - start:.1f} s", flush=True)
