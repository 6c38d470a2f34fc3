"""Helpers that several test directories share."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
TINY_SETTINGS = {
    "source": "photo",
    "backbone": "test_resnet",
    "weights": "random",
    "image_size": 32,
    "batch_size": 12,
    "steps": 6,
    "device": "cpu",
}


def write_styles(path):
    from promea.data.shapes_dataset import OUTLINES
    from promea.prompts.styles import Styles

    vectors = 0.7 * torch.randn(1 + len(OUTLINES), 3, 12, generator=torch.Generator().manual_seed(0))
    Styles(["one", "two", "three"], vectors[0], vectors[1:]).save(path, list(OUTLINES), "image")
    return path


def build_method(data, settings, method_type=None):
    """Return a method on its device, as `promea.train` would build it."""
    from promea.config.settings import TrainConfig, parse_config, parse_with_runtime
    from promea.data.source_domain import find_source, open_source
    from promea.engine.resolved_config import resolve_config
    from promea.methods.base import Task
    from promea.models.network import create_network
    from promea.runtime.device import create_device_context

    settings, runtime = parse_with_runtime(settings, TrainConfig)
    hardware = create_device_context(runtime)
    files = find_source(data, settings)
    config = resolve_config(dataclasses.replace(settings, options={}) if method_type else settings, files)
    method_type, recipe = method_type or config.method_type, config.recipe
    torch.manual_seed(settings.seed)
    network = create_network(recipe.backbone, len(files.classes), recipe.image_size, settings.weights)
    source = open_source(files, recipe.image_size, False, runtime, hardware, resize=recipe.resize)
    task = Task(source, settings, recipe, hardware)
    options = parse_config(method_type.options_type, settings.options, "option")
    return method_type(network, task, options).to(hardware.device)


def get_first_batch(method, count=12):
    source = method.task.source
    indices = source.sample_indices(count)
    pixels = next(source.iterate_batches(indices, count))
    return pixels, torch.from_numpy(source.labels[indices]).to(pixels.device)


def create_step_inputs(method, count=12):
    """Return the arguments of `TrainStep.__call__` that follow the step index."""
    pixels, labels = get_first_batch(method, count)
    indices = method.task.source.sample_indices(count)
    return pixels, labels, torch.zeros_like(labels), indices, precompute_one_step(method, pixels)


def precompute_one_step(method, pixels):
    precompute = method.get_precompute_function(len(pixels))
    return {name: tensor[0] for name, tensor in precompute(pixels[None]).items()} if precompute else {}


def to_cli_arguments(settings):
    """Convert settings to command-line arguments."""
    arguments = []
    for name, value in settings.items():
        arguments += [
            f"--{name.replace('_', '-')}",
            *map(str, value if isinstance(value, tuple) else [value]),
        ]
    return arguments


def start_python(code, *arguments, **options):
    """Start Python where it imports the same promea as the tests."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    )


def read_weights(run):
    return (Path(run) / "model.safetensors").read_bytes()
