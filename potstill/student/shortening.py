"""Cutting a student's training until it fits into what is left of the recipe's `minutes`."""

from dataclasses import replace

from potstill.config import StudentSettings
from potstill.student.durations import Durations, seconds_left
from potstill.training.plan import StudentPlan


def shortened(student: StudentPlan, durations: Durations, labelling_seconds: float) -> StudentPlan:
    """The student with as much training as the time left allows. An unlabelled photo costs `labelling_seconds`."""
    short = _fitted_in_time(student, durations, labelling_seconds)
    if 2 * short.settings.epochs <= student.settings.epochs and _may_freeze_first_blocks(student):
        longer = _fitted_in_time(durations.tuned_in_part(student), durations, labelling_seconds)
        short = longer if longer.settings.epochs > short.settings.epochs else short
    if cuts := _cuts(student.settings, short.settings, len(durations.plan.data.unlabelled)):
        durations.plan.data.note(f"To end in time, the student {', and '.join(cuts)}.")
    return short


def _may_freeze_first_blocks(student: StudentPlan) -> bool:
    """Whether it is a convolutional network whose first blocks are pretrained, and meant to be tuned."""
    settings = student.settings
    is_unusual = student.source.is_user_code or settings.update_batch_norm or settings.tuned_blocks
    return bool(settings.epochs) and not student.is_transformer and not is_unusual


def _fitted_in_time(student: StudentPlan, durations: Durations, labelling_seconds: float) -> StudentPlan:
    """The control goes first, then epochs, and then unlabelled photos: a new photo teaches more than a repeated one."""
    plan, settings = durations.plan, student.settings
    durations.measure(student)
    seconds = (seconds_left(plan) - durations.finishing(student)) / (plan.recipe.seeds + settings.refit)
    labelled, unlabelled = len(plan.data.train), len(plan.data.unlabelled.ids[: settings.max_unlabelled])

    def needed(epochs: int, photos: int) -> float:
        views = min(settings.views, max(0, epochs - 1))
        labelling = photos + (epochs if settings.online else views) * (labelled + photos)
        return durations.training(student, epochs, labelled + photos) + labelling * labelling_seconds

    if needed(settings.epochs, unlabelled) + durations.control(student, settings.epochs) <= seconds:
        return student
    epochs = next((count for count in range(settings.epochs, 0, -1) if needed(count, unlabelled) <= seconds), 0)
    changes: dict[str, object] = {"control_rates": []}
    if settings.epochs and not epochs and needed(1, 0) <= seconds:
        epochs, spare = 1, seconds - needed(1, 0)
        changes["max_unlabelled"] = int(spare / (needed(1, 1) - needed(1, 0)))
    changes |= {"epochs": max(epochs, settings.refit), "views": min(settings.views, max(0, epochs - 1))}
    return replace(student, settings=settings.model_copy(update=changes))


def _cuts(whole: StudentSettings, short: StudentSettings, unlabelled: int) -> list[str]:
    """What the student does without, each as the end of a sentence."""
    cuts = ["gets no control"] if whole.control_rates and not short.control_rates else []
    if short.tuned_blocks != whole.tuned_blocks:
        cuts.append("leaves its first blocks as they are")
    if short.epochs < whole.epochs:
        cuts.append(f"trains for {short.epochs} of its {whole.epochs} epochs")
    if unlabelled and short.max_unlabelled != whole.max_unlabelled:
        wanted = min(unlabelled, whole.max_unlabelled or unlabelled)
        cuts.append(f"learns from {short.max_unlabelled:,} of the {wanted:,} unlabelled photos")
    return cuts
