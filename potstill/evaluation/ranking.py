"""mAP and AUROC under many weightings of the images at once, which is what gives them intervals."""

import numpy as np
from scipy.sparse import csr_array


def ranking_metrics(
    scores: np.ndarray, targets: np.ndarray, groups: np.ndarray, weights: np.ndarray, prior: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """mAP and AUROC, each with one value per column of `weights`, which has a row per group.

    Both are means over the classes that have positive and negative images. Without such a class, the result is empty.
    The two rows of `prior` are the weights of an added image that is ranked rightly and of one that is ranked wrongly,
    which the classes share. They keep a flawless ranking of a few images from getting an interval of zero width.
    """
    columns = np.flatnonzero((targets == 1).any(axis=0) & (targets == 0).any(axis=0))
    right, wrong = (0, 0) if prior is None else prior / max(1, len(columns))
    precisions, areas = [], []
    for class_scores, class_targets in zip(np.nan_to_num(scores.T[columns]), targets.T[columns], strict=True):
        precision, area = _of_one_class(class_scores, class_targets, groups, weights)
        evidence = min(len(np.unique(groups[class_targets == 1])), int((class_targets == 0).sum()))
        precisions.append((evidence * precision + right) / (evidence + right + wrong))
        areas.append((evidence * area + right) / (evidence + right + wrong))
    return {"map": np.mean(precisions, axis=0), "auroc": np.mean(areas, axis=0)} if areas else {}


def _of_one_class(
    scores: np.ndarray, targets: np.ndarray, groups: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The average precision and the area under the ROC curve, per column of `weights`."""
    # Only the positives' scores matter as thresholds: odd bins hold ties with one, and even bins what lies between.
    thresholds = np.unique(-scores[targets == 1])
    bins = np.searchsorted(thresholds, -scores) + np.searchsorted(thresholds, -scores, side="right")
    shape = (2 * len(thresholds) + 1, len(weights))

    def weight_by_bin(rows: np.ndarray) -> np.ndarray:
        return csr_array((np.ones(rows.sum(), np.float32), (bins[rows], groups[rows])), shape) @ weights

    tied_positives = weight_by_bin(targets == 1)[1::2]
    true_positives = tied_positives.cumsum(axis=0)
    all_positives = true_positives[-1]

    negatives_by_bin = weight_by_bin(targets == 0)
    tied_negatives = negatives_by_bin[1::2]
    false_positives = negatives_by_bin.cumsum(axis=0)[1::2]
    all_negatives = negatives_by_bin.sum(axis=0)

    precision = (tied_positives * true_positives / (true_positives + false_positives)).sum(axis=0) / all_positives
    outranked = all_negatives - false_positives + tied_negatives / 2
    return precision, (tied_positives * outranked).sum(axis=0) / (all_positives * all_negatives)
