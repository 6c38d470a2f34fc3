"""The data, weights and models that the cases share."""

import copy
import itertools
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import promea
from bench import synthetic_data
from bench.baselines import eager, research
from bench.harness import Scale
from bench.results import Record
from promea.config.recipes import Recipe
from promea.config.settings import RuntimeConfig, TrainConfig, parse_with_runtime
from promea.data.augmentation import Augmentation
from promea.data.class_names import format_prompt_names
from promea.data.layouts.detection import read_data
from promea.data.layouts.file_search import find_images
from promea.data.source_domain import find_source, open_source
from promea.engine.batches import iterate_step_inputs
from promea.engine.calibration import count_reference_images
from promea.engine.resolved_config import resolve_config
from promea.engine.run import create_trainer
from promea.engine.run_directory import RunDirectory
from promea.formats.model import ReferenceRecord
from promea.methods.base import Method, Task
from promea.models.classifier import Classifier
from promea.models.network import Network, create_network
from promea.models.reference import SourceReference
from promea.prompts.amplitude import COORDINATE_COUNT
from promea.runtime.device import create_device_context
from promea.runtime.distributed import SINGLE_PROCESS


class Workload:
    """Without `use_pretrained`, CLIP and the backbones have random weights, which take the same time."""

    def __init__(
        self,
        data: Path | None,
        image_size: int | None,
        use_pretrained: bool,
        device: torch.device,
        scale: Scale,
        scratch: Path,
    ) -> None:
        self.use_pretrained, self.device, self.scratch = use_pretrained, device, scratch
        self.hardware = create_device_context(RuntimeConfig(device=str(device)))
        self.image_size = image_size or scale.select_value(64, 224, 224)
        self.style_names = synthetic_data.STYLES[: scale.select_value(2, 8, 8)]
        self.data_name = data.resolve().name if data else "generated"
        self.data = data.resolve() if data else self._generate_dataset(scale)
        domains = read_data(self.data, None).domain_names
        self.source = "photo" if "photo" in domains else domains[0]
        self.files = find_source(self.data, TrainConfig(source=self.source))
        self.source_directory = Path(self.files.paths[0]).parents[1]
        self.domain_directories = [self.source_directory.with_name(name) for name in domains]
        if not all(directory.is_dir() for directory in self.domain_directories):
            raise ValueError(f"the baselines need --data in the layout DOMAIN/CLASS/IMAGE, but {data} is not")
        self.paths = list(find_images(self.domain_directories))
        # These replace the estimated Jacobian, whose values do not affect a step's cost.
        self.directions = torch.randn(COORDINATE_COUNT, 512, generator=torch.Generator().manual_seed(0))

    @property
    def notes(self) -> Record:
        models = "pretrained" if self.use_pretrained else "random weights"
        return {"data": self.data_name, "models": models, "dtype": self.hardware.arithmetic}

    def train_model(self, directory: Path, settings: dict[str, Any]) -> promea.Model:
        """A random reference with the temperature 1 costs the same, and keeps the baselines in agreement."""

        def attach_reference(classifier: Classifier, *_: object) -> None:
            class_count, feature_count = classifier.network.head.weight.shape
            config = ReferenceRecord(
                class_frequencies=(1 / class_count,) * class_count,
                held_out_images=0,
                held_out_accuracy=None,
                restyled_accuracy=None,
            )
            labels = torch.arange(count_reference_images(class_count)) % class_count
            classifier.reference = SourceReference(config, torch.randn(len(labels), feature_count), labels)

        with mock.patch("promea.engine.run.calibrate_classifier", attach_reference):
            return promea.train(self.data, directory, **settings)

    def create_settings(self, **overrides: Any) -> dict[str, Any]:
        """Return keyword arguments of `promea.train`."""
        settings: dict[str, Any] = {
            "method": "promea",
            "source": self.source,
            "image_size": self.image_size,
            "device": str(self.device),
            "styles": self.style_names,
        } | overrides
        if not self.use_pretrained:
            settings["weights"] = self.create_random_weights(settings.get("backbone", Recipe.backbone))
            if settings["method"].startswith("promea") and settings["styles"]:
                settings["clip_weights"] = self.clip_weights
        return settings

    def create_random_weights(self, backbone: str) -> str:
        """Return a weights file, which promea-plus treats as pretrained weights."""
        path = self.scratch / f"{backbone}.safetensors"
        if not path.exists():
            save_file(timm.create_model(backbone).state_dict(), path)
        return str(path)

    @cached_property
    def clip_weights(self) -> str:
        if self.use_pretrained:
            return TrainConfig.clip_weights
        import open_clip

        path = self.scratch / "clip.safetensors"
        save_file(open_clip.create_model(TrainConfig.clip).half().state_dict(), path)
        return str(path)

    def sample_paths(self, count: int, suffixes: tuple[str, ...] | str = "") -> list[str]:
        return select_evenly([path for path in self.paths if path.lower().endswith(suffixes)], count)

    @cached_property
    def prepared_styles(self) -> Path:
        path = self.scratch / "styles.safetensors"
        synthetic_data.create_random_styles(self.style_names, self.files.classes).save(
            path, self.files.classes, "image"
        )
        return path

    @cached_property
    def run_directory(self) -> Path:
        """A saved ProMEA model after one step, which is as fast to serve as a trained one."""
        settings = self.create_settings(steps=1, styles=(), prepared_styles=self.prepared_styles)
        self.train_model(self.scratch / "run", settings)
        return self.scratch / "run"

    def create_method(self, **overrides: Any) -> tuple[Method, RuntimeConfig]:
        settings, runtime = parse_with_runtime(self.create_settings(**overrides), TrainConfig)
        config = resolve_config(settings, self.files)
        hardware, recipe = create_device_context(runtime), config.recipe
        network = create_network(
            recipe.backbone, len(self.files.classes), recipe.image_size, settings.weights
        )
        task = Task(
            open_source(self.files, recipe.image_size, False, runtime, hardware), settings, recipe, hardware
        )
        with mock.patch("promea.prompts.preparation.estimate_jacobian", return_value=self.directions):
            return config.method_type.create(network, task, config.options).to(hardware.device), runtime

    def create_training_step(self, **overrides: Any) -> "TrainingStep":
        method, runtime = self.create_method(**overrides)
        return TrainingStep(method, runtime, self.scratch / "unused")

    def create_baseline_network(self, network: Network) -> nn.Module:
        """Copy the weights of `network` into torchvision's ResNet-18, or else timm's unmodified model."""
        torch.backends.cudnn.benchmark = True
        if not hasattr(network.backbone, "layer4"):
            return copy.deepcopy(nn.Sequential(network.backbone, network.head)).requires_grad_()
        return eager.create_network(
            network.backbone.state_dict() | network.head.state_dict(prefix="fc."), self.device
        )

    def create_research_prompts(self) -> nn.Module:
        classes = format_prompt_names(self.files.classes)
        return research.Prompts(self.style_names, classes, self.directions, self.clip_weights)

    def create_research_model(self, network: Network, tuned: bool) -> research.Promea:
        model = research.Promea(
            self.create_baseline_network(network), self.create_research_prompts(), self.image_size, tuned
        )
        return model.to(self.device)

    def _generate_dataset(self, scale: Scale) -> Path:
        count = scale.select_value(24, 700, 2800) * (4 if self.device.type == "cuda" else 1)
        classes = synthetic_data.CLASSES[: scale.select_value(2, 7, 7)]
        size = scale.select_value(70, 227, 227)
        synthetic_data.write_domain(self.scratch / "data" / "photo", count, size, ".jpg", classes)
        synthetic_data.write_domain(self.scratch / "data" / "sketch", count // 2, size, ".png", classes)
        return self.scratch / "data"


class TrainingStep:
    """Runs the steps after warm-up, with the trainer and the input pipeline of `promea train`."""

    def __init__(self, method: Method, runtime: RuntimeConfig, directory: Path) -> None:
        trainer = create_trainer(method, Augmentation(), RunDirectory(directory), runtime)
        self.method, self.train_step, self.batch_size = method, trainer.train_step, trainer.images_per_step
        self._step_indices = itertools.cycle(
            range(self.train_step.total_steps // 2, self.train_step.total_steps)
        )
        self._inputs = iterate_step_inputs(method, self.batch_size, range(10**9), SINGLE_PROCESS)

    def __call__(self) -> Tensor:
        with self.method.task.hardware.use_device():
            return self.train_step(next(self._step_indices), *next(self._inputs))


def select_evenly(paths: list[str], count: int) -> list[str]:
    """Return `count` evenly spaced `paths`, with repetition if there are too few."""
    return list(itertools.islice(itertools.cycle(paths[:: max(1, len(paths) // count)]), count))


def repeat_call(step: Callable[[], Any], count: int) -> Callable[[], Any]:
    def call_repeatedly() -> Any:
        for _ in range(count - 1):
            step()
        return step()

    return call_repeatedly
