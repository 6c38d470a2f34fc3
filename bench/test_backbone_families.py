"""Training and prediction from files with a convolutional network and two transformers."""

import pytest
import torch
from torchvision.datasets import ImageFolder

from bench.baselines import eager, tuned, upper_bound
from bench.harness import check_finite_losses, create_agreement_check
from bench.workload import repeat_call
from promea.data.loading.batch_decoding import decode_batches
from promea.models.transformer_blocks import run_blocks
from promea.runtime.allocator import retain_heap_memory
from promea.runtime.compilation import should_compile
from promea.serving.inference import Inference

BACKBONES = {
    "resnet18": "resnet18.tv_in1k",
    "clip": "vit_base_patch32_clip_quickgelu_224.openai",
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
}
parametrize_backbone = pytest.mark.parametrize("backbone", BACKBONES)


@pytest.fixture
def settings(workload, backbone):
    # 224 is the smallest multiple of both patch sizes.
    return {
        "backbone": BACKBONES[backbone],
        "image_size": workload.image_size if backbone == "resnet18" else 224,
    }


@parametrize_backbone
def test_training(run_benchmark, workload, device, scale, backbone, settings):
    """All implementations train the full backbone."""
    batch_size, size = 4 if scale.name == "smoke" else eager.TRAINING_BATCH_SIZE, settings["image_size"]
    settings |= {"batch_size": batch_size}
    erm = workload.create_training_step(method="erm", **settings)
    network, dtype = erm.method.network, workload.hardware.dtype
    files = ImageFolder(workload.source_directory, eager.create_augmentation(size))
    steps = {
        "promea": erm,
        "stock ERM": eager.create_erm_step(
            workload.create_baseline_network(network), files, device, batch_size
        ),
    }
    if backbone == "resnet18":
        steps["promea-plus"] = workload.create_training_step(method="promea-plus", **settings)
    if scale.name == "full" or (scale.name == "default" and device.type == "cuda"):
        steps["promea, compile on"] = workload.create_training_step(method="erm", compile="on", **settings)
        steps["tuned ERM"] = tuned.create_erm_step(
            workload.create_baseline_network(network), files, device, dtype
        )
        steps["limit"] = upper_bound.create_training_step(
            workload.create_baseline_network(network), batch_size, size, dtype
        )
    # On a GPU, the first call includes every graph's capture, and a call drains a DataLoader's prefetch.
    step_count = 96 if device.type == "cuda" else scale.select_value(1, 8 if backbone == "resnet18" else 1, 8)

    with retain_heap_memory():
        run_benchmark(
            "training",
            {"backbone": backbone, "size": size},
            {name: repeat_call(step, step_count) for name, step in steps.items()},
            check=check_finite_losses,
            work={"views": batch_size * step_count},
            rounds=3,
            warmup=0,
            notes=workload.notes,
        )


def test_default_step(run_benchmark, workload, device, scale):
    """A step of `promea-plus` on DINOv2's cached features, against its trainable blocks and AdamW alone."""
    settings = {
        "backbone": BACKBONES["dinov2"],
        "image_size": scale.select_value(56, 224, 224),
        "batch_size": 16,
    }
    options = {"cached_views": 3, "cached_images": 16, "styles": 0}
    step = workload.create_training_step(
        method="promea-plus", freeze=0.75, optimizer="adamw", options=options, **settings
    )
    method, backbone = step.method, step.method.network.backbone
    tokens = method.outputs[:, 0, :-1].float()
    optimizer = torch.optim.AdamW([x for x in backbone.parameters() if x.requires_grad], 0.0, fused=True)

    def run_bare_step():
        with workload.hardware.use_training_kernels(False, backbone):
            loss = run_blocks(backbone, tokens, method.frozen_count, True).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    with retain_heap_memory():
        run_benchmark(
            "default step",
            {"backbone": "dinov2", "size": settings["image_size"]},
            {"promea": step, "bare backbone": run_bare_step},
            check=check_finite_losses,
            work={"views": len(tokens)},
            notes=workload.notes,
        )


@parametrize_backbone
def test_prediction(run_benchmark, workload, device, scale, backbone, settings, tmp_path):
    """No implementation aligns. `promea, from memory` and `limit` start from pixels on the device."""
    size, dtype = settings["image_size"], workload.hardware.dtype
    model = workload.train_model(tmp_path, workload.create_settings(method="erm", steps=1, **settings))
    paths = workload.sample_paths(scale.select_value(4, 8192 if device.type == "cuda" else 128, 8192), ".jpg")
    compiled = should_compile(model.runtime, device, len(paths) * size**2)
    inference = Inference(model.classifier, model.hardware, "off", compiled)
    batches = [batch.pixels for batch in decode_batches(paths, size, inference.batch_size, device)]

    def create_memory_predictor(inference):
        return lambda: torch.cat([inference(pixels) for pixels in batches]).amax(1)

    def copy_network():
        return workload.create_baseline_network(model.classifier.network)

    network, preprocess = copy_network(), eager.create_preprocessing(size, model.classifier.network.encoding)
    implementations = {
        "promea": lambda: torch.tensor([row.confidence for row in model.predict(paths)]),
        "promea, from memory": create_memory_predictor(inference),
        "stock fp32": lambda: eager.predict_probabilities(network, paths, preprocess, device).amax(1),
    }
    if scale.name != "smoke":
        toggled_inference = Inference(model.classifier, model.hardware, "off", not compiled)
        implementations[f"promea, from memory, compile {'off' if compiled else 'on'}"] = (
            create_memory_predictor(toggled_inference)
        )
        implementations["tuned"] = tuned.create_predictor(
            copy_network(), eager.UnlabeledImages(paths, preprocess), device, dtype
        )
        bare_step = upper_bound.create_inference_step(copy_network(), inference.batch_size, size, dtype)
        implementations["limit"] = repeat_call(bare_step, len(batches))
    run_benchmark(
        "prediction",
        {"backbone": backbone, "size": size},
        implementations,
        check=create_agreement_check(0.05),
        work={"images": len(paths)},
        rounds=3,
        warmup=0,
        notes=workload.notes,
    )
