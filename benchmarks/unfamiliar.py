"""Do models of rooms and of clothes flag each other's photos, and at what cost?

    python benchmarks/unfamiliar.py defaults flags cost

`defaults` tries the models of defaults.py. `flags` fits heads on two frozen backbones for each data set, and exports
them to runs/unfamiliar, where `cost` times them. Models that are already there are used again.
"""

import tempfile
import time
from itertools import islice, permutations, product
from pathlib import Path

import numpy as np
import onnx
import torch
from common import DATA, RUNS, planned, publish, run_parts, taught, with_first_images
from defaults import HOME, default_run

import potstill
from potstill.artifact import Artifact
from potstill.data.images import find_images
from potstill.predictions import is_unfamiliar
from potstill.runtime.opening import model_file, open_file
from potstill.runtime.signature import Signature
from potstill.spec import INPUT_NAME, UNFAMILIAR_ABOVE
from potstill.training.unfamiliar import fit_unfamiliar

DINOV2 = {"backbone": "facebook/dinov2-small", "size": 98}
STUDENTS = {"MobileNetV3-L": {"backbone": "mobilenetv3_large_100.ra_in1k", "size": 144}, "DINOv2-S": DINOV2}
SOURCES = {
    "houses": (DATA / "houses/labels.csv", {"data": {"labels": ["room"], "group": "listing"}}),
    "clothing": (DATA / "clothing", {}),
}
FITTING_PHOTOS, TURNS = 1000, 800


def folder_of(title, data):
    return RUNS / "unfamiliar" / f"{title}-{data}" / "model"


def plan_for(data, student):
    source, reading = SOURCES[data]
    frozen = student | {"epochs": 0, "control_rates": []}
    plan = planned(source, reading | {"augment.flip": True, "teachers": [DINOV2], "student": frozen})
    return with_first_images(plan, min(FITTING_PHOTOS, len(plan.data.train)))


def flagged(predictor, plan):
    pixels = plan.data.test.photos.pixels(predictor.spec.input.size, plan.context.store)
    flags = is_unfamiliar(predictor.runner.run_all(pixels))
    return f"{100 * flags.mean():.1f} ({flags.sum()} of {len(flags)})"


def added_time(folder):
    """The CPU time that the output adds to the served file and its rows, in per cent, with a 95% interval."""
    whole, artifact = potstill.load(folder, threads=1), Artifact.open(folder)
    setup, spec = whole.runner.setup, whole.spec.model_copy(update={"unfamiliar": None})
    images = [whole.pixels(path) for path in islice(find_images(DATA / "houses/images"), whole.runner.batch_size)]
    with tempfile.TemporaryDirectory() as scratch:
        cut = Path(scratch) / "without.onnx"
        onnx.utils.extract_model(model_file(artifact, setup), cut, [INPUT_NAME], list(spec.outputs))
        sides = [whole, potstill.Predictor(spec, open_file(cut, setup, Signature.of(spec)))]
        seconds = np.zeros((TURNS, 2))
        for turn in range(TURNS):
            for side in (0, 1) if turn % 2 else (1, 0):
                started = time.process_time()
                sides[side].label_batch(images)
                seconds[turn, side] = time.process_time() - started
    added = 100 * (seconds[:, 0] / seconds[:, 1] - 1)
    medians = np.median(np.random.default_rng(0).choice(added, (1000, TURNS)), axis=1)
    low, high = np.quantile(medians, [0.025, 0.975])
    return f"{setup.backend}, {setup.precision}", f"{np.median(added):.1f} ({low:.1f} to {high:.1f})"


def left_out_classes(plan):
    """Per class, the share of its test photos that is flagged when it is left out. The backbone is frozen."""
    (head,), data = plan.data.train.heads, plan.data
    parts = data.train, data.val, data.test
    train, val, test = (torch.from_numpy(plan.students[0].embedder.features(p.photos, plan.context)[:]) for p in parts)
    shares = {}
    for column, name in enumerate(head.classes):
        in_train, in_val, in_test = (part.targets[head.name][:, column] == 1 for part in parts)
        scorer = fit_unfamiliar(train[~in_train], val[~in_val], plan.recipe.student.unfamiliar_share)
        shares[name] = 100 * float((scorer(test[in_test]) > UNFAMILIAR_ABOVE).float().mean())
    least, most = min(shares, key=shares.__getitem__), max(shares, key=shares.__getitem__)
    return f"{np.mean(list(shares.values())):.0f} ({least} {shares[least]:.0f}, {most} {shares[most]:.0f})"


def report(title, plans, own, other):
    plan, folder = plans[own], folder_of(title, own)
    if not folder.exists():
        potstill.export_student(plan, potstill.distill(plan, taught(plan)).model, folder.parent)
    rows = []
    for precision, variant in Artifact.open(folder).manifest.variants.items():
        if not variant.passed:
            rows.append([precision, "", "failed parity", ""])
            continue
        for backend in ("onnxruntime",) if precision == "fp16" else ("onnxruntime", "openvino"):
            predictor = potstill.load(folder, backend=backend, precision=precision)
            rows.append([precision, backend, flagged(predictor, plans[own]), flagged(predictor, plans[other])])
    publish(f"{title} on {own}: test photos flagged, %", ["file", "backend", own, other], rows)
    print(f"Of a class that is left out, mean %: {left_out_classes(plan)}", flush=True)


def flags():
    for title, student in STUDENTS.items():
        plans = {data: plan_for(data, student) for data in SOURCES}
        for own, other in permutations(SOURCES):
            report(title, plans, own, other)


def defaults():
    plans, rows = {data: plan_for(data, DINOV2) for data in SOURCES}, []
    for own, other in permutations(SOURCES):
        default_run(own)
        predictor = potstill.load(HOME / own)
        rows.append([own, predictor.runner.setup, flagged(predictor, plans[own]), flagged(predictor, plans[other])])
    publish("Test photos that the default models flag, %", ["trained on", "served by", "its own", "the other's"], rows)


def cost():
    rows = [[title, data, *added_time(folder_of(title, data))] for title, data in product(STUDENTS, SOURCES)]
    publish("The cost of the flag", ["student", "trained on", "served by", "CPU time added, %"], rows)


if __name__ == "__main__":
    run_parts(__doc__, defaults, flags, cost)
