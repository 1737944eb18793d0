"""mAP and AUROC under many weightings of the images at once, which is what gives them intervals."""

import numpy as np
from scipy.sparse import csr_array


def ranking_metrics(
    scores: np.ndarray, targets: np.ndarray, groups: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """One value per column of `weights`, which has a row per group.

    Both are means over the classes that have positive and negative images. Without such a class, there are none.
    """
    precisions, areas = [], []
    for own, wanted in zip(np.nan_to_num(scores.T), np.ascontiguousarray(targets.T), strict=True):
        positive, negative = wanted == 1, wanted == 0
        if not (positive.any() and negative.any()):
            continue
        # Only the positives' scores matter as thresholds: odd bins hold ties with one, and even bins what lies between.
        steps = np.unique(-own[positive])
        bins = np.searchsorted(steps, -own) + np.searchsorted(steps, -own, side="right")
        shape = (2 * len(steps) + 1, len(weights))
        hits, misses = (
            csr_array((np.ones(rows.sum(), np.float32), (bins[rows], groups[rows])), shape) @ weights
            for rows in (positive, negative)
        )
        hits, tied, above, negatives = hits[1::2], misses[1::2], misses.cumsum(axis=0)[1::2], misses.sum(axis=0)
        found = hits.cumsum(axis=0)
        precisions.append((hits * found / (found + above)).sum(axis=0) / found[-1])
        areas.append((hits * (negatives - above + tied / 2)).sum(axis=0) / (found[-1] * negatives))
    return {"map": np.mean(precisions, axis=0), "auroc": np.mean(areas, axis=0)} if areas else {}
