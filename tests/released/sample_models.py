"""The models behind the stored samples. Run by a release, it writes that release's samples:

    PYTHONPATH=tests python tests/released/sample_models.py tests/released/0.1

Never write a folder again, or change a model: the samples stand for files that users hold.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

import plugdnn.torch as pt

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet.py"


def normed(ins, outs, kernel, groups=1):
    conv = nn.Conv2d(ins, outs, kernel, 1, kernel // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(outs)
    norm.running_mean.normal_(0, 0.2), norm.running_var.uniform_(0.2, 1)
    return nn.Sequential(conv, norm)


class Convolutional(nn.Module):
    """Every step is int8, so its results are defined to the bit."""

    options = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(normed(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(normed(8, 8, 3, groups=8), nn.ReLU6(), normed(8, 8, 1))
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2), nn.LeakyReLU(0.2))
        self.head = nn.Sequential(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(4 * 3 * 3, 10))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.up((x + self.block(x)).relu()))

    @staticmethod
    def batch(size, length):
        return {"x": torch.randn(size, 3, 12, 12)}


class Tokens(nn.Module):
    """Open sizes, keyword inputs, a fixed argument, nested results and a layer in float."""

    options = {"any_size": True, "keep_float": "head"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 3)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.gamma = nn.Parameter(torch.rand(16))

    def forward(self, ids, unused=None, *, mask, gain=1.0):
        x = self.embed(ids)
        x = (x + self.mlp(x) * self.gamma) * mask[..., None].to(torch.float32)
        return {"logits": self.head(x.mean(1)) * gain, "states": [x]}

    @staticmethod
    def batch(size, length):
        shape = size, length
        return {"ids": torch.randint(20, shape), "mask": torch.rand(shape) > 0.2, "gain": 2.0}


class Streaming(nn.Module):
    """State in a buffer, a permuted residual, and an inner graph."""

    options = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.conv, self.mix = nn.Conv1d(4, 8, 3), nn.Linear(8, 8)
        self.shift = nn.Buffer(torch.zeros(4, 1))

    def forward(self, x):
        self.shift.add_(0.25)
        x = self.conv(x + self.shift)
        y = x + self.mix(x.transpose(1, 2)).transpose(1, 2)
        return torch.cond(self.shift.sum() > 1.5, torch.sin, torch.cos, (y.contiguous(),))

    @staticmethod
    def batch(size, length):
        return {"x": torch.randn(size, 4, 6)}


MODELS = {"convolutional": Convolutional, "tokens": Tokens, "streaming": Streaming}


def quantised(name, seed):
    torch.manual_seed(seed)
    model = MODELS[name]().eval()
    return pt.quantize(model, [model.batch(16, 6) for _ in range(2)], **model.options)


def write_model(name, folder):
    model = quantised(name, seed=0)
    torch.save(model, folder / f"{name}.pickle.pt")
    safetensors.torch.save_file(model.state_dict(), folder / f"{name}.state.safetensors")
    batches = [MODELS[name].batch(*sizes) for sizes in [(3, 6), (1, 9), (2, 4)]]
    torch.save([(batch, model(**batch)) for batch in batches], folder / f"{name}.calls.pt")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def write_accelerated(folder):
    from released.sample_models import Doubled  # under the name that the tests know

    torch.manual_seed(0)
    layers = nn.Conv1d(2, 3, 3), nn.ConvTranspose1d(3, 2, 2), nn.Linear(5, 4), Doubled(4, 3)
    model, x = pt.accelerate(nn.Sequential(*layers)), torch.randn(2, 2, 6)
    torch.save((model, x, model(x).detach()), folder / "accelerated.pt")


def write_example(folder):
    """A ResNet of one basic block and one bottleneck block."""
    example, random = runpy.run_path(str(EXAMPLE)), np.random.default_rng(0)
    shapes = {
        "conv1": (8, 3, 7, 7), "layer1.0.conv1": (8, 8, 3, 3), "layer1.0.conv2": (8, 8, 3, 3),
        "layer2.0.conv1": (4, 8, 1, 1), "layer2.0.conv2": (4, 4, 3, 3),
        "layer2.0.conv3": (16, 4, 1, 1), "layer2.0.downsample.0": (16, 8, 1, 1), "fc": (10, 16),
    }  # fmt: skip
    model = {}
    for name, shape in shapes.items():
        deviation = np.prod(shape[1:]) ** -0.5
        model[f"{name}.weight"] = random.normal(0, deviation, shape).astype(np.float32)
        model[f"{name}.bias"] = random.normal(0, 0.1, shape[0]).astype(np.float32)
    photos = random.integers(256, size=(2, 7, 7, 3), dtype=np.uint8).repeat(32, 1).repeat(32, 2)
    images = example["normalise"](photos, "cpu")
    int8 = example["Calibration"](model).quantised(images)
    np.savez(folder / "resnet.npz", **int8)  # as --save does
    logits = example["ResNet"](example["load_int8"](folder / "resnet.npz"))(images).numpy()
    np.savez_compressed(folder / "resnet.calls.npz", photos=photos, logits=logits)


if __name__ == "__main__":
    for model_name in MODELS:
        write_model(model_name, Path(sys.argv[1]))
    write_accelerated(Path(sys.argv[1]))
    write_example(Path(sys.argv[1]))
