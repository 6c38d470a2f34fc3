"""The export formats: how an exported program is saved in each, and how that file is run.

The input `pixels` is uint8 RGB (N, size, size, 3). The outputs, a tuple in `pt2`, are `probabilities`
(N, classes) and, if calibrated, `ood_score` and `needs_review` (N,). The metadata, which `pt2` stores as
extra files, is `classes` (JSON), `image_size`, `bit_depth`, `preprocessing` (`stretch-antialiased-linear` or
`pad-antialiased-linear`), `alignment` and `promea` (the version). ONNX files have opset 18, and the Fourier
transform is four matrix products, so a runtime needs no FFT.
"""

import importlib.util
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from promea.errors import format_names, require

if TYPE_CHECKING:
    import numpy as np
    from torch.export import ExportedProgram

FormatName = Literal["onnx", "pt2"]
Runner = Callable[["np.ndarray"], Sequence["np.ndarray"]]
OUTPUT_NAMES = ("probabilities", "ood_score", "needs_review")
"""A model without a reference has only the first."""

# The oldest opset that torch writes, and so the one that most runtimes support.
ONNX_OPSET = 18
# An ONNX file is one protocol buffer.
ONNX_MAX_BYTES = 2**31


class ExportFormat(NamedTuple):
    save: Callable[["ExportedProgram", Mapping[str, str], Path], None]
    load: Callable[[Path], Runner]
    channels_last: bool
    """Whether convolution weights keep that layout. ONNX has no strides, and would emulate them."""


def require_libraries(name: FormatName) -> None:
    libraries = ("onnx", "onnxscript", "onnxruntime") if name == "onnx" else ()
    missing = format_names(library for library in libraries if importlib.util.find_spec(library) is None)
    require(not missing, f'ONNX export requires {missing}: in the checkout, pip install ".[onnx]"')
    # ONNX Runtime sends telemetry unless this is set before it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _save_onnx(program: "ExportedProgram", metadata: Mapping[str, str], path: Path) -> None:
    import torch
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, LiftConstantsToInitializersPass
    from onnxscript import optimizer

    size = sum(tensor.nbytes for tensor in program.state_dict.values())
    require(size < ONNX_MAX_BYTES, f"{size / 1e9:.1f} GB of weights exceed ONNX's 2 GB: use --format pt2")
    onnx_program = torch.onnx.export(
        program,
        dynamic_shapes=({0: "batch"},),
        output_names=OUTPUT_NAMES[: len(program.graph_signature.user_outputs)],
        opset_version=ONNX_OPSET,
        custom_translation_table={torch.ops.aten.gelu.default: _translate_gelu},
        optimize=False,
        verbose=False,
    )
    assert onnx_program is not None
    # Not the full optimizer: it rewrites `x + 1e-8` to `x`, and a gray image then divides zero by zero.
    optimizer.fold_constants(onnx_program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(onnx_program.model)
    # OpenCV misreads the type of a Constant node that holds a list of integers.
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(onnx_program.model)
    ClearMetadataAndDocStringPass()(onnx_program.model)  # it has stack traces with local paths
    onnx_program.model.metadata_props.update(metadata)
    # torch's `save` moves large weights to a second file.
    path.write_bytes(onnx_program.model_proto.SerializeToString())


def _translate_gelu(x: Any, approximate: str = "none") -> Any:
    """The default translation multiplies by 0.5 before `x`, and that order crashes OpenCV's reader."""
    from onnxscript import opset18

    op: Any = opset18  # its annotations reject Python scalars, which it accepts
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715))
        saturated = op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        saturated = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, op.Add(saturated, 1.0)), 0.5)


def _load_onnx(path: Path) -> Runner:
    import onnxruntime
    import torch

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its errors are raised as well as logged
    session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels})


def _save_pt2(program: "ExportedProgram", metadata: Mapping[str, str], path: Path) -> None:
    import torch

    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for key in ("stack_trace", "nn_module_stack", "from_node", "torch_fn"):
                node.meta.pop(key, None)
    program.example_inputs = None  # they would be stored as a pickle
    # Given a path, torch would require the .pt2 suffix, and store the file name in the archive.
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=dict(metadata))


def _load_pt2(path: Path) -> Runner:
    import torch

    with path.open("rb") as file:
        module = torch.export.load(file).module()

    def run_module(pixels: "np.ndarray") -> list["np.ndarray"]:
        outputs = module(torch.from_numpy(pixels))
        return [x.numpy(force=True) for x in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run_module


EXPORT_FORMATS: dict[FormatName, ExportFormat] = {
    "onnx": ExportFormat(_save_onnx, _load_onnx, channels_last=False),
    "pt2": ExportFormat(_save_pt2, _load_pt2, channels_last=True),
}
