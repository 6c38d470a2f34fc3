import numpy as np
import pytest
import torch

import promea
from promea.data.loading.image_decoding import load_resized_image


@pytest.fixture
def model(tiny_run):
    return promea.load(tiny_run, precision="fp32", device="cpu")


@pytest.fixture(scope="module")
def paths(shapes):
    return sorted(shapes.glob("*/heart/[01].png"))


@pytest.fixture(scope="module")
def pixels(paths):
    return torch.from_numpy(np.stack([load_resized_image(path, 32) for path in paths]))
