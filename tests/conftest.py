import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import promea
from tests.support import TINY_SETTINGS, write_styles

# The workers of `pytest -n` already occupy the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROMEA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory of real datasets beside the checkout; tests that ask for it skip without it."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the real datasets are not beside the checkout")
    return SHARED_DATA


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Four domains of six classes, six images each. Tests that change it take `writable_shapes`."""
    from promea.data.shapes_dataset import generate_shapes_dataset

    directory = tmp_path_factory.mktemp("data") / "shapes"
    generate_shapes_dataset(directory, images_per_class=6)
    return directory


@pytest.fixture
def writable_shapes(shapes, tmp_path):
    return Path(shutil.copytree(shapes, tmp_path / "shapes"))


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """An open_clip model directory with CLIP's structure and tokenizer, and a few random weights."""
    open_clip = pytest.importorskip("open_clip")
    from safetensors.torch import save_file

    config = {
        "embed_dim": 24,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
    }
    directory = tmp_path_factory.mktemp("clip")
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(directory)


@pytest.fixture(scope="session")
def clip_settings(tiny_clip):
    """Settings of a tiny run whose prompts learn."""
    return TINY_SETTINGS | {
        "method": "promea",
        "clip": tiny_clip,
        "styles": ("sketch", "oil painting", "cartoon"),
    }


@pytest.fixture(scope="session")
def prepared_settings(tmp_path_factory):
    """Settings of a tiny run that needs no CLIP."""
    styles = write_styles(tmp_path_factory.mktemp("styles") / "styles.safetensors")
    return TINY_SETTINGS | {"method": "promea", "prepared_styles": styles}


@pytest.fixture(scope="session")
def tiny_run(shapes, prepared_settings, tmp_path_factory):
    """A finished ProMEA run on the photo domain of `shapes`."""
    directory = tmp_path_factory.mktemp("runs") / "run"
    promea.train(shapes, directory, **prepared_settings | {"steps": 40, "learning_rate": 0.05})
    return directory
