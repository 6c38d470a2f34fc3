"""`predict` inside a server: uploads, reused buffers, memory, threads, forks and hooks."""

import io
import os
import random
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import promea
from promea.serving import image_snapshots, inference_cache
from promea.serving.image_snapshots import snapshot_images


def assert_same_predictions(actual, expected):
    actual = list(actual)
    assert [item.label for item in actual] == [item.label for item in expected]
    assert [item.confidence for item in actual] == pytest.approx(
        [item.confidence for item in expected], abs=1e-5
    )


def test_each_encoded_image_type_gives_one_prediction(model, paths):
    content, stream_at_end = paths[0].read_bytes(), io.BytesIO()
    stream_at_end.write(content)
    uploads = [content, bytearray(content), memoryview(content), io.BytesIO(content), stream_at_end]
    uploads += [np.frombuffer(content, np.uint8), torch.tensor(list(content), dtype=torch.uint8)]
    expected = model.predict(paths[0])
    for upload in uploads:
        assert_same_predictions(model.predict(upload), expected)
    assert_same_predictions(model.stream(uploads), expected * len(uploads))
    stream_at_end.close()
    for unreadable in (b"", io.BytesIO(), b"\x89PNG", stream_at_end):
        (prediction,) = model.predict(unreadable)
        assert "Cannot read" in prediction.error


def reuse_array(paths):
    frame = np.empty((128, 128, 3), np.uint8)
    for path in paths:
        frame[:] = Image.open(path)
        yield frame


def reuse_tensor(paths):
    return map(torch.from_numpy, reuse_array(paths))


def reuse_image(paths):
    image = Image.new("RGB", (128, 128))
    for path in paths:
        image.paste(Image.open(path))
        yield image


def reuse_stream(paths):
    stream = io.BytesIO()
    for path in paths:
        stream.seek(0)
        stream.truncate(stream.write(path.read_bytes()))
        yield stream


def close_images(paths):
    for path in paths:
        with Image.open(path) as image:
            yield image


def iterate_frames(paths):
    first_frame, *other_frames = map(Image.open, paths)
    first_frame.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=other_frames)
    return ImageSequence.Iterator(Image.open(file))


@pytest.mark.parametrize(
    "generate", [reuse_array, reuse_tensor, reuse_image, reuse_stream, close_images, iterate_frames]
)
def test_a_generator_may_reuse_or_close_its_images(model, paths, generate):
    expected = model.predict(paths)
    assert len({item.confidence for item in expected}) == len(paths)
    for classify in (model.predict, model.stream):
        assert_same_predictions(classify(generate(paths)), expected)


def test_mixed_sources_keep_their_order_and_errors(model, paths):
    generator = random.Random(0)
    unreadable_sources = ["missing.png", bytes(50_000), np.full((99, 99), 7.0), np.full((2, 2), 7.0)]
    converters = [str, Image.open, promea.read_image, lambda path: path.read_bytes()]
    indices = generator.choices(range(len(paths) + 2), k=450)  # more than one batch
    sources = [
        generator.choice(converters)(paths[i]) if i < len(paths) else generator.choice(unreadable_sources)
        for i in indices
    ]
    by_index = model.predict([*paths, "missing.png", "missing.png"])
    actual = model.predict(iter(sources))
    assert_same_predictions(actual, [by_index[index] for index in indices])
    assert [item.path for item in actual] == [item if isinstance(item, str) else None for item in sources]


def test_read_ahead_is_bounded_by_bytes(monkeypatch):
    frame, copies, live_counts = np.zeros((200, 200, 3), np.uint8), [], []
    take_snapshot = image_snapshots._take_snapshot

    def track_snapshot(*arguments):
        snapshot, byte_count = take_snapshot(*arguments)
        copies.append(weakref.ref(snapshot))
        live_counts.append(sum(reference() is not None for reference in copies))
        return snapshot, byte_count

    monkeypatch.setattr(image_snapshots, "_take_snapshot", track_snapshot)
    monkeypatch.setattr(image_snapshots, "MAX_PENDING_BYTES", 2 * frame.nbytes)
    monkeypatch.setattr(image_snapshots, "count_usable_cpus", lambda: 1)
    sources = list(snapshot_images([frame] * 40, 32, {}, is_collection=False, bit_depth=8))
    assert [source.shape for source in sources] == [(32, 32, 3)] * 40
    assert max(live_counts) <= 4


def test_opened_images_stay_undecoded_and_draft_mode_is_applied(model, paths, tmp_path):
    images = [Image.open(path) for path in paths]
    assert_same_predictions(model.predict(images), model.predict(paths))
    assert all(image.tile for image in images)
    np.testing.assert_array_equal(images[0], Image.open(paths[0]))

    images[0].save(tmp_path / "photo.jpg")
    drafted = Image.open(tmp_path / "photo.jpg")
    drafted.draft("L", (16, 16))
    assert_same_predictions(model.predict(drafted), model.predict(np.array(drafted)))


def test_arrays_are_rgb_and_three_axes_are_one_image(model, paths):
    rgb = np.asarray(Image.open(paths[0]))
    assert_same_predictions(model.predict(rgb), model.predict(paths[0]))
    planes = np.moveaxis(rgb, 2, 0)
    assert_same_predictions(model.predict(planes), model.predict(paths[0]))
    assert_same_predictions(model.predict(planes[:, None]), model.predict(list(planes)))


def test_concurrent_first_calls_build_one_optimized_copy(model, paths, monkeypatch):
    builds, create_inference, barrier = [], inference_cache.ScoringInference, threading.Barrier(6)
    monkeypatch.setattr(
        inference_cache,
        "ScoringInference",
        lambda *arguments: builds.append(1) or create_inference(*arguments),
    )

    def handle_request(path):
        barrier.wait()
        return model.predict(path)[0]

    with ThreadPoolExecutor(6) as pool:
        actual = list(pool.map(handle_request, paths[:6]))
    assert_same_predictions(actual, model.predict(paths[:6]))
    assert len(builds) == 1


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_predicts_on_several_threads(model, paths, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    expected = model.predict(paths[0])
    torch.ones(1 << 20).add_(1)  # starts OpenMP's threads
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            assert torch.ones(1 << 20).add_(1).sum() == 2 << 20
            assert_same_predictions(model.predict(paths[0]), expected)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_hooks_fire_in_forward_backward_and_predict(model, paths):
    expected, activations = model.predict(paths), []
    block = model.classifier.network.backbone.layer4[-1]
    handle = block.register_forward_hook(lambda _, __, output: activations.append(output))
    probabilities = model(torch.zeros(1, 32, 32, 3, dtype=torch.uint8), "off")
    (gradient,) = torch.autograd.grad(probabilities[0, 0], activations)
    assert gradient.abs().sum() > 0
    activations.clear()
    assert_same_predictions(model.train().predict(paths), expected)
    assert (len(activations[0]), block.training) == (len(paths), True)
    handle.remove()
    activations.clear()
    assert_same_predictions(model.predict(paths), expected)
    assert not activations
