"""How far one model is below another, where there are too few labels to tell by them alone.

A calibrated reference says how likely each answer is to be right. Scoring both models against those probabilities needs
no label, and is far steadier than counting mistakes. It favours the reference, so labels take over as they grow many.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from potstill.evaluation.balance import headline_metric
from potstill.evaluation.calibration import calibrate, probabilities
from potstill.evaluation.metrics import COUNTED, Counts
from potstill.predictions import decide
from potstill.spec import Head

# With this many labelled images, the labels and the reference's probabilities count equally.
_LABELS_FOR_HALF = 400
_DRAWS = 200


@dataclass(frozen=True)
class Drop:
    """How much of a headline metric a model loses."""

    value: float
    error: float
    """The standard error of `value`."""

    def __str__(self) -> str:
        return f"{100 * self.value:.1f} ± {100 * self.error:.1f} points"


def estimated_drop(
    heads: Sequence[Head],
    reference: Mapping[str, np.ndarray],
    logits: Mapping[str, np.ndarray],
    targets: Mapping[str, np.ndarray],
    uneven: Collection[str] = (),
) -> Drop:
    """The drop from the `reference` logits to `logits` on the head that loses most. Images may lack labels."""
    drops = []
    for head in heads:
        name, is_labelled = head.name, (targets[head.name] >= 0).any(axis=1)
        if not is_labelled.any():
            continue
        # Only its labels say to which images a dependent head applies.
        rows = is_labelled if head.parent else np.ones_like(is_labelled)
        metric = headline_metric(head, name in uneven)
        drops.append(_drop_of_head(head, metric, reference[name][rows], logits[name][rows], targets[name][rows]))
    return max(drops, key=lambda drop: drop.value)


def _drop_of_head(head: Head, metric: str, reference: np.ndarray, logits: np.ndarray, targets: np.ndarray) -> Drop:
    chances, reference_answers = _answers(head, reference, targets)
    _, answers = _answers(head, logits, targets)
    weights = np.random.default_rng(0).standard_exponential((1 + _DRAWS, len(targets)), np.float32)
    weights[0] = 1  # The first row gives the value itself, and the others its error.

    def scores(given: np.ndarray, present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        cells = given * present, given * absent, ~given * present
        return COUNTED[metric](Counts(*(weights @ values for values in cells)))

    def drops(present: np.ndarray, absent: np.ndarray) -> np.ndarray:
        return scores(reference_answers, present, absent) - scores(answers, present, absent)

    labelled = int((targets >= 0).any(axis=1).sum())
    trust = labelled / (labelled + _LABELS_FOR_HALF)
    value, *draws = trust * drops(targets == 1, targets == 0) + (1 - trust) * drops(chances, 1 - chances)
    # Half an image's worth of doubt, or two models that agree on a few images would seem to agree on all.
    return Drop(float(value), float(np.hypot(np.std(draws), 0.5 / len(targets))))


def _answers(head: Head, logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Calibrated probabilities, and the classes that are answered."""
    (calibrated,) = calibrate([head], {head.name: logits}, {head.name: targets})
    chances = probabilities(calibrated, logits)
    return chances, decide(calibrated, chances)
