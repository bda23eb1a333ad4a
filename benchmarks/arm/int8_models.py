"""Writes int8 ResNet-50 and MobileNetV2 with random weights, for instructions.py.

    python benchmarks/arm/int8_models.py FOLDER

Needs torch and timm.
"""

import argparse
from pathlib import Path

import timm
import torch

import plugdnn as dnn
from plugdnn.torch import export


def untrained(name: str) -> torch.nn.Module:
    """Its batch norms have seen one batch, so that no layer's outputs vanish or saturate."""
    net: torch.nn.Module = timm.create_model(name)
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.weight.data.uniform_(0.5, 1.5)
            module.bias.data.normal_(0, 0.2)
    with torch.no_grad():
        net.train()(torch.randn(2, 3, 224, 224))
    return net.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("mobilenetv2_100", "resnet50"):
        torch.manual_seed(0)
        net, x = untrained(name), torch.randn(1, 3, 224, 224)
        model = dnn.quantize(export(net, x), [x.numpy()], tolerance=None)
        model.save(folder / f"{name}.safetensors")


if __name__ == "__main__":
    main()
