import dataclasses
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import font_manager
from PIL import Image

from promea.cli import main
from promea.errors import PromeaError
from promea.export.image_grid import TILE_GAP, TILE_SIZE, save_image_grid
from promea.export.preview import PreviewTile, render_preview_tiles
from promea.models.serialization import load_aligner, load_model
from promea.ops.augment import encode


def test_tiles_match_the_classifier_inputs(tiny_run, load_pixels):
    classifier, pixels = load_model(tiny_run).requires_grad_(False), load_pixels(32)
    (always,), gate_mask = classifier.predict_modes(pixels, ("always",))
    for row in (gate_mask.int().argmax(), gate_mask.int().argmin()):
        tiles = render_preview_tiles(classifier.aligner, pixels[row].numpy())
        assert [tile.caption for tile in tiles] == ["original", "aligned", "one", "two", "three"]
        assert ("takes this view" in tiles[1].subcaption) == gate_mask[row]
        tile_pixels = torch.from_numpy(np.stack([tile.pixels for tile in tiles]))
        torch.testing.assert_close(classifier(tile_pixels[1:2], "off")[0], always[row], atol=0.02, rtol=0)

    # The amplitude of each style's tile is nearest to that style's amplitude.
    amplitudes = torch.fft.rfft2(encode(tile_pixels[2:], classifier.colors.from_rgb), norm="ortho").abs()
    distances = torch.cdist(amplitudes.flatten(1).log1p(), classifier.aligner.bank.flatten(1).log1p())
    assert distances.argmin(1).tolist() == [0, 1, 2]


def test_model_without_image_space_aligner_is_rejected(tiny_run, load_pixels):
    aligner, pixels = load_aligner(tiny_run), load_pixels(32)[0].numpy()
    aligner.config = dataclasses.replace(aligner.config, space="feature")
    with pytest.raises(PromeaError, match="reading=feature"):
        render_preview_tiles(aligner, pixels)
    with pytest.raises(PromeaError, match="no styles"):
        render_preview_tiles(None, pixels)


def test_preview_command_replaces_only_a_previous_preview(tiny_run, paths, tmp_path, capsys):
    def run_preview(image, output_path):
        return main(
            ["preview", str(tiny_run), str(image), "--out", str(output_path)]
        ), capsys.readouterr().err

    input_path, output_path = (
        Path(shutil.copy(paths[0], tmp_path / "input.png")),
        tmp_path / "new" / "preview.png",
    )
    assert [
        run_preview(input_path, path)[0] for path in [output_path, output_path.with_suffix(".svg")] * 2
    ] == [0] * 4
    first_tile = (
        Image.open(output_path)
        .convert("RGB")
        .crop((TILE_GAP, TILE_GAP, TILE_GAP + TILE_SIZE, TILE_GAP + TILE_SIZE))
    )
    thumbnails = [
        np.asarray(image.convert("RGB").resize((8, 8)), float)
        for image in (first_tile, Image.open(input_path))
    ]
    np.testing.assert_allclose(*thumbnails, atol=8)

    contents = {path: path.read_bytes() for path in (input_path, output_path)}
    invalid_cases = [
        (input_path, input_path, "is the input"),
        (output_path, output_path, "is the input"),
        (output_path, input_path, "not an unedited output"),
        (input_path, tmp_path / "preview.gif", ".png or .svg"),
        (tmp_path / "absent.png", output_path, "absent.png"),
        (tiny_run / "model.json", output_path, "Cannot read"),
    ]
    for image, target, expected_message in invalid_cases:
        status, errors = run_preview(image, target)
        assert (status, expected_message in errors, errors.count("\n")) == (1, True, 1)
    assert {path: path.read_bytes() for path in contents} == contents


def test_svg_stores_captions_of_any_script_as_text(tmp_path, monkeypatch, caplog):
    # This font has the first word's character, which the default one lacks.
    stix = Path(matplotlib.get_data_path(), "fonts", "ttf", "STIXGeneral.ttf")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(stix), __file__])
    captions = ["の", "水墨画", r"$\oops{$ 100%", "<b>&amp;", "эскиз", "رسم"]
    special_captions = ["a\nb\x07" + os.fsdecode(b"\xe9"), "w" * 1000]
    tiles = [
        PreviewTile(np.zeros((16, 16, 3), np.uint8), caption, "note")
        for caption in captions + special_captions
    ]
    save_image_grid(tiles, tmp_path / "grid.svg")
    texts = [text.text for text in ElementTree.parse(tmp_path / "grid.svg").iterfind(".//{*}text")]
    assert texts[::2] == [*captions, "a b\ufffd\ufffd", "w" * 49 + "…"]
    assert not caplog.messages
    save_image_grid(tiles, tmp_path / "grid.png")
    assert [message.split(".")[0] for message in caplog.messages] == ["No installed font can render '水墨画'"]
