"""Every way to classify files, on 1, 100 and 10,000 images."""

import csv
import importlib.util
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import promea
from bench.baselines import eager
from bench.harness import create_agreement_check, get_round_options
from bench.processes import run_python
from bench.results import ROOT
from bench.test_commands import benchmark_commands, run_baseline_script, run_inference_command  # noqa: F401
from bench.workload import select_evenly
from promea.data.loading.image_decoding import load_resized_image
from promea.export.exporter import export_model

EXPORTED_BATCH_SIZE = 8
INT8 = "ONNX Runtime, int8"


@pytest.fixture(scope="module", params=[1, 100, 10_000])
def paths(request, workload, scale):
    """Symbolic links to the images, in one class directory so that the baseline script also finds them."""
    if request.param > 100 and scale.name != "full":
        pytest.skip("this runs at --scale full")
    count = scale.select_value(min(request.param, 10), request.param, request.param)
    directory = workload.scratch / f"serving-{count}" / workload.files.classes[0]
    directory.mkdir(parents=True)
    # `evaluate` would exclude the images that the model was trained on.
    target_paths = [
        path for path in workload.paths if not Path(path).is_relative_to(workload.source_directory)
    ]
    links = {
        directory / f"{index:05}{Path(path).suffix}": path
        for index, path in enumerate(select_evenly(target_paths, count))
    }
    for link, path in links.items():
        link.symlink_to(path)
    return list(map(str, links))


@pytest.fixture(scope="module")
def exported(workload, device):
    """The exported file of each format. They are timed only on a CPU."""
    formats = {"pt2": ("gate.pt2", None)}
    if importlib.util.find_spec("onnxruntime"):
        formats |= {"ONNX Runtime": ("gate.onnx", None), INT8: ("int8.onnx", workload.source_directory)}
    return {
        name: export_model(
            workload.run_directory, workload.scratch / file, alignment="gate", int8=images
        ).path
        for name, (file, images) in formats.items()
        if device.type == "cpu"
    }


def test_serving_in_process(run_benchmark, workload, device, paths, exported):
    size, model = workload.image_size, promea.load(workload.run_directory, device=str(device))
    network = workload.create_baseline_network(model.classifier.network).eval()

    @torch.inference_mode()
    def predict_with_baseline():
        preprocess = eager.create_preprocessing(size)
        if len(paths) > 1:
            return eager.predict_probabilities(network, paths, preprocess, device).amax(1)
        # A realistic baseline starts no DataLoader workers for one image.
        return network(eager.UnlabeledImages(paths, preprocess)[0][None].to(device)).softmax(1).amax(1)

    implementations = {
        "promea": lambda: torch.tensor(
            [prediction.confidence for prediction in model.predict(paths, "gate")]
        ),
        "stock fp32": predict_with_baseline,
    }
    for name in sorted(exported.keys() - {"pt2"}):
        from examples import serve_onnx

        options = serve_onnx.onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = serve_onnx.onnxruntime.InferenceSession(exported[name], options)
        implementations[name] = lambda session=session: torch.tensor(
            [confidence for _, confidence in serve_onnx.classify(session, paths, EXPORTED_BATCH_SIZE)]
        )
    if "pt2" in exported:
        module = torch.export.load(exported["pt2"]).module()

        def predict_with_pt2(batch):
            pixels = torch.stack([torch.from_numpy(load_resized_image(path, size)) for path in batch])
            return module(pixels)[0].amax(1)

        batches = list(itertools.batched(paths, EXPORTED_BATCH_SIZE))
        implementations["pt2"] = lambda: torch.cat([predict_with_pt2(batch) for batch in batches])

    def check(outputs):
        create_agreement_check(0.05, ignore=("stock fp32", INT8))(outputs)
        create_agreement_check(0.15, ignore=("stock fp32",))(outputs)
        unaligned = torch.tensor([prediction.confidence for prediction in model.predict(paths[:100], "off")])
        create_agreement_check(0.05)({"promea": unaligned, "stock fp32": outputs["stock fp32"][:100]})

    run_benchmark(
        "serving",
        {"size": size, "images": len(paths)},
        implementations,
        check=check,
        work={"images": len(paths)},
        notes=workload.notes,
        **get_round_options(len(paths), 3),
    )


def test_serving_from_memory(run_benchmark, workload, device, paths):
    """The input types of `predict` at the images' original size, against its fastest input type."""
    model = promea.load(workload.run_directory, device=str(device))
    distinct_images = [Image.open(path).convert("RGB") for path in paths[:100]]

    def convert_images(convert):
        return [convert(image) for image in distinct_images] * (len(paths) // len(distinct_images))

    inputs = {
        "promea": torch.from_numpy(
            np.stack(convert_images(lambda image: load_resized_image(image, workload.image_size)))
        ),
        "promea, PIL images": convert_images(lambda image: image),
        "promea, arrays": convert_images(np.array),
        "promea, float tensors": convert_images(
            lambda image: torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
        ),
    }
    run_benchmark(
        "serving from memory",
        {"size": workload.image_size, "images": len(paths)},
        {
            name: lambda images=images: torch.tensor(
                [prediction.confidence for prediction in model.predict(images, "gate")]
            )
            for name, images in inputs.items()
        },
        check=create_agreement_check(0.05),
        work={"images": len(paths)},
        notes=workload.notes,
        **get_round_options(len(paths), 3),
    )


def test_serving_as_a_command(benchmark_commands, run_baseline_script, workload, paths, exported):  # noqa: F811
    directory = Path(paths[0]).parents[1]
    commands = {
        "promea": lambda: run_inference_command(workload, "predict", directory),
        "stock fp32": lambda: run_baseline_script("predict", directory),
    }
    for name in sorted(exported.keys() - {"pt2"}):
        commands[name] = lambda name=name: run_python(ROOT / "examples/serve_onnx.py", exported[name], *paths)

    def check(outputs):
        for output in outputs.values():
            rows = csv.reader(output.replace("\t", ",").splitlines())
            assert [path for path, label, *_ in rows if label][-len(paths) :] == paths

    benchmark_commands(
        "serving command",
        {"size": workload.image_size, "images": len(paths)},
        commands,
        check=check,
        work={"images": len(paths)},
        rounds=2 if len(paths) <= 100 else 0,
    )


def test_evaluating_as_a_command(benchmark_commands, run_baseline_script, workload, paths):  # noqa: F811
    directory = Path(paths[0]).parents[1]
    commands = {
        "promea": lambda: run_inference_command(workload, "evaluate", directory, "--json"),
        "stock fp32": lambda: run_baseline_script("evaluate", directory),
    }

    def check(outputs):
        for output in outputs.values():
            assert [scores["images"] for scores in json.loads(output)["domains"].values()] == [len(paths)]

    benchmark_commands(
        "evaluating command",
        {"size": workload.image_size, "images": len(paths)},
        commands,
        check=check,
        work={"images": len(paths)},
        rounds=2 if len(paths) <= 100 else 0,
    )
