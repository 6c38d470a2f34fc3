"""Image decoding, and the `augment` operator."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn import functional
from torchvision import transforms

from bench.baselines import eager
from bench.harness import create_agreement_check
from promea.data.augmentation import Augmentation
from promea.data.loading.batch_decoding import decode_batches, select_decoder
from promea.ops.augment import augment

BATCH_SIZE = 32
SUFFIXES = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}


def create_loader_job(images, device):
    """Use every core, since no network runs, and exclude worker start-up from the timed rounds."""
    batches = eager.create_loader(
        images, BATCH_SIZE, device, num_workers=eager.NUM_CORES, persistent_workers=True
    )
    return lambda: [batch.to(device, non_blocking=True) for batch in batches]


@pytest.mark.parametrize("image_format", SUFFIXES)
def test_decoding(run_benchmark, workload, device, scale, image_format):
    image_count = scale.select_value(BATCH_SIZE, 256 * eager.NUM_CORES, 512 * eager.NUM_CORES)
    paths, size = workload.sample_paths(image_count, SUFFIXES[image_format]), workload.image_size
    if not paths:
        pytest.skip(f"the data has no {image_format} file")
    resize = transforms.Compose([transforms.Resize((size, size)), transforms.PILToTensor()])

    def decode_images(decoder):
        batches = decode_batches(paths, size, 256 if device.type == "cuda" else BATCH_SIZE, device, decoder)
        return [batch.pixels.permute(0, 3, 1, 2) for batch in batches]

    def check(outputs):
        create_agreement_check(0.02)(
            {name: torch.cat(batches)[:256] for name, batches in outputs.items() if name != "limit"}
        )

    decoder = select_decoder("auto", device)
    implementations = {
        "promea": lambda: decode_images(decoder),
        "DataLoader": create_loader_job(eager.UnlabeledImages(paths, resize), device),
        "limit": lambda: [Path(path).read_bytes() for path in paths],
    }
    if decoder == "dali":
        implementations["promea, Pillow"] = lambda: decode_images("pillow")
    parameters = {"format": image_format, "decoder": decoder, "size": size}
    run_benchmark(
        "decoding",
        parameters,
        implementations,
        check=check,
        work={"images": len(paths)},
        warmup=0,
        notes=workload.notes,
    )


def test_augment(run_benchmark, workload, device, scale):
    size, dtype = workload.image_size, workload.hardware.dtype
    paths = workload.sample_paths(
        BATCH_SIZE * scale.select_value(1, 2 * eager.NUM_CORES, 4 * eager.NUM_CORES)
    )
    batches = [batch.pixels for batch in decode_batches(paths, size, BATCH_SIZE, device)]
    decoded = [Image.fromarray(image) for image in torch.cat(batches).cpu().numpy()]
    mean, std = torch.tensor([eager.MEAN, eager.STD], device=device)
    normalization = torch.cat([torch.diag(1 / std), (-mean / std)[:, None]], dim=1)

    def augment_fused(pixels, warp, color):
        return augment(pixels, warp, color, normalization, dtype=dtype, channels_last=True)

    def augment_with_torch(pixels, warp, color):
        images = pixels.permute(0, 3, 1, 2) / 255
        grid = functional.affine_grid(warp, images.shape, align_corners=False)
        images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        images = torch.baddbmm(color[..., 3:], color[..., :3], images.flatten(2)).clamp_(0, 1)
        images = images.sub_(mean[:, None]).div_(std[:, None]).unflatten(2, (size, size))
        return images.to(dtype, memory_format=torch.channels_last)

    def create_implementation(render):
        return lambda: [render(pixels, *Augmentation().draw(pixels)) for pixels in batches]

    def check(_):
        inputs = (batches[0], *Augmentation().draw(batches[0]))
        create_agreement_check(0.01)(
            {"promea": augment_fused(*inputs), "batched torch": augment_with_torch(*inputs)}
        )

    implementations = {
        "promea": create_implementation(augment_fused),
        "batched torch": create_implementation(augment_with_torch),
        "DataLoader": create_loader_job(
            eager.UnlabeledImages(decoded, eager.create_augmentation(size)), device
        ),
        "limit": lambda: [pixels.to(dtype) for pixels in batches],
    }
    run_benchmark(
        "augmentation",
        {"size": size},
        implementations,
        check=check,
        work={"images": len(paths)},
        notes=workload.notes,
    )
