"""The networks that the benchmarks share, with random weights, and their export to ONNX.

    python benchmarks/networks.py FOLDER [NAME ...] [--dynamo] [--shallow]

Needs torch, timm and transformers; `--dynamo` also needs onnxscript.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Each of timm's networks, with the arguments that keep its kinds of layer but few of each.
_TIMM: dict[str, dict[str, Any]] = {
    "resnet50": {"layers": (2, 1, 1, 1)},
    "mobilenetv3_large_100": {},
    "efficientnet_b0": {},
    "convnext_tiny": {"depths": (1, 1, 1, 1)},
    "densenet121": {"block_config": (3, 2, 2, 2)},
    "vit_base_patch16_224": {"depth": 2},
}
_VIDEO = ("r3d_18", "mc3_18", "r2plus1d_18")  # torchvision's, on clips of 16 frames
NETWORKS = (*_TIMM, "unet", "vae", "detector", "bert", "whisper_encoder")


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._block(i, o) for i, o in pairwise((3, *widths)))
        self.up = nn.ModuleList(self._block(i + o, o) for i, o in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for width in inputs, outputs:
            layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Any:
        skips = []
        for level, down in enumerate(self.down):
            x = down(functional.max_pool2d(x, 2) if level else x)
            skips.append(x)
        for up, skip in zip(self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([functional.interpolate(x, scale_factor=2.0), skip], 1))
        return self.head(x)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in inputs, outputs:
            layers += [nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)]
        self.body = nn.Sequential(*layers)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Any:
        return self.skip(x) + self.body(x)


def vae_decoder(widths: Sequence[int] = (512, 512, 256, 128), blocks: int = 3) -> nn.Module:
    """The shape of a latent diffusion decoder, without its one attention block."""
    last = widths[0]
    layers = [nn.Conv2d(4, last, 3, padding=1), _Residual(last, last), _Residual(last, last)]
    for level, width in enumerate(widths, 1):
        layers += [_Residual(width if block else last, width) for block in range(blocks)]
        if level < len(widths):
            layers += [nn.Upsample(scale_factor=2.0), nn.Conv2d(width, width, 3, padding=1)]
        last = width
    return nn.Sequential(*layers, nn.GroupNorm(32, last), nn.SiLU(), nn.Conv2d(last, 3, 3, 1, 1))


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _CrossStage(nn.Module):
    """Splits its channels, runs bottlenecks on one half, and concatenates every result."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first, self.last = _conv(inputs, outputs), _conv((2 + depth) * half, outputs)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Any:
        parts = list(self.first(x).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            y = bottleneck(parts[-1])
            parts.append(parts[-1] + y if self.residual else y)
        return self.last(torch.cat(parts, 1))


class _PyramidPooling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = _conv(width, width // 2), _conv(2 * width, width)

    def forward(self, x: Tensor) -> Any:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """In YOLO's style, without its NMS. It gives (batch, 4 + classes, anchors)."""

    BINS = 16  # Each side of a box is the mean of a distribution over this many distances.

    def __init__(self, width: int = 16, classes: int = 80) -> None:
        super().__init__()
        c1, c2, c3, c4, c5 = (width << level for level in range(5))

        def stage(inputs: int, outputs: int, depth: int) -> nn.Module:
            body = _CrossStage(outputs, outputs, depth, residual=True)
            return nn.Sequential(_conv(inputs, outputs, 3, 2), body)

        def head(inputs: int, outputs: int) -> nn.Module:
            hidden = _conv(inputs, outputs, 3), _conv(outputs, outputs, 3)
            return nn.Sequential(*hidden, nn.Conv2d(outputs, outputs, 1))

        self.stage3 = nn.Sequential(_conv(3, c1, 3, 2), stage(c1, c2, 1), stage(c2, c3, 2))
        self.stage4 = stage(c3, c4, 2)
        self.stage5 = nn.Sequential(stage(c4, c5, 1), _PyramidPooling(c5))
        self.up4, self.up3 = _CrossStage(c5 + c4, c4), _CrossStage(c4 + c3, c3)
        self.shrink3, self.down4 = _conv(c3, c3, 3, 2), _CrossStage(c3 + c4, c4)
        self.shrink4, self.down5 = _conv(c4, c4, 3, 2), _CrossStage(c4 + c5, c5)
        self.boxes = nn.ModuleList(head(c, 4 * self.BINS) for c in (c3, c4, c5))
        self.scores = nn.ModuleList(head(c, classes) for c in (c3, c4, c5))

    def forward(self, x: Tensor) -> Tensor:
        p3 = self.stage3(x)
        p4 = self.stage4(p3)
        p5 = self.stage5(p4)
        p4 = self.up4(torch.cat([functional.interpolate(p5, scale_factor=2.0), p4], 1))
        p3 = self.up3(torch.cat([functional.interpolate(p4, scale_factor=2.0), p3], 1))
        p4 = self.down4(torch.cat([self.shrink3(p3), p4], 1))
        p5 = self.down5(torch.cat([self.shrink4(p4), p5], 1))
        return self._decode([p3, p4, p5])

    def _decode(self, levels: Sequence[Tensor]) -> Tensor:
        boxes, scores, anchors, strides = [], [], [], []
        for x, box, score, step in zip(levels, self.boxes, self.scores, (8, 16, 32), strict=True):
            boxes.append(box(x).flatten(2))
            scores.append(score(x).flatten(2))
            centres = (torch.arange(n, device=x.device, dtype=x.dtype) + 0.5 for n in x.shape[2:])
            rows, columns = torch.meshgrid(*centres, indexing="ij")
            anchors.append(torch.stack([columns.flatten(), rows.flatten()]))
            strides.append(torch.full_like(rows.flatten(), step))
        sides = torch.cat(boxes, 2)
        weights = sides.view(sides.shape[0], 4, self.BINS, -1).softmax(2)
        bins = torch.arange(self.BINS, device=sides.device, dtype=sides.dtype)
        before, after = (weights * bins[:, None]).sum(2).chunk(2, 1)
        centre = torch.cat(anchors, 1) + (after - before) / 2
        decoded = torch.cat([centre, before + after], 1) * torch.cat(strides)
        return torch.cat([decoded, torch.cat(scores, 2).sigmoid()], 1)


class _LastHiddenState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x).last_hidden_state


def _untrained(name: str, batch: int, shallow: bool) -> tuple[nn.Module, Tensor]:
    if name == "unet":
        return UNet(), torch.randn(max(1, batch // 8), 3, 512, 512)
    if name == "vae":
        decoder = vae_decoder((128, 64), 1) if shallow else vae_decoder()
        return decoder, torch.randn(max(1, batch // 16), 4, 64, 64)
    if name == "detector":
        return Detector(), torch.randn(max(1, batch // 4), 3, 640, 640)
    if name == "bert":
        from transformers import BertConfig, BertModel

        bert = BertModel(BertConfig(num_hidden_layers=2 if shallow else 12))
        return _LastHiddenState(bert), torch.randint(1000, 20000, (batch, 128))
    if name == "whisper_encoder":  # of whisper-tiny's size, on 30 seconds of sound
        from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

        encoder = WhisperEncoder(WhisperConfig(encoder_layers=2 if shallow else 4))
        return _LastHiddenState(encoder), torch.randn(max(1, batch // 8), 80, 3000)
    if name in _VIDEO:
        from torchvision.models import video

        return getattr(video, name)(), torch.randn(max(1, batch // 4), 3, 16, 112, 112)
    import timm

    arguments = _TIMM.get(name, {}) if shallow else {}
    return timm.create_model(name, **arguments), torch.randn(batch, 3, 224, 224)


def network(name: str, batch: int = 1, shallow: bool = False) -> tuple[nn.Module, Tensor]:
    """One of NETWORKS, _VIDEO or timm's, ready for inference, and an input for it.

    Networks with large inputs get a fraction of `batch`.
    """
    torch.manual_seed(0)
    model, x = _untrained(name, batch, shallow)
    with torch.no_grad():
        # A gain that starts at 0 would switch a whole branch off.
        for parameter in model.parameters():
            if parameter.dim() == 1 and parameter.abs().max() < 1e-4:
                parameter.uniform_(0.05, 0.15)
        torch.optim.swa_utils.update_bn([x[:2]], model)
    return model.eval().requires_grad_(False), x


def export_onnx(model: nn.Module, x: Tensor, path: Path, dynamo: bool = False) -> None:
    """With the input "x" and the output "y". The batch is open, and so is the length of tokens."""
    names = {0: "batch"} if x.is_floating_point() else {0: "batch", 1: "length"}
    if dynamo:
        x = torch.cat([x[:1], x[:1]])  # It takes a size of 1 to be fixed.
        options: dict[str, Any] = {"dynamic_shapes": (names,), "external_data": False}
    else:
        options = {"dynamic_axes": {"x": names, "y": names}, "opset_version": 17}
    torch.onnx.export(
        model, (x,), path, input_names=["x"], output_names=["y"], dynamo=dynamo, **options
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Export the networks to ONNX.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NETWORKS)
    parser.add_argument("--dynamo", action="store_true", help="in place of TorchScript's exporter")
    parser.add_argument("--shallow", action="store_true", help="with fewer layers of each kind")
    args = parser.parse_intermixed_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        path = args.folder / f"{name}{'.shallow' * args.shallow}{'.dynamo' * args.dynamo}.onnx"
        export_onnx(*network(name, shallow=args.shallow), path, args.dynamo)
        print(path, flush=True)


if __name__ == "__main__":
    main()
