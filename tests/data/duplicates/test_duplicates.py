"""Re-encoded and resized copies are found, and images that are only alike are not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from promea.config.settings import TrainConfig
from promea.data.check import check_data
from promea.data.duplicates import matching
from promea.data.duplicates.identification import identify_images
from promea.data.duplicates.matching import compute_duplicate_mask, group_duplicates
from promea.data.duplicates.signatures import PROJECTION_SIZE, TOLERANCE, ImageIdentities
from promea.data.source_domain import RecordedSource, find_source
from tests.support import ROOT


def save_copy(original, path, scale=1.0, **options):
    with Image.open(original) as image:
        image.resize((round(scale * image.width), round(scale * image.height))).save(path, **options)
    return str(path)


@pytest.fixture(scope="module")
def originals(shapes):
    paths = sorted(map(str, shapes.rglob("*.png")))
    return paths, identify_images(paths)


@settings(max_examples=40)
@given(st.integers(0, 143), st.sampled_from([0.5, 0.8, 1, 3]), st.sampled_from(["jpg", "webp", "png"]))
def test_a_copy_matches_its_original_and_nothing_else(originals, tmp_path_factory, index, scale, suffix):
    paths, identities = originals
    path = tmp_path_factory.mktemp("copy") / f"copy.{suffix}"
    copy = identify_images([save_copy(paths[index], path, scale, quality=80)])
    assert compute_duplicate_mask(copy, identities).all()
    assert not compute_duplicate_mask(copy, identities.select(np.arange(len(paths)) != index)).any()


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_images_that_are_only_alike_stay_apart(tmp_path, suffix):
    generator = np.random.default_rng(0)
    disc = 200 * (np.hypot(*np.mgrid[-16:16, -16:16]) < 9)
    images = [disc + generator.integers(0, 26, disc.shape) for _ in range(12)]
    images += [np.full((32, 32), level) for level in range(100, 106)]
    paths = [str(tmp_path / f"{index}.{suffix}") for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image.astype(np.uint8)).save(path, quality=95)
    assert len(set(group_duplicates(identify_images(paths)))) == len(paths)


@pytest.mark.parametrize(
    ("pattern", "count"), [("pacs/images/sketch/giraffe/*", 753), ("solar-cells/*/*/*", 1000)]
)
def test_distinct_real_images_stay_apart(real_data, pattern, count):
    identities = identify_images(sorted(map(str, real_data.glob(pattern))))
    assert len(identities) == count
    assert len(set(group_duplicates(identities))) == len(set(identities.digests))


def test_the_signature_that_saved_models_hold_does_not_change():
    (signature,) = identify_images([str(ROOT / "tests/released/format-1/cartoon/star/0.png")]).signatures
    expected = [1.13, 1.92, 7.66, -15.87, 5.25, 32.0, 32.0, 8.0]
    np.testing.assert_allclose(signature[[0, 1, *range(62, 68)]], expected, atol=0.05)


def test_comparisons_are_linear_even_if_all_images_are_alike(monkeypatch):
    images = ImageIdentities.from_digests(np.arange(1, 3001, dtype=np.uint64))
    images.signatures[:] = 0
    images.signatures[:, :PROJECTION_SIZE] = np.random.default_rng(0).normal(size=(3000, PROJECTION_SIZE))
    images.signatures[:, TOLERANCE] = 100
    counts, match = [], matching._match_candidates

    def count_comparisons(queries, candidates):
        counts.append(candidates[..., 0].size)
        return match(queries, candidates)

    monkeypatch.setattr(matching, "_match_candidates", count_comparisons)
    assert len(set(group_duplicates(images))) == 1
    assert sum(counts) <= 24 * 3000


@pytest.fixture
def doubled_photos(writable_shapes):
    for path in list((writable_shapes / "photo").rglob("*.png")):
        save_copy(path, path.with_suffix(".jpg"), 0.75, quality=80)
    return writable_shapes


@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_on_one_side_of_a_seeded_split(doubled_photos, seed):
    files = find_source(doubled_photos, TrainConfig(source="photo", split_seed=seed))
    stems = [path.rpartition(".")[0] for path in files.paths]
    assert len(stems) == 72 > files.training_count
    assert not set(stems[: files.training_count]) & set(stems[files.training_count :])


def test_data_check_counts_copies(doubled_photos):
    save_copy(doubled_photos / "photo/star/0.png", doubled_photos / "sketch/star/photo.webp", 2)
    domains = check_data(doubled_photos).domains
    assert [len(group) for group in domains["photo"].duplicates] == [2] * 36
    assert [domain.shared_with_other_domains for domain in domains.values()] == [0, 0, 2, 1]


def test_a_run_that_split_by_bytes_keeps_its_split_name_and_bit_depth(doubled_photos, monkeypatch):
    source_settings = TrainConfig(source="photo")
    with monkeypatch.context() as patch:
        patch.setattr("promea.data.source_domain.group_duplicates", lambda images: images.digests)
        earlier = find_source(doubled_photos, source_settings)
    assert find_source(doubled_photos, source_settings).paths != earlier.paths
    resumed = find_source(doubled_photos, source_settings, RecordedSource("train", earlier.fingerprint, 16))
    assert (resumed.paths, resumed.name, resumed.bit_depth) == (earlier.paths, "train", 16)


def test_classes_of_near_copies_still_train(tmp_path, create_image, caplog):
    for label in (0, 1):
        (tmp_path / str(label)).mkdir()
        for quality in (90, 92, 94):
            create_image(label, 96, 96).save(tmp_path / f"{label}/{quality}.jpg", quality=quality)
    assert find_source(tmp_path, TrainConfig()).training_count == 4
    assert "only near copies" in caplog.text
