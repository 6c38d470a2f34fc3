"""Zero-shot CLIP: predict the class whose "a photo of a <class>" embedding is nearest to the image's."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

from promea.config.settings import RuntimeConfig, SourceConfig
from promea.data.class_names import format_prompt_names, normalize_name, select_names
from promea.data.duplicates.digests import compute_file_digests
from promea.data.loading.batch_decoding import Decoder, decode_batches
from promea.engine.metrics import Scores, compute_scores
from promea.errors import format_names, require
from promea.evaluation.evaluator import read_domains, sample_indices
from promea.ops.augment import encode
from promea.prompts.clip import Clip
from promea.prompts.text_embeddings import embed_names
from promea.runtime.device import create_device_context
from promea.utils.progress import create_progress_bar, log
from promea.utils.storage import compute_cached

# Increment this whenever the predictions for the same images change.
CACHE_VERSION = 2
BATCH_SIZES = {"cpu": 16, "cuda": 256}
UNREADABLE = -1


def evaluate_zero_shot(
    data: str | Path, settings: SourceConfig, runtime: RuntimeConfig, *, images_per_domain: int | None = None
) -> dict[str, Scores]:
    """Score every domain, with the classes of `settings.source`, or of all domains if that is None."""
    domains = read_domains(data, settings.class_map, settings, images_per_domain)
    sources = select_names(domains, settings.source_names or domains)
    require(bool(sources), f"{data} has no domain {settings.source!r}; it has {format_names(domains)}")
    classes = list({normalize_name(c): c for name in sources for c in domains[name].classes}.values())
    prompt_names = format_prompt_names(classes)
    labels = {name: domain.get_class_indices(classes) for name, domain in domains.items()}
    context = create_device_context(runtime)
    clip = Clip(settings.clip, settings.clip_weights, context)

    scores = {}
    for name, domain in domains.items():
        digests = compute_file_digests([sample.path for sample in domain.samples])
        # Sorted by digest, so that renaming files does not change the cache key.
        indices = sample_indices(digests, images_per_domain)
        paths, digests = [domain.samples[index].path for index in indices.tolist()], digests[indices]
        key = [CACHE_VERSION, hashlib.sha256(digests.tobytes()).hexdigest(), prompt_names, clip.cache_key]
        predict_labels = partial(_predict_labels, paths, prompt_names, clip, runtime.decoder)
        with context.use_device(), torch.random.fork_rng(devices=[]):
            predicted = np.array(compute_cached("zero-shot", key, predict_labels))
        is_readable = predicted != UNREADABLE
        if not is_readable.all():
            log.warning("%d images of %r cannot be read, and are not scored", (~is_readable).sum(), name)
        if is_readable.any():
            scores[name] = compute_scores(labels[name][indices][is_readable], predicted[is_readable], classes)
    return scores


def _predict_labels(paths: Sequence[str], names: Sequence[str], clip: Clip, decoder: Decoder) -> list[int]:
    device = clip.hardware.device
    prompts, identity = embed_names(clip, names).to(device), torch.eye(3, 4, device=device)
    batches = decode_batches(paths, clip.image_size, BATCH_SIZES[device.type], device, decoder)
    predicted: list[int] = []
    with create_progress_bar("Zero-shot CLIP", len(paths)) as bar, closing(batches):
        for _, pixels, errors in batches:
            labels = (clip.embed_images(encode(pixels, identity)) @ prompts.T).argmax(1).tolist()
            predicted += [UNREADABLE if index in errors else label for index, label in enumerate(labels)]
            bar.update(len(pixels))
    return predicted
