"""Checking a runner on the images that its model carries."""

import numpy as np

from potstill.artifact import SAMPLE_FILE, SELF_CHECK_FILE, Artifact, Parity, self_check_file
from potstill.config import ParityLimits
from potstill.evaluation.parity import compare
from potstill.predictions import Predictions
from potstill.runtime.runner import Runner


def carried_images(artifact: Artifact, variant: str = "fp32") -> tuple[np.ndarray, Predictions] | None:
    """The images in the model's folder, and the scores that this variant should give them; None if it has none.

    Sample photos are used if the folder has them, and otherwise the drawn images.
    """
    if artifact.has(SAMPLE_FILE):
        pixels, scores = artifact.arrays(SAMPLE_FILE, "pixels")
    elif artifact.has(SELF_CHECK_FILE):
        pixels, scores = artifact.arrays(SELF_CHECK_FILE, "pixels")
        if artifact.has(self_check_file(variant)):
            scores = artifact.scores(self_check_file(variant))
    else:
        return None
    finite = np.flatnonzero(np.isfinite(np.hstack(list(scores.values()))).all(axis=1))
    return pixels[finite], Predictions([""] * len(pixels), artifact.manifest.spec.heads, scores).take(finite)


def self_check(artifact: Artifact, runner: Runner, limits: ParityLimits) -> Parity | None:
    """Parity on the images that the model carries, or None if it carries none."""
    carried = carried_images(artifact, artifact.recorded_as(runner.setup.variant, runner.setup.backend))
    if carried is None:
        return None
    pixels, expected = carried
    if runner.setup.precision == "int8":
        # The few changes that INT8's budget allows on many images may fall into so small a sample.
        limits = limits.model_copy(update={"max_changed": limits.max_changed + 2 / len(pixels)})
    fresh = Predictions(expected.ids, expected.heads, runner.run_all(pixels))
    return compare(expected, fresh, None, limits, runner.setup.precision)
