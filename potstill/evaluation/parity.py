"""Does another file or backend still give the reference's answers, on real images?"""

import math

import numpy as np

from potstill.artifact import HeadParity, Parity
from potstill.config import ParityLimits
from potstill.data.catalog import Catalog
from potstill.predictions import Predictions, is_unfamiliar
from potstill.spec import EMBEDDING_NAMES, UNFAMILIAR_ABOVE, UNFAMILIAR_NAME, Head

_ROUNDING = 1e-9
RISK = 0.05
"""The chance of passing something that is just at its limit."""


def compare(
    reference: Predictions, candidate: Predictions, catalog: Catalog | None, limits: ParityLimits, precision: str
) -> Parity:
    """How far a candidate's predictions are from the reference's, and which of the limits that breaks.

    Without a catalog there are no labels, so scores and decisions alone are compared. A catalog may cover only the
    first images. Labels and the `unfamiliar` flag are each held to the limits by themselves.
    """
    reference, candidate = reference.without_withholding(), candidate.without_withholding()
    changed, beyond_ties = changed_decisions(reference, candidate, limits.tie_margin)
    differences = [_largest_change(name, candidate.scores[name] - scores) for name, scores in reference.scores.items()]
    difference = float(np.nan_to_num(np.max(differences), nan=1, posinf=1))
    failures = []
    if not np.isfinite(differences).all():
        failures.append("some scores are NaN or infinite")
    elif difference > limits.max_score_difference:
        failures.append(f"a score moved by {difference:.3g} (limit {limits.max_score_difference:g})")
    if beyond_ties.mean() > limits.max_changed:
        failures.append(f"{beyond_ties.mean():.1%} of decisions changed (limit {limits.max_changed:.1%})")
    if (flipped := _flipped_flags(reference, candidate, limits.tie_margin)) > limits.max_changed:
        failures.append(f"{flipped:.1%} of the `unfamiliar` flags changed (limit {limits.max_changed:.1%})")
    heads = {}
    if catalog is not None:
        # Imported here because loading a model checks a sample without labels, and must start quickly.
        from potstill.evaluation.metrics import Outcomes

        # Rounding may tip a near-tie either way, so those keep the reference's answer. INT8 is charged for them all.
        forgiven = (changed & ~beyond_ties)[:, None] & (precision != "int8")
        scores = {name: np.where(forgiven, values, candidate.scores[name]) for name, values in reference.scores.items()}
        sides = (reference, candidate, Predictions(candidate.ids, candidate.heads, scores))
        before, after, charged = (Outcomes.by_head(side.take(np.arange(len(catalog))), catalog) for side in sides)
        for name, outcomes in before.items():
            metric = outcomes.head.main_metric
            reference_score = outcomes.counted(metric)
            heads[name] = HeadParity(metric=metric, metric_change=after[name].counted(metric) - reference_score)
            drop = reference_score - charged[name].counted(metric)
            if drop > limits.max_metric_drop + _ROUNDING:
                failures.append(
                    f"{name} lost {100 * drop:.1f} points of {metric} (limit {100 * limits.max_metric_drop:g})"
                )
    return Parity(
        images=len(changed),
        max_score_difference=difference,
        changed=float(changed.mean()),
        changed_beyond_ties=float(beyond_ties.mean()),
        heads=heads,
        failures=failures,
    )


def error_of_change(reference: Predictions, candidate: Predictions, head: Head) -> float:
    """The standard error of the change in a head's main metric, or a little more. It needs no labels.

    In accuracy, a changed decision gains or loses one image of all. In micro-F1 it gains or loses at most one label of
    all that are given, so a photo with many labels hardly feels one of them.
    """
    before = reference.without_withholding().decisions(head.name)
    after = candidate.without_withholding().matched(head)[1]
    if not head.multi:
        return math.sqrt((before != after).any(axis=1).sum()) / len(before)
    return float(np.linalg.norm((before != after).sum(axis=1)) / max(1, before.sum()))


def _flipped_flags(reference: Predictions, candidate: Predictions, tie_margin: float) -> float:
    """The share of images whose `unfamiliar` flag changed although it was no near-tie."""
    if UNFAMILIAR_NAME not in reference.scores:
        return 0
    is_clear = np.abs(reference.scores[UNFAMILIAR_NAME][:, 0] - UNFAMILIAR_ABOVE) > tie_margin
    return float((is_clear & (is_unfamiliar(reference.scores) != is_unfamiliar(candidate.scores))).mean())


def _largest_change(output: str, changes: np.ndarray) -> np.floating:
    if output in EMBEDDING_NAMES:
        # An embedding's distance from the reference is the most that its similarity to any other can change.
        return np.linalg.norm(changes, axis=1).max()
    return np.abs(changes).max()


def images_to_rule_out(share: float) -> int:
    """How many images, all without a fault, show with 95% confidence that fewer than this share have one.

    A share below 1% is taken for 1%, since no number of images shows that there are none.
    """
    return 1 if share >= 1 else math.ceil(math.log(RISK) / math.log(1 - max(share, 0.01)))


def changed_decisions(
    reference: Predictions, candidate: Predictions, tie_margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """Per image: whether any head's decision changed, and whether one did that was no near-tie in the reference."""
    changed, beyond_ties = np.zeros((2, len(reference.ids)), bool)
    for head in reference.heads:
        scores = reference.scores[head.name]
        before = reference.decisions(head.name)
        after = candidate.matched(head)[1]
        distance = (np.abs(scores - head.cut) * (before != after)).max(axis=1)
        if not head.multi:
            between_classes = (scores.max(axis=1) - (scores * after).sum(axis=1)) / 2
            distance = np.where(before.any(axis=1) & after.any(axis=1), between_classes, distance)
        changed |= (before != after).any(axis=1)
        beyond_ties |= distance > tie_margin
    return changed, beyond_ties
