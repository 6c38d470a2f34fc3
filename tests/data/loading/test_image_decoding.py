import io
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from promea.data.loading.image_decoding import load_resized_image, read_image
from promea.data.loading.image_files import open_header
from promea.data.loading.pixel_limits import PixelBudget
from promea.errors import PromeaError


def read_back(tmp_path, image, format, **options):
    """Every file is called .jpg, because the content decides."""
    path = tmp_path / "image.jpg"
    image.save(path, format, **options)
    tensor = read_image(path)
    assert tensor.dtype == torch.uint8
    pixels = tensor.permute(1, 2, 0).numpy()
    resized = Image.fromarray(pixels).resize((20, 20), Image.Resampling.BILINEAR)
    with Image.open(path) as opened:
        for form in (path, str(path), opened, pixels, tensor):
            np.testing.assert_array_equal(load_resized_image(form, 20), resized)
    return pixels


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP", "PPM", "TGA", "JPEG2000"])
def test_lossless_formats(tmp_path, create_image, format):
    np.testing.assert_array_equal(
        read_back(tmp_path, create_image(0), format, lossless=True), create_image(0)
    )


@pytest.mark.parametrize(("mode", "format"), [("L", "JPEG"), ("CMYK", "JPEG"), ("P", "GIF"), ("1", "PNG")])
def test_other_colour_modes(tmp_path, create_image, mode, format):
    image = create_image(0).convert(mode)
    pixels = read_back(tmp_path, image, format, quality=100)
    np.testing.assert_allclose(pixels.astype(int), image.convert("RGB"), atol=3)


STORED_AS = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_exif_orientation(tmp_path, create_image, orientation, format):
    upright = np.asarray(create_image(0))
    exif = Image.Exif()
    exif[274] = orientation
    options = {"quality": 100, "subsampling": 0} if format == "JPEG" else {}
    pixels = read_back(
        tmp_path, Image.fromarray(STORED_AS[orientation](upright)), format, exif=exif, **options
    )
    np.testing.assert_allclose(pixels.astype(int), upright, atol=5 if format == "JPEG" else 0)


@given(st.integers(2, 150), st.integers(2, 150), st.integers(1, 64), st.sampled_from(list(STORED_AS)))
def test_a_turned_image_resizes_exactly_as_the_upright_one(width, height, size, orientation):
    upright = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    stored = Image.fromarray(STORED_AS[orientation](upright))
    stored.getexif()[274] = orientation
    expected = Image.fromarray(upright).resize((size, size), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(load_resized_image(stored, size), expected)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_divided_by_257(tmp_path, format):
    image = Image.fromarray(np.array([[0, 128, 129, 257 * 100, 65535]], np.uint16))
    assert read_back(tmp_path, image.resize((5, 5), 0), format)[0].T.tolist() == [[0, 0, 1, 100, 255]] * 3


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_is_composited_on_white(tmp_path, mode):
    image = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 51], [0, 0, 0, 255]]], np.uint8)).convert(mode)
    assert read_back(tmp_path, image, "PNG")[0].T.tolist() == [[255, 204, 0]] * 3


@pytest.mark.parametrize(("mode", "format"), [("P", "GIF"), ("P", "PNG"), ("L", "PNG"), ("I;16", "PNG")])
def test_a_transparent_colour_turns_white(tmp_path, mode, format):
    image = Image.new(mode, (6, 6), 0)
    assert (read_back(tmp_path, image, format, transparency=0) == 255).all()


def test_the_whole_image_is_stretched_with_antialiasing():
    noise = torch.randint(0, 256, (3, 90, 250), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(noise[None].float(), (32, 32), mode="bilinear", antialias=True)
    np.testing.assert_allclose(load_resized_image(noise, 32), expected[0].permute(1, 2, 0), atol=1)


def test_images_in_memory(create_image):
    pixels = np.array(create_image(0, 16, 16))
    floats = torch.from_numpy(pixels).permute(2, 0, 1) / 255
    for form in (
        pixels / 255,
        floats.requires_grad_(),
        pixels.astype(np.uint16) * 257,
        pixels.transpose(2, 0, 1),
    ):
        np.testing.assert_array_equal(load_resized_image(form, 16), pixels)
    np.testing.assert_array_equal(load_resized_image(pixels[..., 0], 16), pixels[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.full((8, 8, 3), 255.0), "not within 0 to 1"),
        (np.full((8, 8), np.nan), "not within 0 to 1"),
        (np.zeros((8, 8), np.int64), "Give uint8"),
        (torch.zeros(2, 3, 8, 8), "shape"),
    ],
)
def test_arrays_of_unknown_meaning_are_refused(image, message):
    with pytest.raises(PromeaError, match=message):
        load_resized_image(image, 4)


def jpeg_header(width, height):
    file = io.BytesIO()
    Image.new("RGB", (300, 200)).save(file, "JPEG")
    return file.getvalue().replace(struct.pack(">HH", 200, 300), struct.pack(">HH", height, width))


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + zlib.crc32(header).to_bytes(4) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "not an image"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC is not supported. Convert it"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (png_header(20_000, 20_000), "20000 x 20000 pixels, and the limit.*Shrink it or cut it into tiles"),
        (jpeg_header(65_000, 65_000), "65000 x 65000 pixels, and the limit"),
        (png_header(20, 20), "truncated"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(PromeaError, match=rf"bad\.jpg: .*{cause}"):
        read_image(tmp_path / "bad.jpg")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("header", [png_header, jpeg_header])
def test_a_200_megapixel_header_passes_while_the_host_keeps_pillows_limit(header, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 89_478_485)  # the default, which commands raise
    assert open_header(io.BytesIO(header(16_320, 12_240))).size == (16_320, 12_240)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(header(16_320, 12_240)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
def test_pillows_limit_plays_no_part_in_decoding(tmp_path, create_image, monkeypatch, format):
    create_image(0).save(tmp_path / "image", format)
    expected = read_image(tmp_path / "image")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert torch.equal(read_image(tmp_path / "image"), expected)


def test_pillows_limit_on_a_tiff_names_the_setting(tmp_path, create_image, monkeypatch):
    create_image(0).save(tmp_path / "image.tif")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(PromeaError, match=r"raise PIL\.Image\.MAX_IMAGE_PIXELS"):
        read_image(tmp_path / "image.tif")


def test_pillow_is_not_patched():
    assert Image._decompression_bomb_check.__module__ == "PIL.Image"


def test_threads_never_hold_more_than_the_budget():
    budget, held, totals = PixelBudget(100), [], []

    def hold(pixels):
        with budget.reserve_pixels(pixels):
            held.append(pixels)
            threading.Event().wait(0.001)
            totals.append(sum(held))
            held.remove(pixels)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(hold, [30, 30, 500, 30, 60] * 8))
    assert all(total <= 100 or total == 500 for total in totals)
    assert totals.count(500) == 8
