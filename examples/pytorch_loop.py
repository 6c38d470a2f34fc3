"""Restyling and alignment in a plain PyTorch loop.

python examples/pytorch_loop.py DATA/photo DATA/sketch [--styles RUN_OR_FILE]
"""

from pathlib import Path

import timm
import torch
import tyro
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

import promea

NORMALIZATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STYLE_NAMES = ["sketch", "cartoon", "painting", "statue"]


def main(
    source: Path,
    target: Path,
    /,
    styles: Path | None = None,
    epochs: int = 5,
    size: int = 128,
    pretrained: bool = True,
) -> None:
    """Train on SOURCE and score on TARGET: two directories with the same classes."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transform = v2.Compose([v2.Resize((size, size)), v2.PILToTensor()])
    train_set, test_set = (datasets.ImageFolder(directory, transform) for directory in (source, target))
    if train_set.classes != test_set.classes:  # ImageFolder numbers classes by position
        raise SystemExit(f"{target} has the classes {test_set.classes}, expected {train_set.classes}")
    loader = DataLoader(train_set, batch_size=32, shuffle=True, drop_last=len(train_set) > 32)

    # Style names need CLIP, once. A run or a styles file does not.
    restyle = promea.Restyle(styles or STYLE_NAMES, p=0.5)
    normalize = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(*NORMALIZATION)])

    model = timm.create_model("resnet18.tv_in1k", pretrained, num_classes=len(train_set.classes))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.002, momentum=0.9)
    for _ in range(epochs):
        for images, labels in loader:
            logits = model(normalize(restyle(images.to(device))))
            functional.cross_entropy(logits, labels.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()

    aligned = promea.Aligned(model, restyle.styles, normalisation=NORMALIZATION).eval()
    aligned.calibrate_gate(normalize(images) for images, _ in loader)
    for mode in ("off", "gate", "blend"):
        with torch.no_grad():
            correct_count = sum(
                int((aligned(normalize(images.to(device)), mode).argmax(1).cpu() == labels).sum())
                for images, labels in DataLoader(test_set, batch_size=64)
            )
        print(f"alignment {mode}: {100 * correct_count / len(test_set):.1f}%")


if __name__ == "__main__":
    tyro.cli(main)
