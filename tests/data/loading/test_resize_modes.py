import io
import math
from fractions import Fraction

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from promea.config.settings import SourceConfig
from promea.data.adapters.datasets import materialize_dataset
from promea.data.adapters.in_memory_images import encode_image
from promea.data.duplicates.digests import compute_file_digests
from promea.data.loading import cache
from promea.data.loading.batch_decoding import select_decoder
from promea.data.loading.image_decoding import compute_fitted_size, load_resized_image
from promea.data.loading.image_store import open_store
from promea.data.source_domain import find_source
from promea.utils.storage import get_cache_dir


def read_store(paths, resize, memory_limit=1 << 30):
    store = open_store(paths, compute_file_digests(paths), 16, "cpu", memory_limit, resize=resize)
    (pixels,) = store.iterate_batches([np.arange(len(paths))])
    return pixels.numpy()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_pad_centers_the_upright_image_on_gray(orientation):
    rng, exif = np.random.default_rng(orientation), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for _ in range(40):
        size, shape = int(rng.integers(16, 65)), np.exp(rng.uniform(0, 6, 2)).astype(int)
        image, file = Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)), io.BytesIO()
        image.convert(str(rng.choice(["RGB", "L", "P", "1"]))).save(file, "PNG", exif=exif)
        upright = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        scale = Fraction(size, max(upright.size))
        width, height = (max(1, math.floor(side * scale + Fraction(1, 2))) for side in upright.size)
        left, top = (size - width) // 2, (size - height) // 2
        expected = np.full((size, size, 3), 128, np.uint8)
        resized = upright.resize((width, height), Image.Resampling.BILINEAR)
        expected[top : top + height, left : left + width] = resized

        np.testing.assert_array_equal(load_resized_image(file, size, resize="pad"), expected)
        # Read-ahead and the dataset adapters resize an image before the decoder does.
        np.testing.assert_array_equal(load_resized_image(expected, size, resize="pad"), expected)


def test_fitted_size_rounds_half_up_and_keeps_one_pixel():
    sizes = [compute_fitted_size(dimensions, 16) for dimensions in [(32, 5), (3, 32), (1, 999), (7, 7)]]
    assert sizes == [(16, 3), (2, 16), (1, 16), (16, 16)]


@pytest.mark.parametrize("decoder", ["auto", "dali"])
def test_pad_always_uses_pillow(decoder):
    assert select_decoder(decoder, "cuda:0", "pad") == "pillow"


@pytest.mark.parametrize("memory_limit", [0, 1 << 30])
def test_store_has_one_cache_entry_for_each_mode(memory_limit, tmp_path):
    paths = [str(tmp_path / "wide.png")]
    Image.new("RGB", (60, 20), "red").save(paths[0])
    for resize in ["stretch", "pad"] * 2:
        expected = load_resized_image(paths[0], 16, resize=resize)
        np.testing.assert_array_equal(read_store(paths, resize, memory_limit)[0], expected)
    stretch_entry = cache.compute_entry_name(compute_file_digests(paths), 16, "pillow", not memory_limit, 8)
    assert (get_cache_dir("images") / stretch_entry).exists()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK", "F"])
def test_padded_variant_does_not_change_the_stretched_file(mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (23, 57, 4), np.uint8)).convert(mode)
    stretched, padded = encode_image(image, 16, supports_pad=True)
    assert stretched == encode_image(image, 16)
    np.testing.assert_array_equal(load_resized_image(padded, 16), load_resized_image(image, 16, resize="pad"))


def test_in_memory_dataset_supports_both_modes_with_one_fingerprint():
    fingerprints = set()
    # The stretched pixels of these uniform images do not depend on the shape, so they share their digests.
    for shape, supports_pad in [((20, 60), False), ((20, 60), True), ((60, 20), True)]:
        data = [(np.full((*shape, 3), 20 * index, np.uint8), index % 2) for index in range(12)]
        with materialize_dataset(data, None, 16, (), "data", supports_pad=supports_pad) as path:
            files = find_source(path, SourceConfig())
            fingerprints.add(files.fingerprint)
            for resize in ["stretch", "pad"] if supports_pad else ["stretch"]:
                expected = [load_resized_image(image, 16, resize=resize) for image, _ in data]
                np.testing.assert_array_equal(read_store(sorted(files.paths), resize), expected)
    assert len(fingerprints) == 1
