import json
import shutil

import pytest

import promea
from promea.cli import main
from promea.errors import PromeaError
from promea.export.exporter import PRODUCER
from promea.export.file_formats import EXPORT_FORMATS
from promea.utils.outputs import write_output

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def test_all_convolutions_are_quantized_and_probabilities_stay_close(tiny_run, shapes, load_pixels, tmp_path):
    output_path, model = tmp_path / "small.onnx", promea.load(tiny_run, precision="fp32")
    assert main(["export", str(tiny_run), "--out", str(output_path), "--int8", str(shapes)]) == 0
    assert list(tmp_path.iterdir()) == [output_path]
    onnx_model = onnx.load(output_path)
    producer_op_types = {name: node.op_type for node in onnx_model.graph.node for name in node.output}
    convolutions = [node for node in onnx_model.graph.node if node.op_type == "Conv"]
    assert {producer_op_types[name] for node in convolutions for name in node.input[:2]} == {
        "DequantizeLinear"
    }
    metadata = {entry.key: entry.value for entry in onnx_model.metadata_props}
    assert json.loads(metadata["classes"]) == list(model.classes)
    pixels = load_pixels(32)
    actual = EXPORT_FORMATS["onnx"].load(output_path)(pixels.numpy())[0]
    assert abs(actual - model(pixels).detach().numpy()).mean() < 0.02


def test_file_below_the_minimum_agreement_is_not_written(tiny_run, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("promea.export.quantization.MIN_AGREEMENT", 1.01)
    output_path = tmp_path / "model.onnx"
    with write_output(output_path, PRODUCER) as temporary_path:
        temporary_path.write_text("previous")
    with pytest.raises(PromeaError, match="keep their label"):
        promea.export_model(tiny_run, output_path, alignment="off", int8=shapes)
    assert list(tmp_path.iterdir()) == [output_path] and output_path.read_text() == "previous"


def test_too_few_readable_images_and_pt2_format_are_rejected(tiny_run, paths, tmp_path):
    for index in range(20):
        shutil.copy(paths[0] if index < 5 else __file__, tmp_path / f"{index}.png")
    with pytest.raises(PromeaError, match="has 5"):
        promea.export_model(tiny_run, tmp_path / "model.onnx", int8=tmp_path)
    with pytest.raises(PromeaError, match="int8 requires the format 'onnx'"):
        promea.export_model(tiny_run, tmp_path / "model.pt2", int8=tmp_path)


def test_linear_layers_of_a_transformer_are_quantized(shapes, load_pixels, tmp_path):
    settings = {"method": "erm", "backbone": "test_vit", "weights": "random", "image_size": 32, "steps": 1}
    model = promea.train(shapes, tmp_path / "run", source="photo", **settings)
    path = promea.export_model(model, tmp_path / "small.onnx", int8=shapes).path
    assert [node.op_type for node in onnx.load(path).graph.node].count("MatMulNBits") == 4 * 6
    pixels = load_pixels(32)
    assert (
        abs(EXPORT_FORMATS["onnx"].load(path)(pixels.numpy())[0] - model(pixels).detach().numpy()).max()
        < 0.01
    )
