"""`predict` from files against OpenVINO and ONNX Runtime, which serve the ONNX file in another process."""

import csv
import json
import subprocess
from contextlib import ExitStack

import pytest
import torch

import promea
from bench.baselines import runtimes
from bench.processes import run_python
from bench.test_backbone_families import BACKBONES

# The kernels were not tuned on the last two.
MODELS = {name: (backbone, 224) for name, backbone in BACKBONES.items()} | {
    "resnet50": ("resnet50.tv_in1k", 160),
    "deit-tiny": ("deit_tiny_patch16_224.fb_in1k", 192),
}
CALIBRATION_IMAGE_COUNT = 32
# For throughput. Each runtime is timed with both, and the report compares with the fastest.
BATCH_SIZES = (1, 4)


class ServedModel:
    def __init__(self, name, workload, python, directory):
        self.name, self.workload, self.python, self.directory = name, workload, python, directory
        backbone, self.size = MODELS[name]
        # Two steps leave the fitted head intact, so that the labels are those of a useful model.
        settings = workload.create_settings(
            method="erm", backbone=backbone, image_size=self.size, steps=2, batch_size=4, head_init="probe"
        )
        self.run = directory / "run"
        workload.train_model(self.run, settings)
        self.onnx_path = promea.export_model(self.run, directory / "model.onnx").path

    def build_command(self, runtime, path, *options):
        return [self.python, runtimes.__file__, runtime, str(path), f"--size={self.size}", *options]

    def quantize_files(self):
        """Return each runtime's int8 file, calibrated on images that are not timed."""
        paths = self.workload.sample_paths(CALIBRATION_IMAGE_COUNT + 1)[1:]
        files = {"openvino": self.directory / "int8.xml", "onnxruntime": self.directory / "int8.onnx"}
        command = self.build_command("openvino", self.onnx_path, f"--quantize-to={files['openvino']}")
        subprocess.run(command, input=json.dumps(paths), text=True, check=True, capture_output=True)
        (images := self.directory / "calibration").mkdir()
        for index, path in enumerate(paths):
            (images / f"{index}.{path.rpartition('.')[2]}").symlink_to(path)
        promea.export_model(self.run, files["onnxruntime"], int8=images)
        return files


@pytest.fixture(scope="module", params=MODELS)
def served_model(request, pytestconfig, workload, device, tmp_path_factory):
    python = pytestconfig.getoption("--runtime-python")
    if python is None or device.type != "cpu":
        pytest.skip("needs --runtime-python and a CPU")
    return ServedModel(request.param, workload, python, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def start_runtime(served_model):
    def start_process(runtime, path, paths, *options):
        command = served_model.build_command(runtime, path, *options)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

        def predict_probabilities(paths=paths):
            print(json.dumps(paths), file=process.stdin, flush=True)
            return torch.tensor(json.loads(process.stdout.readline()))

        predict_probabilities(paths[:1])  # waits until the model is loaded
        return predict_probabilities

    with ExitStack() as stack:
        yield start_process


@pytest.mark.parametrize("image_count", [1, 100, 10_000])
def test_loaded_model(run_benchmark, served_model, start_runtime, workload, scale, image_count):
    """One image is timed in the runtimes' latency mode, and more in their throughput mode."""
    if image_count > scale.select_value(1, 100, 10_000):
        pytest.skip("needs a larger --scale")
    model, paths = promea.load(served_model.run), workload.sample_paths(image_count)
    hint = "--hint=latency" if image_count == 1 else "--hint=throughput"

    def predict_probabilities():
        rows = (dict(row.top) for row in model.predict(paths, top_k=len(model.classes)))
        return torch.tensor([[row[name] for name in model.classes] for row in rows])

    implementations = {"promea": predict_probabilities}
    int8_files = served_model.quantize_files() if image_count == 100 else {}
    for runtime, title in (("openvino", "OpenVINO"), ("onnxruntime", "ONNX Runtime")):
        for size in BATCH_SIZES if image_count > 1 else (1,):
            options = paths, hint, f"--batch-size={size}"
            implementations[f"{title}, batch {size}"] = start_runtime(
                runtime, served_model.onnx_path, *options
            )
        if int8_files:
            implementations[f"{title}, int8"] = start_runtime(runtime, int8_files[runtime], *options)
    notes = workload.notes | {"agreement": {}}

    def check(outputs):
        expected = outputs["ONNX Runtime, batch 1"]  # always float32
        for name, actual in outputs.items():
            notes["agreement"][name] = (actual.argmax(1) == expected.argmax(1)).float().mean().item()
            assert "int8" in name or (actual - expected).abs().mean() < 0.01, name

    parameters = {"backbone": served_model.name, "size": served_model.size, "images": image_count}
    options = {"rounds": 9} if image_count == 1 else {"rounds": 2, "seconds": 0, "processes": True}
    work = {"images": image_count}
    run_benchmark("loaded model", parameters, implementations, check=check, work=work, notes=notes, **options)


@pytest.mark.parametrize("image_count", [1, 100, 10_000])
def test_command(run_benchmark, served_model, workload, scale, image_count):
    """Each call starts a process, loads the model and predicts."""
    if image_count > scale.select_value(1, 100, 10_000):
        pytest.skip("needs a larger --scale")
    paths = workload.sample_paths(image_count)

    def run_promea():
        rows = csv.DictReader(
            run_python("-m", "promea", "predict", served_model.run, *paths).stdout.splitlines()
        )
        return torch.tensor([float(row["confidence"]) for row in rows])

    def run_runtime(runtime):
        options = ["--hint=latency"] if image_count == 1 else [f"--batch-size={BATCH_SIZES[-1]}"]
        command = served_model.build_command(runtime, served_model.onnx_path, *options)
        output = subprocess.run(command, input=json.dumps(paths), text=True, check=True, capture_output=True)
        return torch.tensor(json.loads(output.stdout)).amax(1)

    implementations = {
        "promea": run_promea,
        "OpenVINO": lambda: run_runtime("openvino"),
        "ONNX Runtime": lambda: run_runtime("onnxruntime"),
    }

    def check(outputs):
        assert all((x - outputs["promea"]).abs().mean() < 0.02 for x in outputs.values())

    parameters = {"backbone": served_model.name, "size": served_model.size, "images": image_count}
    options = {"rounds": 1, "seconds": 0, "processes": True, "notes": workload.notes}
    run_benchmark(
        "predict command", parameters, implementations, check=check, work={"images": image_count}, **options
    )
