"""The text encoder, the `paper` step, and training from files."""

import pytest
import torch
from torchvision.datasets import ImageFolder

from bench.baselines import eager, research, upper_bound
from bench.harness import check_finite_losses, create_agreement_check
from bench.workload import repeat_call
from promea.methods.base import Batch
from promea.runtime.allocator import retain_heap_memory


@pytest.fixture(autouse=True)
def training_allocator():
    """The setting is process-wide, so the baselines also benefit from it."""
    with retain_heap_memory():
        yield


def get_steps_per_call(device, cpu_step_count):
    """On a GPU, enough to drain what a DataLoader prefetched while other implementations ran."""
    return 100 if device.type == "cuda" else cpu_step_count


def check_same_loss(workload):
    """Assert that promea and both research baselines have the same loss and gradients in float32."""
    method, _ = workload.create_method(recipe="paper", precision="fp32")
    source, device, batch_size = method.task.source, workload.device, 4
    indices = source.sample_indices(batch_size)
    pixels = next(source.iterate_batches(indices, batch_size))
    labels = torch.as_tensor(source.labels[indices], device=device)
    # The research baseline has no eps, so noise keeps every frequency well above it.
    pixels = pixels // 2 + torch.randint_like(pixels, 128)
    random = method.draw(batch_size)
    identity_augmentation = (
        torch.eye(rows, rows + 1, device=device).repeat(batch_size, 1, 1) for rows in (2, 3)
    )

    def append_gradients(loss, head, prompts):
        context = [parameter for name, parameter in prompts.named_parameters() if name.endswith("shared")]
        return [loss, *torch.autograd.grad(loss, [head.weight, *context])]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        [update] = method.updates(method.phase(99, 100))
        loss = update.loss(Batch(pixels, labels, *identity_augmentation, random, torch.zeros_like(labels)))
        outputs = {"promea": append_gradients(loss, method.network.head, method.styles)}
        for name in ("plain", "tuned"):
            model = workload.create_research_model(method.network, tuned=name == "tuned")
            loss = model(
                pixels.permute(0, 3, 1, 2) / 255, labels, random["styles"][:, 0], random["noise"][:, 0]
            )
            outputs[name] = append_gradients(loss, model.network.fc, model.prompts)
    create_agreement_check(1e-3)({name: output[0] for name, output in outputs.items()})
    # The gradients pass through clamps and ReLUs, which rounding switches on and off.
    create_agreement_check(0.1)(outputs)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_text_tower(run_benchmark, workload, device, backward):
    context = workload.create_method(recipe="paper")[0].styles.context
    prompts = workload.create_research_prompts().to(device)
    classes = torch.arange(len(workload.files.classes), device=device)

    def encode_packed():
        source, styles, by_class = context(classes)
        return torch.cat([styles, source[None], by_class.flatten(0, 1)])

    def create_implementation(encode, module, dtype):
        def run_encoder():
            with torch.set_grad_enabled(backward), upper_bound.autocast(device, dtype):
                embeddings = encode()
            if backward:
                torch.autograd.grad(embeddings.square().sum(), [module.shared, module.specific])
            return embeddings

        return run_encoder

    implementations = {
        "promea": create_implementation(encode_packed, context, workload.hardware.dtype),
        "open_clip": create_implementation(prompts.encode_prompts, prompts, torch.float32),
    }
    if workload.hardware.dtype == torch.bfloat16:
        implementations["open_clip bf16"] = create_implementation(
            prompts.encode_prompts, prompts, torch.bfloat16
        )
    run_benchmark(
        "text tower",
        {"backward": backward},
        implementations,
        check=create_agreement_check(0.05),
        work={"prompts": len(prompts.end_indices)},
        rounds=2,
        warmup=0,
        notes=workload.notes,
    )


def test_paper_step(run_benchmark, workload, device):
    check_same_loss(workload)
    train_step = workload.create_training_step(recipe="paper")
    network, dtype, views = train_step.method.network, workload.hardware.dtype, 3 * train_step.batch_size

    def create_research_step(dtype, tuned):
        model = workload.create_research_model(network, tuned)
        return research.create_training_step(
            model, workload.source_directory, len(workload.style_names), train_step.batch_size, dtype
        )

    toggled = "off" if train_step.train_step.compiler.enabled else "on"
    steps = {
        "promea": train_step,
        "plain": create_research_step(torch.float32, tuned=False),
        f"promea, compile {toggled}": workload.create_training_step(recipe="paper", compile=toggled),
        "tuned": create_research_step(dtype, tuned=True),
        "limit": upper_bound.create_training_step(
            workload.create_baseline_network(network), views, workload.image_size, dtype
        ),
    }
    step_count = get_steps_per_call(device, cpu_step_count=1)
    run_benchmark(
        "paper step",
        {"size": workload.image_size, "prompts": "learned", "compile": "auto"},
        {name: repeat_call(step, step_count) for name, step in steps.items()},
        check=check_finite_losses,
        work={"views": views * step_count},
        rounds=3,
        warmup=0,
        notes=workload.notes,
    )


def test_training_from_files(run_benchmark, workload, device, scale):
    """The default recipe. Five steps include one update of the prompts."""
    train_step = workload.create_training_step(batch_size=eager.TRAINING_BATCH_SIZE)
    assert train_step.batch_size * train_step.method.views_per_image() == pytest.approx(
        eager.TRAINING_BATCH_SIZE
    )
    network, size = train_step.method.network, workload.image_size
    files = ImageFolder(workload.source_directory, eager.create_augmentation(size))
    steps = {
        "promea": train_step,
        "stock ERM": eager.create_erm_step(workload.create_baseline_network(network), files, device),
        "limit": upper_bound.create_training_step(
            workload.create_baseline_network(network), train_step.batch_size, size, workload.hardware.dtype
        ),
    }
    if scale.name != "default":
        steps["promea, ERM"] = workload.create_training_step(method="erm", batch_size=train_step.batch_size)
        steps["promea, streaming"] = workload.create_training_step(
            memory_gb=0.001, batch_size=train_step.batch_size
        )
    step_count = get_steps_per_call(device, cpu_step_count=5)
    run_benchmark(
        "training from files",
        {"size": size, "prompts": "learned"},
        {name: repeat_call(step, step_count) for name, step in steps.items()},
        check=check_finite_losses,
        work={"views": train_step.batch_size * step_count},
        rounds=3,
        warmup=0,
        notes=workload.notes,
    )
