"""Accuracy checks: floors on the measured value, and drops from the baseline judged by their paired interval."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from potstill.benchmarks.gate.checks import Check, held
from potstill.config.policy import DEFAULT_MAX_DROP, ClassLimits, HeadLimits, Policy
from potstill.data.catalog import Catalog
from potstill.errors import BadInput, some, suggest
from potstill.evaluation.metrics import PER_CLASS, Outcomes, counted_metrics
from potstill.predictions import Predictions
from potstill.spec import Head, name_key

# A class has collapsed when both its hits and its scores fall to this share of the baseline's.
_COLLAPSED_SHARE = 0.25
# Losing this many images of one class is beyond chance between two equally good models.
_LOSSES_THAT_SHOW_COLLAPSE = 5


def limits_by_head(policy: Policy, heads: Sequence[Head], has_baseline: bool) -> dict[str, HeadLimits]:
    """Each head's limits, after checking that all that the policy names can be measured on this model."""
    named = {name_key(name): limits for name, limits in policy.heads.items()}
    for name in policy.heads:
        if name_key(name) not in (name_key(head.name) for head in heads):
            raise BadInput(
                f"The policy names the head {name!r}, which the model lacks. {suggest(name, (h.name for h in heads))}"
            )
    found = {
        head.name: _overlaid(policy.every_head, named.get(name_key(head.name), HeadLimits()), head) for head in heads
    }
    for head in heads:
        limits = found[head.name]
        for name in limits.classes:
            if name_key(name) not in head.positions():
                raise BadInput(
                    f"The policy names the class {name!r}, which {head.name!r} lacks. {suggest(name, head.classes)}"
                )
        for metric in (*limits.min, *limits.max_drop):
            if metric not in counted_metrics(head):
                raise BadInput(
                    f"The head {head.name!r} has no {metric}. Use main, or one of: {', '.join(counted_metrics(head))}."
                )
        drops = [
            *limits.max_drop.values(),
            *(d for c in (limits.every_class, *limits.classes.values()) for d in c.max_drop.values()),
        ]
        if not has_baseline and any(drop is not None for drop in drops):
            raise BadInput(
                f"The policy limits a drop for {head.name!r}, which needs a model to compare with. Add --baseline."
            )
    return found


def has_floors(limits: HeadLimits) -> bool:
    shares = (limits.max_calibration_error, limits.min_coverage)
    return bool(limits.min or limits.every_class.min or any(c.min for c in limits.classes.values())) or shares != (
        None,
        None,
    )


def accuracy_checks(
    limits: dict[str, HeadLimits],
    catalog: Catalog,
    candidate: Predictions,
    baseline: Predictions | None,
    same_weights: bool,
) -> list[Check]:
    """Two exports of the same weights are not two draws of a model, so their drop is taken as measured."""
    checks = list(_removals(candidate, baseline)) if baseline else []
    new = Outcomes.by_head(candidate, catalog)
    old = Outcomes.by_head(baseline, catalog) if baseline else {}
    for head in candidate.heads:
        own = limits[head.name]
        compared = baseline is not None and head.name in baseline.scores and baseline.head(head.name).kind == head.kind
        drops = {head.main_metric: DEFAULT_MAX_DROP} | own.max_drop
        if head.name not in new:
            if has_floors(own) or (compared and any(drop is not None for drop in drops.values())):
                checks.append(Check(head.name, "undecided", "the data has no labels for this head; add its column"))
            continue
        checks += _floors(head, own, new[head.name])
        if baseline and compared:
            pair = _Pair.on_shared_classes(old[head.name], new[head.name], baseline.head(head.name), head, same_weights)
            checks += [pair.drop(f"{head.name}: {m} drop", m, most) for m, most in drops.items() if most is not None]
            checks += _class_drops(head, own, pair)
            checks += [] if own.allow_collapse else [_collapse(head, pair)]
        elif any(drop is not None for drop in own.max_drop.values()):
            checks.append(Check(head.name, "undecided", "the policy limits a drop, but the baseline has no such head"))
    return checks


def _overlaid(general: HeadLimits, specific: HeadLimits, head: Head) -> HeadLimits:
    values = {
        name: getattr(specific if name in specific.model_fields_set else general, name)
        for name in HeadLimits.model_fields
    }
    for name in ("min", "max_drop"):
        pairs = (*getattr(general, name).items(), *getattr(specific, name).items())
        values[name] = {head.main_metric if metric == "main" else metric: limit for metric, limit in pairs}
    values["classes"] = general.classes | specific.classes
    values["every_class"] = _overlaid_class(general.every_class, specific.every_class)
    return HeadLimits(**values)


def _overlaid_class(general: ClassLimits, specific: ClassLimits) -> ClassLimits:
    return ClassLimits(min=general.min | specific.min, max_drop=general.max_drop | specific.max_drop)


def _class_limits(head: Head, limits: HeadLimits) -> Iterator[tuple[str, ClassLimits, bool]]:
    """Each class, its limits, and whether the policy gives it a drop by name."""
    named = {name_key(name): own for name, own in limits.classes.items()}
    for name in head.classes:
        own = named.get(name_key(name), ClassLimits())
        yield name, _overlaid_class(limits.every_class, own), bool(own.max_drop)


def _removals(candidate: Predictions, baseline: Predictions) -> Iterator[Check]:
    for old in baseline.heads:
        if old.name not in candidate.scores or candidate.head(old.name).kind != old.kind:
            yield Check(f"{old.name}: head kept", "fail", f"the model has no {old.kind}-label head {old.name!r}")
        elif removed := [name for name in old.classes if name_key(name) not in candidate.head(old.name).positions()]:
            yield Check(f"{old.name}: classes kept", "fail", f"the model no longer has: {some(removed, 10)}")


def _at_least(name: str, value: float, floor: float) -> Check:
    return Check(name, held(value >= floor), f"{value:.1%}; at least {floor:.1%} required", value, floor)


def _no_images(name: str) -> Check:
    return Check(name, "undecided", "no image to measure this on; add some to the data")


def _floors(head: Head, limits: HeadLimits, outcomes: Outcomes) -> Iterator[Check]:
    for metric, floor in limits.min.items():
        yield _at_least(f"{head.name}: {metric}", outcomes.counted(metric), floor)
    if limits.min_coverage is not None:
        yield _at_least(f"{head.name}: coverage", outcomes.coverage(), limits.min_coverage)
    if (most := limits.max_calibration_error) is not None:
        error = outcomes.calibration_error()
        yield Check(
            f"{head.name}: calibration error",
            held(error <= most),
            f"{error:.1%}; at most {most:.1%} allowed",
            error,
            most,
        )
    positions = outcomes.head.positions()
    for name, own, _ in _class_limits(head, limits):
        for key, floor in own.min.items():
            one, title = outcomes.of_classes([positions[name_key(name)]]), f"{head.name}: {key} of {name}"
            yield _at_least(title, one.counted(PER_CLASS[key]), floor) if one.support.any() else _no_images(title)


@dataclass(frozen=True)
class _Pair:
    old: Outcomes
    new: Outcomes
    exact: bool

    @classmethod
    def on_shared_classes(cls, old: Outcomes, new: Outcomes, old_head: Head, new_head: Head, exact: bool) -> "_Pair":
        shared = old_head.positions().keys() & new_head.positions().keys()
        return cls(old, new, exact).of_classes([at for key, at in new.head.positions().items() if key in shared])

    def of_classes(self, columns: Sequence[int]) -> "_Pair":
        return _Pair(self.old.of_classes(columns), self.new.of_classes(columns), self.exact)

    def drop(self, name: str, metric: str, most: float) -> Check:
        if not self.new.support.any():
            return _no_images(name)
        drop = self.old.drop_to(self.new, metric)
        low, high = (drop.value, drop.value) if self.exact else (drop.low, drop.high)
        detail = (
            f"{self.old.counted(metric):.1%} to {self.new.counted(metric):.1%}, a drop of {100 * drop.value:.1f} points"
        )
        detail += f" ({100 * low:.1f} to {100 * high:.1f})" * (not self.exact) + f"; {100 * most:g} allowed"
        if high <= most or low > 0:
            return Check(name, held(high <= most), detail, drop.value, most, (low, high))
        # An interval narrows with the square root of the images. Either end reaching its mark would decide.
        ends = ((high - drop.value, most - drop.value), (drop.value - low, drop.value))
        growth = min(((reach / room) ** 2 for reach, room in ends if room > 0), default=100)
        needed = math.ceil(len(self.new) * max(growth, 1.1))
        detail += f". About {needed:,} images are needed to decide, not {len(self.new):,}"
        return Check(name, "undecided", detail, drop.value, most, (low, high), needed)


def _class_drops(head: Head, limits: HeadLimits, pair: _Pair) -> Iterator[Check]:
    shared = pair.new.head.positions()
    for name, own, by_name in _class_limits(head, limits):
        for key, most in own.max_drop.items():
            title = f"{head.name}: {key} drop of {name}"
            if name_key(name) in shared:
                yield pair.of_classes([shared[name_key(name)]]).drop(title, PER_CLASS[key], most)
            elif by_name:
                yield Check(title, "undecided", "the baseline lacks this class; give it a floor instead")


def _collapse(head: Head, pair: _Pair) -> Check:
    name, present = f"{head.name}: no class collapsed", pair.new.targets == 1
    old_hits, new_hits = ((side.decisions & present).sum(axis=0) for side in (pair.old, pair.new))
    old_score, new_score = ((np.nan_to_num(side.scores) * present).sum(axis=0) for side in (pair.old, pair.new))
    weaker = (old_hits > 0) & (new_score <= _COLLAPSED_SHARE * old_score)
    # A class that the model has forgotten also scores far lower on all other images, which shows even when the data
    # has next to none of its own.
    faded = [
        summary(np.nan_to_num(pair.new.scores), axis=0) < _COLLAPSED_SHARE * summary(pair.old.scores, axis=0)
        for summary in (np.mean, np.median)
    ]
    fallen = (new_hits <= _COLLAPSED_SHARE * old_hits) & (weaker | np.all(faded, axis=0))
    if not fallen.any():
        absent = [label for label, count in zip(pair.new.head.classes, pair.new.support, strict=True) if not count]
        return Check(
            name,
            "pass",
            f"none did; judged by scores alone, for lack of images: {some(absent)}" if absent else "none did",
        )
    found = [
        f"{pair.new.head.classes[at]} ({old_hits[at]} to {new_hits[at]} of {pair.new.support[at]} found)"
        for at in np.flatnonzero(fallen)
    ]
    losses = int((old_hits - new_hits)[fallen].max())
    if losses >= _LOSSES_THAT_SHOW_COLLAPSE:
        return Check(name, "fail", some(found))
    needed = math.ceil(len(pair.new) * _LOSSES_THAT_SHOW_COLLAPSE / max(1, losses))
    detail = f"{some(found)}. About {needed:,} images are needed to decide, not {len(pair.new):,}"
    return Check(name, "undecided", detail, images_needed=needed)
