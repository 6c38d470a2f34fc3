"""Measure the fraction of images on which exported models, run without promea, predict promea's label.

The ONNX file reads the images itself, as examples/serve_onnx.py does. The pt2 file gets promea's pixels.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import torch

import promea
from bench.results import ROOT
from promea.config.settings import Alignment
from promea.data.layouts.file_search import find_images
from promea.data.loading.image_decoding import load_resized_image
from promea.export.exporter import export_model
from promea.runtime.threads import map_in_threads

# Each script takes the model's file, its input and a batch size, and prints the labels as JSON.
ONNX_SCRIPT = f"""
import json, runpy, sys
sys.modules.update(promea=None, torch=None)
example = runpy.run_path({str(ROOT / "examples" / "serve_onnx.py")!r})
options = example["onnxruntime"].SessionOptions()
options.intra_op_num_threads = {torch.get_num_threads()}
session = example["onnxruntime"].InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
paths = json.load(open(sys.argv[2]))
print(json.dumps([label for label, _ in example["classify"](session, paths, int(sys.argv[3]))]))
"""
PT2_SCRIPT = """
import json, os, sys, torch
sys.modules.update(promea=None, timm=None)
metadata = {"classes": ""}
model = torch.export.load(sys.argv[1], extra_files=metadata).module()
classes, size = json.loads(metadata["classes"]), int(metadata["image_size"])
pixels = torch.from_file(sys.argv[2], size=os.path.getsize(sys.argv[2]), dtype=torch.uint8)
batches = pixels.view(-1, size, size, 3).split(int(sys.argv[3]))
outputs = (x[0] if isinstance(x, tuple) else x for x in map(model, batches))
print(json.dumps([classes[label] for rows in outputs for label in rows.argmax(1).tolist()]))
"""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.agreement", description=__doc__)
    add_argument = parser.add_argument
    add_argument("run", type=Path)
    add_argument("data", type=Path, help="a directory, which is searched for images")
    add_argument("--onnx-python", help="a Python with only onnxruntime, numpy and pillow")
    add_argument("--pt2-python", help="a Python with only torch")
    add_argument(
        "--modes", nargs="+", choices=typing.get_args(Alignment), help="by default all that the model has"
    )
    add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8], help="by default 1 and 8")
    add_argument("--every", type=int, default=1, metavar="N", help="take every Nth image")
    add_argument(
        "--precision",
        choices=["auto", "bf16", "fp32", "int16"],
        default="auto",
        help="the precision of `predict`",
    )
    options = parser.parse_args()
    if not (options.onnx_python or options.pt2_python):
        parser.error("give --onnx-python, --pt2-python or both")
    return options


def measure_agreement(options: argparse.Namespace, scratch: Path) -> None:
    model = promea.load(options.run, precision=options.precision)
    paths = list(find_images([options.data]))[:: options.every]
    runners = {}
    if options.onnx_python:
        (scratch / "paths").write_text(json.dumps(paths))
        runners["onnx"] = (options.onnx_python, ONNX_SCRIPT, scratch / "paths")
    if options.pt2_python:
        size = model.classifier.config.image_size
        with (scratch / "pixels").open("wb") as file:
            file.writelines(map_in_threads(lambda path: load_resized_image(path, size).tobytes(), paths))
        runners["pt2"] = (options.pt2_python, PT2_SCRIPT, scratch / "pixels")

    print(f"{model.classifier.config.method}, {len(paths):,} images, against `predict` on {model.hardware}\n")
    print("| Format | Alignment | Batch | Same label | Fraction |\n|---|---|---|---|---|")
    for mode in options.modes or model.classifier.alignment_modes:
        expected = [prediction.label for prediction in model.predict(paths, mode)]
        for name, (python, script, inputs) in runners.items():
            model_path = export_model(options.run, scratch / f"model.{name}", alignment=mode).path
            for batch_size in options.batch_sizes:
                command = [python, "-I", "-c", script, model_path, inputs, str(batch_size)]
                labels = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                match_count = sum(left == right for left, right in zip(expected, labels, strict=True))
                print(
                    f"| {name} | {mode} | {batch_size} | {match_count:,} | {match_count / len(paths):.2%} |"
                )
                sys.stdout.flush()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        measure_agreement(parse_options(), Path(directory))
