"""plugdnn.torch.quantize with dtype="int4"."""

import copy
import io

import torch
from torch import nn

import plugdnn.torch


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def test_a_module_keeps_its_weights_in_four_bits():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 64, bias=False)).eval()
    x, *batches = torch.randn(5, 16, 7, 256)
    int4, other = (
        plugdnn.torch.quantize(net, part, dtype="int4", tolerance=0.1)
        for part in (batches, batches[:1])
    )
    assert plugdnn.torch.report(int4).int4_share == 1
    with torch.no_grad():
        assert error(y := int4(x), net(x)) < 0.15
    torch.save(int4.state_dict(), file := io.BytesIO())
    assert file.tell() < sum(each.numel() for each in net.parameters()) * 0.7
    file.seek(0)
    other.load_state_dict(torch.load(file))
    assert torch.equal(other(x), y)
    assert error(copy.deepcopy(int4).bfloat16()(x.bfloat16()), y) < 0.02
