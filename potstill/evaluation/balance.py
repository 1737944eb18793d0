"""When classes are too uneven for accuracy to speak for them, and the weights that make them count equally."""

import numpy as np

from potstill.spec import Head

UNEVEN_RATIO = 8
"""From here on, a model of two classes that never finds the rarer one is still right about nine times in ten."""


def is_uneven(head: Head, targets: np.ndarray) -> bool:
    """Whether a single-label head's commonest class has many times the images of the rarest that has any."""
    counts = (targets == 1).sum(axis=0)
    counts = counts[counts > 0]
    return not head.multi and len(counts) > 0 and bool(counts.max() >= UNEVEN_RATIO * counts.min())


def headline_metric(head: Head, uneven: bool) -> str:
    """The metric by which a head's results are shown and its models are compared."""
    return "balanced_accuracy" if uneven else head.main_metric


def class_weights(targets: np.ndarray) -> np.ndarray:
    """A weight for each class: its inverse frequency, scaled so that the mean label weighs 1."""
    counts = (targets == 1).sum(axis=0)
    return (counts.sum() / max(1, np.count_nonzero(counts)) / np.maximum(counts, 1)).astype(np.float32)
