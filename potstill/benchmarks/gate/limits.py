"""From a policy to the limits of each head and class of one model."""

from collections.abc import Sequence

from potstill.config.policy import DEFAULT_MAX_DROP, ClassLimits, HeadLimits, Policy
from potstill.errors import BadInput, suggest
from potstill.evaluation.metrics import counted_metrics
from potstill.spec import Head, name_key


def limits_by_head(policy: Policy, heads: Sequence[Head], has_baseline: bool) -> dict[str, HeadLimits]:
    """Each head's limits, after checking that all that the policy names can be measured on this model."""
    head_names = [head.name for head in heads]
    for name in policy.heads:
        if name_key(name) not in map(name_key, head_names):
            raise BadInput(f"The policy names the head {name!r}, which the model lacks. {suggest(name, head_names)}")
    named = {name_key(name): limits for name, limits in policy.heads.items()}
    by_head = {}
    for head in heads:
        by_head[head.name] = _merged(policy.every_head, named.get(name_key(head.name), HeadLimits()), head)
        _check_measurable(head, by_head[head.name], has_baseline)
    return by_head


def named_class_limits(limits: HeadLimits, class_name: str) -> ClassLimits:
    """The limits that the policy gives this class by name."""
    named = {name_key(name): class_limits for name, class_limits in limits.classes.items()}
    return named.get(name_key(class_name), ClassLimits())


def class_limits(limits: HeadLimits, class_name: str) -> ClassLimits:
    """All limits that hold for this class."""
    return _merged_class(limits.every_class, named_class_limits(limits, class_name))


def allowed_drops(head: Head, limits: HeadLimits) -> dict[str, float]:
    """The most that each of the head's metrics may fall, with the default for its main one."""
    drops = {head.main_metric: DEFAULT_MAX_DROP} | limits.max_drop
    return {metric: most for metric, most in drops.items() if most is not None}


def has_floors(limits: HeadLimits) -> bool:
    """Whether any limit of the head can be judged without a baseline."""
    floors = [limits.min, limits.every_class.min, *(named.min for named in limits.classes.values())]
    return any(floors) or limits.max_calibration_error is not None or limits.min_coverage is not None


def has_stated_drops(limits: HeadLimits) -> bool:
    """Whether the policy itself limits a drop of the head or of a class."""
    of_classes = [limits.every_class.max_drop, *(named.max_drop for named in limits.classes.values())]
    return any(of_classes) or any(most is not None for most in limits.max_drop.values())


def _check_measurable(head: Head, limits: HeadLimits, has_baseline: bool) -> None:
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
    if has_stated_drops(limits) and not has_baseline:
        raise BadInput(
            f"The policy limits a drop for {head.name!r}, which needs a model to compare with. Add --baseline."
        )


def _merged(general: HeadLimits, specific: HeadLimits, head: Head) -> HeadLimits:
    """The general limits with the specific ones laid over them, and `main` replaced by the head's main metric."""
    values = {
        name: getattr(specific if name in specific.model_fields_set else general, name)
        for name in HeadLimits.model_fields
    }
    for name in ("min", "max_drop"):
        pairs = (*getattr(general, name).items(), *getattr(specific, name).items())
        values[name] = {head.main_metric if metric == "main" else metric: limit for metric, limit in pairs}
    values["classes"] = general.classes | specific.classes
    values["every_class"] = _merged_class(general.every_class, specific.every_class)
    return general.model_copy(update=values)


def _merged_class(general: ClassLimits, specific: ClassLimits) -> ClassLimits:
    return general.model_copy(
        update={"min": general.min | specific.min, "max_drop": general.max_drop | specific.max_drop}
    )
