"""The gate's own error rates.

python benchmarks/gate.py latency runs/houses/model    # 20 trials per condition, on an otherwise idle machine
python benchmarks/gate.py accuracy                     # trains small students on places16, then resamples
"""

import argparse
import hashlib
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import DATA, STUDENT_ALONE, planned, publish, taught

import potstill
from potstill.artifact import Artifact, onnx_file
from potstill.benchmarks.gate.accuracy import Answers, accuracy_checks
from potstill.benchmarks.gate.checks import verdict
from potstill.benchmarks.gate.speed import TimedModel, speed_checks
from potstill.config.policy import Policy, SpeedLimits
from potstill.data.holdout import Holdout
from potstill.progress import progress
from potstill.runtime.backends.onnxruntime_cpu import OnnxCpuRunner
from potstill.runtime.self_check import carried_images

VERDICTS = ("pass", "undecided", "fail")
TRIALS = 20
RESAMPLES = 300
RARE_SHARE = 0.01


class Slowed(OnnxCpuRunner):
    """Keeps its core busy for a further 20% of each call. Hashing frees the interpreter, as the model does."""

    def run(self, pixels, exclusive=False):
        started = time.perf_counter()
        scores = super().run(pixels, exclusive)
        until = started + 1.2 * (time.perf_counter() - started)
        while time.perf_counter() < until:
            hashlib.sha256(bytes(4096))
        return scores


@contextmanager
def competing_process():
    """Busy and idle by turns, like another job on a shared runner. It ends by itself within an hour."""
    code = """
import random, time
end = time.time() + 3600
while time.time() < end:
    until = time.time() + random.uniform(0.2, 2)
    while time.time() < until: pass
    time.sleep(random.uniform(0, 0.5))
"""
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            yield
        finally:
            process.kill()


def latency(model):
    artifact = Artifact.open(model)
    path, pixels = artifact.file(onnx_file("fp32")), carried_images(artifact)[0]

    def trials(machine):
        for name, kind in (("itself", OnnxCpuRunner), ("20% slower", Slowed)):
            counts, started = Counter(), time.monotonic()
            with progress(f"{name}, {machine}", TRIALS) as advance:
                for _ in range(TRIALS):
                    sides = (TimedModel(runner(path, "fp32"), pixels) for runner in (kind, OnnxCpuRunner))
                    counts[verdict(speed_checks(SpeedLimits(), *sides))] += 1
                    advance(1)
            yield [name, machine, *(counts[key] for key in VERDICTS), f"{(time.monotonic() - started) / TRIALS:.1f}"]

    rows = list(trials("quiet"))
    with competing_process():
        rows += trials("competing process")
    publish(f"Speed verdicts in {TRIALS} trials", ["model", "machine", *VERDICTS, "mean seconds"], rows)


def retrained_students():
    """Test predictions of students that were really trained anew, from labels alone to keep this short."""
    # With both weights at 0 the student learns nothing from the teacher, so a cheap one will do.
    labels_alone = {"alpha": 0, "embedding_weight": 0, "epochs": 2, "balance": None}
    teacher = {"backbone": "facebook/dinov2-small", "size": 56}
    overrides = {"teachers": [teacher], "student": labels_alone, "augment.flip": True} | STUDENT_ALONE
    teacher_plan = planned(DATA / "places16/labels.csv", overrides)
    ensemble, data = taught(teacher_plan), teacher_plan.data

    def trained(seed, size=128, without_first_class=False):
        plan = planned(DATA / "places16/labels.csv", overrides | {"seed": seed, "student.size": size})
        if without_first_class:
            train, val = (
                part.take(np.flatnonzero(part.targets["scene"][:, 0] == 0)) for part in (data.train, data.val)
            )
            plan = replace(plan, data=replace(data, train=train, val=val))
        return potstill.distill(plan, ensemble).model.predict(data.test.photos, plan.context)

    return (
        data.test,
        trained(0),
        {"equally good": trained(1), "4 points worse": trained(2, 96), "lost a rare class": trained(3, 128, True)},
    )


def accuracy():
    catalog, baseline, candidates = retrained_students()
    truth = catalog.targets["scene"] == 1
    random, rows = np.random.default_rng(0), []
    for name, candidate in candidates.items():
        lost = (baseline.decisions("scene") & truth).sum(1) - (candidate.decisions("scene") & truth).sum(1)
        if name == "lost a rare class":
            weights = np.where(truth[:, 0], RARE_SHARE / truth[:, 0].sum(), (1 - RARE_SHARE) / (~truth[:, 0]).sum())
        else:
            # Images on which the two differ are reweighted, so that the true gap is exactly 0 or 4 points.
            gap, differing = 0.04 * (name != "equally good"), (lost != 0).mean()
            shares = {1: (differing + gap) / 2, -1: (differing - gap) / 2, 0: 1 - differing}
            weights = np.array([shares[kind] / (lost == kind).sum() for kind in lost])
        for images in (300, 1500, 5000):
            counts = Counter()
            with progress(f"{name}, {images} images", RESAMPLES) as advance:
                for _ in range(RESAMPLES):
                    drawn = random.choice(len(catalog), images, p=weights)
                    sample = replace(catalog.take(drawn), groups=np.arange(images))
                    sides = Answers(candidate.take(drawn)), Answers(baseline.take(drawn))
                    counts[verdict(accuracy_checks(Policy(), Holdout.of(sample), *sides))] += 1
                    advance(1)
            rows.append(
                [
                    name,
                    f"{100 * lost.mean():.1f}",
                    f"{images:,}",
                    *(f"{counts[key] / RESAMPLES:.1%}" for key in VERDICTS),
                ]
            )
    publish(
        f"Accuracy verdicts in {RESAMPLES} resamples",
        ["candidate", "gap before reweighting", "images", *VERDICTS],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("latency").add_argument("model", type=Path)
    parts.add_parser("accuracy")
    arguments = parser.parse_args()
    latency(arguments.model) if arguments.part == "latency" else accuracy()
