"""The images for which the two models answer differently."""

from typing import Any

import numpy as np

from potstill.benchmarks.gate.checks import Check, pass_if
from potstill.data.catalog import Catalog
from potstill.evaluation.parity import changed_decisions, images_to_rule_out
from potstill.predictions import Predictions

_NAME = "changed decisions"


def changed_images(catalog: Catalog, baseline: Predictions, candidate: Predictions) -> list[dict[str, Any]]:
    """A row for each image and head whose served answer changed, with the label and both answers."""
    changed, baseline, candidate = [], baseline.as_served(), candidate.as_served()
    for head in catalog.heads:
        if head.name not in baseline.scores:
            continue
        answers = {
            "label": catalog.targets[head.name] == 1,
            "baseline": baseline.matched(head)[1],
            "model": candidate.matched(head)[1],
        }
        for row in np.flatnonzero((answers["baseline"] != answers["model"]).any(axis=1)).tolist():
            names = {key: "|".join(head.classes[at] for at in np.flatnonzero(answers[key][row])) for key in answers}
            changed.append({"row": row, "path": str(catalog.photos.paths[row]), "head": head.name} | names)
    return changed


def changed_share_check(changed: list[dict[str, Any]], images: int, most: float) -> Check:
    """Hold the share of images with any changed answer to a policy's limit."""
    check, needed = _at_most(len({image["row"] for image in changed}) / images, most), images_to_rule_out(most)
    return check.needing(needed, images) if check.status == "pass" and images < needed else check


def export_changes_check(baseline: Predictions, candidate: Predictions, tie_margin: float, most: float) -> Check:
    """Hold two exports of the same weights to a parity limit, which does not count near-ties."""
    return _at_most(float(changed_decisions(baseline, candidate, tie_margin)[1].mean()), most)


def _at_most(share: float, most: float) -> Check:
    return Check(_NAME, pass_if(share <= most), f"{share:.2%}; {most:.2%} allowed", share, most)
