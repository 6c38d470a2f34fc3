"""Export a model to one file, which is renamed into place only after its outputs are verified."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from promea import __version__
from promea.config.settings import Alignment
from promea.errors import PromeaError, get_first_line, require
from promea.export.file_formats import EXPORT_FORMATS, FormatName, require_libraries
from promea.utils.outputs import check_output, resolve_output_format, write_output
from promea.utils.progress import log

if TYPE_CHECKING:
    from promea.serving.model import Model

PRODUCER = "promea export"


class ExportResult(NamedTuple):
    path: Path
    format: FormatName
    alignment: Alignment
    image_count: int
    """The number of images on which the file was verified."""
    aligned_count: int | None
    """The number of those that the gate aligned; None in the other modes."""
    max_difference: float
    """The maximum absolute difference between the file's and the model's probabilities, in float32."""
    int8_agreement: float | None
    """The fraction of the held-out images whose label is unchanged by quantization; None without `int8`."""


def export_model(
    run: "str | Path | Model",
    out: str | Path,
    format: FormatName | None = None,
    alignment: Alignment | None = None,
    *,
    int8: str | Path | None = None,
) -> ExportResult:
    """Export a model as a file that maps uint8 images (N, size, size, 3) to probabilities (N, classes).

    Args:
        run: A run directory or a loaded `Model`, which is not modified.
        out: The file to write.
        format: "onnx" or "pt2". Default: inferred from the suffix of `out`.
        alignment: The alignment mode to build into the file. Default: the mode saved with the model.
        int8: A directory or glob pattern of typical images. If given, the backbone of an ONNX file is
            quantized to int8, and calibrated and verified on these images.

    Returns:
        The path, format and alignment mode of the file, and the results of its verification.

    Raises:
        PromeaError: If an argument is invalid, `out` may not be replaced, the model cannot be traced, or the
            file's outputs differ from the model's. No file is written.
    """
    out = Path(out)
    format = resolve_output_format(out, format, {f".{name}": name for name in EXPORT_FORMATS})
    if format is None:
        raise PromeaError(f"{str(out)!r} must end in .onnx or .pt2, or else --format must be onnx or pt2")
    check_output(out, PRODUCER)
    require(int8 is None or format == "onnx", f"int8 requires the format 'onnx', not {format!r}")
    require_libraries(format)

    # Imported only now, so that the errors above are reported without delay.
    import torch

    from promea.export.exportable_classifier import ExportableClassifier
    from promea.export.verification import generate_probe_images, verify_outputs
    from promea.formats.model import PREPROCESSING
    from promea.models.serialization import load_model

    # The caller's autocast would be traced into the graph, and inference mode would disable the gradients
    # that verification needs.
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        classifier = load_model(Path(run)) if isinstance(run, str | Path) else copy.deepcopy(run.classifier)
        classifier.to("cpu", torch.float32).eval().requires_grad_(False)
        config, alignment = classifier.config, classifier.resolve_alignment(alignment)
        save, load, channels_last = EXPORT_FORMATS[format]
        metadata = {
            "classes": json.dumps(config.classes),
            "image_size": str(config.image_size),
            "bit_depth": str(config.bit_depth),
            "preprocessing": PREPROCESSING[config.resize],
            "alignment": alignment,
            "promea": __version__,
        }
        if int8 is not None:
            from promea.export.quantization import quantize_onnx_file, sample_images

            int8_pixels = sample_images(Path(int8), config.image_size, config.bit_depth, config.resize)
        with write_output(out, PRODUCER) as temporary_path, _suppress_exporter_output():
            try:
                pixels, aligned_count = generate_probe_images(classifier, alignment)
                program = ExportableClassifier(classifier, alignment, channels_last).export_program()
                save(program, metadata, temporary_path)
                del program  # it holds a copy of the weights
                max_difference = verify_outputs(load(temporary_path), classifier, alignment, pixels)
                agreement = (
                    None
                    if int8 is None
                    else quantize_onnx_file(temporary_path, int8_pixels, classifier.network.backbone)
                )
            except Exception as error:  # tracing, conversion and the runtime each raise many types
                message = f"cannot export {config.backbone} as {format}, so nothing was written"
                raise PromeaError(f"{message}: {_describe_root_cause(error)}") from error
    if aligned_count in (0, len(pixels)):
        action = "skips" if aligned_count else "aligns"
        log.warning(f"No probe image was found that the gate {action}, so only its other branch is verified.")
    return ExportResult(out, format, alignment, len(pixels), aligned_count, max_difference, agreement)


def _describe_root_cause(error: BaseException) -> str:
    """torch's exporters wrap the cause in messages that are meant for their developers."""
    return _describe_root_cause(error.__cause__) if error.__cause__ else get_first_line(error)


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """The exporters log each step, warn about their internals, and print the graph when they fail."""
    previous_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
