"""Limits that need no baseline. The measured value decides, once the images are enough for it to mean something."""

import math
from collections.abc import Iterator

import numpy as np

from potstill.benchmarks.gate.checks import Check, no_images, pass_if
from potstill.benchmarks.gate.limits import class_limits
from potstill.config.policy import HeadLimits
from potstill.evaluation.metrics import PER_CLASS, Estimate, Outcomes, share_estimate
from potstill.evaluation.parity import images_to_rule_out
from potstill.spec import Head

# A pass must at least rule out that the true value is this far below the floor.
_MOST_DOUBT = 0.1


def floor_checks(head: Head, limits: HeadLimits, outcomes: Outcomes) -> Iterator[Check]:
    """The head's floors, its calibration error, and each class's floors."""
    for metric, floor in limits.min.items():
        yield at_least(f"{head.name}: {metric}", outcomes.estimate(metric), floor, len(outcomes))
    if limits.min_coverage is not None:
        groups = np.unique(outcomes.groups, return_inverse=True)[1]
        coverage = share_estimate(np.bincount(groups, outcomes.decisions.any(axis=1)), np.bincount(groups))
        yield at_least(f"{head.name}: coverage", coverage, limits.min_coverage, len(outcomes))
    if limits.max_calibration_error is not None:
        yield _calibration(f"{head.name}: calibration error", outcomes, limits.max_calibration_error)
    for class_name, column in zip(head.classes, outcomes.head.columns(head.classes), strict=True):
        for class_metric, floor in class_limits(limits, class_name).min.items():
            name = f"{head.name}: {class_metric} of {class_name}"
            of_class = outcomes.of_classes([column])
            if images := int(of_class.support.sum()):
                yield at_least(name, of_class.estimate(PER_CLASS[class_metric]), floor, images)
            else:
                yield no_images(name)


def at_least(name: str, share: Estimate, floor: float, images: int) -> Check:
    """Hold a share that was measured on this many images to a floor."""
    detail = f"{share.value:.1%}; at least {floor:.1%} required"
    check = Check(name, pass_if(share.value >= floor), detail, share.value, floor, (share.low, share.high))
    if share.high < floor:
        return check
    # With fewer images than this, even a flawless result would not show that the floor is met.
    needed = images_to_rule_out(1 - floor)
    room = share.value - (floor - _MOST_DOUBT)
    if check.status == "pass" and share.value - share.low > room:
        needed = max(needed, math.ceil(images * ((share.value - share.low) / room) ** 2))
    return check.needing(needed, images) if needed > images else check


def _calibration(name: str, outcomes: Outcomes, most: float) -> Check:
    answered = int(outcomes.decisions.any(axis=1).sum())
    needed = images_to_rule_out(most)
    if not answered:
        return Check(name, "undecided", "the model gives no answer, so there is no confidence to judge", limit=most)
    error = outcomes.calibration_error()
    check = Check(name, pass_if(error <= most), f"{error:.1%}; at most {most:.1%} allowed", error, most)
    counted = len(outcomes) if outcomes.head.multi else answered
    return check.needing(math.ceil(len(outcomes) * needed / counted), len(outcomes)) if counted < needed else check
