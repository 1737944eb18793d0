"""What distillation buys and costs: python benchmarks/distill.py PART...

ablation   what each part of the loss adds, on validation data of two data sets
online     stored answers against online teachers, on 400 images
loop       the share of a training loop that is the student's forward and backward pass
"""

import tempfile
import time
from functools import partial

import numpy as np
import torch
from common import (
    DATA,
    STUDENT_ALONE,
    planned,
    publish,
    run_parts,
    taught,
    timed,
    with_first_images,
    with_store,
)
from pytorch_lightning import Callback

import potstill
from potstill.evaluation.metrics import Outcomes

PLACES = DATA / "places16/labels.csv"
UNLABELLED = {"data.unlabelled": DATA / "places16/unlabelled"}
FROZEN_TEACHERS = STUDENT_ALONE | {"teachers.dinov2.mode": "frozen"}
WITH_CONTROL = {"student.control_rates": [1]}
# One teacher, and a student that trains in a minute.
SMALL = {"teachers": [{"backbone": "facebook/dinov2-small", "size": 168}], "student": {"epochs": 3, "size": 96}}
SMALL_JOBS = {
    "places16": (PLACES, UNLABELLED),
    "objects": (DATA / "objects/labels.csv", {"data.labels": ["scene", "objects"], "data.empty": "unknown"}),
}


class LoopTimes(Callback):
    """Adds up the seconds inside epochs, without validation, and in the backbone's forward and the backward pass."""

    def __init__(self):
        self.seconds = dict.fromkeys(("epochs", "forward", "backward"), 0.0)
        self.started = {}

    def now(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def start(self, part):
        self.started[part] = self.now()

    def stop(self, part):
        self.seconds[part] += self.now() - self.started.pop(part)

    def on_train_epoch_start(self, trainer, module):
        backbone = module.model.backbone
        self.hooks = [
            backbone.register_forward_pre_hook(lambda *_: self.start("forward")),
            backbone.register_forward_hook(lambda *_: self.stop("forward")),
        ]
        self.start("epochs")

    def on_before_backward(self, trainer, module, loss):
        self.start("backward")

    def on_after_backward(self, trainer, module):
        self.stop("backward")

    def on_train_epoch_end(self, trainer, module):
        # Lightning calls this before the module validates.
        self.stop("epochs")
        for hook in self.hooks:
            hook.remove()


def small_plan(job, changes) -> potstill.Plan:
    source, data = SMALL_JOBS[job]
    return planned(source, SMALL | STUDENT_ALONE | data | changes)


def ablation():
    variants = {
        "labels alone": WITH_CONTROL,
        "soft labels": {"student.embedding_weight": 0},
        "and embeddings": {},
        "the same with another seed": {"seed": 1},
        "and two stored views": {"student.views": 2},
    }

    def val_loss(job, changes):
        plan = small_plan(job, changes)
        student = potstill.distill(plan, taught(plan))
        return (student.control[0] if changes is WITH_CONTROL else student.model).val_loss

    rows = [[name, *(f"{val_loss(job, changes):.3f}" for job in SMALL_JOBS)] for name, changes in variants.items()]
    publish("Validation loss of MobileNetV3-L at 96 px after 3 epochs", ["learns from", *SMALL_JOBS], rows)


def online(images=400):
    """Both sides pay for the teachers' clean pass, which their heads are fitted on, in the totals only."""
    plan = with_first_images(planned(PLACES, FROZEN_TEACHERS), images)
    ensemble, rows, epochs = taught(plan), [], plan.recipe.student.epochs
    variants = {"stored": {}, "one stored view": {"student.views": 1}, "online": {"student.online": True}}
    with tempfile.TemporaryDirectory() as scratch:
        empty = with_store(plan, scratch).context
        one_pass = timed(lambda: [teacher.features(plan.data.train.photos, empty) for teacher in ensemble.embedders])[1]
        for name, changes in variants.items():
            variant = with_store(with_first_images(planned(PLACES, FROZEN_TEACHERS | changes), images), scratch)
            times = LoopTimes()
            student, seconds = timed(partial(potstill.distill, variant, ensemble, callbacks=[times]))
            model = student.model
            test = Outcomes.by_head(model.predict(plan.data.test.photos, plan.context), plan.data.test)["scene"]
            total = seconds if name == "online" else seconds + one_pass
            scores = f"{100 * model.val_score:.1f}", f"{model.val_loss:.3f}", f"{100 * test.counted('accuracy'):.1f}"
            rows.append([name, f"{times.seconds['epochs'] / epochs:.2f}", f"{total:.0f}", *scores])
            print(name, np.round(model.history.val_loss, 3))
    header = ["teachers", "seconds an epoch", "in all", "validation %", "validation loss", "test %"]
    publish(f"{images} images, {epochs} epochs; a teacher pass takes {one_pass:.0f} s", header, rows)


def loop(images=800):
    plan = planned(PLACES, FROZEN_TEACHERS)
    ensemble, rows = taught(plan), []
    dinov2 = {"student.backbone": "facebook/dinov2-small", "student.size": 98}
    for name, changes in (("MobileNetV3-L, 144 px", {}), ("DINOv2-S, 98 px", dinov2)):
        variant, times = planned(PLACES, FROZEN_TEACHERS | changes | {"student.epochs": 1}), LoopTimes()
        potstill.distill(with_first_images(variant, images, 32), ensemble, callbacks=[times])
        epoch, passes = times.seconds["epochs"], times.seconds["forward"] + times.seconds["backward"]
        rows.append([name, f"{images / epoch:.0f}", f"{passes / epoch:.0%}"])
    publish(f"The training loop on {plan.context.device}", ["student", "images/s", "forward and backward"], rows)


if __name__ == "__main__":
    run_parts(__doc__, ablation, online, loop)
