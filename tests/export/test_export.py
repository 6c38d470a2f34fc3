import dataclasses
import importlib.util
import json
import os
import runpy
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import promea
from promea.cli import main
from promea.config.settings import RuntimeConfig
from promea.data.duplicates.signatures import ImageIdentities
from promea.data.loading.image_decoding import load_resized_image
from promea.errors import PromeaError
from promea.export import verification
from promea.export.exportable_classifier import ExportableClassifier
from promea.export.exporter import export_model
from promea.export.file_formats import EXPORT_FORMATS
from promea.export.matrix_aligner import MatrixAligner
from promea.models.aligner import Aligner, AlignerConfig
from promea.models.classifier import Classifier, ModelConfig
from promea.models.network import Network, create_network
from promea.models.serialization import SourceImageIdentities, save_model
from promea.ops.spectral import reference
from promea.prompts.amplitude import AmplitudeParameterization
from promea.serving.model import Model
from promea.utils.outputs import write_output
from tests.support import ROOT, start_python

MODES = ["off", "always", "gate", "blend"]
EXAMPLE = ROOT / "examples" / "serve_onnx.py"
needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs promea[onnx]")


class UnfusableBackbone(nn.Module):
    """Its branch prevents BatchNorm fusion, and ONNX Script's optimizer would drop its small constant."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 15, 5, 4), nn.BatchNorm2d(15), nn.GELU("tanh"))

    def forward(self, x):
        if x.shape[1] != 3:
            raise ValueError("three channels")
        pooled = 1e-4 * self.layers(x).mean((2, 3))
        return 9 * pooled / (pooled.square().sum(1, keepdim=True) + 1e-8).sqrt()


class UntraceableBackbone(UnfusableBackbone):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def create_model(backbone, reading, pixels, classes=("a", "b", "c"), default_mode="blend"):
    """Return a model with random weights, whose gate aligns a tenth of `pixels`."""
    torch.manual_seed(0)
    size = pixels.shape[1]
    if isinstance(backbone, str):
        network = create_network(backbone.partition("+")[0], len(classes), size, "random")
    else:
        network = Network(backbone(), 15, len(classes), torch.eye(3, 4))
    num_features = network.head.in_features
    if backbone == "test_resnet+layers":
        network.add_stage_norm(1)
        network.add_neck(8)
    bank = (
        AmplitudeParameterization(size)(torch.randn(3, 12))
        if reading == "image"
        else torch.rand(3, num_features // 2 + 1)
    )
    aligner = Aligner(AlignerConfig(("x", "y", "z"), reading, "softmax", 0.07), bank)
    classifier = Classifier(
        ModelConfig(classes, "custom", size, "promea", "photo", default_mode), network, aligner
    )
    classifier.eval().requires_grad_(False).calibrate_gate([pixels])
    return Model(classifier, RuntimeConfig(device="cpu", precision="fp32"))


@pytest.mark.parametrize("item", [(3, 16, 16), (3, 17, 17), (3, 30, 21), (1, 5, 34), (32,), (33,), (1,)])
@pytest.mark.parametrize("mixing", ["softmax", "cosine"])
def test_matrix_aligner_matches_the_float64_reference(item, mixing):
    torch.manual_seed(0)
    x, bank = torch.rand(7, *item), torch.rand(4, *item[:-1], item[-1] // 2 + 1)
    x[0], x[1] = 1.7, 0
    options = {"ndim": min(2, len(item)), "mixing": mixing}
    similarity = reference.align(x.double(), bank.double(), **options).similarity
    threshold = similarity.sort().values[3:5].mean().item()
    config = AlignerConfig((), "image" if len(item) > 1 else "feature", mixing, 0.07, threshold)
    aligner = MatrixAligner(Aligner(config, bank), torch.Size(item))
    for gated in (False, True):
        gate_threshold = threshold if gated else None
        expected = reference.align(x.double(), bank.double(), threshold=gate_threshold, **options)
        torch.testing.assert_close(aligner(x, gated), expected, check_dtype=False, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("reading", ["image", "feature"])
@pytest.mark.parametrize("backbone", ["test_resnet+layers", "test_vit", UnfusableBackbone])
def test_exportable_classifier_matches_the_model_in_every_mode(load_pixels, backbone, reading):
    pixels = load_pixels(32 if backbone == "test_vit" else 37)
    model = create_model(backbone, reading, pixels)
    for mode in MODES:
        actual = ExportableClassifier(model.classifier, mode)(pixels)
        torch.testing.assert_close(actual, model(pixels, mode), atol=1e-3, rtol=0)


@pytest.mark.parametrize("reading", ["image", "feature"])
@pytest.mark.parametrize("side", [-1, 1])
def test_probe_images_cover_both_gate_branches_when_noise_covers_one(load_pixels, reading, side):
    classifier = create_model(UnfusableBackbone, reading, load_pixels(32)).classifier
    aligner = classifier.aligner
    margins = verification._compute_gate_margins(classifier, aligner, verification._generate_noise_images(32))
    threshold = aligner.config.threshold + side * ((side * margins).max().item() + 2e-3)
    aligner.config = dataclasses.replace(aligner.config, threshold=threshold)
    pixels, aligned_count = verification.generate_probe_images(classifier, "gate")
    assert 0 < aligned_count < len(pixels)
    assert classifier.predict_modes(pixels, ("gate",))[1].tolist() == [
        n < aligned_count for n in range(len(pixels))
    ]


@pytest.mark.parametrize("format", [pytest.param("onnx", marks=needs_onnx), "pt2"])
def test_exported_selective_mode_matches_the_model(load_pixels, tmp_path, format):
    pixels = load_pixels(32)
    model = create_model("test_resnet", "image", pixels, default_mode="selective")
    for images in (pixels, verification.generate_probe_images(model.classifier, "selective")[0]):
        blended = (model(images) - model(images, "off")).abs().amax(1) > 1e-5
        assert 0 < blended.sum() < len(images)
    images = ImageIdentities.from_digests(np.zeros(1, np.uint64))
    save_model(model.classifier, SourceImageIdentities(images, images), tmp_path)
    actual = EXPORT_FORMATS[format].load(export_model(tmp_path, tmp_path / f"model.{format}").path)(
        pixels.numpy()
    )
    torch.testing.assert_close(torch.from_numpy(actual[0]), model(pixels), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def onnx_file(tiny_run, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("export") / "new" / "model.onnx"
    assert main(["export", str(tiny_run), "--out", str(output_path), "--alignment", "gate"]) == 0
    return output_path


@needs_onnx
def test_onnx_file_is_self_contained_and_runs_the_backbone_once(onnx_file, tiny_run):
    import onnx

    model, file = promea.load(tiny_run), onnx.load(onnx_file)
    onnx.checker.check_model(file, full_check=True)
    assert list(onnx_file.parent.iterdir()) == [onnx_file]
    assert all(text not in onnx_file.read_bytes() for text in (b".py", os.fsencode(ROOT), b"site-packages"))
    metadata = {entry.key: entry.value for entry in file.metadata_props}
    assert (json.loads(metadata["classes"]), metadata["alignment"]) == (list(model.classes), "gate")
    (pixels,) = (graph_input.type.tensor_type for graph_input in file.graph.input)
    assert pixels.elem_type == onnx.TensorProto.UINT8
    assert [axis.dim_param or axis.dim_value for axis in pixels.shape.dim] == ["batch", 32, 32, 3]
    operators = [node.op_type for node in file.graph.node]
    assert {node.domain for node in file.graph.node} == {""}
    assert not {"BatchNormalization", "Constant", "DFT", "Gather", "SplitToSequence"} & set(operators)
    assert operators.count("Conv") == sum(isinstance(layer, nn.Conv2d) for layer in model.modules())


@needs_onnx
def test_onnx_example_matches_predict_without_torch(onnx_file, tiny_run, paths):
    code = "import runpy, sys; sys.modules.update(torch=None, promea=None); sys.argv.pop(0); "
    process = start_python(
        code + "runpy.run_path(sys.argv[0], run_name='__main__')", EXAMPLE, onnx_file, *paths[:17]
    )
    output, errors = process.communicate()
    actual = [line.split("\t") for line in output.splitlines()]
    expected = promea.load(tiny_run, device="cpu", precision="fp32").predict(paths[:17], "gate")
    assert [tuple(row[:2]) for row in actual] == [prediction[:2] for prediction in expected], errors
    assert [float(row[2]) for row in actual] == pytest.approx(
        [prediction.confidence for prediction in expected], abs=2e-3
    )


@needs_onnx
def test_onnx_example_decodes_every_pixel_format_like_promea(tmp_path):
    read_pixels, generator = runpy.run_path(str(EXAMPLE))["read_pixels"], np.random.default_rng(0)
    rgba = Image.fromarray(generator.integers(256, size=(300, 410, 4), dtype=np.uint8))
    sixteen_bit = Image.fromarray(generator.integers(4, size=(30, 41), dtype=np.uint16) * 20_000)
    exif = Image.Exif()
    exif[0x0112] = 6
    rgba.convert("RGB").save(tmp_path / "rotated.jpg", exif=exif)
    rgba.convert("CMYK").save(tmp_path / "cmyk.jpg")
    rgba.convert("RGB").convert("P").save(tmp_path / "palette.gif", transparency=0)
    sixteen_bit.save(tmp_path / "keyed.png", transparency=20_000)
    sixteen_bit.save(tmp_path / "wide.tif")
    Image.fromarray(generator.random((30, 41), np.float32)).save(tmp_path / "float.tif")
    Image.fromarray(255 * generator.random((30, 41), np.float32)).save(tmp_path / "levels.tif")
    Image.fromarray(generator.integers(1024, size=(30, 41), dtype=np.uint16)).save(tmp_path / "10-bit.png")
    Image.fromarray(np.asarray(rgba) // 4).save(tmp_path / "infrared.tif")
    Image.merge("LA", [Image.new("L", rgba.size, 255), rgba.getchannel("A")]).save(tmp_path / "white.png")
    for mode in ("RGBA", "LA", "L", "1"):
        rgba.convert(mode).save(tmp_path / f"{mode}.png")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_pixels(path, 32), load_resized_image(path, 32), path.name)
        padded = load_resized_image(path, 32, resize="pad")
        np.testing.assert_array_equal(read_pixels(path, 32, pad=True), padded, path.name)


def test_onnx_file_has_the_scores_of_predict(tiny_run, load_pixels, tmp_path):
    onnxruntime, pixels = pytest.importorskip("onnxruntime"), load_pixels(32)
    session = onnxruntime.InferenceSession(export_model(tiny_run, tmp_path / "model.onnx").path)
    assert [output.name for output in session.get_outputs()] == ["probabilities", "ood_score", "needs_review"]
    _, scores, flags = session.run(None, {"pixels": pixels.numpy()})
    predictions = promea.load(tiny_run, precision="fp32", device="cpu").predict(pixels)
    np.testing.assert_allclose(scores, [x.ood_score for x in predictions], atol=0.01, rtol=0.01)
    assert flags.tolist() == [x.needs_review for x in predictions]


def test_pt2_file_runs_without_promea(tiny_run, load_pixels, tmp_path, capfd):
    output_path, pixels, model = tmp_path / "model.pt2", load_pixels(32), promea.load(tiny_run, device="cpu")
    assert main(["export", str(tiny_run), "--out", str(output_path)]) == 0
    output, errors = capfd.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    with zipfile.ZipFile(output_path) as archive:
        text = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".json"))
    assert all(substring not in text for substring in (b".py", b"promea"))

    torch.save(pixels, tmp_path / "pixels.pt")
    code = """
import json, sys, torch
sys.modules.update(promea=None, timm=None)
extra, pixels = {"classes": ""}, torch.load(sys.argv[2])
model = torch.export.load(sys.argv[1], extra_files=extra).module()
print(json.dumps([json.loads(extra["classes"]), model(pixels)[0].tolist(), model(pixels[:1])[0].tolist()]))
"""
    output, errors = start_python(code, output_path, tmp_path / "pixels.pt").communicate()
    assert output, errors
    classes, batch, single = json.loads(output)
    assert classes == list(model.classes)
    expected = model(torch.cat([pixels, pixels[:1]]))
    torch.testing.assert_close(torch.tensor(batch + single), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("backbone", "reading", "mode", "format"),
    [
        pytest.param("test_vit", "feature", "blend", "onnx", marks=needs_onnx),
        pytest.param("test_resnet+layers", "image", "always", "onnx", marks=needs_onnx),
        pytest.param(UnfusableBackbone, "feature", "gate", "onnx", marks=needs_onnx),
        ("test_vit", "image", "gate", "pt2"),
        (UnfusableBackbone, "feature", "off", "pt2"),
    ],
)
def test_export_matches_the_model_and_does_not_modify_it(
    load_pixels, tmp_path, backbone, reading, mode, format
):
    pixels = load_pixels(32 if backbone == "test_vit" else 37)
    model = create_model(backbone, reading, pixels, classes=("心臓", os.fsdecode(b"\xe9"), '"'))
    expected, expected_repr = model(pixels, mode), repr(model)
    with torch.inference_mode(), torch.autocast("cpu"):
        result = export_model(model.train(), tmp_path / "model.bin", format, mode)
    assert (model.classifier.training, repr(model)) == (True, expected_repr)
    assert 0 < result.aligned_count < result.image_count if mode == "gate" else result.aligned_count is None
    (actual,) = EXPORT_FORMATS[format].load(result.path)(pixels.numpy())
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    if (backbone, format) == ("test_vit", "onnx"):
        assert_gelu_is_scaled_last(result.path)


def assert_gelu_is_scaled_last(path):
    """OpenCV's reader crashes on x * (0.5 * (1 + erf))."""
    import onnx

    graph = onnx.load(path).graph
    consumers = {name: node for node in graph.node for name in node.input}
    products = [consumers[consumers[n.output[0]].output[0]] for n in graph.node if n.op_type == "Erf"]
    assert products
    assert not {name for node in products for name in node.input} & {
        initializer.name for initializer in graph.initializer
    }


@pytest.mark.parametrize("fault", ["tracing", "gate"])
def test_failed_export_reports_the_cause_and_keeps_the_previous_file(
    load_pixels, tmp_path, monkeypatch, capfd, fault
):
    model = create_model(
        UntraceableBackbone if fault == "tracing" else UnfusableBackbone, "image", load_pixels(32)
    )
    original_forward = MatrixAligner.forward
    monkeypatch.setattr(MatrixAligner, "forward", lambda self, x, gated: original_forward(self, x, False))
    output_path = tmp_path / "model.pt2"
    with write_output(output_path, "promea export") as temporary_path:
        temporary_path.write_bytes(b"previous")
    with pytest.raises(PromeaError, match="data-dependent" if fault == "tracing" else "differ by"):
        export_model(model, output_path, alignment="gate")
    assert (list(tmp_path.iterdir()), output_path.read_bytes(), *capfd.readouterr()) == (
        [output_path],
        b"previous",
        "",
        "",
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("{run} --out {tmp}/model", "--format"),
        ("{run} --out {tmp}/model.onnx --format pt2", "suffix of onnx"),
        ("{run} --out {run}/model.safetensors --format pt2", "not overwritten"),
        ("{run} --out {tmp} --format pt2", "directory"),
        ("{tmp}/no-run --out {tmp}/model.pt2", "no-run"),
        ("{run} --out {tmp}/model.onnx", ".[onnx]"),
    ],
)
def test_invalid_arguments_print_one_error_and_write_no_file(
    tiny_run, tmp_path, capsys, monkeypatch, arguments, expected_message
):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert (
        main(["export", *(argument.format(run=tiny_run, tmp=tmp_path) for argument in arguments.split())])
        == 1
    )
    errors = capsys.readouterr().err
    assert (expected_message in errors, errors.count("\n"), list(tmp_path.iterdir())) == (True, 1, [])
