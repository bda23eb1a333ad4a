"""A PyTorch that has lost its private APIs costs speed, and not the import or a result."""

import re
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest
import torch

import plugdnn.torch as pt
from plugdnn.torch import internals

# PyTorch itself still needs them, so they are hidden only from plugdnn's look-up.
PROGRAM = """
import copy, pkgutil, re, sys
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

def resolve(name, real=pkgutil.resolve_name):
    if re.search(sys.argv[1], name):
        raise AttributeError(name)
    return real(name)

pkgutil.resolve_name = resolve
import plugdnn.torch as pt
pkgutil.resolve_name = resolve.__defaults__[0]
from plugdnn.backend import library_of
library_of(torch.ones(1)).own_check = lambda tensor: None

plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.ConvTranspose2d(4, 2, 2), nn.Linear(5, 3))
ours, x = pt.accelerate(copy.deepcopy(plain)), torch.randn(2, 3, 6, 6)
for each in x, x, x.contiguous(memory_format=torch.channels_last), x.flip(0).mT:
    for run in lambda m: m(each), lambda m: checkpoint(m, each, use_reentrant=False):
        assert_close(*(torch.autograd.grad(run(m).sum(), m[0].weight) for m in (ours, plain)))
    w = plain[0].weight
    results = pt.conv(each, w), nn.functional.conv2d(each, w)
    assert_close(*results, check_stride=True)
    assert_close(*(torch.autograd.grad(y.sum(), w) for y in results))
assert_close(*(torch.func.jvp(model, (x,), (x,)) for model in (ours, plain)))
assert (pt.quantize(ours, x)(x) - plain(x)).norm() < 0.05 * plain(x).norm()
print(type(ours[0](x).grad_fn).__name__)
"""


@pytest.mark.parametrize(
    ("hidden", "node"),
    [
        ("^(?!.*pytree)", "Convolution"),
        ("^(?!.*(pytree|SubclassLike|functorch|mode_stack))", "Plug"),
    ],
    ids=["all", "those with an exact fallback"],
)
def test_models_run_with_private_apis_hidden(hidden, node):
    done = subprocess.run([sys.executable, "-c", PROGRAM, hidden], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(node)


def test_this_pytorch_has_them_all():
    names = re.findall(r'_private\(\s*"(torch[^"]+)"', Path(internals.__file__).read_text())
    wanted = [name for name in names if "cuda" not in name or torch.cuda.is_available()]
    assert len(wanted) > 10
    assert [name for name in wanted if internals._private(name) is None] == []


def test_no_other_module_names_a_private_one():
    for file in Path(pt.__file__).parent.rglob("*.py"):
        if file.name != "internals.py":
            assert not re.findall(r"\btorch(?:\.\w+)*(?:\.| import )_[a-zA-Z]", file.read_text()), (
                file
            )


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 5), (1, 3, 1, 1), (2, 3, 1, 4, 2)])
def test_the_fallback_for_memory_formats_follows_pytorch(shape):
    for order in permutations(range(len(shape))):
        tensor = torch.empty_permuted(shape, order)
        for each in tensor, tensor[..., ::2]:
            assert internals._format_by_strides(each) == internals.suggest_memory_format(each)
