"""The loops of DomainBed and Dassl ("stock" in the results): fp32, eager, per-image transforms.

python -m bench.baselines.eager train|evaluate|predict DIRECTORY... --weights FILE
"""

import argparse
import csv
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, RandomSampler, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.models import resnet18

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NUM_CORES = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
TRAINING_BATCH_SIZE = 32
INFERENCE_BATCH_SIZES = {"cpu": 16, "cuda": 256}
# Workers restart in each epoch, which must not cost more on a small dataset than on a PACS domain.
MIN_EPOCH_SIZE = 2048


class UnlabeledImages(Dataset):
    """Unlabeled files, or images that are already decoded."""

    def __init__(self, sources: list[Any], transform: Callable[[Any], Tensor]) -> None:
        self.sources, self.transform = sources, transform

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> Tensor:
        source = self.sources[index]
        return self.transform(default_loader(source) if isinstance(source, str) else source)


def create_augmentation(image_size: int, normalize: bool = True) -> transforms.Compose:
    steps = [
        transforms.RandomResizedCrop(image_size, scale=(0.8, 1.0)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.RandomGrayscale(0.1),
        transforms.ToTensor(),
    ]
    return transforms.Compose([*steps, transforms.Normalize(MEAN, STD)] if normalize else steps)


def create_preprocessing(image_size: int, normalization: Tensor | None = None) -> transforms.Compose:
    """`normalization` is a promea network's (3, 4) `encoding` matrix. The default is ImageNet's."""
    mean, std = list(MEAN), list(STD)
    if normalization is not None:
        mean, std = (
            (-normalization[:, 3] / normalization.diagonal()).tolist(),
            (1 / normalization.diagonal()).tolist(),
        )
    steps = [
        transforms.Resize((image_size, image_size)),
        transforms.ToTensor(),
        transforms.Normalize(mean, std),
    ]
    return transforms.Compose(steps)


def create_loader(images: Dataset, batch_size: int, device: torch.device, **options: Any) -> DataLoader:
    # On a CPU, the workers share their cores with the network.
    defaults: dict[str, Any] = {"num_workers": NUM_CORES if device.type == "cuda" else max(1, NUM_CORES // 2)}
    # Python 3.14's default, forkserver, would import torch again in every worker.
    defaults["multiprocessing_context"] = "fork"
    return DataLoader(images, batch_size, pin_memory=device.type == "cuda", **defaults | options)


def cycle_batches(
    images: Any, batch_size: int, device: torch.device, persistent: bool = False
) -> Iterator[list[Tensor]]:
    sampler = RandomSampler(images, num_samples=max(len(images), MIN_EPOCH_SIZE))
    epoch = create_loader(
        images, batch_size, device, sampler=sampler, drop_last=True, persistent_workers=persistent
    )
    while True:
        for batch in epoch:
            yield [tensor.to(device, non_blocking=True) for tensor in batch]


def create_network(weights: dict[str, Tensor], device: torch.device) -> nn.Module:
    with torch.device("meta"):
        model = resnet18(num_classes=len(weights["fc.bias"]))
    model.load_state_dict(
        {name: tensor.contiguous().clone() for name, tensor in weights.items()}, assign=True
    )
    return model.to(device)


def create_erm_step(
    model: nn.Module, images: Dataset, device: torch.device, batch_size: int = TRAINING_BATCH_SIZE
) -> Callable[[], Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=5e-4)
    batches = cycle_batches(images, batch_size, device)

    def run_step() -> Tensor:
        inputs, labels = next(batches)
        loss = functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run_step


@torch.inference_mode()
def predict_probabilities(
    model: nn.Module, paths: list[str], transform: Callable[[Any], Tensor], device: torch.device
) -> Tensor:
    model.eval()
    batches = create_loader(UnlabeledImages(paths, transform), INFERENCE_BATCH_SIZES[device.type], device)
    return torch.cat([model(batch.to(device, non_blocking=True)).softmax(1) for batch in batches]).cpu()


def evaluate_samples(
    model: nn.Module, samples: list[tuple[str, int]], image_size: int, device: torch.device
) -> dict:
    paths, labels = zip(*samples, strict=True)
    is_correct = predict_probabilities(model, list(paths), create_preprocessing(image_size), device).argmax(
        1
    ) == torch.tensor(labels)
    return {"images": len(is_correct), "accuracy": 100 * is_correct.float().mean().item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "evaluate", "predict"])
    parser.add_argument("directories", nargs="+", type=Path, help="domains, each a directory of classes")
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", type=Path, default="trained.pt")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    image_size, device = options.image_size, options.device
    model = create_network(torch.load(options.weights, weights_only=True), device)
    domains = {
        directory.name: ImageFolder(directory, create_augmentation(image_size))
        for directory in options.directories
    }

    if options.command == "train":
        [source] = domains.values()
        training, validation = random_split(source, [0.9, 0.1])
        step = create_erm_step(model, training, device)
        for _ in range(options.steps):
            step()
        print(
            evaluate_samples(
                model, [source.samples[index] for index in validation.indices], image_size, device
            )
        )
        torch.save(model.state_dict(), options.out)
    elif options.command == "evaluate":
        scores = {
            name: evaluate_samples(model, domain.samples, image_size, device)
            for name, domain in domains.items()
        }
        print(json.dumps({"domains": scores}))
    else:
        paths = [path for domain in domains.values() for path, _ in domain.samples]
        confidences, labels = predict_probabilities(
            model, paths, create_preprocessing(image_size), device
        ).max(1)
        rows = zip(paths, labels.tolist(), confidences.tolist(), strict=True)
        csv.writer(sys.stdout).writerows([("path", "label", "confidence"), *rows])


if __name__ == "__main__":
    main()
