"""All of a gate's checks on labels: for each head, the limits that apply, and whether the images can carry them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from potstill.benchmarks.gate.checks import Check
from potstill.benchmarks.gate.classes import added_class_checks, collapse_check
from potstill.benchmarks.gate.drops import Comparison, drop_checks
from potstill.benchmarks.gate.evidence import class_coverage_check, image_count_check, seen_images_check
from potstill.benchmarks.gate.floors import floor_checks
from potstill.benchmarks.gate.limits import allowed_drops, has_floors, has_stated_drops, limits_by_head
from potstill.benchmarks.gate.outputs import non_finite_checks, removal_checks
from potstill.benchmarks.gate.recalls import class_recall_check
from potstill.config.policy import HeadLimits, Policy
from potstill.data.catalog import Catalog
from potstill.data.holdout import Holdout
from potstill.evaluation.metrics import Outcomes
from potstill.predictions import Predictions
from potstill.spec import Head

# A floor on one of these limits both misses and false alarms, so it can take the place of an added head's checks.
_FLOORS_ON_BOTH_ERRORS = ("accuracy", "balanced_accuracy", "micro_f1", "macro_f1")


@dataclass(frozen=True)
class Answers:
    """One model's predictions for a holdout's judged images, and for its sample of seen ones if it has any."""

    judged: Predictions
    seen: Predictions | None = None


def accuracy_checks(
    policy: Policy, holdout: Holdout, candidate: Answers, baseline: Answers | None, exact: bool = False
) -> list[Check]:
    """Run every check that needs labels, for each of the candidate's heads.

    In `holdout`, the candidate is the first model and the baseline the second. `exact` is as for `Comparison`.
    """
    limits = limits_by_head(policy, candidate.judged.heads, baseline is not None)
    checks = list(removal_checks(candidate.judged, baseline.judged)) if baseline else []
    for head in candidate.judged.heads:
        checks += _head_checks(head, limits[head.name], holdout, candidate, baseline, exact)
    if checks or policy.max_changed is not None or policy.tour.model_fields_set:
        checks.append(image_count_check(holdout, policy.max_unreadable))
    checks += non_finite_checks([part for part in (candidate.judged, candidate.seen) if part])
    return checks


def _head_checks(
    head: Head, limits: HeadLimits, holdout: Holdout, candidate: Answers, baseline: Answers | None, exact: bool
) -> Iterator[Check]:
    is_added = baseline is not None and not any(
        (other.name, other.kind) == (head.name, head.kind) for other in baseline.judged.heads
    )
    if is_added:
        baseline = None
    if baseline is None and has_stated_drops(limits):
        yield Check(head.name, "undecided", "the policy limits a drop, but the baseline has no such head")
    is_limited = has_floors(limits) or (baseline and (allowed_drops(head, limits) or has_stated_drops(limits)))
    outcomes = _served(candidate.judged, holdout.judged).get(head.name)
    if outcomes is None:
        if is_limited:
            yield Check(head.name, "undecided", "no judged image has a label for this head; add its column or rows")
        return
    yield from floor_checks(head, limits, outcomes)
    if is_added and not any(metric in _FLOORS_ON_BOTH_ERRORS for metric in limits.min):
        yield from added_class_checks(head, None, limits, outcomes)
    if baseline:
        baseline_head = baseline.judged.head(head.name)
        comparison = Comparison(_served(baseline.judged, holdout.judged)[head.name], outcomes, exact)
        comparison = comparison.of_shared_classes(baseline_head, head)
        yield from drop_checks(head, limits, comparison)
        if not limits.allow_collapse:
            yield collapse_check(head, comparison)
            yield class_recall_check(head, limits, comparison, len(baseline.judged.heads))
        yield from added_class_checks(head, baseline_head, limits, outcomes)
    if is_limited:
        yield class_coverage_check(head, outcomes, holdout.class_counts[head.name], limits.max_unjudged_classes)
        if candidate.seen and (seen := _served(candidate.seen, holdout.seen).get(head.name)):
            yield seen_images_check(head, outcomes, seen, _unseen_by_baseline(head, holdout, candidate, baseline))


def _served(predictions: Predictions, catalog: Catalog) -> Mapping[str, Outcomes]:
    return Outcomes.by_head(predictions.as_served(), catalog)


def _unseen_by_baseline(
    head: Head, holdout: Holdout, candidate: Answers, baseline: Answers | None
) -> Comparison | None:
    """Both models on the left-out images that only the candidate has seen."""
    if not (baseline and baseline.seen and candidate.seen):
        return None
    rows = np.flatnonzero(~holdout.seen_by[1])
    before, now = (_served(side.take(rows), holdout.seen.take(rows)) for side in (baseline.seen, candidate.seen))
    if head.name not in now:
        return None
    return Comparison(before[head.name], now[head.name]).of_shared_classes(baseline.seen.head(head.name), head)
