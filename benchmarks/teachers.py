"""What tuning and an auxiliary head add to the `balanced` preset's teachers: python benchmarks/teachers.py

The teachers learn `places16` at full size: frozen, with LoRA on their last blocks, and with the head `objects` as well.
Tuning starts from stored activations, so that a CPU can do it. Choose between variants by the validation columns.
"""

import argparse
from dataclasses import replace

import pandas as pd
from common import DATA, RUNS, publish

import potstill
from potstill.config.resolve import packaged_settings
from potstill.evaluation.calibration import calibrate, calibrated_loss, predictions_from
from potstill.evaluation.metrics import Outcomes

VARIANTS = ["frozen", "lora", "lora with objects"]
PRESET = {teacher["name"]: teacher for teacher in packaged_settings("balanced")["teachers"]}
OBJECTS_TRAIN, OBJECTS_VAL = 800, 100


def some_objects():
    """The settings for a sample of `objects`. Its scenes are left out, since they would be more labels of the task."""
    rows = pd.read_csv(DATA / "objects/labels.csv").query("split == 'train'").dropna()
    rows = rows.sample(OBJECTS_TRAIN + OBJECTS_VAL, random_state=0)
    rows["split"] = OBJECTS_TRAIN * ["train"] + OBJECTS_VAL * ["val"]
    table = RUNS / "teachers/objects.csv"
    table.parent.mkdir(parents=True, exist_ok=True)
    rows.to_csv(table, columns=["path", "split", "objects"], index=False)
    return {"source": table, "root": DATA / "objects", "labels": "objects"}


def planned(variant, names, blocks, epochs):
    """The plan for these teachers of the preset. Only those that have an auxiliary head there get `objects`."""
    teachers = []
    overrides = {"augment.flip": True, "student.backbone": "facebook/dinov2-small"}
    for name in names:
        teacher = {key: PRESET[name][key] for key in ("name", "backbone", "size")}
        if variant != "frozen":
            teacher |= {"mode": "lora", "lora_blocks": blocks, "store_activations": True, "epochs": epochs}
        if variant == "lora with objects" and "auxiliary" in PRESET[name]:
            teacher["auxiliary"] = {"head": "objects", "ratio": 0.5}
        teachers.append(teacher)
    if any("auxiliary" in teacher for teacher in teachers):
        overrides["data.others"] = some_objects()
    return potstill.prepare(
        DATA / "places16/labels.csv", preset="balanced", overrides=overrides | {"teachers": teachers}
    )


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


def trained(plan, prefixes):
    """Each teacher and the ensemble, by name. All variants share the stored activations of `prefixes`."""
    teachers = []
    for teacher in potstill.train_teachers(plan):
        prefix = prefixes[teacher.name]
        embedder = replace(teacher.embedder, frozen_prefix=prefix.frozen_prefix, first_block=prefix.first_block)
        teachers.append(replace(teacher, embedder=embedder))
    return {teacher.name: teacher for teacher in teachers} | {"ensemble": potstill.build_ensemble(plan, teachers)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teachers", nargs="+", choices=PRESET, default=list(PRESET))
    parser.add_argument("--blocks", type=int, default=2, help="how many of the last blocks get adapters")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    plans = {variant: planned(variant, options.teachers, options.blocks, options.epochs) for variant in VARIANTS}
    prefixes = {teacher.settings.name: teacher.training_embedder for teacher in plans["lora"].teachers}
    # The frozen variant comes last, since it then finds its features in the store.
    models = {variant: trained(plans[variant], prefixes) for variant in reversed(VARIANTS)}
    rows = []
    for name in models["frozen"]:
        scores = {variant: scored(models[variant][name], plans[variant]) for variant in VARIANTS}
        *_, frozen_test = scores["frozen"]
        for variant, (loss, val, test) in scores.items():
            gain = test.drop_to(frozen_test, "accuracy")
            accuracies = [f"{100 * outcomes.counted('accuracy'):.1f}" for outcomes in (val, test)]
            paired = f"{100 * gain.value:+.1f} ({100 * gain.low:+.1f} to {100 * gain.high:+.1f})"
            rows.append([name, variant, f"{loss:.3f}", *accuracies, paired])
    header = ["model", "variant", "validation loss", "validation, %", "test, %", "against frozen"]
    publish("Teachers on places16", header, rows)


if __name__ == "__main__":
    main()
