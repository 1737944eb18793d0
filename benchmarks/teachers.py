"""What tuning and auxiliary heads add to the `balanced` preset's teachers: python benchmarks/teachers.py [VARIANT...]

Each variant trains the three teachers at full size on `places16`, and is compared with the same teachers frozen. It is
meant for a GPU. Choose between variants by the validation columns.
"""

import argparse

from common import DATA, publish, timed

import potstill
from potstill.evaluation.calibration import calibrate, calibrated_loss, predictions_from
from potstill.evaluation.metrics import Outcomes

OBJECTS = {"source": DATA / "objects/labels.csv", "labels": "objects", "empty": "unknown"}
BACKBONES = {
    "siglip": "google/siglip2-base-patch16-224",
    "dinov2": "facebook/dinov2-base",
    "vit": "vit_small_patch16_224.augreg_in21k_ft_in1k",
}
TAGGERS = {"dinov2": "vit_small_patch16_224.augreg_in21k", "vit": "google/vit-base-patch16-224"}
LORA = {"mode": "lora", "epochs": 4}
# From a teacher's name to its settings.
VARIANTS = {
    "frozen": lambda _: {},
    "lora": lambda _: LORA,
    "lora-taggers": lambda name: (
        LORA | {"auxiliary": {"backbone": TAGGERS[name], "weight": 0.3} if name in TAGGERS else []}
    ),
    "lora-objects": lambda _: LORA | {"auxiliary": {"head": "objects"}},
    "lora-refit": lambda _: LORA | {"refit_heads": True},
    "lora-long": lambda _: LORA | {"epochs": 10, "label_smoothing": 0.1},
    "full": lambda _: {"mode": "full", "epochs": 4, "layer_decay": 0.8, "learning_rate": 3e-5},
}


def scored(model, plan):
    """The validation loss, and the outcomes on validation and test images."""
    val, test = (part.with_heads(["scene"]).labelled() for part in (plan.data.val, plan.data.test))
    val_logits = model.logits(val.photos, plan.context)
    heads = calibrate(val.heads, val_logits, val.targets)
    outcomes = [
        Outcomes.by_head(predictions_from(part.photos.ids, heads, model.logits(part.photos, plan.context)), part)
        for part in (val, test)
    ]
    return calibrated_loss(val.heads, val_logits, val.targets), *(by_head["scene"] for by_head in outcomes)


def trained(variant):
    """The scores of each teacher and of the ensemble, by name."""
    teachers = [
        {"name": name, "backbone": backbone, "size": 224} | VARIANTS[variant](name)
        for name, backbone in BACKBONES.items()
    ]
    overrides = {"teachers": teachers, "augment.flip": True, "student.backbone": "facebook/dinov2-small"}
    if variant == "lora-objects":
        overrides["data.others"] = OBJECTS
    plan = potstill.prepare(DATA / "places16/labels.csv", preset="balanced", overrides=overrides)
    ensemble = potstill.build_ensemble(plan, potstill.train_teachers(plan))
    models = {teacher.name: teacher for teacher in ensemble.teachers} | {"ensemble": ensemble}
    return {name: scored(model, plan) for name, model in models.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=", ".join(VARIANTS))
    rows, frozen = [], {}
    for variant in dict.fromkeys(["frozen", *(parser.parse_args().variants or VARIANTS)]):
        scores, seconds = timed(lambda variant=variant: trained(variant))
        frozen = frozen or scores
        for name, (loss, val, test) in scores.items():
            gain = test.drop_to(frozen[name][2], "accuracy")
            accuracies = [f"{100 * outcomes.counted('accuracy'):.1f}" for outcomes in (val, test)]
            paired = f"{100 * gain.value:+.1f} ({100 * gain.low:+.1f} to {100 * gain.high:+.1f})"
            rows.append([variant, name, f"{loss:.3f}", *accuracies, paired, f"{seconds:.0f}"])
            print(*rows[-1], sep=" | ", flush=True)
    header = ["variant", "model", "validation loss", "validation, %", "test, %", "against frozen", "seconds"]
    publish("Teachers on places16", header, rows)


if __name__ == "__main__":
    main()
