"""The part of a large training set on which a costly teacher fits its heads."""

import math

import numpy as np

from potstill.config import TeacherSettings
from potstill.data.catalog import Catalog

_LEAST_IMAGES, _LEAST_PER_CLASS = 1024, 32
# A share, and no fixed number, so that more labels still make the teacher better.
_SHARE = 1 / 3
# A larger sample would save too little to be worth any accuracy.
_MOST_SHARE = 0.5


def fitting_images(settings: TeacherSettings, train: Catalog) -> Catalog:
    """The training images that a teacher learns from: all of them, unless it is `on_demand` and untuned.

    A catalog is in the order of its images' hashes, so its first images are a fair sample. The sample grows until it
    has enough images of every class.
    """
    if not settings.on_demand or settings.tuned or settings.save:
        return train
    count = max(_LEAST_IMAGES, math.ceil(_SHARE * len(train)))
    for targets in train.targets.values():
        for of_class in (targets == 1).T:
            last_needed = np.flatnonzero(of_class)[:_LEAST_PER_CLASS].max(initial=0)
            count = max(count, int(last_needed) + 1)
    return train.take(np.arange(count)) if count <= _MOST_SHARE * len(train) else train
