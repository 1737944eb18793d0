"""What a run will do, once its recipe, data and backbones have been checked. Each stage takes this."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from potstill.config import Recipe, StudentSettings, TeacherSettings
from potstill.config.models import AuxiliaryTask
from potstill.data.catalog import Catalog
from potstill.models.classifier import Heads
from potstill.models.sources import FinishedSource, Source
from potstill.models.text import ZeroShotHeads
from potstill.spec import Head
from potstill.training.context import RunContext
from potstill.training.features import Embedder
from potstill.training.run_data import RunData
from potstill.training.throughput import forward_throughput
from potstill.training.timing_batch import small_batch


@dataclass(frozen=True)
class Tagger:
    """A pretrained classifier whose top answers are the labels of an auxiliary task."""

    task: AuxiliaryTask
    source: Source
    embedder: Embedder
    """Its features are the numbers of the classes that it answers with."""


@dataclass(frozen=True)
class TeacherPlan:
    """A teacher whose backbone has been fetched and tried, with its settings complete."""

    settings: TeacherSettings
    source: Source
    embedder: Embedder
    training_embedder: Embedder
    """The same features, by way of stored activations if the teacher is tuned from those."""
    heads: tuple[Head, ...]
    ready_heads: Heads | None = None
    """For a finished classifier: heads that pick the classes from its logits."""
    zero_shot: ZeroShotHeads | None = None
    taggers: Sequence[Tagger] = ()
    stages: Sequence[Catalog] = ()

    @property
    def ready(self) -> bool:
        """Whether it is a finished classifier, which may have learned the run's labels."""
        return self.ready_heads is not None

    @property
    def tuned_blocks(self) -> int | None:
        """How many of the last blocks learn. None stands for all."""
        if self.settings.mode == "lora" and self.settings.lora_blocks:
            return self.settings.lora_blocks
        return self.settings.tuned_blocks


@dataclass(frozen=True)
class StudentPlan:
    """A student whose backbone has been fetched and tried, with its settings complete."""

    settings: StudentSettings
    source: Source
    embedder: Embedder
    is_transformer: bool
    flops: int = 0
    """The arithmetic for one image. It is counted only for the candidates of a search."""
    untuned_features: dict[str, torch.Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The FP32 features that a student and its control share, if training has left the backbone of both as it was."""

    @property
    def title(self) -> str:
        """Its backbone and size, for people."""
        name = Path(self.settings.backbone).name
        if isinstance(self.source, FinishedSource):
            name = f"the backbone of model {self.source.artifact.id}"  # Most such folders are just called `model`.
        title = f"{name} at {self.settings.size} px"
        blocks = self.settings.blocks
        return f"{title}, {blocks} {'block' if blocks == 1 else 'blocks'}" if blocks else title


@dataclass(frozen=True)
class Plan:
    """What `prepare` returns, and what each stage takes."""

    recipe: Recipe
    """With every default that depends on a backbone or on the data filled in."""
    data: RunData
    """The images, by split."""
    context: RunContext
    """The store, the device and the loggers."""
    teachers: list[TeacherPlan]
    """One for each of the recipe's teachers."""
    students: list[StudentPlan]
    """The student that the recipe names, or the candidates of its search, from the cheapest to the costliest."""
    deadline: float | None = None
    """With `minutes`, when the run must end, on the clock of `time.monotonic`."""
    _throughputs: dict[tuple[str, str], float] = field(default_factory=dict)

    @property
    def student_train(self) -> Catalog:
        """The training images, with the heads that the student keeps."""
        return self.data.train.with_heads(self.recipe.student.heads)

    @property
    def student_val(self) -> Catalog:
        """The validation images that have a label for one of those heads."""
        return self.data.val.with_heads(self.recipe.student.heads).labelled()

    @property
    def serving_device(self) -> torch.device:
        """The device that the student is timed on, and whose files are exported."""
        return torch.device("cpu") if self.recipe.student.serve_on == "cpu" else self.context.device

    def throughput(self, embedder: Embedder, device: torch.device | None = None, *, anew: bool = False) -> float:
        """A backbone's images per second in PyTorch, by default on the run's device. It is timed once, or `anew`."""
        context = replace(self.context, device=device or self.context.device)
        key = embedder.key, context.device.type
        if anew or key not in self._throughputs:
            self._throughputs[key] = forward_throughput(embedder, self.data.val.photos, context, small_batch(context))
        return self._throughputs[key]

    def recipe_with(self, student: StudentPlan) -> Recipe:
        """The recipe that names this student alone, and so repeats its run on any machine."""
        return self.recipe.model_copy(update={"student": student.settings, "minutes": None})
