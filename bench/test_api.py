"""`Restyle` and `Aligned` against the same computation with torch.fft."""

import pytest
import torch

import promea
from bench import synthetic_data
from bench.baselines.operators import Operators, TorchFft
from bench.harness import create_agreement_check, get_round_options
from promea.models.normalization import IMAGENET_NORMALIZATION
from promea.models.opponent_colors import OpponentColors
from promea.prompts.amplitude import AmplitudeParameterization

BATCH_SIZE = 50
STYLES = promea.StyleSet(
    synthetic_data.STYLES, synthetic_data.create_random_styles(synthetic_data.STYLES, []).style_codes
)


@pytest.fixture(params=[1, 100, 10_000])
def image_count(request, scale):
    if request.param > scale.select_value(1, 100, 10_000):
        pytest.skip("needs a larger --scale")
    return request.param


def benchmark_batches(run_benchmark, case, size, image_count, batch, implementations, tolerance):
    """Each implementation processes `batch` repeatedly, for `image_count` images in total."""

    def create_job(function):
        @torch.inference_mode()
        def run_job():
            torch.manual_seed(0)
            for _ in range(image_count // len(batch)):
                result = function(batch)
            return result

        return run_job

    jobs = {name: create_job(function) for name, function in implementations.items()}
    parameters = {"size": size, "images": image_count}
    run_benchmark(
        case,
        parameters,
        jobs,
        check=create_agreement_check(tolerance),
        work={"images": image_count},
        **get_round_options(image_count, 15),
    )


class TorchFftBaseline:
    def __init__(self, size, device):
        self.operators = Operators(TorchFft((size, size)), device)
        self.parameterization = AmplitudeParameterization(size).to(device)
        self.basis = OpponentColors().from_rgb[:, :3].to(device)

    def apply_in_opponent_colors(self, operator, rgb, operand):
        restyled = operator((self.basis @ rgb.flatten(2)).view_as(rgb), operand)
        return (self.basis.T @ restyled.flatten(2)).view_as(rgb).clamp_(0, 1)

    def restyle_images(self, images, coordinates):
        rgb = self.apply_in_opponent_colors(
            self.operators.recombine, images / 255, self.parameterization(coordinates)
        )
        return rgb.mul_(255).round_().byte()


def test_restyle(run_benchmark, device, scale, image_count):
    size = scale.select_value(32, 224, 224)
    batch = torch.randint(
        256, (min(image_count, BATCH_SIZE), 3, size, size), dtype=torch.uint8, device=device
    )
    restyle, baseline = promea.Restyle(STYLES, p=1), TorchFftBaseline(size, device)

    def sample_coordinates(images):
        return restyle.make_params([images])["coordinates"].to(device)

    def restyle_per_image(images):
        return torch.cat(
            list(map(baseline.restyle_images, images.split(1), sample_coordinates(images).split(1)))
        )

    implementations = {
        "promea": restyle,
        "torch.fft batched": lambda images: baseline.restyle_images(images, sample_coordinates(images)),
        "torch.fft per image": restyle_per_image,
    }
    benchmark_batches(run_benchmark, "Restyle", size, image_count, batch, implementations, 1e-3)


def test_aligned(run_benchmark, device, scale, image_count):
    """The classifier only pools, so that only the wrapper is timed."""
    size = scale.select_value(32, 224, 224)
    mean, std = torch.tensor(IMAGENET_NORMALIZATION, device=device)[..., None, None]
    batch = (torch.rand(min(image_count, BATCH_SIZE), 3, size, size, device=device) - mean) / std
    classifier = torch.nn.Sequential(torch.nn.AvgPool2d(1, 16), torch.nn.Flatten())
    baseline = TorchFftBaseline(size, device)
    bank = baseline.parameterization(STYLES.coordinates.to(device))

    def align_batch(images):
        rgb = baseline.apply_in_opponent_colors(
            baseline.operators.align, torch.addcmul(mean, images, std), bank
        )
        return classifier(rgb.sub_(mean).div_(std))

    implementations = {
        "promea": promea.Aligned(classifier, STYLES, "always", normalisation=IMAGENET_NORMALIZATION),
        "torch.fft batched": align_batch,
        "torch.fft per image": lambda images: torch.cat(list(map(align_batch, images.split(1)))),
    }
    benchmark_batches(run_benchmark, "Aligned", size, image_count, batch, implementations, 1e-3)
