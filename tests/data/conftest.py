import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def write_files():
    """Create files under a folder. Each holds its own name, unless a mapping gives its text or bytes."""

    def write(root, files):
        for name in files:
            content = files[name] if isinstance(files, dict) else name
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return root

    return write


@pytest.fixture(scope="session")
def create_image():
    """A smooth RGB picture that differs from seed to seed and has no symmetry."""

    def picture(seed, width=48, height=36):
        coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
        return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)

    return picture


@pytest.fixture
def photo_paths(tmp_path, create_image):
    """The paths of 42 different files of several sizes; every fifth is a PNG."""
    (tmp_path / "photos").mkdir()
    paths = [str(tmp_path / "photos" / f"{n:02}.{'jpg' if n % 5 else 'png'}") for n in range(42)]
    for number, path in enumerate(paths):
        create_image(number, 40 + 3 * number, 120 - number).save(path, quality=90)
    return paths


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["pillow", "dali"])
def decoder(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param
