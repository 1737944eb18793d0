"""Error against the share of labels used, which shows what more labelling would buy."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from potstill.config import HeadFitting
from potstill.data.catalog import Catalog
from potstill.evaluation.balance import headline_metric
from potstill.evaluation.calibration import calibrate, predictions_from
from potstill.evaluation.metrics import Outcomes
from potstill.progress import progress
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.plan import TeacherPlan
from potstill.training.probes import fit_probe, group_ranks


def learning_curve(
    teachers: Sequence[TeacherPlan], train: Catalog, val: Catalog, shares: Sequence[float], context: RunContext
) -> dict[str, list[dict[str, Any]]]:
    """Per head, the validation error of the untuned teachers' even mix. Each share holds the groups of the smaller."""
    embedders = {plan.embedder.key: plan.embedder for plan in teachers if not plan.ready}.values()
    curve: dict[str, list[dict[str, Any]]] = {}
    if not (embedders and shares):
        return curve
    heads, shares = train.heads, sorted({*shares, 1})
    with progress("Measuring the learning curve", len(heads) * len(shares)) as advance:
        for head in heads:
            head_train, head_val = (part.with_heads([head.name]).labelled() for part in (train, val))
            rank = group_ranks(head_train.groups)
            for share in shares:
                part = head_train.take(np.flatnonzero(rank <= share * rank.max()))
                point = {"share": share, "images": len(part)} | _error(embedders, part, head_val, context)
                curve.setdefault(head.name, []).append(point)
                advance(1)
    return curve


def _error(embedders: Iterable[Embedder], train: Catalog, val: Catalog, context: RunContext) -> dict[str, Any]:
    (head,) = train.heads
    uneven = head.name in context.uneven
    fitting = HeadFitting(balance="loss" if uneven else None)
    by_teacher = []
    for embedder in embedders:
        probe = fit_probe(embedder, train, val, fitting, context)
        by_teacher.append(embedder.logits(probe.heads, val.photos, context)[head.name])
    logits = {head.name: np.mean(by_teacher, axis=0)}
    answers = predictions_from(val.photos.ids, calibrate([head], logits, val.targets), logits)
    metric = headline_metric(head, uneven)
    score = Outcomes.by_head(answers, val)[head.name].estimate(metric)
    return {"metric": metric, "error": 1 - score.value, "low": 1 - score.high, "high": 1 - score.low}
