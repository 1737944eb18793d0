"""A teacher's backbone fetched and tried, so that what cannot work is refused before any training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from potstill.config import TeacherSettings
from potstill.config.models import AuxiliaryTask
from potstill.data.catalog import Catalog
from potstill.errors import BadInput
from potstill.models.backbones import Backbone
from potstill.models.classifier import Heads
from potstill.models.sources import Source, fetch
from potstill.models.text import Words, ZeroShotHeads, has_text_tower
from potstill.spec import Head
from potstill.store import Store
from potstill.teachers.auxiliary import tagger
from potstill.teachers.ensemble import Teacher
from potstill.teachers.lora import add_adapters
from potstill.teachers.ready import ready_teacher
from potstill.teachers.saving import plain_model
from potstill.training.features import Embedder, pretrained_backbone, pretrained_embedder
from potstill.training.partial import training_embedder, tunable

_LORA_LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class TeacherPlan:
    settings: TeacherSettings
    """Complete."""
    source: Source
    embedder: Embedder
    training_embedder: Embedder
    """The same features, by way of stored activations if the teacher is tuned from those."""
    heads: tuple[Head, ...]
    ready: Teacher | None = None
    zero_shot: ZeroShotHeads | None = None
    taggers: Sequence[tuple[AuxiliaryTask, Embedder]] = ()
    stages: Sequence[Catalog] = ()

    @property
    def tuned_blocks(self) -> int | None:
        return (self.settings.mode == "lora" and self.settings.lora_blocks) or self.settings.tuned_blocks

    def trainable(self) -> Backbone:
        settings, backbone = self.settings, pretrained_backbone(self.source, self.settings)
        if settings.mode == "full":
            return tunable(settings.name, backbone, settings)
        add_adapters(settings.name, backbone, settings.lora_rank, self.tuned_blocks)
        return backbone


def plan_teacher(
    settings: TeacherSettings,
    heads: tuple[Head, ...],
    store: Store,
    words: Mapping[str, Words] | None = None,
    stages: Sequence[Catalog] = (),
    pad: bool = False,
) -> TeacherPlan:
    if settings.mode == "ready":
        source, teacher = ready_teacher(settings, heads, pad)
        return TeacherPlan(settings, source, teacher.embedder, teacher.embedder, teacher.heads.specs, teacher)
    source = fetch(settings.backbone)
    embedder = pretrained_embedder(settings.name, source, settings)
    if settings.text_start is None:
        plain = settings.pooling == "own" and not (settings.hidden or settings.blocks)
        settings = settings.model_copy(update={"text_start": plain and has_text_tower(source)})
    zero_shot = ZeroShotHeads(source, heads, words or {}, store) if settings.reads_text else None
    plan = TeacherPlan(settings, source, embedder, embedder, heads, zero_shot=zero_shot)
    if settings.save:
        plain_model(settings, source, pretrained_backbone(source, settings), Heads(heads[:1], embedder.width), 0, pad)
    if not settings.tuned:
        return replace(plan, settings=settings.model_copy(update={"size": embedder.size, "learning_rate": None}))
    backbone = plan.trainable()
    taggers = [(task, tagger(task.backbone)) for task in settings.auxiliary if task.backbone]
    if settings.store_activations:
        plan = replace(plan, training_embedder=training_embedder(embedder, plan.tuned_blocks))
    if settings.checkpointing:
        backbone.save_memory()
    for stage, catalog in zip(settings.stages, stages, strict=True):
        if not any(head.name in catalog.targets for head in heads):
            raise BadInput(f"{stage.data.source} has labels for no head of teacher {settings.name!r}. Give other data.")
    rate = settings.learning_rate or (_LORA_LEARNING_RATE if settings.mode == "lora" else backbone.usual_learning_rate)
    settings = settings.model_copy(update={"size": embedder.size, "learning_rate": rate})
    return replace(plan, settings=settings, taggers=taggers, stages=stages)
