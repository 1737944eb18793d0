"""Choosing teachers that leave the student its time, for a recipe with `minutes`."""

import math
import time
from collections.abc import Callable, Sequence

from potstill.config import HeadFitting, Recipe, TeacherSettings
from potstill.config.models import BackboneSettings
from potstill.models.sources import FinishedSource
from potstill.progress import duration
from potstill.student.durations import FINISHING_SECONDS
from potstill.teachers.durations import teacher_seconds
from potstill.training.context import RunContext
from potstill.training.plan import TeacherPlan
from potstill.training.run_data import RunData

# Of the time that is not needed for the export.
_TEACHERS_SHARE = 0.4
# A speed budget usually rules out the teacher's own network as the student, and a smaller one needs time to train.
_TEACHERS_SHARE_WITH_BUDGET = 0.25
_LEAST_PATCHES, _USUAL_PATCH = 5, 16


def teachers_in_time(
    recipe: Recipe,
    planned: Callable[[TeacherSettings], TeacherPlan],
    data: RunData,
    context: RunContext,
    deadline: float,
) -> list[TeacherPlan]:
    """As many of the recipe's teachers as fit, cheapest first. One always stays, untuned and smaller if need be."""
    broadcast = context.distributed.broadcast

    def seconds(teacher: TeacherPlan) -> float:
        total = broadcast(lambda: teacher_seconds(teacher, len(data.catalog), recipe.seeds, data, context))
        return total / context.distributed.world_size

    usual = [planned(settings) for settings in recipe.teachers if not settings.on_demand]
    timed = sorted(((seconds(teacher), teacher) for teacher in usual), key=lambda pair: pair[0])
    available = broadcast(lambda: deadline - time.monotonic() - FINISHING_SECONDS)
    allowed = available * (_TEACHERS_SHARE_WITH_BUDGET if recipe.student.has_budget else _TEACHERS_SHARE)
    kept, spent = list[TeacherPlan](), 0.0
    for cost, teacher in timed:
        if spent + cost > allowed:
            if not _teaches_more(teacher, kept):
                continue
            teacher, cost = _cheaper(teacher, planned, seconds, allowed - spent, data)
        kept.append(teacher)
        spent += cost
    # A costly teacher is not even fetched unless most of the time is left.
    for settings in (settings for settings in recipe.teachers if settings.on_demand):
        if spent < allowed / 2 and spent + (cost := seconds(teacher := planned(settings))) <= allowed:
            kept.append(teacher)
            spent += cost

    by_name = {teacher.settings.name: teacher for teacher in kept}
    if left_out := [settings.name for settings in recipe.teachers if settings.name not in by_name]:
        data.note(f"To end in time, the run does without these teachers: {', '.join(left_out)}.")
    if spent > max(0, available):
        data.note(f"The run will not end in time: its cheapest teacher alone needs {duration(spent)} for these images.")
    return [by_name[settings.name] for settings in recipe.teachers if settings.name in by_name]


def _teaches_more(teacher: TeacherPlan, others: Sequence[TeacherPlan]) -> bool:
    return any(all(head not in other.heads for other in others) for head in teacher.heads)


def _cheaper(
    teacher: TeacherPlan,
    planned: Callable[[TeacherSettings], TeacherPlan],
    seconds: Callable[[TeacherPlan], float],
    allowed: float,
    data: RunData,
) -> tuple[TeacherPlan, float]:
    """The teacher without tuning, and at a size that takes about the allowed time. Returns its time too."""
    before = teacher.settings
    if before.tuned:
        values = before.only(BackboneSettings) | before.only(HeadFitting)
        labelled_tasks = [task for task in before.auxiliary if task.head]
        teacher = planned(TeacherSettings(**values, name=before.name, save=before.save, auxiliary=labelled_tasks))
    cost, size = seconds(teacher), teacher.embedder.size
    # Another size may not suit a finished classifier, nor a user's own network.
    is_finished = teacher.ready or isinstance(teacher.source, FinishedSource)
    if cost > allowed and not is_finished and not teacher.source.is_user_code:
        patch = getattr(getattr(teacher.embedder.load_backbone().net, "config", None), "patch_size", _USUAL_PATCH)
        smaller = patch * max(_LEAST_PATCHES, int(size * math.sqrt(max(0, allowed) / cost) / patch))
        if smaller < size:
            teacher, cost = planned(teacher.settings.model_copy(update={"size": smaller})), cost * (smaller / size) ** 2
    if teacher.settings != before:
        mode, size = teacher.settings.mode, teacher.embedder.size
        data.note(f"To end in time, teacher {before.name} is {mode} and sees {size} px.")
    return teacher, cost
