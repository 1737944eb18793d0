"""A teacher's backbone fetched and tried, so that what cannot work is refused before any training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from potstill.config import TeacherSettings
from potstill.data.catalog import Catalog
from potstill.errors import BadInput
from potstill.models.backbones import Backbone
from potstill.models.classifier import Heads
from potstill.models.sources import Source, fetch
from potstill.models.text import Words, ZeroShotHeads, has_text_tower
from potstill.spec import Head
from potstill.store import Store
from potstill.teachers.auxiliary import plan_tagger
from potstill.teachers.lora import add_adapters
from potstill.teachers.ready import plan_ready_teacher
from potstill.teachers.saving import plain_model
from potstill.training.features import pretrained_embedder
from potstill.training.partial import check_patch_dropout, freeze_untuned_blocks, training_embedder
from potstill.training.plan import TeacherPlan

_LORA_LEARNING_RATE = 3e-4


def plan_teacher(
    settings: TeacherSettings,
    heads: tuple[Head, ...],
    store: Store,
    words: Mapping[str, Words] | None = None,
    stages: Sequence[Catalog] = (),
    pad: bool = False,
    source: Source | None = None,
) -> TeacherPlan:
    """Check a teacher of these heads, and fill in its defaults. `source` takes the place of its `backbone`."""
    if settings.mode == "ready":
        return plan_ready_teacher(settings, heads, pad, source)
    source = source or fetch(settings.backbone)
    embedder = pretrained_embedder(settings.name, source, settings.architecture)
    if settings.text_start is None:
        is_whole_model = settings.pooling == "own" and not (settings.hidden or settings.blocks)
        settings = settings.model_copy(update={"text_start": is_whole_model and has_text_tower(source)})
    zero_shot = ZeroShotHeads(source, heads, words or {}, store) if settings.reads_text else None
    if settings.save:
        plain_model(settings, source, embedder.load_backbone(), Heads(heads[:1], embedder.width), 0, pad)
    settings = settings.model_copy(update={"size": embedder.size})
    plan = TeacherPlan(settings, source, embedder, embedder, heads, zero_shot=zero_shot)
    if settings.tuned:
        return _plan_tuning(plan, stages)
    return replace(plan, settings=settings.model_copy(update={"learning_rate": None}))


def make_trainable(plan: TeacherPlan, backbone: Backbone) -> None:
    """Freeze what the teacher's mode does not tune, and add its LoRA adapters."""
    settings = plan.settings
    if settings.mode == "lora":
        add_adapters(settings.name, backbone, settings.lora_rank, plan.tuned_blocks)
    else:
        freeze_untuned_blocks(backbone, settings)


def _plan_tuning(plan: TeacherPlan, stages: Sequence[Catalog]) -> TeacherPlan:
    settings, backbone = plan.settings, plan.embedder.load_backbone()
    check_patch_dropout(f"Teacher {settings.name}", backbone, settings)
    make_trainable(plan, backbone)
    taggers = [plan_tagger(task.backbone, task) for task in settings.auxiliary if task.backbone]
    if settings.store_activations:
        plan = replace(plan, training_embedder=training_embedder(plan.embedder, backbone, plan.tuned_blocks))
    if settings.checkpointing:
        backbone.save_memory()
    for stage, catalog in zip(settings.stages, stages, strict=True):
        if not any(head.name in catalog.targets for head in plan.heads):
            raise BadInput(f"{stage.data.source} has labels for no head of teacher {settings.name!r}. Give other data.")
    usual = _LORA_LEARNING_RATE if settings.mode == "lora" else backbone.usual_learning_rate
    settings = settings.model_copy(update={"learning_rate": settings.learning_rate or usual})
    return replace(plan, settings=settings, taggers=taggers, stages=stages)
