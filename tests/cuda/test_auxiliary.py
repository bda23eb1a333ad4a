"""The operators between the layers: what is compiled, and that it matches the reference."""

import re

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.auxiliary_cases import AUXILIARY, NIBBLES, check_nibbles, image, like
from cuda_support.families import case_problem
from plugdnn import testing
from plugdnn.backend import get_algorithm, pose
from plugdnn_cuda.auxiliary import nibbles
from plugdnn_cuda.runtime.compiler import compile_source
from plugdnn_cuda.runtime.device import H100

VARIANTS = {"attention.flash": "wgmma-64x2"}
FLASH = {"dtypes": ["float16", "bfloat16"], "in_channels": [8, 16, 32, 40, 64, 72, 96, 128]}


def dispatches(name, *args, variant=None, **kwargs):
    problem, _ = pose(name.partition(".")[0], *args, **kwargs)
    variant = variant or VARIANTS.get(name, "split")
    return get_algorithm(f"cuda.{name}").dispatches(problem, variant, H100)


def case_dispatches(name, case, variant=None):
    variant = variant or VARIANTS.get(name, "split")
    return get_algorithm(f"cuda.{name}").dispatches(
        nibbles.counted(case_problem(case)), variant, H100
    )


def ptx_of(dispatch, architecture="sm_90a"):
    """Also checks that the arguments are as long as their struct, and that arrays are registers."""
    ptx = compile_source(dispatch.source, architecture).ptx
    assert int(re.search(r"_param_0\[(\d+)\]", ptx)[1]) == len(dispatch.arguments.data)
    assert ".local" not in ptx
    return ptx


@pytest.mark.parametrize("name", AUXILIARY)
def test_compiles_with_vector_accesses(name):
    ptx = ptx_of(case_dispatches(name, AUXILIARY[name][0])[0])
    assert "griddepcontrol.wait" in ptx
    assert re.search(r"(ld|st)\.global\.v4|cp\.async", ptx) or name == "attention.general"


@pytest.mark.parametrize("name", ["elementwise.generated", "reduce.blocks", "gather.vector"])
def test_compiles_for_4_bits(name):
    assert "atom.global.exch" in ptx_of(case_dispatches(name, NIBBLES[name][0])[0])


def test_compiles_for_older_gpus():
    (flash,) = case_dispatches("attention.flash", AUXILIARY["attention.flash"][2], "mma-64x2")
    assert "mma.sync" in ptx_of(flash, "sm_80")
    ptx_of(case_dispatches("pool.vector", AUXILIARY["pool.vector"][1])[0], "sm_75")


def test_sizes_and_scales_are_not_compiled_in():
    def sources(batch, side, scale):
        x = dnn.Spec((batch, 64, side, side), dnn.qint8(scale, batch), "NHWC")
        gate = dnn.Spec((1, 64, 1, 1), "float32")
        tokens = dnn.Spec((batch, side, 768), "float16")
        heads = dnn.Spec((batch, 12, side, 64), "float16")
        return [
            launches[0].source
            for launches in (
                dispatches("elementwise.generated", x, gate, expression="x0 * x1"),
                dispatches("pool.vector", x, size=3, stride=2, padding="same"),
                dispatches("pool.vector", x, "average"),
                dispatches("resize.vector", x, scale=2, mode="linear"),
                dispatches("normalize.rows", tokens, out_dtype=dnn.qint8(scale)),
                dispatches("attention.flash", heads, heads, heads),
            )
        ]

    assert sources(2, 14, 0.5) == sources(64, 57, 0.03) == sources(7, 224, 9.0)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("pool.vector", {"kind": "average"}), ("normalize.rows", {"kind": "group", "groups": 4})],
)
def test_large_images_are_split_only_where_there_is_a_workspace(name, parameters):
    x = dnn.Spec((1, 32, 512, 512), "float16", "NHWC")
    assert dispatches(name, x, variant="split", **parameters)[0].grid.blocks >= 256
    assert len(dispatches(name, x, variant="whole", **parameters)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", AUXILIARY)
def test_fixed_cases(name):
    for case in AUXILIARY[name]:
        testing.check_case(f"cuda.{name}", case)


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("name", AUXILIARY)
def test_random_cases(name, part, seed):
    domain = FLASH if name == "attention.flash" else {}
    testing.check(f"cuda.{name}", cases=10, seed=3 * seed + part, **domain)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NIBBLES)
def test_4_bits_need_no_workspace(name):
    check_nibbles(name)


@pytest.mark.gpu
def test_a_4_bit_result_may_replace_its_residual():
    rng, dtype = np.random.default_rng(0), dnn.qint4(0.5)
    x, z = (
        dnn.relayout(rng.standard_normal((300, 77), "f4"), dtype=dtype).to("cuda") for _ in "xz"
    )
    expected = dnn.operator("normalize")(x, z=z, out_dtype=dtype).numpy()
    dnn.operator("normalize")(x, z=z, out=z, workspace_limit=0)
    assert np.mean(z.numpy() != expected) < 1e-3


@pytest.mark.gpu
def test_cudnn_s_attention(seed):
    pytest.importorskip("cudnn")
    for dtype in FLASH["dtypes"]:
        domain = FLASH | {"dtypes": [dtype], "out_dtypes": [dtype], "views": ["dense"]}
        testing.check("cuda.attention.cudnn", cases=3, seed=seed, variants=1, **domain)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [0.1, 3.0, 0.007843138, 1.9999999, 1e-17, 1e-30, 1e35])
@pytest.mark.parametrize(("family", "zero"), [(dnn.qint8, 3), (dnn.qint8, 0), (dnn.quint8, 0)])
def test_quantising_rounds_the_true_quotient(scale, family, zero):
    """Each tie between two levels, with its neighbours among the floats."""
    ties = ((np.arange(-140, 270) + 0.5) * np.float32(scale)).astype(np.float32).view(np.int32)
    x = (ties[:, None] + np.arange(-4, 4, dtype=np.int32)).view(np.float32).ravel()
    x[:4] = np.nan, np.inf, -np.inf, 3e38
    options = {"expression": "x0", "out_dtype": family(scale, zero)}
    expected = dnn.operator("elementwise")(x, algo="reference.elementwise.numpy", **options)
    actual = dnn.operator("elementwise")(dnn.Tensor(x).to("cuda"), **options)
    np.testing.assert_array_equal(actual.numpy(), expected.numpy())


@pytest.mark.gpu
def test_several_places_for_each_thread():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, 201, 199, 24), np.float32)
    gate = rng.standard_normal((5, 1, 1, 24), np.float32)
    on_gpu = (dnn.Tensor(each).to("cuda") for each in (x, gate))
    actual = dnn.operator("elementwise")(*on_gpu, expression="x0 * x1 + x0")
    np.testing.assert_array_equal(actual.numpy(), x * gate + x)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(407, 190), (70, 700)])
def test_linear_resizing_with_several_rows_for_each_thread(size):
    x, out = image("float32", (2, 32, 101, 40)), like("float32")
    case = testing.Case("resize", x=x, size=size, mode="linear", out=out)
    testing.check_case("cuda.resize.vector", case)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int64", "bool"])
@pytest.mark.parametrize("shape", [(2, 6, 5, 3), (4, 64, 20, 16)])
def test_relayout_moves_indices_and_masks(dtype, shape):
    x, out = image(dtype, shape, "NCHW4"), like(dtype, "NCHW4")
    case = testing.Case("elementwise", x0=x, expression="x0", out=out, values="extremes")
    testing.check_case("generic.elementwise.relayout", case, device="cuda")


@pytest.mark.gpu
def test_an_index_outside_the_table_gives_nan():
    table = dnn.Tensor(np.ones((5, 8), np.float32)).to("cuda")
    indices = dnn.Tensor(np.array([4, 5, -5, -6, 1 << 40])).to("cuda")
    found = dnn.operator("gather")(indices, table).numpy()
    np.testing.assert_array_equal(found[:, 7], [1, np.nan, 1, np.nan, np.nan])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    import cupy

    count = (1 << 31) + 5
    if cupy.cuda.Device().mem_info[0] < 3 * count:
        pytest.skip("needs 6 GiB of free memory")
    x = cupy.ones(count, np.int8)
    x[-1] = 50
    doubled = dnn.operator("elementwise")(x, expression="x0 + x0")
    assert int(dnn.operator("reduce")(doubled, "sum")) == 2 * count + 98
