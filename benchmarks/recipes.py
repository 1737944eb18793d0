"""The worked recipes and their methods, cut to what two cores allow: python benchmarks/recipes.py PART [NAME...]

recipes   runs each team's recipe from photos to model
sweep     searches two loss settings of a frozen teacher
methods   each method beside its baseline, with three seeds where training draws any
dependent a head that depends on another, beside two that do not
refit     students before and after the refit with validation images
lora      LoRA from stored activations beside plain peft
"""

import argparse
import tempfile
import time

import numpy as np
import torch
from common import DATA, RUNS, planned, publish, taught, timed, with_first_images, with_store, worked_recipe
from pytorch_lightning import Callback
from tables import TABLES, write_all

import potstill
from potstill.evaluation.calibration import calibrate, predictions_from
from potstill.evaluation.metrics import Outcomes, share_estimate
from potstill.models.classifier import build_classifier
from potstill.models.devices import autocast, fast_dtype, reusing_memory
from potstill.report.tables import results_table, with_interval
from potstill.training.augmentation import apply_augmentation

PLACES, OBJECTS, SWAPPED = DATA / "places16/labels.csv", DATA / "objects/labels.csv", TABLES / "places16-swapped.csv"
SMALL = {"backbone": "facebook/dinov2-small", "size": 84}
TOP = {"tuned_blocks": 4, "store_activations": True, "epochs": 2}
LORA = SMALL | TOP | {"mode": "lora", "learning_rate": 1e-3}
FULL = SMALL | TOP | {"mode": "full", "learning_rate": 1e-4}
SIGLIP = {"backbone": "google/siglip-base-patch16-224"}
STUDENT = {"backbone": "mobilenetv3_large_100.ra_in1k", "size": 64, "epochs": 1, "views": 0, "control_rates": []}
CUTS = {
    "short-stay": {"teachers.staged": LORA, "teachers.with-objects": LORA, "data.unlabelled": []},
    "property-portal": {"teachers.dinov2": SMALL, "teachers.lora": LORA},
    "newspaper-archive": {"teachers.siglip2": TOP | {"tuned_blocks": 1, "epochs": 1}, "seeds": 2},
    "rental-search": {
        "teachers.vit": {"backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "size": 64, "epochs": 1},
        "teachers.efficientnet": {"size": 64, "epochs": 1},
    },
    "noisy-labels": {"teachers.dinov2": LORA},
}
WITH_OBJECTS = {"data.others": {"source": OBJECTS, "labels": "objects", "empty": "unknown"}}
TAGS, SCENES = {"data.labels": "objects", "data.empty": "unknown"}, {"data.labels": "scene"}
STRONG = {"augment": {"perspective": 0.15, "rotation": 10, "colour": 0.3}}
# Each method's data, its one teacher, and other changes to the recipe.
METHODS = {
    "frozen": (PLACES, SMALL, {}),
    "mean pooling": (PLACES, SMALL | {"pooling": "mean"}, {}),
    "MLP head": (PLACES, SMALL | {"hidden": 256}, {}),
    "LoRA": (PLACES, LORA, {}),
    "noisy first stage": (PLACES, LORA | {"stages": {"data": {"source": TABLES / "noisy-stage.csv"}}}, {}),
    "objects as auxiliary": (PLACES, LORA | {"auxiliary": {"head": "objects"}}, WITH_OBJECTS),
    "ImageNet-21k as auxiliary": (PLACES, LORA | {"auxiliary": {"backbone": "vit_small_patch16_224.augreg_in21k"}}, {}),
    "refitted heads": (PLACES, LORA | {"refit_heads": True}, {}),
    "SAM": (PLACES, LORA | {"sam_radius": 0.05}, {}),
    "step schedule": (PLACES, LORA | {"schedule": "step"}, {}),
    "label smoothing": (PLACES, LORA | {"label_smoothing": 0.1}, {}),
    "fresh crops": (PLACES, LORA | {"store_activations": False}, {}),
    "strong augmentation": (PLACES, LORA | {"store_activations": False}, STRONG),
    "full tuning": (PLACES, FULL, {}),
    "layer decay": (PLACES, FULL | {"layer_decay": 0.7}, {}),
    "SigLIP": (PLACES, SIGLIP | {"text_start": False}, {}),
    "text start": (PLACES, SIGLIP, {}),
    "SigLIP 2": (PLACES, {"backbone": "google/siglip2-base-patch16-224", "text_start": False}, {}),
    "zero-shot": (PLACES, SIGLIP | {"mode": "zero_shot"}, {}),
    "swapped labels": (SWAPPED, SIGLIP | {"text_start": False}, {}),
    "transport by prototypes": (SWAPPED, SIGLIP | {"text_start": False, "transport_weight": 0.5}, {}),
    "transport by text": (
        SWAPPED,
        SIGLIP | {"text_start": False, "transport_weight": 0.5},
        {"heads.scene.costs": "text"},
    ),
    "suspects dropped": (SWAPPED, SIGLIP | {"text_start": False}, {"data.drop_suspects": True}),
    "long tail": (OBJECTS, SMALL | {"balance": None}, SCENES),
    "class weights": (OBJECTS, SMALL | {"balance": "loss"}, SCENES),
    "frozen tags": (OBJECTS, SMALL, TAGS),
    "LoRA tags": (OBJECTS, LORA, TAGS),
    "stretched": (DATA / "houses/labels.csv", SMALL, {"data.group": "listing"}),
    "padded": (DATA / "houses/labels.csv", SMALL, {"data.group": "listing", "data.pad": True}),
}


def recipes(names):
    for name in names or CUTS:
        cut = CUTS[name] | {"student": STUDENT | {"embedding": False}, "export.precisions": "fp32"}
        cut |= {} if name == "short-stay" else {"report.learning_curve": []}
        summary = potstill.run(worked_recipe(name), RUNS / name, overrides=cut)
        table = results_table(summary["results"])
        publish(name, table.header, table.rows)
        print(summary["learning_curve"])


def sweep(_):
    search = {"teachers.0.transport_weight": {"low": 0, "high": 0.95}, "teachers.0.label_smoothing": [0, 0.1, 0.3]}
    overrides = {"teachers": [SMALL], "student": STUDENT, "heads.scene": {"costs": "prototypes"}}
    overrides |= {"student.transport_weight": 0, "sweep": {"judge": "ensemble", "search": search}}
    result = potstill.sweep(worked_recipe("noisy-labels"), RUNS / "sweep", trials=8, overrides=overrides)
    rows = [
        [*(f"{float(v):.2f}" for v in row["values"].values()), f"{row['val_loss']:.3f}"] for row in result["trials"]
    ]
    publish("A sweep on swapped labels", [*search, "validation loss"], rows)


def methods(names):
    rows = []
    for name in names or METHODS:
        source, teacher, changes = METHODS[name]
        plan = planned(source, {"teachers": [teacher], "student": STUDENT, "seeds": 3} | changes)
        head, data, context = plan.recipe.student.heads[-1], plan.data, plan.context
        val, test, outcomes = data.val.with_heads([head]).labelled(), data.test.with_heads([head]).labelled(), []
        (first_seed,) = potstill.train_teachers(plan)
        for trained in (first_seed, *first_seed.repeats):
            heads = calibrate(val.heads, trained.logits(val.photos, context), val.targets)
            answers = predictions_from(test.photos.ids, heads, trained.logits(test.photos, context))
            outcomes.append(Outcomes.by_head(answers, test)[head])
        scores, first = (
            [100 * of_seed.counted(of_seed.head.main_metric) for of_seed in outcomes],
            outcomes[0].headline(),
        )
        spread = (
            f"± {np.std(scores, ddof=1):.1f}" if scores[1:] else f"({100 * first['low']:.1f}–{100 * first['high']:.1f})"
        )
        others = np.mean([[of_seed.counted("macro_f1"), 1 - of_seed.coverage()] for of_seed in outcomes], axis=0)
        rows.append([name, f"{np.mean(scores):.1f} {spread}", *(f"{100 * value:.1f}" for value in others)])
        print(*rows[-1], sep=" | ", flush=True)
    publish("One teacher on test images, in %", ["method", "accuracy or micro-F1", "macro-F1", "without a label"], rows)


def dependent(_):
    """Without the rule, `n/a` is one more class of rooms. A photo counts as right if place and room both are."""
    rows = []
    for name, rules in (("dependent", {"room": {"parent": "place", "when": "inside"}}), ("independent", {})):
        changes = {"teachers": [SMALL], "student": STUDENT, "data.labels": ["place", "room"], "heads": rules}
        plan = planned(TABLES / "places16-by-place.csv", changes)
        test, teacher = plan.data.test, potstill.train_teachers(plan)[0]
        answers = {head: logits.argmax(axis=1) for head, logits in teacher.logits(test.photos, plan.context).items()}
        place, room = (test.targets[head][np.arange(len(test)), answers[head]] != 0 for head in ("place", "room"))
        inside = test.targets["place"][:, test.heads[0].positions()["inside"]] == 1
        shares = (share_estimate(right, np.ones(len(right))) for right in (room[inside], place & room))
        rows.append([name, *(with_interval(vars(share)) for share in shares)])
    publish("Frozen DINOv2-S on test images, in %", ["heads", "room, of photos inside", "place and room"], rows)


def refit(_):
    scores = []
    for seed in range(3):
        plan = potstill.prepare(worked_recipe("quick"), overrides={"seed": seed, "student.refit": True})
        student, test = potstill.distill(plan, taught(plan)), plan.data.test
        first_fit, refitted = student.distilled[0], student.model
        outcomes = (Outcomes.by_head(model.predict(test.photos, plan.context), test) for model in (first_fit, refitted))
        scores.append([100 * of_seed["scene"].counted("accuracy") for of_seed in outcomes])
    cells = [f"{column.mean():.1f} ± {column.std(ddof=1):.1f}" for column in np.transpose(scores)]
    publish("The quick recipe's student on test images, in %", ["first fit", "refit"], [cells])


class FitTime(Callback):
    """The seconds of the epochs, with a validation before the first and after each."""

    def on_fit_start(self, trainer, module):
        self.started = time.perf_counter()
        module.validation_loss()  # Stands for the first validation, which comes before any callback is called.

    def on_fit_end(self, trainer, module):
        self.seconds = time.perf_counter() - self.started


def lora(_, images=320, epochs=5, blocks=2):
    """Every side has the same images, precision and batches, and validates before and after each epoch.

    potstill's time is that of storing the activations and of the epochs. The heads that it fits first are left out,
    since the other sides fit none.
    """
    from peft import LoraConfig, get_peft_model

    settings = {"backbone": "facebook/dinov2-small", "size": 168, "mode": "lora", "epochs": epochs, "batch_size": 16}
    plan = planned(PLACES, {"teachers": [settings | {"tuned_blocks": blocks, "store_activations": True}]})
    plan = with_first_images(plan, images, images // 4)
    teacher, train, val = plan.teachers[0], plan.data.train, plan.data.val
    pixels, held_out = (torch.from_numpy(part.photos.pixels(168, plan.context.store)[:]) for part in (train, val))
    labels = torch.from_numpy(train.targets["scene"].argmax(axis=1))

    def stored_seconds(plan: potstill.Plan):
        with tempfile.TemporaryDirectory() as scratch:
            plan, fit_time = with_store(plan, scratch), FitTime()
            photos = plan.data.train.photos + plan.data.val.photos
            first_pass = timed(lambda: teacher.training_embedder.inputs(photos, plan.context))[1]
            potstill.train_teachers(plan, callbacks=[fit_time])
        return first_pass + fit_time.seconds

    def tune_with_peft(model, layers):
        names = "|".join(map(str, layers))
        get_peft_model(
            model.backbone.net, LoraConfig(r=8, lora_alpha=16, target_modules=rf".*\.({names})\..*[qv]_proj")
        )
        optimiser = torch.optim.AdamW(
            [weight for weight in model.parameters() if weight.requires_grad], 3e-4, fused=True
        )
        device = torch.device("cpu")
        with reusing_memory():
            for epoch in range(1 + epochs):
                for rows in torch.randperm(images).split(16) if epoch else ():
                    with autocast(device, fast_dtype(model, device)):
                        loss = torch.nn.functional.cross_entropy(
                            model(apply_augmentation(pixels[rows], None, 168))["scene"], labels[rows]
                        )
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
                with torch.no_grad(), autocast(device, fast_dtype(model, device)):
                    [model(apply_augmentation(batch, None, 168)) for batch in held_out.split(16)]

    def peft_seconds(layers):
        model = build_classifier(teacher.source, teacher.settings.architecture, train.heads)
        return timed(lambda: tune_with_peft(model, layers))[1]

    # The first training in a process pays for imports and for compiling kernels, whichever side it is.
    stored_seconds(with_first_images(plan, 16, min(16, len(val))))
    seconds = {
        f"potstill, last {blocks} blocks": stored_seconds(plan),
        f"peft, last {blocks} blocks": peft_seconds(range(12 - blocks, 12)),
        "peft, all blocks": peft_seconds(range(12)),
    }
    rows = [[name, f"{value:.1f}", f"{value / min(seconds.values()):.2f}"] for name, value in seconds.items()]
    publish(f"{epochs} epochs of LoRA on DINOv2-S at 168 px, {images} images", ["tuned by", "seconds", "ratio"], rows)


def main():
    parts = {part.__name__: part for part in (recipes, sweep, methods, dependent, refit, lora)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    write_all()
    parts[arguments.part](arguments.names)


if __name__ == "__main__":
    main()
