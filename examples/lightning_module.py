"""Restyling on the device, and alignment at test time, in Lightning.

python examples/lightning_module.py DATA/photo DATA/sketch [--styles RUN_OR_FILE]
"""

from pathlib import Path

import lightning
import timm
import torch
import tyro
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import promea


class Classifier(lightning.LightningModule):
    def __init__(self, network: torch.nn.Module, styles: promea.StyleSet) -> None:
        super().__init__()
        normalization = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
        self.restyle = promea.Restyle(styles, p=0.5)
        self.normalize = v2.Normalize(*normalization)
        self.model = promea.Aligned(network, styles, "blend", normalisation=normalization)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = self.restyle(batch)
        return functional.cross_entropy(self.model(self.normalize(images), "off"), labels)

    def test_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", 100 * (self.model(self.normalize(images)).argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.002, momentum=0.9)


def main(
    source: Path,
    target: Path,
    /,
    styles: Path | None = None,
    backbone: str = "resnet18.tv_in1k",
    epochs: int = 5,
    size: int = 128,
    pretrained: bool = True,
) -> None:
    """Train on SOURCE and score on TARGET: two directories with the same classes."""
    torch.manual_seed(0)
    transform = v2.Compose([v2.Resize((size, size)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    train_set, test_set = ImageFolder(source, transform), ImageFolder(target, transform)
    if test_set.classes != train_set.classes:
        raise SystemExit(f"{target} has the classes {test_set.classes}, expected {train_set.classes}")
    if styles is None:
        style_set = promea.StyleSet.from_words(["sketch", "cartoon", "painting", "statue"], images=source)
    else:
        style_set = promea.StyleSet.load(styles)

    network = timm.create_model(backbone, pretrained, num_classes=len(train_set.classes))
    module = Classifier(network, style_set)
    trainer = lightning.Trainer(max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(module, DataLoader(train_set, batch_size=32, shuffle=True, drop_last=len(train_set) > 32))
    (scores,) = trainer.test(module, DataLoader(test_set, batch_size=64), verbose=False)
    print(f"alignment blend: {scores['accuracy']:.1f}%")


if __name__ == "__main__":
    tyro.cli(main)
