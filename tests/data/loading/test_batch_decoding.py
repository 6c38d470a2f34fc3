import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from promea.data.loading import dali, jpeg_validation
from promea.data.loading.batch_decoding import decode_batches, describe_decoder, select_decoder
from promea.data.loading.image_decoding import load_resized_image
from promea.errors import PromeaError
from promea.runtime.threads import read_cgroup_quotas


def decode(images, device, decoder, batch_size=16):
    batches = list(decode_batches(images, 32, batch_size, device, decoder))
    errors = {
        n * batch_size + row: text for n, batch in enumerate(batches) for row, text in batch.errors.items()
    }
    return torch.cat([batch.pixels for batch in batches]).cpu().numpy(), errors


def assert_like_pillow(pixels, images, decoder):
    for actual, image in zip(pixels, images, strict=True):
        difference = np.abs(actual.astype(int) - load_resized_image(image, 32))
        assert difference.mean() <= (1 if decoder == "dali" else 0), image


def test_every_image_once_and_in_order(photo_paths, device, decoder):
    batches = list(decode_batches(iter(photo_paths), 32, 16, device, decoder))
    assert [tuple(batch.pixels.shape) for batch in batches] == [(n, 32, 32, 3) for n in (16, 16, 10)]
    assert {(batch.pixels.dtype, batch.pixels.device.type) for batch in batches} == {(torch.uint8, device)}
    assert [source for batch in batches for source in batch.sources] == photo_paths
    assert_like_pillow(torch.cat([batch.pixels for batch in batches]).cpu().numpy(), photo_paths, decoder)


def test_a_bad_file_costs_only_its_row(photo_paths, device, decoder):
    clean, _ = decode(photo_paths, device, decoder)
    Path(photo_paths[1]).write_bytes(Path(photo_paths[1]).read_bytes()[:-200])
    data = Path(photo_paths[2]).read_bytes()
    Path(photo_paths[2]).write_bytes(data[:-300] + b"\xff\x42" + data[-300:])
    Path(photo_paths[17]).write_bytes(b"")
    Path(photo_paths[41]).unlink()
    # A sound header and ending around a scan that names a missing component: only decoding finds it.
    data = bytearray(Path(photo_paths[22]).read_bytes())
    data[data.index(b"\xff\xda") + 5] = 99
    Path(photo_paths[22]).write_bytes(data)
    assert jpeg_validation.read_jpeg(photo_paths[22])

    pixels, errors = decode(photo_paths, device, decoder)
    assert list(errors) == [1, 2, 17, 22, 41]
    assert all(photo_paths[row] in message for row, message in errors.items())
    clean[list(errors)] = 0
    np.testing.assert_array_equal(pixels, clean)


def test_unusual_forms_agree_on_every_decoder(tmp_path, create_image, device, decoder):
    image = create_image(0, 120, 90)
    transparent = image.copy()
    transparent.putalpha(create_image(1, 120, 90).convert("L"))
    forms = [
        (image.convert("CMYK"), "JPEG", {}),
        (image.convert("L"), "JPEG", {}),
        (image, "JPEG", {"progressive": True}),
        (image, "JPEG", {"xmp": b'<x tiff:Orientation="6"/>'}),
        (image, "GIF", {}),
        (transparent, "PNG", {}),
        (Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257), "PNG", {}),
        (create_image(2, 1, 1), "JPEG", {}),
    ]
    for orientation in range(10):
        exif = Image.Exif()
        exif[274] = orientation
        forms.append((image, "JPEG", {"exif": exif}))
    paths = [tmp_path / f"{number}.jpg" for number in range(len(forms))]
    for path, (form, format, options) in zip(paths, forms, strict=True):
        form.save(path, format, **options)
    images = [*paths, image, np.asarray(image)]
    pixels, errors = decode(images, device, decoder)
    assert not errors
    assert_like_pillow(pixels, images, decoder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("progressive", [False, True])
def test_files_with_a_damaged_byte_fare_as_with_pillow(tmp_path, create_image, progressive):
    pytest.importorskip("nvidia.dali")
    exif = Image.Exif()
    exif[274] = 6
    create_image(0).save(tmp_path / "whole.jpg", exif=exif, progressive=progressive)
    whole = (tmp_path / "whole.jpg").read_bytes()
    paths = [tmp_path / f"{position}.jpg" for position in range(0, 260, 2)]
    for path, value in zip(paths, np.random.default_rng(0).bytes(len(paths)), strict=True):
        position = int(path.stem)
        path.write_bytes(whole[:position] + bytes([value]) + whole[position + 1 :])
    (pixels, errors), (expected, expected_errors) = (
        decode(paths, "cpu", name, 130) for name in ("dali", "pillow")
    )
    assert errors == expected_errors
    assert 0 < np.abs(pixels.astype(int) - expected).mean(axis=(1, 2, 3)).max() <= 1


def test_an_irregular_header_never_reaches_dali(photo_paths):
    whole = Path(photo_paths[1]).read_bytes()
    assert jpeg_validation.read_jpeg(photo_paths[1])
    Path(photo_paths[1]).write_bytes(whole.replace(b"\xff\xdb", b"\xff\x00\xff\xdb", 1))
    assert load_resized_image(photo_paths[1], 8).any()
    assert not jpeg_validation.read_jpeg(photo_paths[1])


def test_reading_ahead_is_bounded_and_stops_when_abandoned(photo_paths, decoder):
    drawn = itertools.count()
    endless = (photo_paths[next(drawn) % len(photo_paths)] for _ in itertools.count())
    batches = decode_batches(endless, 32, 4, "cpu", decoder)
    next(batches)
    batches.close()
    assert next(drawn) == 12
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("promea-")]


def test_no_images_give_no_batches():
    assert list(decode_batches([], 32, 4, "cpu")) == []


def test_dali_itself_decodes_the_jpegs_whatever_the_batching(photo_paths, create_image, device, monkeypatch):
    pytest.importorskip("nvidia.dali")
    create_image(0).save(photo_paths[1], progressive=True)
    Path(photo_paths[2]).write_bytes(Path(photo_paths[2]).read_bytes() + b"what a phone appends")
    whole, _ = decode(photo_paths, device, "dali", batch_size=42)
    runs = []
    run = dali.JpegDecoder.run_pipeline
    monkeypatch.setattr(
        dali.JpegDecoder, "run_pipeline", lambda self, files: runs.append(files) or run(self, files)
    )
    monkeypatch.setattr(dali, "_MAX_PIXELS_PER_RUN", 40_000)
    monkeypatch.setattr(jpeg_validation, "_MAX_BUFFERED_FILE_BYTES", 2000)
    np.testing.assert_array_equal(decode(photo_paths, device, "dali", batch_size=13)[0], whole)
    jpegs = [
        Path(path).read_bytes().removesuffix(b"what a phone appends")
        for path in photo_paths
        if path.endswith(".jpg")
    ]
    assert [file for files in runs for file in files] == jpegs
    assert len(runs) > 4


def test_pillow_takes_over_when_dali_keeps_failing(photo_paths, monkeypatch, caplog):
    def fail(self, files):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(dali, "get_unavailable_reason", lambda device: None)
    monkeypatch.setattr(dali.JpegDecoder, "run_pipeline", fail)
    assert_like_pillow(decode(photo_paths, "cpu", "dali")[0], photo_paths, "pillow")
    assert caplog.text.count("DALI keeps failing") == 1


def test_dali_that_gives_wrong_pixels_is_not_used(monkeypatch):
    monkeypatch.setattr(dali, "is_installed", lambda: True)
    monkeypatch.setattr(
        dali.JpegDecoder, "run_pipeline", lambda self, files: torch.zeros(1, 32, 32, 3, dtype=torch.uint8)
    )
    monkeypatch.setattr(dali, "get_unavailable_reason", dali.get_unavailable_reason.__wrapped__)
    with pytest.raises(PromeaError, match="differ from Pillow's"):
        select_decoder("dali", "cpu")


def test_dali_is_the_default_only_on_a_gpu_where_it_works(monkeypatch, caplog):
    monkeypatch.setattr(dali, "is_installed", lambda: True)
    monkeypatch.setattr(
        dali, "get_unavailable_reason", lambda device: "the driver is old" if device.index else None
    )
    assert [select_decoder("auto", device) for device in ("cpu", "cuda:0", "cuda:1")] == [
        "pillow",
        "dali",
        "pillow",
    ]
    assert "the driver is old" in caplog.text
    assert "the driver is old" in describe_decoder("cuda:1")


def test_the_gpu_graph_is_accepted_by_dali():
    pipeline = pytest.importorskip("nvidia.dali").Pipeline(batch_size=1, num_threads=1, device_id=0)
    with pipeline:
        assert dali.build_graph(32, on_gpu=True).device == "gpu"


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, [4]),
        (
            "2:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            [1],
        ),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas(tmp_path, write_files, membership, files, quotas):
    write_files(tmp_path, {"cgroup": membership, **files})
    assert list(read_cgroup_quotas(tmp_path, tmp_path / "cgroup")) == quotas
