"""The digests and signatures of a list of files, with the signatures cached by the files' content."""

from collections.abc import Sequence

import numpy as np
import torch

from promea.data.duplicates.signatures import SIGNATURE_SIZE, ImageIdentities, compute_signatures
from promea.data.loading import cache
from promea.data.train_validation_split import UNREADABLE_DIGEST, compute_file_digests

_PROGRESS_DESCRIPTION = "Looking for copies"


def identify_images(paths: Sequence[str]) -> ImageIdentities:
    digests = compute_file_digests(paths)
    signatures = np.empty((len(paths), SIGNATURE_SIZE), np.float16)
    content, name = (
        torch.from_numpy(signatures.view(np.uint8)),
        cache.compute_entry_name(digests, "signatures"),
    )
    unreadable_indices = cache.load_entry(name, content, len(paths))
    if unreadable_indices is None:
        signatures[:] = compute_signatures(paths, _PROGRESS_DESCRIPTION)[0]
        cache.save_entry(name, content, np.isnan(signatures[:, 0]) | (digests == UNREADABLE_DIGEST))
    else:  # the cause may have been temporary
        retried_paths = [paths[index] for index in unreadable_indices]
        signatures[unreadable_indices] = compute_signatures(retried_paths, _PROGRESS_DESCRIPTION)[0]
    return ImageIdentities(digests, signatures)
