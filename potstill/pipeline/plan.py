"""Everything that can be checked before training, and an estimate of what training will take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from potstill.benchmarks.timing import call_times, filled
from potstill.config import Recipe
from potstill.data.catalog import Catalog, training_catalog, unlabelled_photos
from potstill.data.photos import Photos
from potstill.errors import BadInput, suggest
from potstill.modeling.backbones import Backbone
from potstill.modeling.devices import autocast, choose_device, fast_dtype, reusing_memory
from potstill.modeling.features import Embedder, Workbench
from potstill.modeling.training import set_training
from potstill.modeling.views import crop_source_size, render
from potstill.pipeline.budget import Finalist, choose_students
from potstill.progress import say
from potstill.spec import name_key
from potstill.store import Store
from potstill.teachers.tuning import TeacherPlan, plan_teacher

_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class Data:
    catalog: Catalog
    train: Catalog
    """The training images that have a label."""
    val: Catalog
    test: Catalog
    extra: Photos
    """Images for the student that have none."""

    @property
    def reported(self) -> tuple[str, Catalog]:
        return ("test", self.test) if len(self.test) else ("val", self.val)

    def summary(self) -> dict[str, Any]:
        counts = {"train": len(self.train), "val": len(self.val), "test": len(self.test), "unlabelled": len(self.extra)}
        heads = {head.name: {"kind": head.kind, "classes": list(head.classes)} for head in self.catalog.heads}
        return {"images": counts, "heads": heads, "digest": self.catalog.digest()}


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With every default that depends on a backbone filled in."""
    data: Data
    bench: Workbench
    teachers: list[TeacherPlan]
    students: list[Finalist]


def read_data(recipe: Recipe, store: Store) -> Data:
    catalog = training_catalog(recipe.data, store)
    all_train = catalog.split("train")
    train = all_train.labelled()
    extra = all_train.photos.take(np.flatnonzero(~np.isin(all_train.photos.ids, train.photos.ids)))
    if recipe.data.unlabelled:
        extra += unlabelled_photos(recipe.data.unlabelled, catalog, store)
    data = Data(catalog, train, catalog.split("val").labelled(), catalog.split("test").labelled(), extra)
    heads = "; ".join(f"{head.name} ({head.kind}-label, {len(head.classes)} classes)" for head in catalog.heads)
    say(
        f"Data: {', '.join(f'{count:,} {split}' for split, count in data.summary()['images'].items())}. Heads: {heads}."
    )
    for note in catalog.notes:
        say(f"  {note}")
    return data


def make_plan(recipe: Recipe, data: Data, store: Store) -> Plan:
    names = {name_key(head.name): head.name for head in data.catalog.heads}
    for name in recipe.student.heads:
        if name_key(name) not in names:
            raise BadInput(f"student.heads names {name!r}, which is no head. {suggest(name, names.values())}")
    kept = [names[name_key(name)] for name in recipe.student.heads] or list(names.values())
    bench = Workbench(store, choose_device(recipe.device), recipe.augment)
    teachers = [plan_teacher(settings, data.catalog.heads) for settings in recipe.teachers]
    taught = {head.name for plan in teachers for head in (plan.ready.heads.specs if plan.ready else data.catalog.heads)}
    if untaught := [name for name in kept if name not in taught]:
        raise BadInput(f"No teacher knows the classes of {untaught[0]!r}. Add one with `mode: frozen` or `mode: lora`.")
    settings = recipe.student.model_copy(update={"heads": kept, "view_minutes": None})
    if recipe.student.view_minutes:
        each = sum(1 / forward_rate(teacher.embedder, data.train.photos, bench) for teacher in teachers)
        views = int(60 * recipe.student.view_minutes / each / (len(data.train) + len(data.extra)))
        settings = settings.model_copy(update={"views": min(views, settings.epochs - 1)})
        say(f"  {settings.views} views per image fit into the time budget")
    students = choose_students(settings, data.train.with_heads(kept), data.val.with_heads(kept), bench)
    resolved = {"teachers": [plan.settings for plan in teachers], "student": students[0].plan.settings}
    return Plan(recipe.model_copy(update=resolved), data, bench, teachers, students)


def forward_rate(embedder: Embedder, photos: Photos, bench: Workbench) -> float:
    """Images per second in PyTorch, in the precision that a run uses."""
    pixels = photos.first_pixels(bench.batch_size, embedder.size, bench.store)
    batch, embed = torch.from_numpy(filled(pixels, bench.batch_size)), embedder.start(bench.device)
    return _rate(lambda: embed(batch, None).cpu(), len(batch))


def estimate(plan: Plan) -> list[dict[str, Any]]:
    """Seconds and disk per step from an empty store, from a few batches timed on this machine."""
    data, bench, student = plan.data, plan.bench, plan.recipe.student
    labelled, lessons = len(data.train) + len(data.val), len(data.train) + len(data.extra)
    everything = len(data.catalog) + len(data.extra)
    steps = []

    def add(name: str, what: str, seconds: float, size: float) -> None:
        steps.append({"step": name, "what": what, "seconds": seconds, "bytes": size})

    for teacher in plan.teachers:
        settings, embedder = teacher.settings, teacher.embedder
        passes = everything + lessons * (student.epochs if student.online else student.views)
        seconds = 0.0
        if settings.mode == "lora":
            passes += labelled + (settings.epochs + 1) * len(data.val)
            seconds = (
                settings.epochs * len(data.train) / _training_rate(teacher.with_adapters(), settings.batch_size, bench)
            )
        seconds += passes / forward_rate(embedder, data.train.photos, bench)
        size = everything * 3 * embedder.size**2 + passes * 4 * embedder.width
        add(f"teacher {settings.name}", f"{settings.backbone}, {embedder.size} px, {settings.mode}", seconds, size)
    for at, finalist in enumerate(plan.students):
        embedder, controls = finalist.plan.embedder, len(student.control_rates) * (at == 0)
        trained = student.epochs * (lessons + controls * len(data.train))
        seconds = trained / _training_rate(finalist.plan.backbone(), student.batch_size, bench)
        passes = (1 + controls) * (everything + student.epochs * len(data.val))
        seconds += passes / forward_rate(embedder, data.train.photos, bench)
        pixels = sum(3 * size**2 for size in {embedder.size, crop_source_size(embedder.size)})
        what = f"{finalist.plan.title}, {student.epochs} epochs" + f", and {controls} controls" * bool(controls)
        # The student, its controls, and the exported files in the store and in the model folder.
        add("student", what, seconds, everything * pixels + (controls + 4.5) * embedder.bytes)
    return steps


def _training_rate(backbone: Backbone, batch_size: int, bench: Workbench) -> float:
    backbone.to(bench.device)
    set_training(backbone, update_batch_norm=False)
    pixels = torch.zeros(
        batch_size, backbone.input.size, backbone.input.size, 3, dtype=torch.uint8, device=bench.device
    )

    def step() -> float:
        with autocast(bench.device, fast_dtype(backbone, bench.device)):
            loss = backbone(render(pixels)).float().mean()
        loss.backward()
        return loss.item()

    return _rate(step, batch_size)


def _rate(call: Callable[[], object], images: int) -> float:
    with reusing_memory():
        call()
        return images / float(np.median(call_times(call, _TIMING_SECONDS, least=3)))
