"""From a pretrained backbone to a teacher: heads on its stored features, then LoRA or full tuning if asked for."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from potstill.config import TrainingSettings
from potstill.config.models import AuxiliaryTask
from potstill.data.catalog import Catalog
from potstill.models.classifier import Classifier, Heads, save_tensors, save_weights
from potstill.store import make_key
from potstill.teachers.auxiliary import with_tags
from potstill.teachers.ensemble import Teacher
from potstill.teachers.lora import merge_adapters
from potstill.teachers.planning import TeacherPlan
from potstill.training.features import Embedder, RunContext
from potstill.training.loop import History, fit
from potstill.training.objective import Objective
from potstill.training.probes import enough_rows, fit_probe

_HEADS_FILE, _BACKBONE_FILE, _STAGE_FILE = "heads.safetensors", "backbone.safetensors", "stage.safetensors"


def train_teacher(plan: TeacherPlan, train: Catalog, val: Catalog, context: RunContext, seed: int = 0) -> Teacher:
    settings, names = plan.settings, [head.name for head in plan.heads]
    if plan.ready:
        return plan.ready
    train, val = train.with_heads(names).labelled(), val.with_heads(names).labelled()
    if settings.mode == "zero_shot":
        return _zero_shot(plan, train, context)
    embedder, anchors = plan.training_embedder, plan.zero_shot.weights() if plan.zero_shot else None
    probe = fit_probe(embedder, train, val, settings, context, out_of_fold=True, anchors=anchors)
    frozen = Teacher(probe.key, plan.embedder, probe.heads, probe.out_of_fold, tuned=False)
    if not settings.tuned:
        return frozen
    teacher = _tuned(plan, frozen, embedder, train, val, context, seed)
    if not (settings.refit_heads and teacher.tuned):
        return teacher
    probe = fit_probe(teacher.embedder, train, val, settings, context)
    return replace(teacher, key=probe.key, heads=probe.heads)


def _zero_shot(plan: TeacherPlan, train: Catalog, context: RunContext) -> Teacher:
    assert plan.zero_shot is not None
    key = make_key(plan.embedder.key, [values.round(3).tolist() for values in plan.zero_shot.weights().values()])
    teacher = Teacher(key, plan.embedder, plan.zero_shot, {}, tuned=False)
    # It has seen no label, so its answers for the training images are as good as out-of-fold ones.
    rows = {head.name: train.photos.take(enough_rows(train, head)) for head in train.heads}
    return replace(teacher, out_of_fold={name: teacher.logits(photos, context)[name] for name, photos in rows.items()})


def _tuned(
    plan: TeacherPlan, frozen: Teacher, embedder: Embedder, train: Catalog, val: Catalog, context: RunContext, seed: int
) -> Teacher:
    settings, tasks = plan.settings, {task.head: task for task in plan.settings.auxiliary if task.head}
    judging = val.with_heads([name for name in val.targets if name not in tasks]).labelled()

    def build(folder: Path) -> None:
        tagged, heads, all_tasks = _with_taggers(plan, embedder, train, val, frozen.heads, context)
        torch.manual_seed(seed)
        # Starting from fitted heads spares the backbone the noise of random ones.
        model = Classifier(plan.trainable(), heads)
        for at, stage in enumerate(plan.stages):
            _run_stage(plan, at, model, embedder, stage.with_heads(list(train.targets)), judging, context, seed, key)
        objective = Objective(tagged, None, embedder, settings, seed, context, tasks | all_tasks)
        fit(settings.name, model, objective, judging, folder)
        tuned = [name for name, weight in model.backbone.named_parameters() if weight.requires_grad]
        changed = merge_adapters(model.backbone) if settings.mode == "lora" else tuned
        state, buffers = model.backbone.state_dict(), dict(model.backbone.named_buffers())
        save_tensors({n: state[n] for n in (*changed, *buffers) if n in state}, folder / _BACKBONE_FILE)
        save_weights(model.heads.layers[: len(train.heads)], folder / _HEADS_FILE)

    def load() -> nn.Module:
        backbone = plan.embedder.load()
        backbone.load_state_dict(backbone.state_dict() | load_file(folder / _BACKBONE_FILE))
        return backbone

    tuning = settings.only(TrainingSettings), settings.mode, settings.lora_rank, plan.tuned_blocks, context.augment
    others = tasks, [(task.weight, own.key) for task, own in plan.taggers]
    stages = [(s.epochs, s.learning_rate, data.digest()) for s, data in zip(settings.stages, plan.stages, strict=True)]
    key = make_key(frozen.key, tuning, others, stages, seed)
    folder = context.distributed.entry(context.store, "teachers", key, build)
    history = History.read(folder)
    if history.best_epoch == 0 and not plan.stages:
        return replace(frozen, history=history)  # Nothing has changed, so the stored features still hold.
    # Keyed by the weights themselves, so that stored features cannot outlive a teacher that was trained again.
    embedder = replace(embedder, key=make_key(plan.embedder.key, context.store.digest(folder)), load=load)
    if embedder.frozen_prefix:
        embedder.features(train.photos + val.photos, context)
    heads = Heads(train.heads, embedder.width, settings.hidden)
    heads.layers.load_state_dict(load_file(folder / _HEADS_FILE))
    return Teacher(embedder.key, replace(embedder, frozen_prefix=None), heads, frozen.out_of_fold, True, history)


def _with_taggers(
    plan: TeacherPlan, embedder: Embedder, train: Catalog, val: Catalog, fitted: Heads, context: RunContext
) -> tuple[Catalog, Heads, dict[str, AuxiliaryTask]]:
    """The training data and the heads with one more head per tagger, and those heads' tasks."""
    states = [layer.state_dict() for layer in fitted.layers]
    for _, own in plan.taggers:
        train, val = with_tags(own, [train, val], context)
        probe = fit_probe(embedder, train.with_heads([own.name]), val.with_heads([own.name]), plan.settings, context)
        states.append(probe.heads.layers[0].state_dict())
    heads = Heads(train.heads, embedder.width, plan.settings.hidden)
    for layer, state in zip(heads.layers, states, strict=True):
        layer.load_state_dict(state)
    return train, heads, {own.name: task for task, own in plan.taggers}


def _run_stage(
    plan: TeacherPlan,
    at: int,
    model: Classifier,
    embedder: Embedder,
    data: Catalog,
    val: Catalog,
    context: RunContext,
    seed: int,
    key: str,
) -> None:
    """A store entry of its own, so that a crash in a later stage does not lose it."""
    stage, teacher = plan.settings.stages[at], plan.settings
    rate = stage.learning_rate or teacher.learning_rate
    settings = teacher.model_copy(update={"epochs": stage.epochs, "learning_rate": rate})

    def build(folder: Path) -> None:
        objective = Objective(data.labelled(), None, embedder, settings, seed, context)
        fit(f"{teacher.name}, stage {at + 1}", model, objective, val, folder, keep_epoch=stage.epochs)
        save_tensors(model.changing_state(), folder / _STAGE_FILE)

    folder = context.distributed.entry(context.store, "teachers", make_key(key, "stage", at), build)
    model.load_state_dict(load_file(folder / _STAGE_FILE), strict=False)
