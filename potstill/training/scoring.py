"""One row of the table of results. Teachers, ensemble, student and exported files are all scored the same way."""

from collections.abc import Sequence

import numpy as np

from potstill.evaluation.metrics import Estimate, Outcomes, share_estimate
from potstill.evaluation.results import Score
from potstill.predictions import Predictions
from potstill.training.loop import History
from potstill.training.results import ResultRow, Role, TrainingHistory
from potstill.training.run_data import RunData


def result_row(
    data: RunData,
    role: Role,
    name: str,
    by_seed: Sequence[Predictions],
    *,
    size: int,
    speed: float | None,
    note: str,
    history: History | None = None,
) -> ResultRow:
    """Score a model's predictions for the reported split. The first seed is reported, and all give the spread."""
    outcomes = [Outcomes.by_head(predictions, data.reported) for predictions in by_seed]
    scores, coverage = {}, {}
    for head, first in outcomes[0].items():
        if head in data.selective:
            scores[head], coverage[head] = _score("precision", first), _coverage(first)
        else:
            scores[head] = first.headline(data.headline_metric(first.head))
    if len(by_seed) > 1:
        for head, score in scores.items():
            values = [of_seed[head].counted(score["metric"]) for of_seed in outcomes]
            score["seeds"] = {"values": values, "mean": float(np.mean(values)), "sd": float(np.std(values, ddof=1))}
    return ResultRow(
        name=name,
        role=role,
        split=data.reported_split,
        images=len(data.reported),
        heads=scores,
        coverage=coverage,
        bytes=size,
        images_per_second=speed,
        note=note,
        history=TrainingHistory(val_loss=history.val_loss, best_epoch=history.best_epoch) if history else None,
        model_labelled=int(data.reported.model_labelled.sum()),
    )


def _coverage(outcomes: Outcomes) -> Score:
    if outcomes.head.multi:
        return _score("recall", outcomes)
    groups = np.unique(outcomes.groups, return_inverse=True)[1]
    answered = share_estimate(np.bincount(groups, outcomes.decisions.any(axis=1)), np.bincount(groups))
    return _score("coverage", outcomes, answered)


def _score(metric: str, outcomes: Outcomes, estimate: Estimate | None = None) -> Score:
    estimate = estimate or outcomes.estimate(metric)
    return Score(metric=metric, images=len(outcomes), value=estimate.value, low=estimate.low, high=estimate.high)
