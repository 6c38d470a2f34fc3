"""Aligned inference in steady state."""

import torch

import promea
from bench.baselines import eager, upper_bound
from bench.harness import create_agreement_check
from bench.workload import repeat_call
from promea.data.loading.batch_decoding import decode_batches
from promea.runtime.compilation import should_compile
from promea.serving.inference import Inference

# promea runs as it would by default for a job of PACS's size.
JOB_IMAGE_COUNT = 10_000


def test_aligned_inference(run_benchmark, workload, device, scale):
    size, model = workload.image_size, promea.load(workload.run_directory, device=str(device))
    compiled = should_compile(model.runtime, device, JOB_IMAGE_COUNT * size**2)
    default_inference = Inference(model.classifier, model.hardware, "gate", compiled)
    batch_count = scale.select_value(1, 16 if device.type == "cuda" else 48, 48)
    paths = workload.sample_paths(batch_count * default_inference.batch_size)
    pixels = [
        batch.pixels for batch in decode_batches(paths, size, default_inference.batch_size, device, "pillow")
    ]
    network = workload.create_baseline_network(model.classifier.network).eval()
    baseline_paths = paths[: eager.INFERENCE_BATCH_SIZES[device.type]]
    inputs = torch.stack(list(eager.UnlabeledImages(baseline_paths, eager.create_preprocessing(size))))
    inputs = inputs.to(device)

    def create_memory_predictor(inference):
        return lambda: torch.cat([inference(batch) for batch in pixels]).amax(1)

    def predict_from_files():
        return torch.tensor(
            [prediction.confidence for prediction in model.stream(paths, "gate", JOB_IMAGE_COUNT)]
        )

    @torch.inference_mode()
    def run_baseline_step():
        return network(inputs).softmax(1)

    def check(outputs):
        create_agreement_check(0.05, ignore=("limit", "stock fp32"))(outputs)
        unaligned = Inference(model.classifier, model.hardware, "off")(pixels[0][: len(inputs)])
        create_agreement_check(0.05)(
            {"promea": unaligned, "stock fp32": outputs["stock fp32"][: len(unaligned)]}
        )

    # The CPU target includes decoding, and the GPU target starts from the device cache.
    if device.type == "cuda":
        implementations = {
            "promea": create_memory_predictor(default_inference),
            "promea, from files": predict_from_files,
        }
    else:
        implementations = {
            "promea": predict_from_files,
            "promea, from memory": create_memory_predictor(default_inference),
        }
    implementations["stock fp32"] = repeat_call(run_baseline_step, round(len(paths) / len(inputs)))
    toggled_inference = Inference(model.classifier, model.hardware, "gate", not compiled)
    implementations[f"promea, from memory, compile {'off' if compiled else 'on'}"] = create_memory_predictor(
        toggled_inference
    )
    bare_network = workload.create_baseline_network(model.classifier.network)
    implementations["limit"] = repeat_call(
        upper_bound.create_inference_step(
            bare_network, default_inference.batch_size, size, model.hardware.dtype
        ),
        batch_count,
    )
    run_benchmark(
        "aligned inference",
        {"size": size, "input": "device cache" if device.type == "cuda" else "files", "compile": "auto"},
        implementations,
        check=check,
        work={"images": len(paths)},
        rounds=3,
        warmup=0,
        notes=workload.notes,
    )
