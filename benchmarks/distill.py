"""What distillation buys and costs: python benchmarks/distill.py PART...

ablation   what each part of the loss adds, on validation data of two data sets
finalists  trains two places16 students with three seeds each
objects    a student and its control on a multi-label head
speed      times the finalists beside SigLIP-B
online     stored answers against online teachers, on 400 images
loop       the share of a training loop that is the student's forward and backward pass
fast       the `fast` run on places16, from an empty store
"""

import os
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from common import CONFIGS, DATA, RUNS, compare_serving, planned, publish, run_parts, timed
from potstill.modeling import training
from potstill.pipeline.fitting import train_teachers
from usual_serving import siglip_server

import potstill
from potstill.data.images import find_images
from potstill.evaluation.metrics import Outcomes
from potstill.store import Store
from potstill.student.training import plan_student, train_student
from potstill.teachers.selection import choose_ensemble

PLACES = DATA / "places16/labels.csv"
UNLABELLED = {"data.unlabelled": DATA / "places16/unlabelled"}
SIZES = (98, 168)


def taught(plan):
    return choose_ensemble(train_teachers(plan), plan.data.train, plan.data.val, plan.context)[0]


def student(plan, ensemble, seed=0, **settings):
    own, data = plan_student(plan.recipe.student.model_copy(update=settings)), plan.data
    return train_student(own, ensemble, data.train, data.extra if ensemble else None, data.val, seed, plan.context)


def small_plans():
    """For places16 and objects, with one teacher and a student that trains in a minute."""
    small = {"teachers": [{"backbone": "facebook/dinov2-small", "size": 168}], "student": {"epochs": 3, "size": 96}}
    objects = {"data.labels": ["scene", "objects"], "data.empty": "unknown"}
    return [planned(PLACES, small | UNLABELLED), planned(DATA / "objects/labels.csv", small | objects)]


def ablation():
    plans = small_plans()
    variants = {
        "labels alone": None,
        "soft labels": {"embedding_weight": 0},
        "and embeddings": {},
        "the same with another seed": {"seed": 1},
        "and two stored views": {"views": 2},
    }
    rows = [
        [name, *(f"{student(plan, None if own is None else taught(plan), **own or {}).val_loss:.3f}" for plan in plans)]
        for name, own in variants.items()
    ]
    publish("Validation loss of MobileNetV3-L at 96 px after 3 epochs", ["learns from", "places16", "objects"], rows)


def finalists(sizes=SIZES):
    for size in sizes:
        overrides = {"seeds": 3, "student.size": size, "student.control_rates": []}
        summary = potstill.run(CONFIGS / "places16.yaml", RUNS / f"places16-{size}", overrides=overrides)
        scores = [(row["name"], row["heads"]["scene"]) for row in summary["results"]]
        rows = [
            [name, f"{100 * own['value']:.1f}", np.round(own.get("seeds", {}).get("values", []), 3)]
            for name, own in scores
        ]
        publish(f"places16 test accuracy, student at {size} px", ["model", "%", "by seed"], rows)


def objects():
    plan, rows = small_plans()[1], []
    test = plan.data.test
    for name, ensemble in (("student", taught(plan)), ("control", None)):
        outcomes = Outcomes.by_head(student(plan, ensemble).predict(test.photos, plan.context), test)
        tags = outcomes["objects"].details()["metrics"]
        scores = outcomes["scene"].counted("accuracy"), tags["micro_f1"], tags["map"]
        rows.append([name, *(f"{100 * score:.1f}" for score in scores)])
    publish("objects, test images, in %", ["model", "scene accuracy", "micro-F1", "mAP"], rows)


def speed():
    for name in ("places16", "houses"):
        paths = list(find_images(DATA / name / "images"))[:320]
        for size in SIZES:
            siglip = {"SigLIP-B in transformers, FP32": (siglip_server("cpu", torch.float32, 0, 8)(paths[:8]), 8)}
            compare_serving(
                f"{name}, {size} px", potstill.load(RUNS / f"places16-{size}"), paths[: 30_000 // size], siglip
            )


def online():
    """Both sides pay for the teachers' clean pass, which their heads are fitted on, in the totals only."""
    plan = planned(PLACES, {"teachers.dinov2.mode": "frozen"})
    plan = replace(plan, data=replace(plan.data, train=plan.data.train.take(np.arange(400))))
    ensemble, rows, epochs = taught(plan), [], plan.recipe.student.epochs
    with tempfile.TemporaryDirectory() as scratch:
        empty = replace(plan.context, store=Store(Path(scratch)))
        one_pass = timed(lambda: [own.features(plan.data.train.photos, empty) for own in ensemble.embedders])[1]
        for name, settings in (("stored", {}), ("one stored view", {"views": 1}), ("online", {"online": True})):
            own = replace(plan, context=empty)
            with _loop_times() as spent:
                trained, seconds = timed(partial(student, own, ensemble, **settings))
            test = Outcomes.by_head(trained.predict(plan.data.test.photos, plan.context), plan.data.test)["scene"]
            total = seconds + one_pass * (name != "online")
            scores = (
                f"{100 * trained.val_score:.1f}",
                f"{trained.val_loss:.3f}",
                f"{100 * test.counted('accuracy'):.1f}",
            )
            rows.append([name, f"{spent['epochs'] / epochs:.2f}", f"{total:.0f}", *scores])
            print(name, np.round(trained.history.val_loss, 3))
    header = ["teachers", "seconds an epoch", "in all", "validation %", "validation loss", "test %"]
    publish(f"400 images, {epochs} epochs; a teacher pass takes {one_pass:.0f} s", header, rows)


class _loop_times:
    """Seconds inside epochs, without validation, and in the backbone's forward and the backward pass."""

    def __enter__(self):
        self.spent, started, module = dict.fromkeys(("epochs", "forward", "backward"), 0.0), {}, training._Training

        def start(part):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            started[part] = time.perf_counter()

        def stop(part):
            began = started.pop(part, None)
            start("now")
            self.spent[part] += started["now"] - began if began and "epochs" in (part, *started) else 0

        def begin_epoch(own, original=module.on_train_epoch_start):
            original(own)
            if own.current_epoch == 0:
                own.model.backbone.register_forward_pre_hook(lambda *_: start("forward"))
                own.model.backbone.register_forward_hook(lambda *_: stop("forward"))
            start("epochs")

        hooks = {
            "on_train_epoch_start": begin_epoch,
            "on_train_epoch_end": lambda own: (stop("epochs"), own.validate()),
            "on_before_backward": lambda *_: start("backward"),
            "on_after_backward": lambda _: stop("backward"),
        }
        self.patches = patch.multiple(module, **hooks)
        self.patches.start()
        return self.spent

    def __exit__(self, *_):
        self.patches.stop()


def loop():
    plan = planned(PLACES, {"teachers.dinov2.mode": "frozen"})
    ensemble, rows = taught(plan), []
    small = replace(plan.data, train=plan.data.train.take(np.arange(800)), val=plan.data.val.take(np.arange(32)))
    dinov2 = {"backbone": "facebook/dinov2-small", "size": 98, "learning_rate": None}
    for name, settings in (("MobileNetV3-L, 144 px", {}), ("DINOv2-S, 98 px", dinov2)):
        with _loop_times() as spent:
            student(replace(plan, data=small), ensemble, seed=time.time_ns() % 1000, epochs=1, **settings)
        rows.append(
            [name, f"{800 / spent['epochs']:.0f}", f"{(spent['forward'] + spent['backward']) / spent['epochs']:.0%}"]
        )
    publish(f"The training loop on {plan.context.device}", ["student", "images/s", "forward and backward"], rows)


def fast():
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, POTSTILL_STORE=scratch):

        def clean_pass():
            plan = planned(PLACES, UNLABELLED)
            for teacher in plan.teachers:
                teacher.embedder.features(plan.data.catalog.photos + plan.data.extra, plan.context)

        first = timed(clean_pass)[1]
        summary, second = timed(
            lambda: potstill.run(PLACES, RUNS / "places16-fast", preset="fast", overrides=UNLABELLED)
        )
    rows = [["the teachers' clean pass", f"{first / 60:.1f}"], ["the run after it", f"{second / 60:.1f}"]]
    publish(f"The fast preset on places16: {summary['seconds']}", ["step", "minutes"], rows)


if __name__ == "__main__":
    run_parts(__doc__, ablation, finalists, objects, speed, online, loop, fast)
