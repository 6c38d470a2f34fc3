"""Image file content given as bytes or as a stream."""

import io
import os
from pathlib import Path

import numpy as np
import pytest

from promea.data.loading.image_decoding import load_resized_image
from promea.errors import PromeaError


def create_written_stream(content):
    stream = io.BytesIO()
    stream.write(content)
    return stream


@pytest.mark.parametrize("convert", [bytes, bytearray, memoryview, io.BytesIO, create_written_stream])
def test_encoded_image_gives_the_pixels_of_its_file(photo_paths, convert):
    for path in photo_paths[:2]:
        source = convert(Path(path).read_bytes())
        for _ in range(2):
            assert np.array_equal(load_resized_image(source, 16), load_resized_image(path, 16))


def test_unseekable_stream_is_read(photo_paths):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, Path(photo_paths[1]).read_bytes())
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb") as stream:
        assert np.array_equal(load_resized_image(stream, 16), load_resized_image(photo_paths[1], 16))


@pytest.mark.parametrize(
    ("source", "cause"),
    [(b"", "0 bytes"), (b"plain text, no image", "not an image"), (io.StringIO("text"), "mode 'rb'")],
)
def test_invalid_content_names_the_cause(source, cause):
    with pytest.raises(PromeaError, match=cause):
        load_resized_image(source, 16)
