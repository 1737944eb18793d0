"""From a pretrained backbone to a teacher: linear heads on its stored features, then LoRA if asked for."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from potstill.config import TeacherSettings
from potstill.data.catalog import Catalog
from potstill.modeling.backbones import Backbone, build_backbone
from potstill.modeling.classifier import Classifier, Heads, save_weights
from potstill.modeling.ensemble import Teacher
from potstill.modeling.features import Embedder, Workbench, pretrained_embedder
from potstill.modeling.objective import Objective
from potstill.modeling.probes import fit_probe
from potstill.modeling.sources import Source, fetch
from potstill.modeling.training import fit
from potstill.spec import Head
from potstill.store import make_key
from potstill.teachers.lora import add_adapters, merge_adapters
from potstill.teachers.ready import ready_teacher

_LORA_LEARNING_RATE = 3e-4
_HEADS_FILE, _MERGED_FILE, _OUT_OF_FOLD_FILE = "heads.safetensors", "merged.safetensors", "out-of-fold.safetensors"


@dataclass(frozen=True)
class TeacherPlan:
    """A teacher whose backbone has been fetched and tried, with its settings complete."""

    settings: TeacherSettings
    source: Source
    embedder: Embedder
    ready: Teacher | None = None

    def with_adapters(self) -> Backbone:
        settings = self.settings
        backbone = build_backbone(self.source.folder, settings.size, settings.blocks)
        add_adapters(settings.name, backbone, settings.lora_rank, settings.lora_blocks)
        return backbone


def plan_teacher(settings: TeacherSettings, heads: tuple[Head, ...]) -> TeacherPlan:
    if settings.mode == "ready":
        source, teacher = ready_teacher(settings, heads)
        return TeacherPlan(settings, source, teacher.embedder, teacher)
    source = fetch(settings.backbone)
    embedder = pretrained_embedder(settings.name, source, settings)
    rate = (settings.learning_rate or _LORA_LEARNING_RATE) if settings.mode == "lora" else None
    plan = TeacherPlan(settings.model_copy(update={"size": embedder.size, "learning_rate": rate}), source, embedder)
    if settings.mode == "lora":
        plan.with_adapters()
    return plan


def train_teacher(plan: TeacherPlan, train: Catalog, val: Catalog, bench: Workbench) -> Teacher:
    if plan.ready:
        return plan.ready
    teacher = _frozen(plan.embedder, train, val, bench)
    return _tuned(plan, teacher, train, val, bench) if plan.settings.mode == "lora" else teacher


def _frozen(embedder: Embedder, train: Catalog, val: Catalog, bench: Workbench) -> Teacher:
    def build(folder: Path) -> None:
        probe = fit_probe(embedder, train, val, bench, out_of_fold=True)
        save_weights(probe.heads, folder / _HEADS_FILE)
        save_file({name: torch.from_numpy(v) for name, v in probe.out_of_fold.items()}, folder / _OUT_OF_FOLD_FILE)

    key = make_key(embedder.key, train.digest(), val.digest())
    folder = bench.store.entry("probes", key, build)
    out_of_fold = {name: values.numpy() for name, values in load_file(folder / _OUT_OF_FOLD_FILE).items()}
    return Teacher(key, embedder, _load_heads(folder, train, embedder), out_of_fold, tuned=False)


def _tuned(plan: TeacherPlan, frozen: Teacher, train: Catalog, val: Catalog, bench: Workbench) -> Teacher:
    settings = plan.settings

    def build(folder: Path) -> None:
        torch.manual_seed(0)
        # Starting from fitted heads spares the adapters the noise of random ones.
        model = Classifier(plan.with_adapters(), frozen.heads)
        fit(settings.name, model, Objective(train, None, plan.embedder.size, 0, bench), val, settings, bench, folder)
        changed = [*merge_adapters(model.backbone), *dict(model.backbone.named_buffers())]
        state = model.backbone.state_dict()
        save_file({name: state[name].contiguous() for name in changed if name in state}, folder / _MERGED_FILE)
        save_weights(model.heads, folder / _HEADS_FILE)

    def load() -> nn.Module:
        backbone = plan.embedder.load()
        backbone.load_state_dict(backbone.state_dict() | load_file(folder / _MERGED_FILE))
        return backbone

    key = make_key(frozen.key, settings.model_dump(exclude={"name", "backbone"}), bench.augment)
    folder = bench.store.entry("teachers", key, build)
    # Keyed by the weights themselves, so that stored features cannot outlive a teacher that was trained again.
    key = make_key(plan.embedder.key, bench.store.digest(folder))
    embedder = replace(plan.embedder, key=key, load=load)
    return Teacher(key, embedder, _load_heads(folder, train, embedder), frozen.out_of_fold, tuned=True)


def _load_heads(folder: Path, train: Catalog, embedder: Embedder) -> Heads:
    heads = Heads(train.heads, embedder.width)
    heads.load_state_dict(load_file(folder / _HEADS_FILE))
    return heads
