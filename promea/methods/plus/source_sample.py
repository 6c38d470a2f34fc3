"""The sample of training images on which promea-plus chooses its backbone and checks its augmentation."""

import numpy as np
import torch
from torch import Tensor

from promea.config.recipes import ResizeMode
from promea.data.loading.batch_decoding import decode_batch
from promea.data.source_domain import SourceFiles

MAX_CLASS_COUNT = 21


class SourceSample:
    """Up to `image_count` readable training images of the largest classes, chosen by their content alone."""

    def __init__(self, files: SourceFiles, image_count: int, device: torch.device) -> None:
        indices = np.argsort(files.digests[: files.training_count], kind="stable")
        labels = files.labels[indices]
        classes = np.argsort(-np.bincount(labels), kind="stable")[:MAX_CLASS_COUNT]
        indices = np.concatenate(
            [indices[labels == label][: image_count // len(classes)] for label in classes]
        )
        errors = decode_batch([files.paths[index] for index in indices], 1, files.bit_depth).errors
        indices = np.delete(indices, list(errors))
        self.paths, self.bit_depth = [files.paths[index] for index in indices], files.bit_depth
        # The source's class index of each label of the sample.
        self.class_indices, sample_labels = np.unique(files.labels[indices], return_inverse=True)
        self.labels, self.device = torch.from_numpy(sample_labels), device

    def decode_images(self, image_size: int, resize: ResizeMode) -> Tensor:
        """Return uint8 images (N, S, S, 3) on the device."""
        return decode_batch(self.paths, image_size, self.bit_depth, resize).pixels.to(self.device)
