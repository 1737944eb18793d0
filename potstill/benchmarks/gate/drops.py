"""How far the candidate falls below the baseline, judged by the paired interval of the difference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from potstill.benchmarks.gate.checks import Check, no_images, pass_if
from potstill.benchmarks.gate.limits import allowed_drops, class_limits, named_class_limits
from potstill.config.policy import HeadLimits
from potstill.evaluation.balance import is_uneven
from potstill.evaluation.metrics import PER_CLASS, Estimate, Outcomes
from potstill.spec import Head, name_key

_LEAST_GROWTH = 1.1
_MOST_GROWTH = 100


@dataclass(frozen=True)
class Comparison:
    """Both models' answers for one head, on the same images and classes."""

    baseline: Outcomes
    candidate: Outcomes
    exact: bool = False
    """Take the measured drop as it is. Two exports of the same weights are not two draws of a model."""

    def of_classes(self, columns: Sequence[int]) -> "Comparison":
        """The same comparison, on some of the classes."""
        return Comparison(self.baseline.of_classes(columns), self.candidate.of_classes(columns), self.exact)

    def of_shared_classes(self, baseline_head: Head, candidate_head: Head) -> "Comparison":
        """The same comparison, on the classes that both models have."""
        shared = baseline_head.positions().keys() & candidate_head.positions().keys()
        return self.of_classes([column for key, column in self.candidate.head.positions().items() if key in shared])

    def drop_check(self, name: str, metric: str, most: float, doubt_passes: bool = False) -> Check:
        """Pass if the whole interval is within the allowed drop, and fail if all of it is beyond."""
        if not self.candidate.support.any():
            return no_images(name)
        drop = self.baseline.drop_to(self.candidate, metric)
        if self.exact:
            drop = Estimate(drop.value, drop.value, drop.value)
        detail = f"{self.baseline.counted(metric):.1%} to {self.candidate.counted(metric):.1%}, {_change(drop)}"
        detail += f"; a drop of {100 * most:g} is allowed"
        check = Check(name, pass_if(drop.low <= most), detail, drop.value, most, (drop.low, drop.high))
        if doubt_passes or drop.high <= most or drop.low > most:
            return check
        images = len(self.candidate)
        return check.needing(math.ceil(images * _growth_to_decide(drop, most)), images)


def drop_checks(head: Head, limits: HeadLimits, comparison: Comparison) -> Iterator[Check]:
    """The drops of the head's metrics, and of each class's."""
    for metric, most in allowed_drops(head, limits).items():
        yield comparison.drop_check(f"{head.name}: {metric} drop", metric, most)
    accuracy_drop = allowed_drops(head, limits).get("accuracy")
    uneven = is_uneven(head, comparison.candidate.targets)
    if uneven and accuracy_drop is not None and "balanced_accuracy" not in limits.max_drop:
        # Accuracy hardly moves with a rare class. Its few images seldom rule out a drop, but they can show one.
        name = f"{head.name}: no clear drop in balanced accuracy"
        yield comparison.drop_check(name, "balanced_accuracy", accuracy_drop, doubt_passes=True)
    shared = comparison.candidate.head.positions()
    for class_name in head.classes:
        for metric, most in class_limits(limits, class_name).max_drop.items():
            name = f"{head.name}: {metric} drop of {class_name}"
            if name_key(class_name) in shared:
                yield comparison.of_classes([shared[name_key(class_name)]]).drop_check(name, PER_CLASS[metric], most)
            elif named_class_limits(limits, class_name).max_drop:
                yield Check(name, "undecided", "the baseline lacks this class; give it a floor instead")


def _change(drop: Estimate) -> str:
    """Such as "a gain of 1.2 points (between a drop of 0.4 and a gain of 2.8)"."""

    def points(value: float) -> str:
        return f"a {'drop' if value > 0 else 'gain'} of {100 * abs(value):.1f}"

    words = f"{points(drop.value)} points" if drop.value else "no change"
    return words if drop.low == drop.high else f"{words} (between {points(drop.high)} and {points(drop.low)})"


def _growth_to_decide(drop: Estimate, most: float) -> float:
    """How many times the images it takes until the interval no longer spans the limit, if the drop stays as it is."""
    reach = drop.high - drop.value if drop.value < most else drop.value - drop.low
    room = abs(most - drop.value)
    # An interval narrows with the square root of the number of images.
    growth = (reach / room) ** 2 if room else math.inf
    return min(max(growth, _LEAST_GROWTH), _MOST_GROWTH)
