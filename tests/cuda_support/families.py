"""Posing problems for the kernel families, and compiling their programs without a GPU."""

import numpy as np

import plugdnn as dnn
from plugdnn.backend import pose
from plugdnn_cuda.runtime.compiler import compile_source

BYTES = ["qint8", "qint8", "quint8/qint8", "quint8", "qint8/quint8", "int8"]
NIBBLES = ["quint4", "quint4", "qint4", "quint4/qint4", "qint4/quint4"]


def convolution(x, w, dtype, layout, w_dtype=None, w_layout="OIHW", **parameters):
    specs = dnn.Spec(x, dtype, layout), dnn.Spec(w, w_dtype or dtype, w_layout)
    return pose("conv", *specs, **{"out_dtype": dtype, **parameters})[0]


def grouped_product(rows, outputs, inputs, dtype, family, group_size):
    stored = family(np.ones((outputs, -(-inputs // group_size))), 1, group_size=group_size)
    x, w = dnn.Spec((rows, inputs), dtype), dnn.Spec((outputs, inputs), stored)
    return pose("inner_product", x, w)[0]


def case_problem(case):
    case = case.completed()
    specs = {
        n: dnn.Spec(a.shape, a.unit_dtype(), a.layout or "any") for n, a in case.arrays.items()
    }
    return pose(case.operator, **case.keywords(specs))[0]


def ptx_of(program, architecture="sm_90a"):
    """Also checks that the arguments fit their struct, and that no array is in local memory."""
    program.record()
    compiled = compile_source(program.source, architecture)
    assert compiled.cubin
    assert ".local" not in compiled.ptx
    return compiled.ptx
