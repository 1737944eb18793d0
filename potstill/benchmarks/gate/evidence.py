"""Whether the judged images can speak for the whole holdout. These checks never fail a model, but withhold a pass."""

import math

import numpy as np
from scipy.special import bdtr

from potstill.benchmarks.gate.checks import Check
from potstill.benchmarks.gate.drops import Comparison
from potstill.config.policy import DEFAULT_MAX_DROP
from potstill.data.holdout import Holdout
from potstill.errors import first_few
from potstill.evaluation.metrics import Outcomes
from potstill.spec import Head

LEAST_GROUPS = 5
_LEAST_IMAGES_OF_A_CLASS = 3
# A class is thinned when it kept under half of its fair share of images, and chance does that this rarely.
_THINNING_BY_CHANCE = 0.001


def image_count_check(holdout: Holdout, max_unreadable: float) -> Check:
    """Whether few enough files are unreadable, and the rest come from more than a handful of groups."""
    name = "enough images"
    images = len(holdout.judged)
    unreadable = holdout.unreadable_count / (images + holdout.seen_count + holdout.unreadable_count)
    if unreadable > max_unreadable:
        advice = f"Over {max_unreadable:.0%} of the files cannot be read, and they could hide anything. Restore them"
        return Check(name, "undecided", f"{holdout}. {advice}", unreadable, max_unreadable)
    groups = len(np.unique(holdout.judged.groups))
    if groups < LEAST_GROUPS:
        check = Check(name, "undecided", f"{holdout}. The judged ones are only {groups} independent photos or groups")
        return check.needing(math.ceil(images * LEAST_GROUPS / groups), images)
    return Check(name, "pass", str(holdout), unreadable, max_unreadable)


def class_coverage_check(head: Head, outcomes: Outcomes, whole_counts: np.ndarray, most_unjudged: float) -> Check:
    """Whether the judged images cover the model's classes. `whole_counts` are those before any image was left out."""
    name = f"{head.name}: classes covered"
    columns = outcomes.head.columns(head.classes)
    judged, whole = outcomes.support[columns], whole_counts[columns]
    # Where there are few images to a class all round, one has to do.
    least = np.clip(judged.mean() // 4, 1, _LEAST_IMAGES_OF_A_CLASS)
    kept_share = judged.sum() / max(1, whole.sum())
    thinned = (judged < kept_share * whole / 2) & (bdtr(judged, whole, kept_share) < _THINNING_BY_CHANCE)
    unjudged = (judged < least) | thinned
    if not unjudged.any():
        return Check(name, "pass", f"each class has at least {judged.min():,} of the judged images", 0, most_unjudged)
    share = float(max(unjudged.mean(), whole[unjudged].sum() / max(1, whole.sum())))
    lines = [f"{head.classes[at]} ({judged[at]:,} judged of {whole[at]:,})" for at in np.flatnonzero(unjudged)]
    detail = f"too few images of: {first_few(lines, 10)}"
    if share <= most_unjudged:
        return Check(name, "pass", detail, share, most_unjudged)
    advice = "Add unseen images of each, or raise `max_unjudged_classes` in the policy"
    return Check(name, "undecided", f"{detail}. {advice}", share, most_unjudged)


def seen_images_check(head: Head, judged: Outcomes, seen: Outcomes, unseen_by_baseline: Comparison | None) -> Check:
    """Whether leaving out the seen images has made the candidate's test easier.

    Having seen an image can only help a model. So if the candidate is worse on the left-out images than on the judged
    ones, or worse than a baseline that has not seen them, the judged images flatter it.
    """
    name = f"{head.name}: seen images"
    metric = head.main_metric
    on_judged, on_seen = judged.estimate(metric), seen.estimate(metric)
    detail = (
        f"the model scores {on_seen.value:.1%} on the left-out images, and {on_judged.value:.1%} on the judged ones"
    )
    advice = "Its score on the judged images may therefore be too high. Give a holdout that neither model has seen"
    if on_seen.high < on_judged.low and on_judged.value - on_seen.value > DEFAULT_MAX_DROP:
        return Check(name, "undecided", f"{detail}. {advice}", on_seen.value)
    if unseen_by_baseline and unseen_by_baseline.drop_check(name, metric, DEFAULT_MAX_DROP).status == "fail":
        detail = "the model is worse than the baseline even on images that only the model was trained on"
        return Check(name, "undecided", f"{detail}. {advice}", on_seen.value)
    return Check(name, "pass", detail, on_seen.value)
