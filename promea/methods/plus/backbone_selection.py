"""Choose a backbone from the source alone, by probing each candidate's frozen features.

Up to 126 training images, plain and restyled, are classified by leave-one-out. CLIP is selected by its
zero-shot score, which involves no fit to the source and so carries over to other domains better than a
probe's: if that is 90%, or within 10 points of the best probe. Otherwise DINOv2-S is, unless another
candidate leads it by 3 points and 2.5 standard errors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from promea.config.recipes import CLIP_IMAGE_SIZE, DEFAULT_BACKBONE, ResizeMode
from promea.config.settings import TrainConfig
from promea.errors import PromeaError, get_first_line
from promea.methods.plus.feature_cache import BATCH_SIZES, map_network_inputs
from promea.methods.plus.linear_probe import predict_leave_one_out
from promea.methods.plus.options import PlusOptions
from promea.methods.plus.restyler import VIEW_TYPES, render_views
from promea.methods.plus.source_sample import SourceSample
from promea.methods.plus.text_head import load_zero_shot_head
from promea.models.network import Network, create_network, locate_weights, resolve_backbone
from promea.ops.augment import encode
from promea.prompts.clip import Clip
from promea.runtime.device import DeviceContext
from promea.serving.inference import optimize_for_inference
from promea.utils.progress import create_progress_bar

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
CLIP = "vit_base_patch32_clip_quickgelu_224.openai"
# Below this size, a transformer has too few patches.
MIN_TRANSFORMER_SIZE = 112
SAMPLE_SIZE = 126
# Zero-shot accuracy involves no fit to the source, so it carries over to other domains, whereas a probe's
# falls by more than this.
MAX_ZERO_SHOT_DEFICIT = 0.1
# A later candidate replaces an earlier one only if it leads by this many standard errors and this accuracy.
MIN_LEAD_STANDARD_ERRORS = 2.5
MIN_LEAD = 0.03


class Candidate(NamedTuple):
    name: str
    image_size: int


class Selection(NamedTuple):
    candidate: Candidate
    uses_text: bool
    """Whether CLIP recognizes the classes by their names."""
    accuracies: dict[str, dict[str, float]]
    """In percent, by backbone and test."""
    reason: str


def list_candidates(
    settings: TrainConfig, options: PlusOptions, image_size: int
) -> tuple[list[Candidate], list[str]]:
    """Return the candidates whose weights are available, by preference, and a note for each other one."""
    names = [DINOV2, CLIP] if image_size >= MIN_TRANSFORMER_SIZE else []
    if options.use_clip is False or (settings.prepared_styles and not options.use_clip):
        names = names[:1]
    candidates: list[Candidate] = []
    notes = []
    for name in [*names, DEFAULT_BACKBONE]:
        try:
            locate_weights(name, "pretrained")
        except PromeaError as error:
            if not candidates and name == DEFAULT_BACKBONE:
                raise
            notes.append(f"Choosing among the cached backbones, without {name}: {get_first_line(error)}")
        else:
            size = CLIP_IMAGE_SIZE if name == CLIP and settings.image_size is None else image_size
            candidates.append(Candidate(*resolve_backbone(name, size)))
    return candidates, notes


class BackboneProbe:
    """Measures which images of `sample` each candidate classifies correctly."""

    def __init__(
        self,
        sample: SourceSample,
        classes: Sequence[str],
        settings: TrainConfig,
        options: PlusOptions,
        resize: ResizeMode,
        hardware: DeviceContext,
    ) -> None:
        self.sample, self.classes, self.settings, self.options = sample, classes, settings, options
        self.resize, self.hardware = resize, hardware
        self.plain_features: dict[Candidate, Tensor] = {}
        self.accuracies: dict[str, dict[str, float]] = {}

    def select_backbone(self, candidates: Sequence[Candidate], clip: Candidate | None) -> Selection:
        """Return `clip` if it recognizes the classes by name, or else the first unbeaten candidate."""
        zero_shot = self._score_zero_shot(clip) if clip else None
        if clip and zero_shot is not None and zero_shot >= 1 - MAX_ZERO_SHOT_DEFICIT:
            return Selection(clip, True, self.accuracies, "it recognizes the classes by their names")
        if len(candidates) == 1 and zero_shot is None:
            return Selection(candidates[0], False, self.accuracies, "it is the only candidate")
        results = {candidate: self._score_probe(candidate) for candidate in candidates}
        best_accuracy = max(self._compute_accuracy(is_correct[:, 0]) for is_correct in results.values())
        if clip and zero_shot is not None and zero_shot >= best_accuracy - MAX_ZERO_SHOT_DEFICIT:
            reason = "by the class names alone it is almost as accurate as the best probe"
            return Selection(clip, True, self.accuracies, reason)
        selected, reason = candidates[0], "no other candidate is significantly more accurate"
        for candidate in candidates[1:]:
            leads = results[candidate] - results[selected]
            if _is_significant(leads[:, 0]) or _is_significant(leads.mean(1)):
                selected, reason = candidate, f"it is significantly more accurate than {selected.name}"
        return Selection(selected, False, self.accuracies, reason)

    def _score_zero_shot(self, candidate: Candidate) -> float | None:
        network = self._create_network(candidate)
        clip = Clip(self.settings.clip, self.settings.clip_weights, self.hardware)
        if self.options.head != "text" or not (
            head := load_zero_shot_head(network, self.classes, self.options, clip)
        ):
            return None
        del clip
        features = self.plain_features[candidate] = self._extract_features(
            network, candidate, is_restyled=False
        )
        predictions = (features @ head.projection @ head.embeddings.T).argmax(1)
        is_correct = predictions == torch.from_numpy(self.sample.class_indices)[self.sample.labels]
        return self._record_accuracy(candidate, "zero-shot", is_correct.float())

    def _score_probe(self, candidate: Candidate) -> Tensor:
        """Return (N, 2): whether a probe of the other images is right on each image, plain and restyled."""
        network, labels = self._create_network(candidate), self.sample.labels
        if (plain := self.plain_features.get(candidate)) is None:
            plain = self._extract_features(network, candidate, is_restyled=False)
        restyled = self._extract_features(network, candidate, is_restyled=True)
        scores = predict_leave_one_out(plain, labels, restyled)
        is_correct = torch.stack([(view.argmax(1) == labels).float() for view in scores], 1)
        self._record_accuracy(candidate, "plain", is_correct[:, 0])
        self._record_accuracy(candidate, "restyled", is_correct[:, 1])
        return is_correct

    def _create_network(self, candidate: Candidate) -> Network:
        network = create_network(candidate.name, 2, candidate.image_size, self.settings.weights)
        backbone = network.to(self.hardware.device).backbone
        network.backbone = optimize_for_inference(backbone, self.hardware, candidate.image_size)
        return network

    def _extract_features(self, network: Network, candidate: Candidate, is_restyled: bool) -> Tensor:
        pixels = self.sample.decode_images(candidate.image_size, self.resize)
        images = encode(pixels, torch.eye(3, 4, device=pixels.device))
        if is_restyled:
            torch.manual_seed(0)  # every candidate gets the same views
            for offset, view_type in enumerate(VIEW_TYPES):
                images[offset::3] = render_views(pixels[offset::3], view_type, self.options, self.settings)
        batches, features = images.split(BATCH_SIZES[pixels.device.type]), []
        with create_progress_bar(f"Probing {candidate.name}", len(images)) as bar:
            for batch_features in map_network_inputs(
                network.extract_features, batches, network, self.hardware
            ):
                features.append(batch_features.cpu())
                bar.update(len(batch_features))
        return torch.cat(features)

    def _compute_accuracy(self, is_correct: Tensor) -> float:
        """Return the balanced accuracy."""
        labels = self.sample.labels
        return (labels.bincount(is_correct) / labels.bincount()).mean().item()

    def _record_accuracy(self, candidate: Candidate, test_name: str, is_correct: Tensor) -> float:
        accuracy = self._compute_accuracy(is_correct)
        self.accuracies.setdefault(candidate.name, {})[test_name] = round(100 * accuracy, 1)
        return accuracy


def _is_significant(leads: Tensor) -> bool:
    standard_error = leads.std() / len(leads) ** 0.5
    return bool(leads.mean() >= max(MIN_LEAD, MIN_LEAD_STANDARD_ERRORS * standard_error.item()))
