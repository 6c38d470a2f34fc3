import os

import numpy as np
import pytest
import torch

from promea.data.loading.image_decoding import load_resized_image

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def paths(shapes):
    return sorted(shapes.glob("*/*/0.png"))


@pytest.fixture(scope="session")
def pixels_at(paths):
    return lambda size: torch.from_numpy(np.stack([load_resized_image(path, size) for path in paths]))
