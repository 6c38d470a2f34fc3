"""Quantize an ONNX file's linear layers, or else its convolutions, to int8, and verify its labels."""

import random
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

from promea.config.recipes import ResizeMode
from promea.data.layouts.file_search import find_images
from promea.data.loading.batch_decoding import decode_batch
from promea.errors import require
from promea.export.file_formats import EXPORT_FORMATS

MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 16, 256
BATCH_SIZE = 8
MIN_AGREEMENT = 0.9
INT8_ACCURACY_LEVEL = 4  # MatMulNBits then quantizes the activations too
# Between two convolutions these are quantized too, which avoids a conversion to float and back.
PASS_THROUGH_OP_TYPES = ("Add", "Relu", "Clip", "MaxPool")


def sample_images(location: Path, size: int, bit_depth: int, resize: ResizeMode) -> np.ndarray:
    """Return uint8 (N, size, size, 3) in a fixed random order, because directories are sorted by class."""
    paths = list(find_images([location]))
    sampled_paths = random.Random(0).sample(paths, min(len(paths), MAX_IMAGE_COUNT))
    decoded = decode_batch(sampled_paths, size, bit_depth, resize)
    pixels = np.delete(decoded.pixels.numpy(), list(decoded.errors), axis=0)
    message = f"int8={str(location)!r} has {len(pixels)} readable images; expected {MIN_IMAGE_COUNT} or more"
    require(len(pixels) >= MIN_IMAGE_COUNT, message)
    return pixels


def quantize_onnx_file(path: Path, pixels: np.ndarray, backbone: nn.Module) -> float:
    """Quantize in place, calibrated on half of `pixels`. Return the label agreement on the other half."""
    calibration_pixels, test_pixels = np.array_split(pixels, 2)
    model, expected = onnx.load_from_string(path.read_bytes()), _predict_labels(path, test_pixels)
    if linear_names := _select_linear_nodes(model.graph, backbone):
        # A transformer's outlier channels rule out one range per tensor, so each block of 128 gets its own.
        quantizer = MatMulNBitsQuantizer(
            model,
            bits=8,
            is_symmetric=True,
            accuracy_level=INT8_ACCURACY_LEVEL,
            nodes_to_exclude=[node.name for node in model.graph.node if node.name not in linear_names],
        )
        quantizer.process()
        path.write_bytes(quantizer.model.model.SerializeToString())
    else:
        batches = ({"pixels": np.stack(batch)} for batch in batched(calibration_pixels, BATCH_SIZE))
        quantization.quantize_static(
            model,
            path,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            nodes_to_quantize=_select_nodes_to_quantize(model.graph.node),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # sums of full-range products overflow on x86 processors without VNNI
        )
    agreement = float(np.mean(_predict_labels(path, test_pixels) == expected))
    message = f"in int8, {agreement:.0%} of {len(test_pixels)} images keep their label"
    require(agreement >= MIN_AGREEMENT, f"{message}; expected at least {MIN_AGREEMENT:.0%}")
    return agreement


def _select_linear_nodes(graph: Any, backbone: nn.Module) -> set[str]:
    """Return the MatMul nodes of the backbone's linear layers, which the export identifies only by value."""
    layers = (layer for layer in backbone.modules() if isinstance(layer, nn.Linear))
    first_columns = {layer.weight[:, 0].numpy().tobytes() for layer in layers}
    matrices = (tensor for tensor in graph.initializer if len(tensor.dims) == 2)
    names = {x.name for x in matrices if onnx.numpy_helper.to_array(x)[0].tobytes() in first_columns}
    return {node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in names}


def _select_nodes_to_quantize(nodes: Sequence[Any]) -> list[str]:
    """The alignment stays in float32: its spectra span too many orders of magnitude."""
    names = []
    float_values, int8_values = set[str](), set[str]()
    for node in nodes:
        has_int8_inputs = not int8_values.isdisjoint(node.input) and float_values.isdisjoint(node.input)
        if node.op_type == "Conv" or (node.op_type in PASS_THROUGH_OP_TYPES and has_int8_inputs):
            names.append(node.name)
            int8_values.update(node.output)
        elif node.op_type != "Constant":
            float_values.update(node.output)
    require(bool(names), "int8 quantizes linear layers or convolutions, and the backbone has neither")
    return names


def _predict_labels(path: Path, pixels: np.ndarray) -> np.ndarray:
    runner = EXPORT_FORMATS["onnx"].load(path)
    return np.concatenate([runner(np.stack(batch))[0].argmax(1) for batch in batched(pixels, BATCH_SIZE)])
