"""Four ideas for distillation, patched in and tried on validation data: python benchmarks/ideas.py DATA IDEA..."""

import sys
import time
from unittest.mock import patch

import numpy as np
import torch
from common import DATA
from torch.nn import functional

from potstill.config.resolve import resolve_recipe
from potstill.modeling import training
from potstill.modeling.views import render, view_parameters
from potstill.pipeline.plan import make_plan, read_data
from potstill.store import Store, make_key
from potstill.student import distillation
from potstill.student.training import plan_student, train_student
from potstill.teachers.selection import choose_ensemble
from potstill.teachers.tuning import train_teacher


def dist_loss(head, logits, teacher_logits, temperature):
    own, other = (
        (x / temperature).sigmoid() if head.multi else (x / temperature).softmax(1) for x in (logits, teacher_logits)
    )
    gaps = [
        1 - functional.cosine_similarity(own - own.mean(d, True), other - other.mean(d, True), d).mean() for d in (0, 1)
    ]
    return temperature**2 * sum(gaps)


class Averaged(training._Training):
    average = None

    def on_train_batch_end(self, *_):
        weights = [weight.data for weight in self.model.parameters()]
        self.average = self.average or [weight.clone() for weight in weights]
        torch._foreach_lerp_(self.average, weights, 0.02)

    def on_train_epoch_end(self):
        self.swap()
        self.validate()
        self.swap()

    def swap(self):
        for at, weight in enumerate(self.model.parameters()):
            held = weight.data.clone()
            weight.data.copy_(self.average[at])
            self.average[at] = held


class Growing(training._Training):
    def training_step(self, batch):
        share = 2 / 3 + self.current_epoch / (self.settings.epochs - 1) / 3
        features = self.model.backbone(
            render(batch["pixels"], batch["views"], round(share * self.model.backbone.input.size))
        )
        return self.objective(features, self.model.heads(features), batch)


class Mixing(training._Training):
    def training_step(self, batch):
        size, other, share = self.model.backbone.input.size, batch["other"], batch["share"].view(-1, 1, 1, 1)
        images = render(other["pixels"], other["views"], size).lerp(
            render(batch["pixels"], batch["views"], size), share
        )
        features = self.model.backbone(images)
        return self.objective(features, self.model.heads(features), batch)


class MixedViews(distillation.Distillation):
    """Each stored view is a blend of two images, and the teacher has seen that blend."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        random, count = np.random.default_rng(0), len(self.photos)
        self.partner = random.integers(count, size=(3, count))
        self.share = random.uniform(0.5, 1, (3, count)).astype(np.float32)
        self.share[0] = 1
        (embedder,) = self.embedders
        pixels, embed = embedder.pixels(self.photos, self.bench.store, False), embedder.start(self.bench.device)
        for view in (1, 2):
            views = torch.from_numpy(view_parameters(self.photos.ids, [view] * count, self.bench.augment))
            parts = []
            for rows in np.array_split(np.arange(count), count // 16):
                own, other = (
                    render(torch.from_numpy(pixels[r]), views[r], embedder.size)
                    for r in (rows, self.partner[view, rows])
                )
                blend = other.lerp(own, torch.from_numpy(self.share[view, rows]).view(-1, 1, 1, 1))
                parts.append(embed(blend.permute(0, 2, 3, 1), None).numpy())
            self.stored[0][view] = np.concatenate(parts)

    def batch(self, rows, epoch):
        batch, view = super().batch(rows, epoch), self.stored_views(rows, epoch)
        partners = self.partner[view, rows]
        views = view_parameters([self.photos.ids[row] for row in partners], view, self.bench.augment)
        other = {"pixels": torch.from_numpy(self.pixels[partners]), "views": torch.from_numpy(views)}
        return batch | {"other": other, "share": torch.from_numpy(self.share[view, rows])}


LOOP = "potstill.modeling.training._Training"
IDEAS = {
    "base": ({}, {}),
    "seed": ({}, {}),
    "labels": ({}, {}),
    "soft": ({"embedding_weight": 0}, {}),
    "views": ({"views": 2}, {}),
    "mixup": ({"views": 2}, {LOOP: Mixing, "potstill.student.training.Distillation": MixedViews}),
    "dist": ({}, {"potstill.student.distillation.soft_loss": dist_loss}),
    "average": ({}, {LOOP: Averaged}),
    "grow": ({}, {LOOP: Growing}),
}


def main(name, *ideas):
    own = {
        "places16": {"data.unlabelled": DATA / "places16/unlabelled"},
        "objects": {"data.labels": ["scene", "objects"], "data.empty": "unknown"},
    }[name]
    own |= {"teachers": [{"name": "dinov2", "backbone": "facebook/dinov2-small", "size": 168}]}
    recipe = resolve_recipe(DATA / name / "labels.csv", "fast", "fast", own, {"student": {"epochs": 3, "size": 96}})
    data = read_data(recipe, Store())
    plan = make_plan(recipe, data, Store())
    teachers = [train_teacher(teacher, data.train, data.val, plan.bench) for teacher in plan.teachers]
    ensemble, _ = choose_ensemble(teachers, data.train, data.val, plan.bench)
    for idea in ideas:
        settings, patches = IDEAS[idea]
        keyed = {"potstill.student.training.make_key": lambda *parts, idea=idea: make_key(idea, *parts)}
        for target, value in (patches | keyed).items():
            patch(target, value).start()
        planned, started = plan_student(recipe.student.model_copy(update=settings)), time.perf_counter()
        teacher, extra = (None, None) if idea == "labels" else (ensemble, data.extra)
        student = train_student(planned, teacher, data.train, extra, data.val, int(idea == "seed"), plan.bench)
        patch.stopall()
        print(
            f"RESULT {name} {idea} {student.val_score:.3f} {student.val_loss:.3f} {time.perf_counter() - started:.0f}s"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
