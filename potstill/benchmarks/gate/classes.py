"""Checks of single classes, which an average over all images can hide: collapsed and added ones."""

import math
from collections.abc import Iterator

import numpy as np

from potstill.benchmarks.gate.checks import Check, no_images, pass_if
from potstill.benchmarks.gate.drops import Comparison
from potstill.benchmarks.gate.limits import named_class_limits
from potstill.config.policy import HeadLimits
from potstill.errors import first_few
from potstill.evaluation.metrics import Outcomes
from potstill.spec import Head, name_key

# A class has collapsed when both its true positives and its scores fall to this share of the baseline's.
_COLLAPSED_SHARE = 0.25
# An added class works when its precision, and its recall less its false-alarm rate, both reach this.
_WORKING_SHARE = 0.25
# This many images of one class are beyond chance between two equally good models.
_IMAGES_BEYOND_CHANCE = 5


def collapse_check(head: Head, comparison: Comparison) -> Check:
    """Whether a class that the baseline finds has all but vanished from the candidate's answers."""
    name = f"{head.name}: no class collapsed"
    baseline, candidate = comparison.baseline, comparison.candidate
    present = candidate.targets == 1
    found_before, found_now = ((side.decisions & present).sum(axis=0) for side in (baseline, candidate))
    scores_before, scores_now = np.nan_to_num(baseline.scores), np.nan_to_num(candidate.scores)

    rarely_found = found_now <= _COLLAPSED_SHARE * found_before
    weak_on_its_images = (found_before > 0) & (
        (scores_now * present).sum(axis=0) <= _COLLAPSED_SHARE * (scores_before * present).sum(axis=0)
    )
    # A forgotten class also scores far lower on all other images, which shows even when the data has few of its own.
    mean_fell = scores_now.mean(axis=0) < _COLLAPSED_SHARE * scores_before.mean(axis=0)
    median_fell = np.median(scores_now, axis=0) < _COLLAPSED_SHARE * np.median(scores_before, axis=0)
    collapsed = np.flatnonzero(rarely_found & (weak_on_its_images | (mean_fell & median_fell)))
    if not len(collapsed):
        return Check(name, "pass", "none did")

    classes, support = candidate.head.classes, candidate.support
    lines = [f"{classes[at]} ({found_before[at]} to {found_now[at]} of {support[at]} found)" for at in collapsed]
    check = Check(name, "fail", first_few(lines))
    images_lost = int((found_before - found_now)[collapsed].max())
    if images_lost >= _IMAGES_BEYOND_CHANCE:
        return check
    return check.needing(math.ceil(len(candidate) * _IMAGES_BEYOND_CHANCE / max(1, images_lost)), len(candidate))


def added_class_checks(
    head: Head, baseline_head: Head | None, limits: HeadLimits, outcomes: Outcomes
) -> Iterator[Check]:
    """A line for each class that the baseline lacks, which is every class of an added head.

    Floors that name the class take its place, if they limit both its misses and its false alarms.
    """
    known = baseline_head.positions() if baseline_head else {}
    for class_name, column in zip(head.classes, outcomes.head.columns(head.classes), strict=True):
        floors = named_class_limits(limits, class_name).min.keys()
        if name_key(class_name) not in known and not ("f1" in floors or {"precision", "recall"} <= floors):
            yield _added_class(f"{head.name}: added class {class_name}", outcomes.of_classes([column]))


def _added_class(name: str, outcomes: Outcomes) -> Check:
    true_positives, false_positives, false_negatives = (int(cells.sum()) for cells in outcomes.cells())
    positives = true_positives + false_negatives
    negatives = int((outcomes.targets == 0).sum())
    if not positives and false_positives < _IMAGES_BEYOND_CHANCE:
        return no_images(name)
    recall = true_positives / max(1, positives)
    false_alarm_rate = false_positives / max(1, negatives)
    precision = true_positives / max(1, true_positives + false_positives)
    # Recall and precision alone would pass a common tag that fires on every photo.
    score = min(recall - false_alarm_rate, precision)
    detail = (
        f"found in {true_positives:,} of its {positives:,} images, and wrongly in {false_positives:,} of {negatives:,}"
    )
    check = Check(name, pass_if(score >= _WORKING_SHARE), detail, score, _WORKING_SHARE)
    evidence = min(positives, negatives) if check.status == "pass" else false_positives + false_negatives
    if evidence >= _IMAGES_BEYOND_CHANCE:
        return check
    return check.needing(math.ceil(len(outcomes) * _IMAGES_BEYOND_CHANCE / max(1, evidence)), len(outcomes))
