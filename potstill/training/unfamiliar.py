"""The `unfamiliar` output: how far a photo's features lie from clusters of the training photos' features."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn import functional

from potstill.models.classifier import save_weights
from potstill.models.unfamiliar import UnfamiliarHead
from potstill.spec import UNFAMILIAR_NAME, Unfamiliar
from potstill.store import make_key
from potstill.training.embedding import fitting_features, fitting_photos
from potstill.training.plan import Plan
from potstill.training.trained import TrainedModel

_LEAST_CENTRES = 32
_CENTRES_PER_CLASS = 2
_PHOTOS_PER_CENTRE = 4
_RESOLUTION = 0.02
"""Cosine distances that differ by less than this can change places when a model is rounded to FP16 or INT8."""
_HEAD_FILE = "head.safetensors"


def with_unfamiliar(student: TrainedModel, plan: Plan) -> TrainedModel:
    """The student with an `unfamiliar` output. It is fitted on the features that the embedding is fitted on."""
    context, val, share = plan.context, plan.student_val.photos, plan.recipe.student.unfamiliar_share
    labelled, photos = fitting_photos(plan)
    classes = max(len(head.classes) for head in student.module.heads)

    def build(folder: Path) -> None:
        # Unlabelled photos may hold anything, which must not become familiar.
        features = fitting_features(student, photos, context)[: len(labelled)]
        save_weights(fit_unfamiliar(features, student.features(val, context), share, classes), folder / _HEAD_FILE)

    key = make_key(UNFAMILIAR_NAME, student.key, labelled.ids, labelled.decoding, val.ids, share)
    folder = context.store.entry("embeddings", key, build)
    head = UnfamiliarHead.from_state(load_file(folder / _HEAD_FILE))
    student = student.with_output(UNFAMILIAR_NAME, head, context.store.digest(folder))
    return replace(student, unfamiliar=Unfamiliar(share=share))


def fit_unfamiliar(features: Tensor, val_features: Tensor, share: float, classes: int = 1) -> UnfamiliarHead:
    """The head whose centres are those of `features`, and which flags this share of photos like the validation ones."""
    wanted = max(_LEAST_CENTRES, _CENTRES_PER_CLASS * classes)
    clustering = KMeans(max(1, min(wanted, len(features) // _PHOTOS_PER_CENTRE)), n_init=1, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # For fewer unlike photos than centres.
        clustering.fit(functional.normalize(features.float()).numpy())
    centres = functional.normalize(torch.from_numpy(clustering.cluster_centers_))
    distances = 1 - (functional.normalize(val_features) @ centres.T).amax(dim=1).numpy()
    threshold = max(_upper_quantile(distances, share), float(np.median(distances)) + _RESOLUTION)
    usual_length = features.float().norm(dim=1).mean().clamp(min=1e-6)
    return UnfamiliarHead.around(centres, threshold, max(float(distances.std()), _RESOLUTION), usual_length)


def _upper_quantile(values: np.ndarray, share: float) -> float:
    """What one more value like these exceeds with the chance `share`."""
    count = len(values)
    quantile = float(np.quantile(values, 1 - share, method="weibull"))
    if count == 1 or (count + 1) * share >= 1:
        return quantile
    # Even the largest of so few values is exceeded too often, so a normal distribution's tail stands in.
    reach = stats.t.isf(share, count - 1) * values.std(ddof=1) * (1 + 1 / count) ** 0.5
    return max(quantile, float(values.mean() + reach))
