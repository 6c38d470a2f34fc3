"""An ONNX file served by OpenVINO or ONNX Runtime, from image files. It imports neither torch nor promea.

Each line of standard input is a JSON list of paths, and each line of output a JSON list of probabilities.
"""

import argparse
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image

CORE_COUNT = len(os.sched_getaffinity(0))
Runner = Callable[[np.ndarray], np.ndarray]

# Both libraries send telemetry by default.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def read_pixels(paths: tuple[str, ...], size: int) -> np.ndarray:
    return np.stack(
        [Image.open(x).convert("RGB").resize((size, size), Image.Resampling.BILINEAR) for x in paths]
    )


def load_openvino(options: argparse.Namespace) -> tuple[Runner, int]:
    """Return a thread-safe runner, and the number of threads that should call it."""
    import openvino

    core = openvino.Core()
    model = core.read_model(options.model)
    model.reshape([options.batch_size, options.size, options.size, 3])
    compiled = core.compile_model(model, "CPU", {"PERFORMANCE_HINT": options.hint.upper()})
    local = threading.local()

    def run_batch(pixels: np.ndarray) -> np.ndarray:
        local.request = getattr(local, "request", None) or compiled.create_infer_request()
        padded = np.resize(pixels, (options.batch_size, *pixels.shape[1:]))
        return local.request.infer([padded])[0][: len(pixels)]

    # One more thread decodes while the others wait for their requests.
    return run_batch, compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") + 1


def load_onnxruntime(options: argparse.Namespace) -> tuple[Runner, int]:
    import onnxruntime

    worker_count = CORE_COUNT if options.hint == "throughput" else 1
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = CORE_COUNT // worker_count
    # Otherwise its idle threads would slow whichever implementation is timed next.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(options.model, session_options, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels})[0], worker_count


def quantize_for_openvino(options: argparse.Namespace, paths: list[str]) -> None:
    import nncf
    import openvino

    model: Any = openvino.Core().read_model(options.model)
    is_transformer = sum(node.get_type_name() == "Softmax" for node in model.get_ops()) > 1
    dataset = nncf.Dataset([read_pixels((path,), options.size) for path in paths])
    model_type = nncf.ModelType.TRANSFORMER if is_transformer else None
    # The first product normalizes the colors, and NNCF's bias correction fails on it.
    normalization = next(node for node in model.get_ordered_ops() if node.get_type_name() == "MatMul")
    ignored_scope = nncf.IgnoredScope(names=[normalization.get_friendly_name()])
    quantized = nncf.quantize(
        model, dataset, subset_size=len(paths), model_type=model_type, ignored_scope=ignored_scope
    )
    openvino.save_model(quantized, options.quantize_to, compress_to_fp16=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["openvino", "onnxruntime"])
    parser.add_argument("model")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--hint", choices=["throughput", "latency"], default="throughput")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--quantize-to", help="calibrate on the paths, and write OpenVINO's int8 model here")
    options = parser.parse_args()
    if options.quantize_to:
        return quantize_for_openvino(options, json.load(sys.stdin))
    run_batch, worker_count = (load_openvino if options.runtime == "openvino" else load_onnxruntime)(options)
    with ThreadPoolExecutor(worker_count) as pool:
        for line in sys.stdin:
            batches = batched(json.loads(line), options.batch_size)
            results = pool.map(lambda paths: run_batch(read_pixels(paths, options.size)), batches)
            print(json.dumps(np.concatenate(list(results)).tolist()), flush=True)


if __name__ == "__main__":
    main()
