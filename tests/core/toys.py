"""An algorithm whose demands, speed and faults a test chooses, and helpers for making operands."""

import ctypes
import subprocess
import sys
import textwrap
import time

import numpy as np

import plugdnn as dnn
from plugdnn.backend import Algorithm, Kernel, Native, array_at, get_operator, pack, pose, values_at
from plugdnn.runtime import call_cache

PLAIN_CALL_TABLES = call_cache.by_call_key, call_cache._by_metadata, call_cache._steps
CHANNELS_LAST = Native({"x": "NHWC", "w": "OHWI", "out": "NHWC"}, alignment=16)


class Toy(Algorithm):
    """`delays` are its variants' seconds. `faults` are exceptions, "wrong" or "spoils x"."""

    def __init__(
        self, name="toy.conv.plain", form=None, objects=None, delays=None, faults=None, **facts
    ):
        self.name, self.form, self.objects = name, form or Native(), objects
        self.delays, self.faults, self.scratch = delays or {"": 0}, faults or {}, 0
        self.built, self.bound, self.launches = [], [], 0
        vars(self).update(facts)

    def native(self, problem, context):
        return self.form

    def objections(self, problem, context):
        if self.objects and (reason := self.objects(problem)):
            yield reason

    def variants(self, problem, context):
        return list(self.delays)

    def workspace(self, problem, variant, context):
        return self.scratch * problem.x.shape[0]

    def build(self, setup):
        self.built.append(setup)
        return ToyKernel(self, setup)


class ToyKernel(Kernel):
    def __init__(self, toy, setup):
        self.toy, self.variant, operands = toy, setup.variant, setup.problem.operands
        self.packed = {n: values_at(at, operands[n]).copy() for n, at in setup.constants.items()}

    def bind(self, problem):
        toy, fault = self.toy, self.toy.faults.get(self.variant)
        toy.bound.append(problem)
        for name, layout in toy.form.layouts.items():
            assert name not in problem.operands or problem.operands[name].is_dense_in(layout)

        def launch(at, workspace, stream):
            toy.launches += 1
            if isinstance(fault, BaseException):
                raise fault
            assert all(at[n] % toy.form.alignment == 0 for n in toy.form.layouts if n in at)
            assert workspace % 16 == 0
            ctypes.memset(workspace, 0xAB, toy.scratch * problem.x.shape[0])
            given = {n: values_at(at[n], o) for n, o in problem.inputs if n not in self.packed}
            with np.errstate(all="ignore"):
                results = get_operator(problem.operator).reference(problem, given | self.packed)
            for name, operand in problem.outputs:
                result = results[name] // 2 if fault == "wrong" else results[name]
                array_at(at[name], operand)[...] = pack(result, operand)
            if fault == "spoils x":
                array_at(at["x"], problem.x)[...] = 0
            if delay := toy.delays[self.variant]:
                time.sleep(delay)

        return launch


def channels_last(array):
    """The same values and shape, with the channels innermost in memory."""
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def quantised(rng, shape, dtype, layout=None):
    """A Tensor of random levels over the whole range."""
    levels = rng.integers(dtype.lowest, dtype.highest, shape, dtype.unpacked, endpoint=True)
    wide = dnn.Tensor(levels, dtype=dtype.stored_as(dtype.name.replace("int4", "int8")))
    return dnn.relayout(wide, layout, dtype=dtype)


def values(result):
    return dnn.Tensor(result).numpy()


def definition(operator, binary0=None, **arguments):
    """A call's stored values by the operator's definition. No plan or memory of calls has a say."""
    problem, _ = pose(operator, **arguments)
    if problem.is_empty:
        return np.zeros(problem.out.shape, problem.out.dtype.unpacked)
    inputs = {name: values(arguments.get(name, binary0)) for name, _ in problem.inputs}
    return get_operator(operator).reference(problem, inputs)["out"].copy()


def assert_same(actual, expected):
    np.testing.assert_array_equal(values(actual), values(expected), strict=True)


def assert_close(actual, expected, tolerance=2e-5):
    got, wanted = (np.asarray(values(each), np.float64) for each in (actual, expected))
    assert got.shape == wanted.shape
    assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


def python(script, *arguments, **options):
    """What a script prints in a new process."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class OnlyDLPack:
    """It offers DLPack and nothing else, not even a shape."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
