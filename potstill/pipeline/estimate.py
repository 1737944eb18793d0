"""What a run will take from an empty store."""

from typing import Any

import numpy as np

from potstill.config import TrainingSettings
from potstill.pipeline.plan import Plan
from potstill.training.augmentation import crop_source_size
from potstill.training.features import Embedder
from potstill.training.throughput import forward_throughput, training_throughput


def estimate(plan: Plan) -> list[dict[str, Any]]:
    """Seconds and disk per step, from a few batches timed on this machine."""
    data, context, student, seeds = plan.data, plan.context, plan.recipe.student, plan.recipe.seeds
    labelled, lessons = len(data.train) + len(data.val), len(data.train) + len(data.extra)
    everything = len(data.catalog) + len(data.extra)
    steps, stored = [], set()

    def add(name: str, what: str, seconds: float, size: float) -> None:
        steps.append({"step": name, "what": what, "seconds": seconds, "bytes": size})

    def activation_bytes(embedder: Embedder, settings: TrainingSettings, images: int) -> int:
        if not embedder.frozen_prefix:
            return 0
        return images * (1 + settings.views) * embedder.inputs(data.train.photos.take(np.arange(1)), context)[:].nbytes

    for teacher in plan.teachers:
        settings, embedder = teacher.settings, teacher.training_embedder
        passes = everything + lessons * (student.epochs if student.online else student.views)
        seconds = 0.0
        if settings.tuned:
            passes = seeds * (passes + (settings.epochs + 1) * len(data.val)) + labelled
            staged = sum(stage.epochs * len(own) for stage, own in zip(settings.stages, teacher.stages, strict=True))
            images = seeds * (settings.epochs * len(data.train) + staged)
            seconds = images / training_throughput(teacher.trainable(), embedder, settings, context)
            seconds += sum(labelled / forward_throughput(own, data.train.photos, context) for _, own in teacher.taggers)
        elif embedder.key in stored:
            passes = 0
        else:
            stored.add(embedder.key)
        seconds += passes / forward_throughput(embedder, data.train.photos, context)
        size = bool(passes) * everything * 3 * embedder.size**2 + passes * 4 * embedder.width
        size += activation_bytes(embedder, settings, labelled)
        add(f"teacher {settings.name}", f"{settings.backbone}, {embedder.size} px, {settings.mode}", seconds, size)
    for at, finalist in enumerate(plan.students):
        embedder, controls = finalist.plan.embedder, len(student.control_rates) * (at == 0)
        trained = (seeds + student.refit) * student.epochs * (lessons + controls * len(data.train))
        seconds = trained / training_throughput(finalist.plan.backbone(), embedder, student, context)
        passes = (1 + controls) * (everything + student.epochs * len(data.val))
        seconds += passes / forward_throughput(embedder, data.train.photos, context)
        pixels = sum(3 * size**2 for size in {embedder.size, crop_source_size(embedder.size)})
        what = f"{finalist.plan.title}, {student.epochs} epochs" + f", and {controls} controls" * bool(controls)
        # The student, its controls, and the exported files in the store and in the model folder.
        size = everything * pixels + int((controls + 4.5) * embedder.bytes)
        add("student", what, seconds, size + activation_bytes(embedder, student, lessons))
    return steps
