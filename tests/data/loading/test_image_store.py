"""The image store in memory and streamed, and its on-disk cache."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from promea.data.duplicates.digests import compute_file_digests
from promea.data.loading import batch_decoding
from promea.data.loading.image_decoding import load_resized_image
from promea.data.loading.image_store import open_store
from promea.errors import PromeaError

PIXEL_BYTES = 42 * 16 * 16 * 3


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMEA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "images"


@pytest.fixture
def decoded_paths(monkeypatch):
    """The paths that Pillow has decoded."""
    paths = []
    monkeypatch.setattr(
        batch_decoding,
        "load_resized_image",
        lambda path, *rest: paths.append(path) or load_resized_image(path, *rest),
    )
    return paths


def create_store(paths, memory_limit=PIXEL_BYTES, image_size=16, device="cpu", decoder="auto"):
    return open_store(paths, compute_file_digests(paths), image_size, device, memory_limit, decoder)


def assert_store_matches_files(store, paths):
    (pixels,) = store.iterate_batches([np.arange(len(paths))])
    np.testing.assert_array_equal(pixels, [load_resized_image(path, store.image_size) for path in paths])


def test_resident_cached_and_streamed_pixels_are_identical(photo_paths, device, decoder):
    Path(photo_paths[3]).write_bytes(b"not an image")
    index_batches = [*np.random.default_rng(0).integers(0, 42, (6, 16)), np.array([3, 7, 7])]
    stores = [
        create_store(photo_paths, memory_limit, 16, device, decoder)
        for memory_limit in (PIXEL_BYTES, PIXEL_BYTES, PIXEL_BYTES - 1)
    ]
    assert [store.pixels is None for store in stores] == [False, False, True]
    resident, cached, streamed = (
        torch.cat(list(store.iterate_batches(iter(index_batches)))) for store in stores
    )
    assert (resident.shape, resident.device.type) == ((99, 16, 16, 3), device)
    assert torch.equal(resident, cached) and torch.equal(resident, streamed)
    assert not resident[-3].any() and resident[-1].any()
    assert all(
        list(store.decode_errors) == [3] and photo_paths[3] in store.decode_errors[3] for store in stores
    )


@pytest.mark.parametrize("memory_limit", [PIXEL_BYTES, 0])
def test_moved_files_are_not_decoded_again(photo_paths, tmp_path, decoded_paths, memory_limit):
    Path(photo_paths[3]).write_bytes(b"")
    create_store(photo_paths, memory_limit)
    assert sorted(decoded_paths) == sorted(map(str, (tmp_path / "photos").iterdir())) == photo_paths
    decoded_paths.clear()
    (tmp_path / "photos").rename(tmp_path / "moved")
    moved = [path.replace("/photos/", "/moved/") for path in photo_paths]
    assert moved[3] in create_store(moved, memory_limit).decode_errors[3]
    assert decoded_paths == [moved[3]]


def test_cache_key_covers_content_order_and_image_size(photo_paths):
    create_store(photo_paths)
    original_status = Path(photo_paths[1]).stat()
    shutil.copyfile(photo_paths[2], photo_paths[1])
    os.utime(photo_paths[1], ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert_store_matches_files(create_store(photo_paths), photo_paths)
    assert_store_matches_files(create_store(photo_paths[::-1]), photo_paths[::-1])
    assert_store_matches_files(create_store(photo_paths, image_size=8), photo_paths)


@pytest.mark.parametrize("corrupt_content", [lambda data: data[:100], lambda data: bytes(8) + data[8:]])
def test_corrupt_cache_entry_is_rebuilt(photo_paths, cache_directory, corrupt_content):
    create_store(photo_paths)
    (entry,) = cache_directory.iterdir()
    intact = entry.read_bytes()
    entry.write_bytes(corrupt_content(intact))
    assert_store_matches_files(create_store(photo_paths), photo_paths)
    assert entry.read_bytes() == intact


def test_least_recently_used_entry_is_evicted(photo_paths, cache_directory, monkeypatch, write_files):
    monkeypatch.setenv("PROMEA_CACHE_GB", str(2.5 * PIXEL_BYTES / 1e9))
    write_files(cache_directory, [".killed.partial"])
    entries = []
    for timestamp, paths in enumerate([photo_paths, photo_paths[::-1]]):
        for path in cache_directory.iterdir():
            os.utime(path, (timestamp, timestamp))
        create_store(paths)
        entries += set(cache_directory.iterdir()) - set(entries)
    os.utime(entries[1], (5, 5))
    create_store(photo_paths)
    create_store(photo_paths[1:])
    assert [entry.exists() for entry in entries] == [True, False]
    assert len(list(cache_directory.iterdir())) == 2


def test_full_disk_only_logs_a_warning(photo_paths, cache_directory, monkeypatch, caplog):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_no_space)
    assert_store_matches_files(create_store(photo_paths), photo_paths)
    assert "No space left" in caplog.text
    assert not list(cache_directory.iterdir())


def test_uncreatable_cache_directory_only_logs_a_warning(photo_paths, cache_directory, caplog):
    cache_directory.parent.write_text("a file instead of a directory")
    assert_store_matches_files(create_store(photo_paths), photo_paths)
    assert "not cached" in caplog.text


def test_concurrent_stores_share_one_cache_entry(photo_paths, cache_directory):
    with ThreadPoolExecutor(4) as pool:
        for store in pool.map(create_store, [photo_paths] * 4):
            assert_store_matches_files(store, photo_paths)
    assert len(list(cache_directory.iterdir())) == 1


def test_file_deleted_during_streaming_is_reported(photo_paths):
    store = create_store(photo_paths, memory_limit=0)
    Path(photo_paths[6]).unlink()
    with pytest.raises(PromeaError, match=r"06\.jpg"):
        list(store.iterate_batches([np.arange(8)]))


@pytest.mark.gpu
def test_gpu_batches_do_not_synchronize(photo_paths):
    store = create_store(photo_paths, device="cuda", decoder="pillow")
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(store.iterate_batches([np.arange(42)] * 3))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(batch, store.pixels) for batch in batches)
