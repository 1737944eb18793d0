"""Error against the share of labels used, which shows what more labelling would buy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from potstill.config import HeadFitting
from potstill.data.catalog import Catalog
from potstill.evaluation.calibration import calibrate, predictions_from
from potstill.evaluation.metrics import Outcomes
from potstill.modeling.features import Workbench
from potstill.modeling.probes import fit_probe, group_ranks
from potstill.teachers.planning import TeacherPlan


def learning_curve(
    teachers: Sequence[TeacherPlan], train: Catalog, val: Catalog, shares: Sequence[float], bench: Workbench
) -> dict[str, list[dict[str, Any]]]:
    """Per head, the validation error of the untuned teachers' even mix. Each share holds the groups of the smaller."""
    embedders = {plan.embedder.key: plan.embedder for plan in teachers if not plan.ready}.values()
    curve: dict[str, list[dict[str, Any]]] = {}
    for head in train.heads if embedders and shares else ():
        own, judging = (part.with_heads([head.name]).labelled() for part in (train, val))
        rank = group_ranks(own.groups)
        for share in sorted({*shares, 1}):
            part = own.take(np.flatnonzero(rank <= share * rank.max()))
            probes = [(e, fit_probe(e, part, judging, HeadFitting(), bench)) for e in embedders]
            each = [e.logits(p.heads, judging.photos, bench)[head.name] for e, p in probes]
            logits = {head.name: np.mean(each, axis=0)}
            answers = predictions_from(judging.photos.ids, calibrate([head], logits, judging.targets), logits)
            score = Outcomes.by_head(answers, judging)[head.name].estimate(head.main_metric)
            error = {"error": 1 - score.value, "low": 1 - score.high, "high": 1 - score.low}
            curve.setdefault(head.name, []).append({"share": share, "images": len(part)} | error)
    return curve
