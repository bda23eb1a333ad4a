"""Attention in int16: within a level of an 8-bit output, and in float32 where it might not be."""

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import assert_same
from plugdnn.backend import Setup, get_algorithm, pose
from plugdnn_onednn_like.common.operators import base
from plugdnn_onednn_like.x86 import machine

LEVELS = dnn.qint8(0.02, 3)
attention = dnn.operator("attention")


@pytest.fixture
def qkv(isa):
    # Sizes differ, so that no call finds another instruction set's kernel already bound.
    length = 201 + machine.INSTRUCTION_SETS.index(isa)
    return np.random.default_rng(0).standard_normal((3, 1, 2, length, 41), np.float32)


def levels(*inputs, algo="onednn_like.*", **arguments):
    return attention(*inputs, out_dtype=LEVELS, algo=algo, **arguments).numpy().astype(int)


def differences(*inputs, **arguments):
    return np.abs(levels(*inputs, **arguments) - levels(*inputs, algo="reference.*", **arguments))


@pytest.mark.parametrize("causal", [False, True])
def test_few_results_are_a_level_off(qkv, causal, isa):
    found = differences(*qkv, causal=causal)
    assert found.max() <= 1
    assert found.mean() < 0.01
    # float32 would hardly ever round the other way.
    assert (found.sum() > 5) == (isa != "avx512_bw")


def _close_large_scores(q, k, v):
    k += 300


def _one_large_query(q, k, v):
    q[:, :, 70] *= 1e3
    k[:, :, 1::2] = k[:, :, :-1:2] + 1e-3 * v[:, :, 1::2]


def _values_that_cancel(q, k, v):
    k[:, :, 1] = k[:, :, 0]
    v[:, :, 0], v[:, :, 1] = 3e4, -3e4


def _squares_that_underflow(q, k, v):
    q *= 1e25
    k *= 1e-25


def _the_largest_sums(q, k, v):
    q[...], k[...], v[...] = 0.5, 0.5, -2.5


def _one_feature(q, k, v):
    q[..., 1:] = k[..., 1:] = v[:, :, 1:] = 0


@pytest.mark.parametrize(
    "spoil",
    [
        _close_large_scores,
        _one_large_query,
        _values_that_cancel,
        _squares_that_underflow,
        _the_largest_sums,
        _one_feature,
    ],
)
def test_hard_data_stays_within_a_level(qkv, spoil):
    spoil(*qkv)
    assert differences(*qkv).max() <= 1


@pytest.mark.parametrize("operand", range(3))
def test_a_nan_reaches_only_its_own_results(qkv, operand):
    qkv[operand, 0, 1, 77, 40] = np.nan
    assert differences(*qkv).max() <= 1


def test_results_do_not_depend_on_the_threads(qkv, monkeypatch):
    monkeypatch.setattr(base, "_GRAIN", 1)
    q, k, v = qkv
    q[:, :, 70] *= 1e3  # Its panel runs in float32.
    inputs = q, k[:, :1], v[:, :1]
    for threads in (2, 5):
        assert_same(levels(*inputs, threads=threads), levels(*inputs, threads=1))


def test_it_needs_no_more_workspace_than_floats_if_that_is_the_limit(qkv):
    limit = attention.plan(*qkv, threads=1).workspace_bytes
    assert np.abs(levels(*qkv, threads=1, workspace_limit=limit) - levels(*qkv)).max() <= 1


@pytest.mark.parametrize("length", [40, 64, 145])
def test_a_job_that_is_cut_short_gives_the_bits_of_a_new_one(qkv, length):
    out = np.zeros(qkv[0].shape, np.int8)
    problem, context = pose("attention", *qkv, out=dnn.Tensor(out, dtype=LEVELS))
    algorithm = get_algorithm("onednn_like.attention.tiles")
    kernel = algorithm.build(Setup(problem, "", context, {}))
    workspace = np.empty(algorithm.workspace(problem, "", context), np.uint8)
    pointers = dict(zip(problem.operands, (each.ctypes.data for each in (*qkv, out)), strict=True))
    launch = kernel.shortener(problem, dict.fromkeys(pointers, -2))(length)
    launch(pointers, workspace.ctypes.data, 0)
    assert_same(out[:, :, :length].astype(int), levels(*qkv[..., :length, :]))
