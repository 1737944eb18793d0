"""The students that a run may train: the one that the recipe names, or the candidates of its search."""

import math
from collections.abc import Sequence

from potstill.config import Recipe, StudentSettings
from potstill.config.models import AUTO, DIALS, BackboneSettings, Candidate
from potstill.config.resolve import packaged_settings
from potstill.errors import BadInput
from potstill.models.blocks import find_blocks
from potstill.models.patch_dropout import can_drop_patches
from potstill.models.sources import FinishedSource, Source, fetch
from potstill.spec import Architecture
from potstill.store import Store
from potstill.student.planning import plan_student, trial_export
from potstill.training.plan import StudentPlan, TeacherPlan

_SEARCH_KEYS = {"candidates", "finalists", *DIALS}
_EPOCH_SHARE_OF_TUNED_TEACHER = 0.25


def plan_students(
    recipe: Recipe, teachers: Sequence[TeacherPlan], store: Store, source: Source | None = None
) -> list[StudentPlan]:
    """Fetch and try each, and sort them from the cheapest to the costliest. None has a dial left in its settings."""
    settings, by_preset = recipe.student, packaged_settings("candidates")
    if source is not None and settings.candidates:
        raise BadInput("`student.candidates` would replace the student that you passed. Leave that key out.")
    if settings.candidates:
        plans = [_plan_candidate(settings, candidate) for candidate in settings.candidates]
    elif settings.backbone == AUTO:
        listed = by_preset[recipe.preset] + (by_preset["for_budgets"] if settings.has_budget else [])
        by_network: dict[tuple[str, Architecture], Candidate] = {}
        for candidate in (_overruled(Candidate(**values), settings) for values in listed):
            by_network.setdefault((candidate.backbone, candidate.architecture), candidate)
        plans = [_plan_candidate(settings, candidate) for candidate in by_network.values()]
        if settings.max_drop is not None:
            plans = _with_teachers(plans, settings, teachers)
        elif recipe.minutes:
            plans = _with_teachers(plans, settings, [one for one in teachers if not one.settings.on_demand])
    else:
        named = StudentSettings(**settings.model_dump(exclude=_SEARCH_KEYS))
        plans = [plan_student(named, source, count_flops=settings.is_searched)]

    # The packaged backbones are known to export, which spares the usual run some seconds.
    exportable = {values["backbone"] for listed in by_preset.values() for values in listed}
    is_known = settings.backbone in exportable or isinstance(plans[0].source, FinishedSource)
    if settings.backbone != AUTO and not settings.candidates and not is_known:
        trial_export(plans[0], store)
    return sorted(plans, key=lambda plan: plan.flops)


def _overruled(candidate: Candidate, settings: StudentSettings) -> Candidate:
    """A packaged candidate with what the recipe sets for the student in place of its own values."""
    keys = Candidate.model_fields.keys() - {"backbone"}
    return candidate.model_copy(update=settings.model_dump(include=set(keys), exclude_defaults=True))


def _plan_candidate(settings: StudentSettings, candidate: Candidate) -> StudentPlan:
    """The student with this backbone. One that cannot be tuned in part is tuned whole, from all pixels."""
    values = settings.model_dump(exclude=_SEARCH_KEYS) | candidate.only(BackboneSettings)
    values |= candidate.model_dump(exclude={"epoch_share"}, exclude_none=True)
    if candidate.tuned_blocks and not settings.tuned_blocks and not settings.online:
        values["store_activations"] = True
    epochs = math.ceil(round(candidate.epoch_share * settings.epochs, 6))
    drops_patches = settings.patch_dropout
    is_tuned_in_parts = settings.tuned_blocks or settings.store_activations
    settings = StudentSettings(**values | {"epochs": max(epochs, settings.refit)})
    if is_tuned_in_parts or drops_patches:
        backbone = fetch(settings.backbone).backbone(settings.architecture)
        if is_tuned_in_parts and not find_blocks(backbone).blocks:
            settings = settings.model_copy(update={"tuned_blocks": None, "store_activations": False})
        if drops_patches and not can_drop_patches(backbone):
            settings = settings.model_copy(update={"patch_dropout": None})
    return plan_student(settings, count_flops=True)


def _with_teachers(
    plans: Sequence[StudentPlan], settings: StudentSettings, teachers: Sequence[TeacherPlan]
) -> list[StudentPlan]:
    """With each teacher's own backbone. That of an untuned teacher gets only new heads, on features that are stored."""
    by_key = {plan.embedder.key: plan for plan in plans}
    for teacher in teachers:
        if not teacher.source.is_user_code and not teacher.ready and teacher.embedder.key not in by_key:
            epoch_share = _EPOCH_SHARE_OF_TUNED_TEACHER if teacher.settings.tuned else 0
            candidate = Candidate(**teacher.settings.only(BackboneSettings), epoch_share=epoch_share)
            by_key[teacher.embedder.key] = _plan_candidate(settings, candidate)
    return list(by_key.values())
