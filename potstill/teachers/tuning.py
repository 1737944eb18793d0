"""Tuning one teacher's backbone: on its earlier stages' data first, and then on the run's, with auxiliary tasks."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from potstill.config import TeacherSettings, TrainingSettings
from potstill.config.models import AuxiliaryTask
from potstill.data.catalog import Catalog
from potstill.models.classifier import Classifier, Heads, build_classifier, save_tensors, save_weights
from potstill.store import make_key
from potstill.teachers.auxiliary import with_tags
from potstill.teachers.lora import merge_adapters
from potstill.teachers.planning import make_trainable
from potstill.teachers.teacher import Teacher
from potstill.training.context import RunContext
from potstill.training.criterion import Criterion
from potstill.training.customisation import Customisation
from potstill.training.dataset import TrainSet
from potstill.training.loop import History, fit
from potstill.training.plan import TeacherPlan
from potstill.training.probes import fit_probe

_HEADS_FILE, _BACKBONE_FILE, _STAGE_FILE = "heads.safetensors", "backbone.safetensors", "stage.safetensors"


@dataclass(frozen=True)
class Tuning:
    """The tuning of one teacher with one seed. It starts from `frozen`, the teacher with only its heads fitted."""

    plan: TeacherPlan
    frozen: Teacher
    train: Catalog
    val: Catalog
    context: RunContext
    seed: int
    custom: Customisation

    @cached_property
    def key(self) -> str:
        """Stands for all that shapes the tuned weights. The frozen teacher's key covers backbone, data and heads."""
        settings = self.plan.settings
        return self.custom.training_key(
            self.plan.source,
            self.frozen.key,
            settings.only(TrainingSettings),
            (settings.mode, settings.lora_rank, self.plan.tuned_blocks),
            self._head_tasks,
            [(tagger.task.weight, tagger.task.ratio, tagger.embedder.key) for tagger in self.plan.taggers],
            [(stage.epochs, stage.learning_rate) for stage in settings.stages],
            [data.digest() for data in self.plan.stages],
            self.context.augment,
            self.seed,
        )

    def teacher(self) -> Teacher:
        """The tuned teacher, trained now unless the store has it."""
        store = self.context.store
        folder = self.context.distributed.entry(store, "teachers", self.key, self._train)
        history = History.read(folder)
        if history.best_epoch == 0 and not self.plan.stages:
            return replace(self.frozen, history=history)  # Nothing has changed, so the stored features still hold.

        def load() -> nn.Module:
            backbone = self.plan.embedder.load()
            backbone.load_state_dict(backbone.state_dict() | load_file(folder / _BACKBONE_FILE))
            return backbone

        # Keyed by the weights themselves, so that stored features cannot outlive a teacher that was trained again.
        key = make_key(self.plan.embedder.key, store.digest(folder))
        embedder = replace(self.plan.training_embedder, key=key, load=load)
        if embedder.frozen_prefix:
            # These images' activations are stored, so their features cost only the tuned blocks.
            embedder.features(self.train.photos + self.val.photos, self.context)
        heads = Heads(self.train.heads, embedder.width, self.plan.settings.hidden)
        heads.layers.load_state_dict(load_file(folder / _HEADS_FILE))
        return Teacher(key, embedder.from_pixels(), heads, self.frozen.out_of_fold, tuned=True, history=history)

    @property
    def _head_tasks(self) -> dict[str, AuxiliaryTask]:
        """The auxiliary tasks whose labels are in the data, by head."""
        return {task.head: task for task in self.plan.settings.auxiliary if task.head}

    def _train(self, folder: Path) -> None:
        plan, settings = self.plan, self.plan.settings
        train, head_layers = self._with_taggers_labels()
        torch.manual_seed(self.seed)
        model = build_classifier(plan.source, settings.architecture, train.heads)
        make_trainable(plan, model.backbone)
        # Starting from fitted heads spares the backbone the noise of random ones.
        model.heads.layers.load_state_dict(nn.ModuleList(head_layers).state_dict())
        for index in range(len(plan.stages)):
            self._train_stage(index, model)
        tasks = self._head_tasks | {tagger.embedder.name: tagger.task for tagger in plan.taggers}
        self._fit(settings.name, model, train, settings, folder, tasks)
        self._save_changes(model, folder)

    def _with_taggers_labels(self) -> tuple[Catalog, list[nn.Module]]:
        """The training data with one more head per tagger, and a fitted layer for each of its heads."""
        train, val, layers = self.train, self.val, list(self.frozen.heads.layers)
        for tagger in self.plan.taggers:
            train, val = with_tags(tagger.embedder, [train, val], self.context)
            tags_alone = [part.with_heads([tagger.embedder.name]) for part in (train, val)]
            probe = fit_probe(
                self.plan.training_embedder, tags_alone[0], tags_alone[1], self.plan.settings, self.context
            )
            layers.append(probe.heads.layers[0])
        return train, layers

    def _train_stage(self, index: int, model: Classifier) -> None:
        """Each stage is a store entry of its own, so that a crash in a later one does not lose it."""
        teacher, stage = self.plan.settings, self.plan.settings.stages[index]
        changes = {"epochs": stage.epochs, "learning_rate": stage.learning_rate or teacher.learning_rate}
        data = self.plan.stages[index].with_heads(list(self.train.targets)).labelled()

        def build(folder: Path) -> None:
            name = f"{teacher.name}, stage {index + 1}"
            self._fit(name, model, data, teacher.model_copy(update=changes), folder, {}, keep_epoch=stage.epochs)
            save_tensors(model.changing_state(), folder / _STAGE_FILE)

        key = make_key(self.key, "stage", index)
        folder = self.context.distributed.entry(self.context.store, "teachers", key, build)
        model.load_state_dict(load_file(folder / _STAGE_FILE), strict=False)

    def _fit(
        self,
        name: str,
        model: Classifier,
        data: Catalog,
        settings: TeacherSettings,
        folder: Path,
        tasks: dict[str, AuxiliaryTask],
        keep_epoch: int | None = None,
    ) -> None:
        embedder, custom = self.plan.training_embedder, self.custom
        train_set = TrainSet(
            data, embedder, settings, self.seed, self.context, auxiliary=tasks, transform=custom.transform
        )
        # Auxiliary heads have no say in the choice of the epoch.
        val = self.val.with_heads([head for head in self.val.targets if head not in self._head_tasks]).labelled()
        criterion = Criterion(train_set, custom.loss)
        fit(name, model, train_set, criterion, val, folder, keep_epoch=keep_epoch, callbacks=custom.callbacks)

    def _save_changes(self, model: Classifier, folder: Path) -> None:
        """Only what differs from the pretrained backbone, and only the heads of the data."""
        backbone = model.backbone
        if self.plan.settings.mode == "lora":
            changed = merge_adapters(backbone)
        else:
            weights = backbone.named_parameters(remove_duplicate=False)
            changed = [name for name, weight in weights if weight.requires_grad]
        state, buffers = backbone.state_dict(), [name for name, _ in backbone.named_buffers()]
        save_tensors({name: state[name] for name in (*changed, *buffers) if name in state}, folder / _BACKBONE_FILE)
        save_weights(model.heads.layers[: len(self.train.heads)], folder / _HEADS_FILE)
