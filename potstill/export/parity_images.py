"""The photos on which an exported file is checked, and whether they are enough to pass an INT8 file."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtr, bdtrc

from potstill.artifact import Artifact, Parity, onnx_file
from potstill.config import ParityLimits
from potstill.data.catalog import Catalog
from potstill.data.photos import Photos
from potstill.evaluation.parity import RISK, compare, error_of_change, images_to_rule_out
from potstill.predictions import Predictions, join_scores
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.runner import Runner
from potstill.store import Rows, Store

# With these, a file that changes 1% of decisions usually shows that it is within a limit of 2%.
_MORE_PHOTOS = 700
_STANDARD_ERRORS = 1.645


@dataclass(frozen=True)
class HeldOut:
    """Images with the scores that an exported file has to reproduce, and with their labels if they have any."""

    pixels: Rows | np.ndarray
    reference: Predictions
    catalog: Catalog | None

    @classmethod
    def by_fp32_file(cls, artifact: Artifact, photos: Photos, catalog: Catalog | None, store: Store) -> "HeldOut":
        """The FP32 file stands in for the PyTorch student, which it matched when the model was made."""
        spec, runner = artifact.manifest.spec, OnnxCpuRunner(artifact.file(onnx_file("fp32")), "fp32")
        pixels = photos.pixels(spec.input.size, store, spec.input.resizing)
        return cls(pixels, Predictions(photos.ids, spec.heads, runner.run_all(pixels)), catalog)

    def predict(self, runner: Runner) -> Predictions:
        """The runner's scores for these images."""
        return Predictions(self.reference.ids, self.reference.heads, runner.run_all(self.pixels))

    def check(self, runner: Runner, limits: ParityLimits) -> tuple[Parity, Predictions]:
        """How the runner's scores differ from the reference, and those scores."""
        predictions = self.predict(runner)
        return compare(self.reference, predictions, self.catalog, limits, runner.setup.precision), predictions


class MorePhotos:
    """Training and unlabelled photos, for when the validation images alone cannot decide. Scored on first use."""

    def __init__(self, train: Catalog, unlabelled: Photos | None, artifact: Artifact, store: Store) -> None:
        # From the end, since the first training images calibrate INT8.
        self.catalog = train.take(np.arange(len(train))[::-1][:_MORE_PHOTOS])
        self.photos, self._artifact, self._store = self.catalog.photos, artifact, store
        if unlabelled:
            self.photos += unlabelled.take(np.arange(len(unlabelled))[: _MORE_PHOTOS - len(self.catalog)])

    @cached_property
    def scored(self) -> HeldOut:
        """The labelled photos come first."""
        return HeldOut.by_fp32_file(self._artifact, self.photos, self.catalog, self._store)


@dataclass(frozen=True)
class ExportImages:
    """What a finished model's new files are calibrated and checked with."""

    calibration: np.ndarray
    splits: dict[str, HeldOut]
    more: MorePhotos | None = None


def too_few_for_int8(val: HeldOut, more: MorePhotos | None, limits: ParityLimits) -> Parity | None:
    """The undecided result, if not even a flawless file could pass on so few images."""
    images, needed = len(val.pixels) + (len(more.photos) if more else 0), images_to_rule_out(limits.max_changed)
    if images >= needed:
        return None
    failure = f"{needed:,} photos are needed to check it, and there are {images:,} besides the test images"
    return unchecked(images, failure, needed)


def unchecked(images: int, failure: str, images_needed: int | None = None) -> Parity:
    """The result for a file that was never run."""
    nothing = {"max_score_difference": 0, "changed": 0, "changed_beyond_ties": 0, "heads": {}}
    return Parity.model_validate(nothing | {"images": images, "failures": [failure], "images_needed": images_needed})


def int8_parity(
    val: HeldOut, more: MorePhotos | None, runner: Runner, limits: ParityLimits
) -> tuple[Parity, Predictions]:
    """Parity that a lucky draw of images does not pass, and the scores for `val`.

    FP32 and FP16 move each score so little that a few images show it. INT8 turns some decisions, and how many can only
    be counted. It passes when the images rule out both limits, on changes and on each metric's loss. Where `val` does
    not settle that, `more` is added.
    """
    parity, predictions = val.check(runner, limits)
    likely_loss = _largest_likely_loss(parity, val.reference, predictions)
    # A student is surer of photos that it has learned from, so those must not outvote a failure on `val`.
    has_failed = parity.failures and (
        parity.images >= images_to_rule_out(limits.max_changed) or _chance_of_as_many(parity, limits) < RISK
    )
    is_clear = _chance_of_as_few(parity, limits) <= RISK and likely_loss <= limits.max_metric_drop
    if has_failed or (not parity.failures and is_clear):
        return parity, predictions
    if more and len(more.photos):
        reference = _joined(val.reference, more.scored.reference)
        candidate = _joined(predictions, more.scored.predict(runner))
        catalog = val.catalog.followed_by(more.catalog) if val.catalog else None
        parity = compare(reference, candidate, catalog, limits, "int8")
        likely_loss = _largest_likely_loss(parity, reference, candidate)
    if not parity.failures and _chance_of_as_few(parity, limits) > RISK:
        parity.failures.append(
            f"{parity.changed_beyond_ties:.1%} of decisions changed on {parity.images:,} images, which does not rule "
            f"out the limit of {limits.max_changed:.1%}"
        )
    if not parity.failures and parity.heads and likely_loss > limits.max_metric_drop:
        parity.failures.append(
            f"on {parity.images:,} images, a loss of {100 * likely_loss:.2f} points cannot be ruled "
            f"out (limit {100 * limits.max_metric_drop:g})"
        )
    return parity, predictions


def _joined(first: Predictions, second: Predictions) -> Predictions:
    return Predictions([*first.ids, *second.ids], first.heads, join_scores([first.scores, second.scores]))


def _changes(parity: Parity) -> int:
    return round(parity.changed_beyond_ties * parity.images)


def _chance_of_as_few(parity: Parity, limits: ParityLimits) -> float:
    """That a file which is just at the limit shows no more changes than this one."""
    return float(bdtr(_changes(parity), parity.images, max(limits.max_changed, 0.01))) if limits.max_changed < 1 else 0


def _chance_of_as_many(parity: Parity, limits: ParityLimits) -> float:
    """That a file which is just at the limit shows as many changes as this one."""
    return float(bdtrc(_changes(parity) - 1, parity.images, limits.max_changed))


def _largest_likely_loss(parity: Parity, reference: Predictions, candidate: Predictions) -> float:
    """The upper 95% bound on the loss of the head that may have lost most."""
    return max(
        _STANDARD_ERRORS * error_of_change(reference, candidate, head)
        - (parity.heads[head.name].metric_change if head.name in parity.heads else 0)
        for head in reference.heads
    )
