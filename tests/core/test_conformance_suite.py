"""plugdnn.testing catches each kind of fault that it is there to catch."""

import ctypes
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from core.toys import Toy, ToyKernel
from plugdnn import testing
from plugdnn.backend import Native, array_at, values_at
from plugdnn.testing.cases import BROADCASTS

SMALL = {
    "dims": [1, 2],
    "in_channels": [1, 3, 4],
    "out_channels": [2, 5],
    "groups": [1],
    "cases": 8,
}


def faulty(after=None, as_bound=lambda problem, built: problem, **facts):
    """A toy that is bound to another problem than it should be, or does something afterwards."""

    class Kernel(ToyKernel):
        def bind(self, problem):
            launch = super().bind(as_bound(problem, self.built))

            def run(at, workspace, stream):
                launch(at, workspace, stream)
                if after:
                    after(problem, at, workspace)

            return run

    def build(setup):
        kernel = Kernel(toy, setup)
        kernel.built = setup.problem
        return kernel

    toy = Toy(build=build, **facts)
    return toy


def nudge(problem, at, workspace, by=1):
    array_at(at["out"], problem.out).view(f"u{problem.out.itemsize}").flat[0] ^= by


def poke(name, offset):
    return lambda problem, at, _: ctypes.memset(at[name] + offset(problem.operands[name]), 7, 1)


def with_sx_one_unit_off(problem, _):
    x = replace(problem.x.dtype, scale=np.nextafter(problem.x.dtype.scale, np.float32(9)))
    return problem.with_operands(x=replace(problem.x, dtype=x))


def with_noise(size):
    """As a transform's rounding does, it adds a share of x's largest value to every output."""

    def add(problem, at, workspace):
        out = array_at(at["out"], problem.out)
        out += size * np.abs(values_at(at["x"], problem.x)).max()

    return faulty(add)


TURNS = count()
FAULTS = {
    "one level off": (lambda: faulty(nudge), ["qint8"], "out is wrong"),
    "writes past out": (lambda: faulty(poke("out", lambda o: o.span[1])), None, "may not change"),
    "writes before x": (lambda: faulty(poke("x", lambda o: o.span[0] - 1)), None, "x: 1 bytes"),
    "overruns its workspace": (  # malloc has slack after a multiple of 16, so the heap survives.
        lambda: faulty(
            lambda p, at, scratch: scratch and ctypes.memset(scratch + 16 * p.x.shape[0], 7, 1),
            scratch=16,
        ),
        None,
        "the workspace",
    ),
    "ignores the tail": (
        lambda: faulty(as_bound=lambda problem, _: replace(problem, post_ops=())),
        None,
        "out is wrong",
    ),
    "keeps the planned scale": (
        lambda: faulty(
            as_bound=lambda p, built: p.with_operands(x=replace(p.x, dtype=built.x.dtype))
        ),
        ["quint8/qint8"],
        r"\(other batch\)",
    ),
    "is not reproducible": (
        lambda: faulty(lambda *call: nudge(*call, by=next(TURNS) % 2)),
        ["float32"],
        "two runs gave different bits",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_with_a_way_to_run_it_again(fault, install):
    make, dtypes, message = FAULTS[fault]
    out_dtypes = ["float32"] if dtypes == ["float32"] else None
    with pytest.raises(AssertionError, match=message) as raised:
        testing.check(install(make()).name, dtypes=dtypes, out_dtypes=out_dtypes, **SMALL)
    recipe = str(raised.value).partition("To run it again:\n")[2].replace("\n  ", "\n").strip()
    with pytest.raises(AssertionError, match=message):
        exec(recipe, {})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("huge", "relative error"),
        ("infinite", "relative error"),
        ("nan", "it is nan, not"),
        ("zeros", "do not give exactly the bias"),
    ],
)
def test_an_output_that_depends_on_other_windows_is_caught(install, values, message):
    name = install(with_noise(1e-7)).name
    floats = {"dtypes": "float32", "out_dtypes": "float32", "layouts": {"out": "NCW"}}
    floats |= SMALL | {"dims": 1, "sizes": 30, "cases": 4}
    testing.check(name, values="random", **floats)
    with pytest.raises(AssertionError, match=message):
        testing.check(name, values=values, **floats)
    testing.check(name, values=values, options={"accumulation": "relaxed"}, **floats)


def test_a_window_of_padding_must_give_exactly_the_bias(install):
    x, w = testing.Array((1, 2, 1)), testing.Array((3, 2, 1))
    toy = install(faulty(nudge))
    given = {"x": x, "w": w, "bias": testing.Array((3,)), "padding": 1, "values": "zeros"}
    with pytest.raises(AssertionError, match=r"exactly the bias; at \(0, 0, 0\)"):
        testing.check_case(toy.name, testing.Case("conv", **given))


def test_the_draws_reach_the_corners():
    cases = testing.check("reference.matmul.numpy", cases=150).cases
    arrays = [array for case in cases for array in case.arrays.values()]
    assert {array.view for array in arrays} >= set(BROADCASTS)
    tails = [case.arguments.get("post_ops", []) for case in cases]
    activations = [case.arguments.get("activation") for case in cases]
    assert any(first in rest for first, rest in zip(activations, tails, strict=True))
    assert any("binary1" in case.arrays for case in cases)
    outs = [case.arrays["out"] for case in cases]
    one_row = [out for out in outs if len(out.shape) > 3 and out.shape[-2] == 1]
    assert len({out.layout for out in one_row}) > 3


def test_a_multiplier_that_is_off_in_its_last_place_is_caught(install):
    toy = install(faulty(as_bound=with_sx_one_unit_off))
    x, w, out = (testing.Array(shape, "qint8") for shape in ((2, 16, 20), (8, 16, 3), ()))
    with pytest.raises(AssertionError, match="differ, by up to 1"):
        testing.check_case(toy.name, testing.Case("conv", seed=1, x=x, w=w, out=out))


def test_a_sound_algorithm_passes_in_each_way_and_variant(install):
    toy = install(
        Toy(form=Native({"x": "NCHW4c", "out": "NCHW4c"}), delays=dict.fromkeys("abc", 0))
    )
    report = testing.check(toy.name, **SMALL | {"dims": [2]})
    assert len(report.cases) == 8 and len(report.variants) == 3
    assert report.runs == {"call": 16, "plan": 16, "other batch": 16}


def test_an_algorithm_that_takes_nothing_does_not_pass(install):
    toy = install(Toy(objects=lambda problem: "needs a full moon"))
    with pytest.raises(AssertionError, match=r"(?s)took only 0.*needs a full moon"):
        testing.check(toy.name, **SMALL | {"cases": 1})


def test_a_read_past_the_end_meets_a_guard_page():
    script = """
import ctypes, resource, plugdnn as dnn
from plugdnn.backend import Layout, Operand, get_device
from plugdnn.testing.memory import Placed
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
placed = Placed(Operand((16,), dnn.uint8, Layout.logical(1)), None, get_device("cpu"), "after")
for length in (16, 17):
    print(len(ctypes.string_at(placed.tensor.array.ctypes.data, length)), flush=True)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("16\n", -signal.SIGSEGV)
