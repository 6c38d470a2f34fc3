"""Valid images in forms that a plain Pillow conversion misreads or rejects."""

import io
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from promea.data.adapters.in_memory_images import encode_image
from promea.data.loading.image_decoding import decode_image, load_resized_image, read_image
from promea.errors import PromeaError

RAMP = np.tile(np.linspace(0, 1, 32), (4, 1))


def encode(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def read_pixels(source, **options):
    return read_image(source, **options).permute(1, 2, 0).numpy()


def encode_tiff(data, size, bit_counts, photometric, extra_tags=()):
    tags = {256: size[:1], 257: size[1:], 258: bit_counts, 259: [1], 262: [photometric], 273: [8]}
    tags |= {277: [len(bit_counts)], 278: size[1:], 279: [len(data)], **dict(extra_tags)}
    directory = struct.pack("<H", len(tags))
    for tag, values in sorted(tags.items()):
        payload = np.array(values, "<u2").tobytes()
        if len(payload) > 4:
            data, payload = data + payload, struct.pack("<I", 8 + len(data))
        directory += struct.pack("<HHI4s", tag, 3, len(values), payload)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory + bytes(4)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_16_bit_samples_are_read_at_the_depth_that_they_use(bit_depth):
    values = np.rint(RAMP * (2**bit_depth - 1)).astype(np.uint16)
    color = np.stack([values] * 3, axis=2)
    color_png = encode_image(color, 16)
    sources = [values, color, torch.from_numpy(values), color_png, Image.open(io.BytesIO(color_png))]
    sources += [encode(Image.fromarray(values), name) for name in ("PNG", "TIFF")]
    sources += [encode_tiff(color.astype("<u2").tobytes(), [32, 4], [16] * 3, 2)]
    for source in sources:
        np.testing.assert_allclose(read_pixels(source)[..., 1], 255 * RAMP, atol=1)
    assert {decode_image(source, 4).bit_depth for source in [color_png, *sources[-3:]]} == {bit_depth}


def test_a_minimum_bit_depth_keeps_a_dark_image_dark():
    content = encode(Image.fromarray(np.full((4, 4), 1000, np.uint16)), "PNG")
    assert [read_pixels(content, bit_depth=depth).max() for depth in (8, 12, 16)] == [249, 62, 4]


def test_a_tiff_that_declares_12_bits_is_scaled_by_4095():
    content = encode_tiff(bytes.fromhex("000fff100400"), [4, 1], [12], 1)
    assert read_pixels(content, bit_depth=16)[0, :, 0].tolist() == [0, 255, 16, 64]


@pytest.mark.parametrize("white_level", [1, 255])
def test_float_tiffs_run_to_1_or_to_255(white_level):
    content = encode(Image.fromarray((RAMP * white_level).astype(np.float32)), "TIFF")
    np.testing.assert_allclose(read_pixels(content)[..., 0], 255 * RAMP, atol=0.51)


@pytest.mark.parametrize("maximum", [1.5, 3000])
def test_a_float_tiff_of_unknown_range_is_rejected(maximum):
    with pytest.raises(PromeaError, match="not within 0 to"):
        read_image(encode(Image.fromarray((RAMP * maximum).astype(np.float32)), "TIFF"))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("fill", "outline", "background"),
    [(None, "white", 0), ("#f0f0f0", "white", 0), (None, "black", 255), ("white", "black", 255)],
)
def test_a_drawing_stays_visible_on_its_background(mode, fill, outline, background):
    image = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(image).ellipse((8, 8, 56, 56), fill, outline, 2)
    pixels = read_pixels(encode(image.convert(mode), "PNG"))
    assert pixels[0, 0, 0] == background
    assert abs(int(pixels[32, 8, 0]) - background) > 200


def test_an_infrared_band_tagged_as_alpha_is_ignored():
    bands = np.random.default_rng(0).integers(5, 70, (16, 16, 4), np.uint8)
    bands[0, 0, 3] = 255
    assert np.array_equal(read_pixels(encode(Image.fromarray(bands), "TIFF")), bands[..., :3])
    bands[..., 3], bands[8:, :, 3] = 0, 255
    assert (read_pixels(encode(Image.fromarray(bands), "TIFF"))[:8] == 255).all()


@pytest.mark.parametrize(
    ("bit_counts", "photometric", "tags", "description"),
    [
        ([16] * 13, 1, {338: [0] * 12}, r"13 band\(s\) of 16-bit integer"),
        ([32] * 3, 2, {339: [3] * 3}, r"3 band\(s\) of 32-bit floating-point"),
    ],
)
def test_an_unsupported_tiff_is_described(bit_counts, photometric, tags, description):
    with pytest.raises(PromeaError, match=f"{description}.*gdal_translate"):
        read_image(encode_tiff(bytes(4 * sum(bit_counts) // 8), [2, 2], bit_counts, photometric, tags))


def test_a_thumbnail_is_never_read_in_place_of_the_image(tmp_path, create_image):
    thumbnail, full_image = create_image(0, 8, 6), create_image(0)
    full_image.encoderinfo = {"tiffinfo": {254: 0}}
    content = encode(thumbnail, "TIFF", tiffinfo={254: 1}, save_all=True, append_images=[full_image])
    assert np.array_equal(read_pixels(content), full_image)
    with pytest.raises(PromeaError, match="all thumbnails"):
        read_image(encode(thumbnail, "TIFF", tiffinfo={254: 1}))
    (tmp_path / "shot.NEF").write_bytes(content)
    with pytest.raises(PromeaError, match="camera raw is not supported"):
        read_image(tmp_path / "shot.NEF")


@given(st.integers(0, 999), st.sampled_from([{}, {"progressive": True}, {"restart_marker_blocks": 1}]))
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel_data(seed, options):
    generator = np.random.default_rng(seed)
    content = encode(Image.fromarray(generator.integers(0, 256, (40, 40, 3), np.uint8)), "JPEG", **options)
    for missing_count in (1, 2):
        assert np.array_equal(
            load_resized_image(content[:-missing_count], 40), load_resized_image(content, 40)
        )
    with pytest.raises(PromeaError, match="Cannot read"):
        load_resized_image(content[: -generator.integers(10, 60)], 40)


def test_a_large_png_profile_is_skipped(create_image):
    content = encode(create_image(0), "PNG", icc_profile=bytes(1_200_000))
    assert np.array_equal(read_pixels(content), create_image(0))
