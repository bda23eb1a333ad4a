"""The models behind the model files that are stored with a call. Run by a release, it writes them:

    python tests/released/sample_files.py tests/released/0.2

Never write a file again, or change a model: the samples stand for files that users hold.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
import torch
from torch import nn
from torch.nn import functional

import plugdnn as dnn
import plugdnn.torch as pt


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(20, 32), nn.Embedding(16, 32)
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions(torch.arange(length))
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + functional.gelu(self.out(mixed.transpose(1, 2).reshape(batch, length, 32)))
        similarities = (x @ x.transpose(1, 2) / 32).softmax(-1)
        return x.sum(1, keepdim=True).expand(-1, 2, -1) / length, similarities


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        return self.conv(self.stem(x).clamp(min=-0.5))[:, :, :5].amax(1)


def tokens(batch, length):
    return torch.randint(20, (batch, length))


def images(batch, size):
    return torch.randn(batch, 3, size, size + 1)


SAMPLES = {
    "text_int8": (Text, tokens, "int8"),
    "text_int4": (Text, tokens, "int4"),
    "images_float8": (Images, images, "float8"),
}


def write(name, folder):
    torch.manual_seed(0)
    kind, draw, dtype = SAMPLES[name]
    model = pt.export(kind(), draw(4, 12), any_size=True)
    quantised = dnn.quantize(model, [draw(16, 12)], dtype=dtype, tolerance=None)
    store(quantised, draw(2, 15).numpy(), folder / name)


def write_bytes(folder):
    """Its input and its output are plain integers, which it reads as quantised values."""
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        bytes (uint8[N, 4] x) => (uint8[N, 4] y) <float s = {0.1}, uint8 z = {100}> {
            real = DequantizeLinear(x, s, z)
            clipped = Relu(real)
            y = QuantizeLinear(clipped, s, z)
        }
    """)
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(proto, file.name)
        model = dnn.load(file.name)
    store(model, np.arange(256, dtype=np.uint8).reshape(-1, 4), folder / "bytes")


def store(model, x, stem):
    model.save(stem.with_suffix(".safetensors"))
    feeds = dict.fromkeys(model.inputs, x)
    np.savez(stem.with_suffix(".calls.npz"), **feeds, **model.run(feeds))


if __name__ == "__main__":
    for sample in SAMPLES:
        write(sample, Path(sys.argv[1]))
    write_bytes(Path(sys.argv[1]))
