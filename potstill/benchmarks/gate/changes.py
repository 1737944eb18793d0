"""The images for which the two models answer differently."""

import numpy as np

from potstill.benchmarks.gate.checks import Check, pass_if
from potstill.benchmarks.results import ChangedImage
from potstill.data.catalog import Catalog
from potstill.evaluation.parity import changed_decisions, images_to_rule_out
from potstill.predictions import Predictions
from potstill.spec import Head

_NAME = "changed decisions"


def changed_images(catalog: Catalog, baseline: Predictions, candidate: Predictions) -> list[ChangedImage]:
    """A row for each image and head whose served answer changed, with the label and both answers."""
    baseline = baseline.as_served()
    candidate = candidate.as_served()
    changed = []
    for head in catalog.heads:
        if head.name not in baseline.scores:
            continue
        labels = catalog.targets[head.name] == 1
        baseline_answers = baseline.matched(head)[1]
        candidate_answers = candidate.matched(head)[1]
        for row in np.flatnonzero((baseline_answers != candidate_answers).any(axis=1)).tolist():
            changed.append(
                ChangedImage(
                    row=row,
                    path=str(catalog.photos.paths[row]),
                    head=head.name,
                    label=_class_names(head, labels[row]),
                    baseline=_class_names(head, baseline_answers[row]),
                    model=_class_names(head, candidate_answers[row]),
                )
            )
    return changed


def changed_share_check(changed: list[ChangedImage], images: int, most: float) -> Check:
    """Hold the share of images with any changed answer to a policy's limit."""
    check = _at_most(len({image["row"] for image in changed}) / images, most)
    needed = images_to_rule_out(most)
    return check.needing(needed, images) if check.status == "pass" and images < needed else check


def export_changes_check(baseline: Predictions, candidate: Predictions, tie_margin: float, most: float) -> Check:
    """Hold two exports of the same weights to a parity limit, which does not count near-ties."""
    _, beyond_ties = changed_decisions(baseline, candidate, tie_margin)
    return _at_most(float(beyond_ties.mean()), most)


def _at_most(share: float, most: float) -> Check:
    return Check(_NAME, pass_if(share <= most), f"{share:.2%}; {most:.2%} allowed", share, most)


def _class_names(head: Head, chosen: np.ndarray) -> str:
    return "|".join(head.classes[column] for column in np.flatnonzero(chosen))
