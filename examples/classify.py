"""From a trained network to an int8 file that classifies photos by name, without PyTorch.

    python examples/classify.py make net.safetensors photos/*.jpg    # needs torch and timm
    python examples/classify.py run net.safetensors cat.jpg          # needs only pillow

`make` calibrates on the photos. About 64 typical ones are enough, and they need no labels.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import plugdnn as dnn

SIZE = 224


def pixels(photo: Path) -> Any:
    """(1, 3, SIZE, SIZE), from 0 to 1."""
    image = ImageOps.fit(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"), (SIZE, SIZE))
    return np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255


def make(file: Path, photos: list[Path], name: str) -> None:
    import timm
    import torch

    import plugdnn.torch

    class Classifier(torch.nn.Module):
        """It normalises its input itself, so that the file is all that `run` needs to know."""

        def __init__(self) -> None:
            super().__init__()
            self.net = timm.create_model(name, pretrained=True)
            settings = self.net.pretrained_cfg
            self.mean, self.std = (torch.tensor(settings[k]).view(3, 1, 1) for k in ("mean", "std"))

        def forward(self, x: torch.Tensor) -> Any:
            return self.net((x - self.mean) / self.std).softmax(1)

    model = plugdnn.torch.export(Classifier().eval(), torch.zeros(2, 3, SIZE, SIZE))
    int8 = dnn.quantize(model, map(pixels, photos))
    print(int8.report)
    int8.save(file)
    classes = timm.data.ImageNetInfo()
    names = (classes.index_to_description(index) for index in range(classes.num_classes()))
    file.with_suffix(".classes").write_text("\n".join(names), "utf-8")


def run(file: Path, photos: list[Path], device: str) -> None:
    model = dnn.load(file, device)
    names = file.with_suffix(".classes").read_text("utf-8").splitlines()
    for photo in photos:
        (scores,) = model(pixels(photo))
        print(f"{photo.name}: {names[scores.argmax()]} ({scores.max():.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("verb", choices=["make", "run"])
    parser.add_argument("file", type=Path, help="the model's, which ends in .safetensors")
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="timm's, for ImageNet-1k")
    parser.add_argument("--device", default="cpu", help="to run on")
    args = parser.parse_args()
    if args.file.suffix != ".safetensors":  # A forgotten argument must not cost a photo.
        parser.error(f"the model's file must end in .safetensors; got {args.file}")
    try:
        if args.verb == "make":
            make(args.file, args.photos, args.model)
        else:
            run(args.file, args.photos, args.device)
    except (dnn.Error, OSError, ModuleNotFoundError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
