"""The public names, signatures and flags. A change here is a change for users or plugin authors.

After an addition, run: python tests/core/test_api.py > tests/core/samples/api.txt
"""

import dataclasses
import inspect
import pickle
import pydoc
from pathlib import Path

import typer

import plugdnn as dnn
from plugdnn import backend, cli, onnx, testing
from plugdnn.graph import explanation as model_explanation
from plugdnn.graph import ir, model, report
from plugdnn.selection import explanation
from plugdnn.workloads import tuning

WINDOW = "stride=1, padding=0, dilation=1, groups=1, flip=False"
TAIL = "z=None, activation=None, post_ops=None, **options"
QUANTISED = "scale, zero_point=0, axis=0, *, group_size=None"
SIGNATURES = {
    "conv": f"x, w, bias=None, *, {WINDOW}, {TAIL}",
    "conv_transpose": "x, w, bias=None, *, stride=1, padding=0, output_padding=0, dilation=1, "
    f"groups=1, flip=False, {TAIL}",
    "conv_backward_data": f"dy, w, x_shape, *, {WINDOW}, **options",
    "conv_backward_weights": f"x, dy, w_shape, *, {WINDOW}, with_bias=False, **options",
    "inner_product": f"x, w, bias=None, *, {TAIL}",
    "inner_product_backward_data": "dy, w, **options",
    "inner_product_backward_weights": "x, dy, *, with_bias=False, **options",
    "matmul": f"a, b, bias=None, *, {TAIL}",
    "relayout": "x, layout=None, *, dtype=None, groups=None, **options",
    "Tensor": "array, layout=None, dtype=None, shape=None",
    "Spec": "shape, dtype, layout='any', device='cpu'",
    "Eltwise": "name, alpha=None, beta=None",
    "Binary": "name, tensor",
    "load": "path, device='cpu', dtype=None",
    "operator": "name",
    "options": "**changes",
    "algos": "",
    "plugins": "",
    "tune": "workload, *, executor=None, dtype=None, layout='any', batch=None, "
    "direction='forward', device='cpu', **options",
    **dict.fromkeys(["qint4", "quint4", "qint8", "quint8", "qint32"], QUANTISED),
}
OTHER_NAMES = """
    float64 float32 float16 bfloat16 int8 uint8 int32 int64 DType Model Function Plan
    Error ArgumentError DeviceError DTypeError LayoutError NoAlgorithmError ShapeError
    PerformanceWarning QuantizationWarning quantize qfloat8_e4m3 qfloat8_e5m2
"""
PINNED = Path(__file__).with_name("samples") / "api.txt"


def parameters(function):
    own = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in own]))[1:-1]


def members(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_names():
    assert set(dnn.__all__) == {*SIGNATURES, *OTHER_NAMES.split()}
    assert backend.BACKEND_VERSION == 1
    assert dnn.operator("conv") is dnn.conv is pickle.loads(pickle.dumps(dnn.conv))
    for module in (dnn, backend, testing):
        assert set(module.__all__) <= set(dir(module))


def test_signatures():
    assert {name: parameters(getattr(dnn, name)) for name in SIGNATURES} == SIGNATURES


def test_members():
    spec = dnn.Spec((1, 1), "float32")
    plan = dnn.inner_product.plan(spec, spec)
    assert parameters(plan) == "x=None, *, z=None, out=None, workspace=None, **named"
    assert members(plan) == {"algo", "steps", "inputs", "output", "workspace_bytes", "problem"}
    assert members(dnn.conv) == {"name", "plan", "algos", "explain"}
    assert members(dnn.Tensor) == {"array", "shape", "layout", "dtype", "device", "to", "numpy"}
    assert members(spec) == {"shape", "dtype", "layout", "device"}
    assert members(dnn.plugins()[0]) == {"name", "version", "error"}


def test_options_and_their_defaults():
    with dnn.options() as options:
        assert dataclasses.asdict(options) == {
            "algo": None, "strategy": "heuristic", "workspace_limit": None, "reproducible": True,
            "exact": True, "allow_tf32": False, "accumulation": "strict", "threads": 0,
        }  # fmt: skip


def test_help_shows_an_operators_own_text():
    text = pydoc.render_doc(dnn.conv)
    assert "padding=0" in text and "Convolve x" in text


def described(name, value):
    """A line for a function or constant, or for a class and each of its own members."""
    if not inspect.isclass(value):
        is_function = inspect.isfunction(inspect.unwrap(value)) or inspect.ismethod(value)
        yield f"{name}({parameters(value)})" if is_function else name
        return
    bases = [base for base in value.__mro__[1:-1] if base.__module__.startswith("plugdnn")]
    is_made_by_users = value not in (dnn.Plan, dnn.Function) and not issubclass(value, Exception)
    has_fields = is_made_by_users and {"__init__", "__new__"} & vars(value).keys()
    if value is testing.Domain:  # What it draws by default may grow.
        yield f"{name}({', '.join(inspect.signature(value).parameters)})"
    else:
        yield name + (f"({parameters(value)})" if has_fields else "")
    own = {*vars(value), *inspect.get_annotations(value)}
    fields = inspect.signature(value).parameters if has_fields else ()
    for member in sorted(own.difference(fields)):
        if not member.startswith("_"):
            yield from described(f"  .{member}", getattr(value, member, None))
    yield from (f"  and the members of {base.__name__}" for base in bases[:1])


def flags(name, command):
    words = ["/".join(p.opts) + f"={p.default}" * bool(p.default) for p in command.params]
    yield " ".join([name, *words])
    for verb, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {verb}", inner)


def the_api():
    for module in (dnn, backend, testing):
        for name in sorted(
            set(module.__all__) - SIGNATURES.keys() if module is dnn else module.__all__
        ):
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"{onnx.__name__}.{name}" for name in sorted(onnx.__all__))
    for name in sorted(ir.AUXILIARY):
        yield f"plugdnn.operator({name!r})({parameters(dnn.operator(name))})"
    returned = (
        explanation.AlgorithmInfo,
        explanation.Explanation,
        explanation.Candidate,
        tuning.TunedLayer,
        model.TensorInfo,
        model_explanation.ModelExplanation,
        model_explanation.StepInfo,
        report.Report,
        report.LayerReport,
    )
    for kind in (*returned, type(backend.get_options())):
        yield from described(f"returned: {kind.__name__}", kind)
    yield from flags("$ plugdnn", typer.main.get_command(cli.app))


def test_all_else_is_as_pinned():
    assert list(the_api()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    print(*the_api(), sep="\n")
