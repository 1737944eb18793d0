"""Whether one class is found far less often than by the baseline, which hardly moves the head's main metric."""

import numpy as np
from scipy.special import bdtr

from potstill.benchmarks.gate.checks import Check
from potstill.benchmarks.gate.drops import Comparison
from potstill.benchmarks.gate.limits import allowed_drops, class_limits
from potstill.config.policy import DEFAULT_MAX_DROP, HeadLimits
from potstill.errors import first_few
from potstill.spec import Head

# Equally good models trade recall between classes, and more images do not make that go away. So a class may lose this
# much more than the head's main metric may.
_TRADED_RECALL = 0.15
# How often chance alone may single out any class of any head.
_FALSE_ALARM_RISK = 0.025


def class_recall_check(head: Head, limits: HeadLimits, comparison: Comparison, head_count: int) -> Check:
    """Fail if a class's recall fell both far and beyond chance. A policy's own limit on that drop takes its place.

    Doubt passes, since few holdouts could rule out a drop for every class. `head_count` heads share the risk.
    """
    name = f"{head.name}: no clear drop in a class's recall"
    most = allowed_drops(head, limits).get(head.main_metric, DEFAULT_MAX_DROP) + _TRADED_RECALL
    fallen = []
    for column in np.flatnonzero(_adjusted_p_values(comparison) <= _FALSE_ALARM_RISK / head_count).tolist():
        class_name = comparison.candidate.head.classes[column]
        if "recall" in class_limits(limits, class_name).max_drop:
            continue
        of_class = comparison.of_classes([column])
        if of_class.drop_check(name, "recall", most).status == "fail":
            before, now = of_class.baseline.counted("recall"), of_class.candidate.counted("recall")
            fallen.append(f"{class_name} ({before:.0%} to {now:.0%} of {of_class.candidate.support[0]:,} images)")
    if fallen:
        return Check(name, "fail", f"{first_few(fallen)}; a drop of {100 * most:g} points is allowed", limit=most)
    return Check(name, "pass", f"no class is shown to have lost over {100 * most:g} points", limit=most)


def _adjusted_p_values(comparison: Comparison) -> np.ndarray:
    """Per class, a sign test of the groups in which it is found less often against those where it is found more.

    Tarone's form of the Bonferroni correction counts only the classes that changed in enough groups to reach the same
    p-value. A hundred classes that hardly changed therefore do not hide one that did.
    """
    baseline, candidate = comparison.baseline, comparison.candidate
    rows, columns = np.nonzero((candidate.targets == 1) & (baseline.decisions != candidate.decisions))
    pairs, pair_of_image = np.unique([columns, candidate.groups[rows]], axis=1, return_inverse=True)
    net_gains = np.bincount(pair_of_image.ravel(), np.where(candidate.decisions[rows, columns], 1, -1))
    class_count = len(candidate.head.classes)
    gained = np.bincount(pairs[0, net_gains > 0], minlength=class_count)
    changed = np.bincount(pairs[0, net_gains != 0], minlength=class_count)
    p_values = bdtr(gained, changed, 0.5)
    least_possible = np.sort(bdtr(0, changed, 0.5))
    return p_values * np.searchsorted(least_possible, p_values, side="right")
