"""dnn.load on ONNX files, beside ONNX Runtime."""

import cProfile
import pickle
import shutil
from itertools import pairwise

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

import plugdnn as dnn
from plugdnn.onnx import fallback


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def saved(tmp_path):
    def save(text, opset=17, **constants):
        imports = f'["" : {opset}, "com.microsoft" : 1, "own" : 1]'
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> g {text}")
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()
        )
        onnx.save(model, path := tmp_path / "model.onnx")
        return path

    return save


def assert_matches(path, *feeds, model=None, tolerance=1e-5):
    model, session = model or dnn.load(path), onnxruntime.InferenceSession(path)
    for fed in feeds:
        for actual, wanted in zip(model.run(fed).values(), session.run(None, fed), strict=True):
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance, strict=True)
    return model


def images(*sizes):
    return [{"x": floats(n, 2, h, w)} for n, h, w in sizes]


IMAGE = "(float[n, 2, h, w] x) => (y)"
ON_OPEN_SIZES = {
    "resize by floored floats": """s = Shape<start = 2>(x) f = Cast<to = 1>(s) g = Mul(f, half3)
        k = Floor(g) i = Cast<to = 7>(k) l = Shape<end = 2>(x) all = Concat<axis = 0>(l, i)
        y = Resize<mode = "linear">(x, "", "", all)""",
    "pad to a multiple": """s = Shape(x) r = Mod(s, window) d = Sub(window, r) e = Mod(d, window)
        p = Concat<axis = 0>(zeros, e) y = Pad(x, p)""",
    "pad by clipped floats": """s = Shape(x) f = Cast<to = 1>(s) d = Sub(half3, f) e = Add(d, half3)
        r = Relu(e) c = Clip(r, "", half3) i = Cast<to = 7>(c) p = Concat<axis = 0>(zeros, i)
        y = Pad(x, p)""",
    "norms in ceil mode": """p = Pad(x, all_round) y = LpPool<kernel_shape = [2, 3],
        strides = [2, 2], auto_pad = "VALID", ceil_mode = 1>(p)""",
    "padded norms in ceil mode": """y = LpPool<kernel_shape = [3, 2], strides = [3, 2], p = 3,
        pads = [1, 0, 1, 1], dilations = [1, 2], ceil_mode = 1>(x)""",
    "slice from a size of either sign": """s = Shape<start = 3>(x) a = Sub(s, four)
        y = Slice(x, a, end, three)""",
    "slice backwards": "a = Neg(end) b = Neg(two) y = Slice(x, end, a, three, b)",
    "scale by a size": "s = Size(x) f = Cast<to = 1>(s) r = Sqrt(f) y = Div(x, r)",
    "choose by a size": """s = Shape<start = 3>(x) c = Greater(s, four) e = Where(c, four, two)
        z = Sub(e, e) y = Slice(x, z, e, three)""",
    "same padding": """y = MaxPool<kernel_shape = [3, 3], strides = [2, 2],
        auto_pad = "SAME_LOWER">(x)""",
    "same padding in ceil mode": """y = LpPool<kernel_shape = [3, 2], strides = [2, 3],
        auto_pad = "SAME_UPPER", ceil_mode = 1>(x)""",
    "slices of slices": "a = Pad(x, wide) "
    + " ".join(f"{b} = Slice({a}, two, back, three)" for a, b in pairwise("abcdefgijky")),
    "celu": "y = Celu<alpha = -0.75>(x)",
    "resize about the middle": """y = Resize<nearest_mode = "floor",
        coordinate_transformation_mode = "half_pixel_symmetric">(x, "", larger)""",
    "resize as TensorFlow": """y = Resize<nearest_mode = "floor",
        coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, "", larger)""",
    "ceil mode": """p = Pad(x, pads) y = MaxPool<kernel_shape = [2, 2], strides = [2, 2],
        auto_pad = "VALID", ceil_mode = 1>(p)""",
    "running sums": "f = Flatten(x) y = CumSum<reverse = 1, exclusive = 1>(f, one)",
    "sequences": """q = SplitToSequence<axis = 1>(x) a = SequenceAt(q, one) e = SequenceErase(q)
        r = SequenceInsert(e, a) count = SequenceLength(r) b = SequenceInsert(r, a, count)
        y = ConcatFromSequence<axis = 2, new_axis = 1>(b)""",
    "a branch on a fixed size": """s = Shape<start = 1, end = 2>(x) c = Equal(s, two)
        y = If(c) <then_branch = t () => (float[] a) { a = Relu(x) },
                   else_branch = e () => (float[] b) { b = Atan(x) }>""",
    "gather by a maximum": "i = ArgMax<axis = 2>(x) y = GatherElements<axis = 2>(x, i)",
    "einsum": """t = Einsum<equation = "...ij,...kj->...ik">(x, x) y = Trilu(t)""",
}
CONSTANTS = {"half3": np.float32(1.5), "window": np.array([1, 1, 4, 4]), "one": np.int64(1)}
CONSTANTS |= {"zeros": np.zeros(4, np.int64), "end": np.array([2**63 - 1])}
CONSTANTS |= {"pads": np.array([0, 0, 1, 2, 0, 0, 1, -1])}
CONSTANTS |= {"wide": np.array([0, 0, 0, 20] * 2), "back": np.array([-2])}
CONSTANTS |= {"larger": np.float32([1, 1, 1.5, 2]), "all_round": np.array([0, 0, 1, 1] * 2)}
CONSTANTS |= {"margins": np.array([0, 2, 0, 2]), "points": np.int64(4)}
CONSTANTS |= {"two": np.array([2]), "three": np.array([3]), "four": np.array([4])}


@pytest.mark.parametrize("name", ON_OPEN_SIZES)
def test_open_sizes_need_no_fallback(saved, name):
    path = saved(f"{IMAGE} {{ {ON_OPEN_SIZES[name]} }}", 18, **CONSTANTS)
    assert not assert_matches(path, *images((2, 5, 7), (1, 1, 3), (3, 8, 4))).fallbacks


SAME_PADDING = """s# = Shape(x#) f# = Cast<to = 1>(s#) q# = Div(f#, strides) c# = Ceil(q#)
    m# = Mul(c#, strides) d# = Sub(m#, f#) e# = Add(d#, overlap) t# = Clip(e#, nothing)
    i# = Cast<to = 7>(t#) b# = Div(i#, two) a# = Sub(i#, b#) p# = Concat<axis = 0>(b#, a#)
    z# = Pad(x#, p#) y# = Conv<strides = [2, 2]>(z#, w)"""


def stacked(block, depth):
    layers = (block.replace("y#", f"x{i + 1}").replace("#", str(i)) for i in range(depth))
    return f"{IMAGE} {{ x0 = Identity(x) {' '.join(layers)} y = Identity(x{depth}) }}"


@pytest.mark.parametrize("taps", [1, 3, 5])
def test_tensorflows_padding_goes_into_its_convolutions(saved, taps):
    """As timm's tf_* models spell it."""
    floating = {"strides": [1, 1, 2, 2], "overlap": [0, 0, taps - 2, taps - 2], "nothing": 0}
    constants = {name: np.float32(values) for name, values in floating.items()}
    path = saved(stacked(SAME_PADDING, 6), w=floats(2, 2, taps, taps) / taps, two=[2], **constants)
    model = assert_matches(path, *images((2, 65, 96), (1, 1, 3), (1, 130, 47)))
    assert {node.op for node in model.graph.nodes} == {"input", "constant", "conv"}


@pytest.mark.filterwarnings("ignore::plugdnn.PerformanceWarning")
def test_a_size_that_outgrows_its_formula_falls_back(saved):
    block = """s# = Shape(x#) m# = Mul(s#, s#) r# = Mod(m#, moduli) d# = Sub(r#, less)
        p# = Concat<axis = 0>(zeros, d#) y# = Pad(x#, p#)"""
    path = saved(stacked(block, 5), moduli=[1, 1, 5, 7], less=[0, 0, 1, 1], zeros=[0] * 4)
    assert assert_matches(path, *images((2, 9, 12), (1, 7, 8))).fallbacks


def test_a_reshape_to_an_open_size_of_0_never_gives_another_shape(saved):
    """To ONNX, that 0 means the input's size."""
    body = "s = Shape<start = 2>(x) r = Shape<end = 2>(x) c = Concat<axis = 0>(s, r)"
    path = saved(f"(float[n, h, w] x) => (y) {{ {body} y = Reshape(x, c) }}")
    model = assert_matches(path, {"x": floats(2, 3, 4)}, {"x": floats(0, 0, 0)})
    assert model(floats(0, 3, 4)).shape == (4, 0, 3)  # ONNX has no result for an empty batch.
    with pytest.raises(dnn.ShapeError, match=r"the size w is 0, .* the input's n"):
        model(floats(2, 0, 0))  # ONNX gives (2, 2, 0).


@pytest.mark.parametrize("body", ["y = Add(x, mask)", "y = Gather<axis = 1>(mask, four)"])
def test_too_short_a_mask_is_shown_beside_the_other_inputs(saved, body):
    path = saved(f"(float[a, b] x, float[c, d] mask) => (y) {{ {body} }}", **CONSTANTS)
    with pytest.raises(dnn.ShapeError, match=r"shapes are: x \(2, 5\), mask \(2, 3\)\.$"):
        dnn.load(path)(floats(2, 5), floats(2, 3))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scales", [(1.3, 0.7), (1 / 3, 5 / 3), (0.6, 1.1)])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("mode", ['mode = "linear"', 'nearest_mode = "floor"', 'mode = "nearest"'])
def test_resizing_by_scales_that_float32_rounds(saved, tmp_path, scales, coordinates, mode, device):
    node = f'Resize<{mode}, coordinate_transformation_mode = "{coordinates}">(x, "", scales)'
    path = saved(f"{IMAGE} {{ y = {node} }}", scales=np.float32([1, 1, *scales]))
    dnn.load(path).save(file := tmp_path / "model.safetensors")
    assert_matches(path, *images((1, 10, 10), (1, 9, 30), (1, 12, 7)), model=dnn.load(file, device))


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamically_quantised_projections_are_one_product(saved, per_channel):
    rng, constants = np.random.default_rng(0), {}
    text = "a, scale, zero = DynamicQuantizeLinear(x)"
    for n, columns in zip("qkv", (16, 32, 16), strict=True):
        text += f""" i{n} = MatMulInteger(a, w{n}, zero) f{n} = Cast<to = 1>(i{n})
            m{n} = Mul(scale, s{n}) p{n} = Mul(f{n}, m{n}) {n} = Add(p{n}, b{n})"""
        constants[f"w{n}"] = rng.integers(-60, 60, (8, columns), np.int8)
        constants[f"s{n}"] = np.float32(rng.uniform(0.01, 0.02, (columns,) * per_channel))
        constants[f"b{n}"] = rng.standard_normal(columns, np.float32)
    path = saved(f"(float[n, 3, 8] x) => (q, k, v) {{ {text} }}", **constants)
    model = assert_matches(path, {"x": floats(2, 3, 8)})
    products = sum(node.op == "inner_product" for node in model.graph.nodes)
    assert products == (1 if per_channel else 3)
    if per_channel:  # two extremes, the scale and zero point, the levels, and the columns' factors
        steps = model.explain(floats(2, 3, 8)).steps
        assert [step.operator for step in steps].index("inner_product") == 5


FALLING_BACK = {
    "an operator that we lack": "a = Relu(x) b = Atan(a) y = Add(a, b)",
    "sizes from data": """c = Greater(x, half3) i = NonZero(c) t = Transpose(i)
        g = GatherND(x, t) y = Neg(g)""",
    "a type that we lack": "a = Mul(x, half3) b = Cast<to = 5>(a) y = Cast<to = 1>(b)",
    "a signal of two axes": """f = Flatten(x) p = Pad(f, margins) s = STFT(p, one, "", points)
        y = Neg(s)""",
    "a branch on data": """a = Abs(x) m = ReduceMax<keepdims = 0>(x) c = Greater(m, half3)
        y = If(c) <then_branch = t () => (float[n, 2, h, w] p) { p = Add(a, x) },
                   else_branch = e () => (float[n, 2, h, w] q) { q = Sub(a, half3) }>""",
}


@pytest.mark.parametrize("name", FALLING_BACK)
def test_fallbacks_warn_once_and_survive_a_pickle(saved, name):
    path = saved(f"{IMAGE} {{ {FALLING_BACK[name]} }}", **CONSTANTS)
    with pytest.warns(dnn.PerformanceWarning, match="ONNX's evaluator runs .* 1 in all") as warned:
        model = dnn.load(path)
    assert len(warned) == 1
    feeds = [*images((2, 5, 7), (1, 3, 3)), {"x": np.zeros((1, 2, 1, 1), np.float32)}]
    assert_matches(path, *feeds, model=pickle.loads(pickle.dumps(model)))


@pytest.mark.parametrize("operator", ["Sigmoid", "Atan"])
def test_loading_grows_in_proportion_to_the_depth(saved, operator):
    """Function calls are counted, since they do not vary from run to run."""

    def calls(depth):
        block = "a{0} = Conv(t{0}, w) b{0} = {2}(a{0}) t{1} = Add(b{0}, t{0})"
        body = " ".join(block.format(i, i + 1, operator) for i in range(depth))
        path = saved(f"(float[n, 2, h, w] t0) => (t{depth}) {{ {body} }}", w=floats(2, 2, 1, 1))
        with cProfile.Profile() as profile:
            dnn.load(path)(floats(1, 2, 3, 4))
        return sum(each.callcount for each in profile.getstats())

    calls(1)  # for the imports
    assert calls(40) < 10.5 * calls(4)


def test_a_chain_of_a_type_that_we_lack_is_named_and_gathered_once(saved, monkeypatch):
    built, build = [], fallback._model_of
    monkeypatch.setattr(fallback, "_model_of", lambda step: built.append(step) or build(step))
    chain = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(50))
    path = saved(f"{IMAGE} {{ t0 = Cast<to = 5>(x) {chain} y = Cast<to = 1>(t50) }}")
    assert assert_matches(path, *images((1, 2, 3))).fallbacks == ["y (Cast, Neg)"]
    assert len(built) <= 2 * 52


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("LSTM", 4, "input_forget = 1"),
        ("LSTM", 4, "clip = 0.5"),
        ("GRU", 3, "linear_before_reset = 1"),
        ("GRU", 3, 'activations = ["Sigmoid", "Softsign", "Sigmoid", "Relu"]'),
        ("RNN", 1, 'activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3]'),
    ],
)
def test_recurrent_layers_heed_their_lengths_and_attributes(saved, operator, gates, attributes):
    node = f'{operator}<hidden_size = 4, direction = "bidirectional", {attributes}>'
    path = saved(
        f"""(float[t, 3, 2] x, int32[3] lengths) => (y, h)
        {{ y, h = {node}(x, w, r, b, lengths, start{", start, p" * (gates == 4)}) }}""",
        w=floats(2, 4 * gates, 2), r=floats(2, 4 * gates, 4) / 2, b=floats(2, 8 * gates),
        start=floats(2, 3, 4), p=floats(2, 12),
    )  # fmt: skip
    assert_matches(path, {"x": floats(5, 3, 2), "lengths": np.int32([5, 1, 3])})


@pytest.mark.parametrize(
    "window", ["storage_order = 0", "storage_order = 1, pads = [1, 0, 1, 2], dilations = [2, 1]"]
)
def test_the_indices_of_a_max_pool(saved, window):
    node = f"MaxPool<kernel_shape = [2, 3], {window}>"
    assert_matches(
        saved(f"(float[n, 2, h, w] x) => (y, i) {{ y, i = {node}(x) }}"), *images((2, 5, 7))
    )


def test_a_product_of_halves_does_not_overflow_on_its_way(saved):
    model = dnn.load(saved("(float16[4] x) => (y) { y = ReduceProd(x) }"))
    assert model(np.float16([2**10, 2**-10, 2**10, 2**-9])).tolist() == [2]


@pytest.mark.parametrize(
    ("body", "size", "cause"),
    [
        ("s = Size(x) y = Less(s, one)", 0, "not empty"),
        ("s = Sub(three, two) z = Sub(s, s) t = Slice(x, z, s) y = Shape(t)", 0, "not empty"),
        ("t = Add(x, other) y = Shape(t)", 1, "the size m must be 1 or equal n"),
    ],
)
def test_sizes_that_break_an_assumption_are_refused(saved, body, size, cause):
    model = dnn.load(saved(f"(float[n] x, float[m] other) => (y) {{ {body} }}", **CONSTANTS))
    with pytest.raises(dnn.ShapeError, match=cause):
        model(floats(size), floats(3))


def test_functions_initialisers_as_inputs_and_unsorted_nodes(saved):
    path = saved(
        """(float[n, 3] x, float[3] w) => (y) { y = own.Twice<slope = 0.3>(t) t = Mul(x, w) }
        <domain: "own", opset_import: ["" : 17]>
        Twice<slope>(a) => (c) { b = LeakyRelu<alpha: float = @slope>(a) c = Add(b, b) }""",
        w=floats(3),
    )
    model, t = dnn.load(path), floats(2, 3) * floats(3)
    assert model.inputs == {"x": (dnn.float32, ("n", 3))}
    np.testing.assert_allclose(model(floats(2, 3)), 2 * np.where(t > 0, t, 0.3 * t), 1e-6)


def test_a_later_version_of_the_format_is_named(saved):
    model = onnx.load(path := saved(f"{IMAGE} {{ y = Relu(x) }}"))
    model.ir_version = 99
    onnx.save(model, path)
    with pytest.raises(dnn.ArgumentError, match=r"model\.onnx.*IR version 99.*Upgrade onnx"):
        dnn.load(path)


def test_a_cast_to_float16_rounds(saved):
    path = saved(f"{IMAGE} {{ a = Exp(x) h = Cast<to = 10>(a) f = Cast<to = 1>(h) y = Neg(f) }}")
    y = dnn.load(path)(floats(1, 2, 3, 4))
    assert np.array_equal(y, y.astype(np.float16))


TOKENS = "(float[n, length, 16] x, int32[n, length] mask) => (y)"
RUNTIMES = {
    "attention": "y = com.microsoft.Attention<num_heads = 2>(x, w3, b3, mask)",
    "causal": "y = com.microsoft.Attention<num_heads = 4, unidirectional = 1>(x, w3, b3)",
    "heads": "y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, b3, mask)",
    "norm": """g = com.microsoft.BiasGelu(x, b) q = com.microsoft.QuickGelu(g)
        y = com.microsoft.SkipLayerNormalization(q, x, b, b, b)""",
    "product": """f = com.microsoft.FastGelu(x)
        y = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(f, x)""",
    "dynamic": "y = com.microsoft.DynamicQuantizeMatMul(x, levels, scale, zero, b)",
    "4 bits": "y = com.microsoft.MatMulNBits<K = 16, N = 16, block_size = 16>(x, packed, scale)",
    "embedding": "y, m = com.microsoft.EmbedLayerNormalization(mask, mask, w, w, w, b, b, mask)",
}


@pytest.mark.parametrize("name", RUNTIMES)
def test_onnx_runtimes_fused_nodes(saved, name):
    levels = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
    path = saved(
        f"{TOKENS} {{ {RUNTIMES[name]} }}",
        w=floats(16, 16), w3=floats(16, 48) / 4, b=floats(16), b3=floats(48), levels=levels,
        scale=np.abs(floats(16)) / 99, zero=levels[0], packed=levels[:, None, :8],
    )  # fmt: skip
    mask = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    assert not assert_matches(path, {"x": floats(2, 5, 16), "mask": mask}, tolerance=1e-4).fallbacks


@pytest.fixture
def external(saved, tmp_path):
    model = onnx.load(saved("(float[n, 64] x) => (y) { y = MatMul(x, w) }", w=floats(64, 8)))
    (folder := tmp_path / "model").mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder


def test_external_data_is_read_also_through_a_caches_links(external, tmp_path):
    (links := tmp_path / "snapshot").mkdir()
    for name in "m.onnx", "m.data":
        (links / name).symlink_to(external / name)
    for folder in external, links:
        y = dnn.load(folder / "m.onnx")(floats(2, 64))
        np.testing.assert_allclose(y, floats(2, 64) @ floats(64, 8), 1e-4, 1e-5)


@pytest.mark.parametrize("fault", ["missing", "truncated", "above", "absolute", "linked"])
def test_bad_external_data_is_named(external, tmp_path, fault):
    model = onnx.load(external / "m.onnx", load_external_data=False)
    outside = shutil.move(external / "m.data", tmp_path / "m.data")
    if fault == "truncated":
        (external / "m.data").write_bytes(outside.read_bytes()[:99])
    if fault == "linked":
        (external / "m.data").symlink_to(outside)
    location = {"above": "../m.data", "absolute": str(outside)}.get(fault, "m.data")
    model.graph.initializer[0].external_data[0].value = location
    (external / "m.onnx").write_bytes(model.SerializeToString())
    cause = fault if fault in ("missing", "truncated") else "outside the model's folder"
    with pytest.raises(dnn.ArgumentError, match=rf"m\.data.*{cause}"):
        dnn.load(external / "m.onnx")


@pytest.mark.parametrize(
    ("text", "opset", "cause"),
    [
        (f"{IMAGE} {{ y = Relu(x) }}", 999, "has opset 999"),
        (f"{IMAGE} {{ y = own.Thing(x) }}", 17, r"y \(Thing\), plugdnn lacks this operator"),
        (f"{IMAGE} {{ y = Relu(z) }}", 17, "reads 'z', which no node"),
        (f"{IMAGE} {{ y = Relu(z) z = Relu(y) }}", 17, "depends on its own result"),
        (f"{IMAGE} {{ y = Cast<to = 5>(x) }}", 17, "the output y is int16"),
        ("(string[n] x) => (y) { y = Identity(x) }", 17, "the input x is string"),
    ],
)
def test_a_bad_model_names_its_cause(saved, text, opset, cause):
    with pytest.raises(dnn.Error, match=rf"model\.onnx cannot be loaded: .*{cause}"):
        dnn.load(saved(text, opset))
