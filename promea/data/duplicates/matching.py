"""Find duplicates, which are identical, re-encoded or resized images, by nearest-neighbor search.

A signature is 68 numbers from a 32 px thumbnail. Images that differ by less than compression does, such as
frames of a fixed camera, count as duplicates; cropped, flipped or recolored ones do not. A model of formats 1
to 3 has only digests, so it recognizes an inexact copy only if DATA holds the original.

In PACS and 1,000 solar cells, the signatures join five pairs, each of them one picture. Of 60 copies from
each of those domains, they find all at JPEG quality 25 or more, in WebP, and at half or twice the size; at
least 92% at 64 px; and 83% after nearest-neighbor resizing.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from promea.data.duplicates.digests import UNREADABLE_DIGEST, match_digests
from promea.data.duplicates.signatures import LOSSLESS_SIZE, PROJECTION_SIZE, TOLERANCE, ImageIdentities

# Each image is compared with a fixed number of neighbors from a k-d tree over a few principal components,
# which keeps the time near linear however similar the images are.
_COMPONENT_COUNT = 8
_CANDIDATE_COUNT = 24
_QUERY_CHUNK_SIZE = 4096
# Two lossless files of one size have had no compression, and no resizing that differs between them.
_LOSSLESS_TOLERANCE_FACTOR = 0.25
# Beyond this fraction of the tolerance, a duplicate must also be much nearer than the other neighbors.
_CERTAIN_TOLERANCE_FACTOR = 0.35
_NEIGHBOR_RANK, _MAX_NEIGHBOR_DISTANCE_RATIO = 5, 0.5


def group_duplicates(images: ImageIdentities) -> np.ndarray:
    """Return one digest for each image, which is equal for images that are duplicates of each other."""
    digests, first_indices, inverse = np.unique(images.digests, return_index=True, return_inverse=True)
    if not len(digests):
        return images.digests
    unique_images = images.select(first_indices)
    pairs = _find_pairs(unique_images, unique_images)
    pairs = pairs[:, (digests[pairs] != UNREADABLE_DIGEST).all(0)]
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(len(digests), len(digests)))
    _, components = connected_components(graph, directed=False)
    _, representatives = np.unique(components, return_index=True)
    return digests[representatives][components][inverse]


def compute_duplicate_mask(images: ImageIdentities, references: ImageIdentities) -> np.ndarray:
    """Return a mask of the `images` that are duplicates of one of `references`."""
    is_duplicate = match_digests(images.digests, references.digests)
    is_duplicate[find_near_duplicates(images, references)[0]] = True
    return is_duplicate


def find_near_duplicates(images: ImageIdentities, references: ImageIdentities) -> np.ndarray:
    """Return index pairs (2, N) of an image and a reference that are duplicates with different bytes."""
    unmatched_indices = np.flatnonzero(~match_digests(images.digests, references.digests))
    pairs = _find_pairs(images.select(unmatched_indices), references)
    return np.stack([unmatched_indices[pairs[0]], pairs[1]])


def _find_pairs(images: ImageIdentities, references: ImageIdentities) -> np.ndarray:
    """Return pairs (2, N) of an index into `images` and the index into `references` of a duplicate."""
    image_indices, reference_indices = map(np.flatnonzero, (images.has_signature, references.has_signature))
    if not len(image_indices) or not len(reference_indices):
        return np.empty((2, 0), np.int64)
    # Equal signatures, such as those of blank images, would fill one leaf of the tree and every result.
    signatures = references.signatures[reference_indices]
    _, unique_indices = np.unique(signatures.view(f"V{signatures[0].nbytes}"), return_index=True)
    reference_indices, signatures = reference_indices[unique_indices], signatures[unique_indices]

    vectors = signatures[:, :PROJECTION_SIZE].astype(np.float32)
    centered = vectors - vectors.mean(0)
    components = np.linalg.eigh(centered.T @ centered).eigenvectors[:, -_COMPONENT_COUNT:]
    tree = KDTree(vectors @ components)
    ranks, pairs = range(1, min(_CANDIDATE_COUNT, len(vectors)) + 1), []
    for start in range(0, len(image_indices), _QUERY_CHUNK_SIZE):
        chunk = image_indices[start : start + _QUERY_CHUNK_SIZE]
        queries = images.signatures[chunk].astype(np.float32)
        _, candidates = tree.query(queries[:, :PROJECTION_SIZE] @ components, ranks, eps=1)
        is_match = _match_candidates(queries[:, None], signatures[candidates].astype(np.float32))
        rows, columns = np.nonzero(is_match)
        pairs.append(np.stack([chunk[rows], reference_indices[candidates[rows, columns]]]))
    return np.concatenate(pairs, axis=1)


def _match_candidates(queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return which `candidates` (N, K, SIGNATURE_SIZE) duplicate `queries` (N, 1, SIGNATURE_SIZE)."""
    distances = np.linalg.norm((candidates - queries)[..., :PROJECTION_SIZE], axis=2)
    tolerances = np.maximum(queries[..., TOLERANCE], candidates[..., TOLERANCE])
    sizes = queries[..., LOSSLESS_SIZE]
    are_lossless = ((sizes == candidates[..., LOSSLESS_SIZE]) & (sizes > 0)).all(2)
    tolerances[are_lossless] *= _LOSSLESS_TOLERANCE_FACTOR
    neighbor_distances = np.sort(distances)[:, [min(_NEIGHBOR_RANK, distances.shape[1] - 1)]]
    limits = _MAX_NEIGHBOR_DISTANCE_RATIO * neighbor_distances
    return distances <= np.clip(limits, _CERTAIN_TOLERANCE_FACTOR * tolerances, tolerances)
